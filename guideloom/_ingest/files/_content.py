"""An input file's content as a stream of UTF-8, and the format that it is in."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from guideloom._ingest.files import _guess
from guideloom._ingest.files._files import InputFile
from guideloom._ingest.files._records import HAS_NULS, Format, ReadOptions
from guideloom._ingest.files._text import CHUNK, PARQUET, WEB_ARCHIVE, chunks_of, open_text, stream_of
from guideloom.errors import RecordError

_NUL_IN_FIRST_LINE = re.compile(rb"[^\n\0]*+\n?\0")  # In UTF-16 and UTF-32, a line end has one beside it.
_SERVERS_PAGE = re.compile(
    rb"\s*(<!doctype html|<html[\s>]|(<\?xml[^>]*>\s*)?<Error>\s*<Code>|(404: Not Found|Entry not found)\s*\Z)",
    re.IGNORECASE,
)


class Content(NamedTuple):
    stream: io.BufferedReader  # At the first byte after any byte-order mark.
    format: Format
    verbatim: bool  # Whether positions in the stream are positions in the file.
    encoding: str | None  # That of the file, if it is text.


class CountingFile(io.RawIOBase):
    """A file that reports how much is read of it."""

    def __init__(self, source: InputFile, file: IO[bytes], advance: Callable[[int], None]) -> None:
        self._source, self._file, self._advance = source, file, advance
        self.seek, self.tell = file.seek, file.tell  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (data := self._source.read(self._file, len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        self._advance(filled)
        return filled


@contextmanager
def open_bytes(
    source: InputFile, advance: Callable[[int], None] = lambda _: None, *, seekable: bool = False
) -> Iterator[io.BufferedReader]:
    """Open a file with the buffer that `open_text` needs."""
    source.refuse_failed_download()
    with source.open(seekable=seekable) as file:
        yield io.BufferedReader(CountingFile(source, file, advance), CHUNK)


@contextmanager
def open_content(
    source: InputFile, options: ReadOptions, advance: Callable[[int], None] = lambda _: None, *, seekable: bool = False
) -> Iterator[Content]:
    with open_bytes(source, advance, seekable=seekable) as raw:
        head, name = raw.peek(), source.name
        if head.startswith(PARQUET) and options.format in (None, "parquet"):
            yield Content(raw, "parquet", True, None)
            return
        is_arrow = name.lower().endswith((".arrow", ".feather")) and head.startswith((b"ARROW1", b"\xff" * 4))
        if options.format == "arrow" or is_arrow:
            yield Content(raw, "arrow", True, None)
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
        yield Content(stream, format, stream is raw, encoding)


def why_not_text(name: str, head: bytes) -> str | None:
    """Explain a file that can be read as text, but is not the text that the user has in mind."""
    if WEB_ARCHIVE.match(head):
        return f"{name} is a WARC or WET archive. Extract its pages, as with warcio, and save them as JSON Lines."
    if _SERVERS_PAGE.match(head):
        is_named_as_data = _guess.is_named_like(_guess.RECORDS, name) or _guess.is_named_like(_guess.TEXT, name)
        if is_named_as_data or not os.path.splitext(name)[1]:
            return f"{name} is a web page or a server's error, so its download seems to have failed. Fetch it again."
    return None
