"""Reading an input file: finding out its format, and calling the reader of that format."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from guideloom._ingest.files import _guess
from guideloom._ingest.files._arrow import open_arrow
from guideloom._ingest.files._csv import CsvReader
from guideloom._ingest.files._decoding import PARQUET, WEB_ARCHIVE, chunks_of, open_text, stream_of
from guideloom._ingest.files._input_file import InputFile, open_bytes
from guideloom._ingest.files._json import JsonReader, json_lines
from guideloom._ingest.files._options import InputFormat, ReadOptions
from guideloom._ingest.files._parquet import arrow_rows, open_parquet, parquet_rows
from guideloom._ingest.files._plain_text import NO_SEPARATOR, lines_of, plain_text
from guideloom._ingest.files._records import HAS_NULS, InputWarning, Records
from guideloom.errors import RecordError

_NUL_IN_FIRST_LINE = re.compile(rb"[^\n\0]*+\n?\0")  # In UTF-16 and UTF-32, a line end has a NUL beside it.
_SERVERS_PAGE = re.compile(
    rb"\s*(<!doctype html|<html[\s>]|(<\?xml[^>]*>\s*)?<Error>\s*<Code>|(404: Not Found|Entry not found)\s*\Z)",
    re.IGNORECASE,
)


class OpenInput(NamedTuple):
    """An input file that is open, decompressed and decoded, and whose format is known."""

    stream: io.BufferedReader  # At the first byte after any byte-order mark.
    format: InputFormat
    verbatim: bool  # Whether positions in the stream are positions in the file.
    encoding: str | None  # The file's encoding, if it is text.


@contextmanager
def open_content(
    source: InputFile, options: ReadOptions, advance: Callable[[int], None] = lambda _: None, *, seekable: bool = False
) -> Iterator[OpenInput]:
    """Open a file and find out its format. Raise if it would be misread, as a server's error page would be."""
    with open_bytes(source, advance, seekable=seekable) as raw:
        name = source.name
        head = raw.peek()
        if head.startswith(PARQUET) and options.format in (None, "parquet"):
            yield OpenInput(raw, "parquet", True, None)
            return
        is_arrow = name.lower().endswith((".arrow", ".feather")) and head.startswith((b"ARROW1", b"\xff" * 4))
        if options.format == "arrow" or is_arrow:
            yield OpenInput(raw, "arrow", True, None)
            return
        stream, encoding = open_text(raw, name, options.encoding)
        head = stream.peek()
        if options.format != "text" and (mistake := why_not_text(name, head)):
            raise RecordError(f"{mistake} To read it as plain text just as it is, give --format text.")
        format = _guess.file_format(name, head, options)
        if format != "text" or options.split_text != "file" or options.split_on:  # The file has many records.
            if options.encoding is None and format != "parquet" and _NUL_IN_FIRST_LINE.match(head):
                raise RecordError(f"{name}, line 1: {HAS_NULS}.")
            if _guess.ends_lines_with_cr(head):
                stream = stream_of(chunk.replace(b"\r", b"\n") for chunk in chunks_of(stream))
        yield OpenInput(stream, format, stream is raw, encoding)


def read_records(
    source: InputFile,
    options: ReadOptions,
    advance: Callable[[int], None] = lambda _: None,
    start: int = 0,
    end: int | None = None,
    lines_before: int = 0,
) -> Records:
    """Yield a file's records, with their line numbers. `advance` is called with the size of each read.

    `start` and `end` choose a part of the file: bytes for a file of lines, and row groups for Parquet. `lines_before`
    is the number of lines before that part.
    """
    with open_content(source, options, advance, seekable=end is not None) as content:
        stream, format = content.stream, content.format
        lines = lines_of(stream, options.max_record_bytes, start, end, lines_before)
        if not start:
            yield from _unused_options(content, options)
        if not stream.peek():
            yield 1, ""
        elif format == "text":
            yield from plain_text(stream, lines, options, source.name)
        elif format == "jsonl":
            yield from json_lines(lines, options)
        elif format == "json":
            yield from JsonReader(stream, options, source.name)
        elif format == "parquet":
            with open_parquet(source, advance) as table:
                yield from parquet_rows(table, options, source.name, start, end)
        elif format == "arrow":
            with open_arrow(source, advance) as (schema, batches):
                yield from arrow_rows(schema, batches, options, source.name)
        else:
            yield from CsvReader(stream, format, options, source.name)


def sound_records(source: InputFile, options: ReadOptions) -> Records:
    """Yield only a file's dicts and texts. Raise at a bad record, and give each kind of warning once."""
    reasons = set()
    for line, record in read_records(source, options):
        if isinstance(record, RecordError):
            raise RecordError(f"{source.name}, line {line}: {record}. Correct the file.")
        if type(record) is not InputWarning:
            if record != "":
                yield line, record
        elif record.reason not in reasons:
            reasons.add(record.reason)
            warnings.warn(f"{source.name}, line {line}: {record.reason}.", stacklevel=1)


def _unused_options(content: OpenInput, options: ReadOptions) -> Records:
    """Yield a warning for each option that has no effect on this file."""
    given, used = options.encoding, content.encoding
    if given and used and not used.startswith(given.removesuffix("-sig")):
        yield 1, InputWarning(f"its byte-order mark says {used}, so it is read as that, and not as --encoding {given}")
    if options.split_on and (content.format != "text" or not content.stream.peek()):
        yield 1, NO_SEPARATOR


def why_not_text(name: str, head: bytes) -> str | None:
    """Return a message if a file's first bytes show that it is not the text that the user has in mind."""
    if WEB_ARCHIVE.match(head):
        return f"{name} is a WARC or WET archive. Extract its pages, as with warcio, and save them as JSON Lines."
    if _SERVERS_PAGE.match(head):
        is_named_as_data = _guess.is_named_like(_guess.RECORDS, name) or _guess.is_named_like(_guess.TEXT, name)
        if is_named_as_data or not os.path.splitext(name)[1]:
            return f"{name} is a web page or a server's error, so its download seems to have failed. Fetch it again."
    return None
