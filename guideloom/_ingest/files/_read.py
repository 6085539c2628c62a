"""Reading a file, or part of one, with the reader of its format."""

import warnings
from collections.abc import Callable

from guideloom._ingest.files import _lines
from guideloom._ingest.files._arrow import open_arrow
from guideloom._ingest.files._content import Content, open_content
from guideloom._ingest.files._files import InputFile
from guideloom._ingest.files._parquet import arrow_rows, open_parquet, parquet_rows
from guideloom._ingest.files._records import InputWarning, ReadOptions, Records
from guideloom._ingest.files._tables import Delimited
from guideloom.errors import RecordError


def read_records(
    source: InputFile,
    options: ReadOptions,
    advance: Callable[[int], None] = lambda _: None,
    start: int = 0,
    end: int | None = None,
    lines_before: int = 0,
) -> Records:
    """Read a file, or the lines between two of its bytes, or some of its row groups."""
    with open_content(source, options, advance, seekable=end is not None) as content:
        stream, format = content.stream, content.format
        lines = _lines.lines_of(stream, options.max_record_bytes, start, end, lines_before)
        if not start:
            yield from _unused_options(content, options)
        if not stream.peek():
            yield 1, ""
        elif format == "text":
            yield from _lines.plain_text(stream, lines, options, source.name)
        elif format == "jsonl":
            yield from _lines.json_lines(lines, options)
        elif format == "json":
            yield from _lines.JsonValues(stream, options, source.name)
        elif format == "parquet":
            with open_parquet(source, advance) as table:
                yield from parquet_rows(table, options, source.name, start, end)
        elif format == "arrow":
            with open_arrow(source, advance) as (schema, batches):
                yield from arrow_rows(schema, batches, options, source.name)
        else:
            yield from Delimited(stream, format, options, source.name)


def sound_records(source: InputFile, options: ReadOptions) -> Records:
    """Read a file's dicts and texts. A bad record is an error, and each reason to warn is given once."""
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


def _unused_options(content: Content, options: ReadOptions) -> Records:
    given, used = options.encoding, content.encoding
    if given and used and not used.startswith(given.removesuffix("-sig")):
        yield 1, InputWarning(f"its byte-order mark says {used}, so it is read as that, and not as --encoding {given}")
    if options.split_on and (content.format != "text" or not content.stream.peek()):
        yield 1, _lines.NO_SEPARATOR
