"""An input file's content as a stream of UTF-8, and the format that it is in."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

from guideloom._inputs import _guess
from guideloom._inputs._files import InputFile
from guideloom._inputs._records import Format, ReadOptions
from guideloom.errors import RecordError
from guideloom.io import CHUNK, PARQUET, WEB_ARCHIVE, chunks_of, open_text, stream_of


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
def open_content(
    source: InputFile, options: ReadOptions, advance: Callable[[int], None] = lambda _: None, *, seekable: bool = False
) -> Iterator[Content]:
    with source.open(seekable=seekable) as file:
        raw: io.BufferedReader = io.BufferedReader(CountingFile(source, file, advance), CHUNK)
        head, name = raw.peek(), source.name
        if head.startswith(PARQUET) and options.format in (None, "parquet"):
            yield Content(raw, "parquet", True, None)
            return
        is_arrow = name.lower().endswith((".arrow", ".feather")) and head.startswith((b"ARROW1", b"\xff" * 4))
        if options.format == "arrow" or is_arrow:
            yield Content(raw, "arrow", True, None)
            return
        stream, encoding = open_text(raw, name, partial(_guess.encoding, given=options.encoding))
        head = stream.peek()
        if WEB_ARCHIVE.match(head) and options.format != "text":
            raise RecordError(
                f"{name} is a WARC or WET archive. Extract its pages, as with warcio, and pass them from Python or "
                "as JSON Lines. To read it as plain text, headers and all, give --format text."
            )
        format = _guess.file_format(name, head, options)
        if _guess.ends_lines_with_cr(head) and (format != "text" or options.split_text != "file" or options.split_on):
            stream = stream_of(chunk.replace(b"\r", b"\n") for chunk in chunks_of(stream))
        yield Content(stream, format, stream is raw, encoding)
