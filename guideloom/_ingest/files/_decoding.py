"""The one way to open text: a file's bytes, however compressed and encoded, as a stream of UTF-8.

Compression is told by a file's first bytes. fsspec's opener is not used: it goes by the suffix, which many URLs lack,
and it silently ends a bzip2 or xz file at a damaged stream. The encoding is never guessed.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from guideloom._core import require
from guideloom.errors import GuideLoomError, RecordError

CHUNK = 256 * 1024
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$", re.IGNORECASE)
PARQUET = b"PAR1\x15"
WEB_ARCHIVE = re.compile(rb"WARC/[01]\.[0-9]+\r?\n[\w-]+:")

_COMPRESSION = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\x00)"
)
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar(\x00|  \x00)", re.DOTALL)
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+(ext-\S+ \S+\s+)*oid \S+\s+size [0-9]+\s*")
_ANNEX_POINTER = re.compile(rb"(/|(\.\./)*\.git/)annex/objects/\S+\s*")
_BYTE_ORDER_MARKS = {  # UTF-32 comes first: one of its marks starts like one of UTF-16's.
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-8": codecs.BOM_UTF8,
}

# What cannot be decoded goes on as the byte 0xFF, so that it spoils its own record and no other.
codecs.register_error("guideloom.mark", lambda error: ("\udcff", error.end))


def open_text(file: io.BufferedReader, name: str, encoding: str | None) -> tuple[io.BufferedReader, str]:
    """Decompress and decode a file, whose buffer must hold `CHUNK` bytes. Plain UTF-8 is given back as it is.

    Return the stream, past any byte-order mark and with its line ends unchanged, and the file's encoding.
    A byte-order mark names the encoding. Without a mark it is `encoding`, or else UTF-8.
    """
    stream = decompressed(file, name)
    if _COMPRESSION.match(stream.peek()):  # A web server may compress a compressed file again.
        stream = decompressed(stream, name)
    head = stream.peek()
    if _ARCHIVE.match(head):
        raise RecordError(f"{name} is a zip or tar archive. Unpack it, or leave it out.")
    if stream is not file and head.startswith(PARQUET):
        raise RecordError(f"{name} is Parquet that was compressed as a whole. Decompress it first.")
    marked = next((known for known, mark in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
    encoding = marked or encoding or "utf-8"
    if encoding in ("utf-16", "utf-32") and head:
        raise RecordError(
            f"{name} has no byte-order mark, so its encoding must name the order of bytes: {encoding}-le, as on "
            f"Windows, or {encoding}-be."
        )
    if encoding != "utf-8":
        parts = codecs.iterdecode(chunks_of(stream), encoding, "guideloom.mark")
        stream = stream_of(part.encode(errors="surrogateescape") for part in parts)
    if stream.peek().startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    return stream, encoding


def chunks_of(stream: IO[bytes], size: int = CHUNK) -> Iterator[bytes]:
    return iter(partial(stream.read, size), b"")


def stream_of(chunks: Iterator[bytes]) -> io.BufferedReader:
    """Return a buffered stream of these chunks, end to end."""
    return io.BufferedReader(_ChunkStream(chunks), CHUNK)


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")  # Of the current chunk.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (rest := self._rest or memoryview(next(self._chunks, b""))):
            size = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + size] = rest[:size]
            self._rest = rest[size:]
            filled += size
        return filled


def decompressed(file: io.BufferedReader, name: str) -> io.BufferedReader:
    """Return a stream that decompresses a file, and raises if it is damaged. A plain file is given back as it is."""
    head = file.peek()
    if compression := _COMPRESSION.match(head):
        return stream_of(_checked_chunks(file, compression.lastgroup or "", name))
    if _LFS_POINTER.fullmatch(head):
        raise RecordError(f"{name} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
    if _ANNEX_POINTER.fullmatch(head):
        raise RecordError(f"{name} is a git-annex pointer, not the file itself. Fetch that with `git annex get`.")
    if head and COMPRESSED.search(name):
        raise RecordError(f"{name} is cut short, or is not compressed as its name says. Copy or rename it.")
    return file


def _checked_chunks(file: IO[bytes], kind: str, name: str) -> Iterator[bytes]:
    """Yield a compressed file's content. Any damage is a `RecordError` that names the file."""
    errors: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error, lzma.LZMAError)
    opened: Any
    try:
        if kind == "gzip":
            with gzip.open(file) as opened:
                yield from chunks_of(opened)
        elif kind == "zstd":
            zstd = require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "text")
            errors += (zstd.ZstdError,)
            window = zstd.DecompressionParameter.window_log_max  # The default refuses what `zstd --long=31` writes.
            with zstd.open(file, options={window: window.bounds()[1]}) as opened:
                yield from chunks_of(opened)
        else:
            yield from _decompressed_streams(file, bz2.BZ2Decompressor if kind == "bzip2" else lzma.LZMADecompressor)
    except GuideLoomError:
        raise
    except errors as error:
        reason = "its data is cut short" if isinstance(error, EOFError) else error
        raise RecordError(
            f"{name} is truncated or damaged ({kind}: {reason}). Copy it again, or leave it out."
        ) from None


def _decompressed_streams(file: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompress one stream after another. `bz2.open` and `lzma.open` take a damaged stream for the file's end."""
    decompressor = None
    for data in chunks_of(file, 2**15):
        while data:
            if decompressor is None:
                data = data.lstrip(b"\0")  # Zeros may pad a stream.
                if not data:
                    break
                decompressor = new_decompressor()
            yield decompressor.decompress(data, CHUNK)
            while not decompressor.eof and not decompressor.needs_input:
                yield decompressor.decompress(b"", CHUNK)
            if not decompressor.eof:
                break
            data, decompressor = decompressor.unused_data, None
    if decompressor:
        raise EOFError
