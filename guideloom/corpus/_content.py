"""A file's content as a stream of UTF-8, however it is compressed and encoded, and the format that it is in."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

from guideloom._support import require
from guideloom.corpus._records import Format, Reading
from guideloom.corpus._sources import Source
from guideloom.errors import GuideLoomError, RecordError

CHUNK = 256 * 1024

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
)
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar(\x00|  \x00)", re.DOTALL)
_TWO_OBJECTS = re.compile(rb'\s*\{ ?"[^\n]*\}\s*\n\{ ?"')
_SUFFIXES: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "parquet": "parquet",
    "csv": "csv",
    "tsv": "tsv",
}
# With a byte-order mark, or with two characters of Latin-1 first. UTF-32 comes first: its mark starts like UTF-16's.
_WIDE = {
    "utf-32-le": rb"\xff\xfe\0\0|[^\0]\0\0\0[^\0]\0\0\0",
    "utf-32-be": rb"\0\0\xfe\xff|\0\0\0[^\0]\0\0\0[^\0]",
    "utf-16-le": rb"\xff\xfe|[^\0]\0[^\0]\0",
    "utf-16-be": rb"\xfe\xff|\0[^\0]\0[^\0]",
}

# What cannot be decoded goes on as the byte 0xFF, so that it spoils its own record and no other.
codecs.register_error("guideloom.mark", lambda error: ("\udcff", error.end))


class Content(NamedTuple):
    stream: io.BufferedReader  # At the first byte after any byte-order mark.
    format: Format
    verbatim: bool  # Whether positions in the stream are positions in the file.


class Metered(io.RawIOBase):
    """A file that reports how much is read of it."""

    def __init__(self, source: Source, file: IO[bytes], advance: Callable[[int], None]) -> None:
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


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (rest := self._rest or memoryview(next(self._chunks, b""))):
            size = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + size], self._rest = rest[:size], rest[size:]
            filled += size
        return filled


def _stream(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Joined(chunks), CHUNK)


def chunks_of(stream: IO[bytes], size: int = CHUNK) -> Iterator[bytes]:
    return iter(partial(stream.read, size), b"")


@contextmanager
def open_content(
    source: Source, reading: Reading, advance: Callable[[int], None] = lambda _: None, *, seekable: bool = False
) -> Iterator[Content]:
    with source.open(seekable=seekable) as file:
        raw: io.BufferedReader = io.BufferedReader(Metered(source, file, advance), CHUNK)
        stream = raw
        head, name = raw.peek(), source.name.lower()
        if head.startswith(b"PAR1\x15") and reading.format in (None, "parquet"):
            yield Content(raw, "parquet", True)
            return
        if name.endswith((".arrow", ".feather")) and head.startswith((b"ARROW1", b"\xff" * 4)):
            raise RecordError(f"{source.name} is an Arrow file. Save it as Parquet, or pass its rows from Python.")
        if magic := _MAGIC.match(head):
            stream = _stream(_decompressed(raw, magic.lastgroup or "", source.name))
        elif head and _COMPRESSED.search(name):
            raise RecordError(f"{source.name} is cut short, or is not compressed as its name says. Copy or rename it.")
        if _ARCHIVE.match(head := stream.peek()):
            raise RecordError(f"{source.name} is a zip or tar archive. Unpack it, or leave it out.")
        if stream is not raw and head.startswith(b"PAR1\x15"):
            raise RecordError(f"{source.name} is Parquet that was compressed as a whole. Decompress it first.")
        wide = next((name for name, pattern in _WIDE.items() if re.match(pattern, head)), None)
        encoding = wide or ("utf-8" if head.startswith(codecs.BOM_UTF8) else reading.encoding or "utf-8")
        if encoding != "utf-8":
            text = codecs.iterdecode(chunks_of(stream), encoding, "guideloom.mark")
            stream = _stream(part.encode(errors="surrogateescape") for part in text)
        if stream.peek().startswith(codecs.BOM_UTF8):
            stream.read(3)
        head = stream.peek()
        format = _format(_COMPRESSED.sub("", name).rpartition(".")[2], head, reading)
        if b"\n" not in head and b"\r" in head[:-1] and (format != "text" or reading.split_text != "file"):
            stream = _stream(chunk.replace(b"\r", b"\n") for chunk in chunks_of(stream))  # As Excel for Mac ends lines.
        yield Content(stream, format, stream is raw)


def _format(suffix: str, head: bytes, reading: Reading) -> Format:
    format = reading.format or _SUFFIXES.get(suffix)
    first, _, rest = head.lstrip().partition(b"\n")
    if format is None:  # Taken for text, JSON Lines would be trained on with all their braces.
        key = re.escape(reading.text_field.partition(".")[0].encode())
        has_text = first.startswith(b"{") and re.search(rb'"%s"\s*:' % key, first)
        return "jsonl" if has_text or _TWO_OBJECTS.match(head) else "text"
    if format == "jsonl" and not reading.format and re.match(rb"\s*\[\s*\{", head):
        return "json"
    if format == "json" and first.startswith(b"{") and (first.rstrip().endswith(b"}") or not rest):
        return "jsonl"
    return format


def _decompressed(raw: IO[bytes], kind: str, name: str) -> Iterator[bytes]:
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    try:
        yield from _zstd(raw) if kind == "zstd" else chunks_of(openers[kind](raw))
    except GuideLoomError:
        raise
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise RecordError(
            f"{name} is truncated or damaged ({kind}: {error}). Copy it again, or leave it out."
        ) from None


def _zstd(raw: IO[bytes]) -> Iterator[bytes]:
    """Decode frame by frame: the library's own stream reader ends a truncated file without a word."""
    zstandard = require("zstandard", "text")
    decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
    for data in chunks_of(raw, 2048):  # One call's output cannot be limited, and is up to 32,768 times its input.
        while data:
            frame = frame or decompressor.decompressobj()
            try:
                yield frame.decompress(data)
            except zstandard.ZstdError as error:
                raise OSError(error) from None
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("the file ends inside a frame")
