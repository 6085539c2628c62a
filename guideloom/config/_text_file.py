"""A text file's characters, a part at a time."""

import io
import os
import re
import warnings
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from lzma import LZMAError
from typing import IO, Any
from zlib import error as ZlibError

import fsspec
from fsspec.compression import compr
from fsspec.utils import infer_compression

from guideloom._inputs import guess_encoding, is_clutter
from guideloom.errors import RecordError
from guideloom.io import COMPRESSED, WEB_ARCHIVE, Url, WebFile, chunks_of, open_text, stream_of

_PART = 2**16
_INVALID = re.compile("[\udc80-\udcff]")


class _WebServer:
    """One file on a web server, as fsspec would offer it. Its own client neither retries nor checks what it gets."""

    def __init__(self, address: str) -> None:
        self._address = address

    def isfile(self, path: str) -> bool:
        try:
            self.size(path)
        except FileNotFoundError:
            return False
        return True

    def size(self, path: str) -> int | None:
        return WebFile(self._address, Url(self._address)).info.size

    def open(self, path: str, mode: str) -> IO[bytes]:
        file = WebFile(self._address, Url(self._address))
        return io.BufferedReader(file.open(in_ranges=infer_compression(path) == "zip"))


class TextFile:
    """A path or URL, which may be compressed, of text in UTF-8, UTF-16 or UTF-32."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        given = os.fspath(path)
        url = Url(given)
        self.name = url.path  # Without its secrets.
        self._filesystem: Any
        if url.is_web:
            self._filesystem, self._path = _WebServer(given), url.path
        else:
            self._filesystem, self._path = fsspec.core.url_to_fs(given)
        if not self._filesystem.isfile(self._path):
            raise FileNotFoundError(f"There is no text file at {self.name}. For many files, use `guideloom build`.")

    def size(self) -> int:
        return int(self._filesystem.size(self._path) or 0)

    def parts(self, start: int = 0) -> Generator[str, None, None]:
        """Yield the text from character `start` on. Every kind of line end becomes one newline."""
        with self._opened() as file:
            stream, encoding = open_text(stream_of(chunks_of(file)), self.name, self._encoding_of)
            if WEB_ARCHIVE.match(stream.peek()):
                warnings.warn(f"{self.name} is a WARC or WET archive, so its headers are read as text.", stacklevel=2)
            text, line = io.TextIOWrapper(stream, "utf-8", "surrogateescape"), 1
            while part := text.read(_PART):
                if not part.isascii() and (invalid := _INVALID.search(part)):
                    line += part.count("\n", 0, invalid.start())
                    what = f"byte {ord(invalid[0]) - 0xDC00:#x}" if encoding == "utf-8" else "a damaged character"
                    raise RecordError(
                        f"{self.name}, line {line:,}: {what} is not {encoding.upper()}. Save it as UTF-8."
                    )
                line += part.count("\n")
                if start < len(part):
                    yield part[start:]
                start = max(0, start - len(part))

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        """Let fsspec unpack the kinds that only it knows by name, such as .zip and .lz4."""
        compression = None if COMPRESSED.search(self._path) else infer_compression(self._path)
        try:
            if compression == "zip":
                self._warn_of_other_members()
            with self._filesystem.open(self._path, "rb") as file, compr[compression](file, mode="rb") as content:
                yield content
        except (EOFError, LZMAError, ZlibError, zipfile.BadZipFile) as error:
            raise RecordError(f"{self.name} is damaged or cut short ({error}). Copy it again.") from None

    def _warn_of_other_members(self) -> None:
        with self._filesystem.open(self._path, "rb") as file, zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if others := [name for name in names[1:] if not name.endswith("/") and not is_clutter(name)]:
            warnings.warn(
                f"Of {self.name}, only {names[0]!r} is read, and not {others[0]!r} or any other file. Unpack it, and "
                "use `guideloom build`.",
                stacklevel=2,
            )

    def _encoding_of(self, head: bytes) -> str:
        """There is no setting to overrule a wrong guess, so a text with few NULs is always UTF-8."""
        head = head[:_PART]
        if head.count(0) <= len(head) // 4:
            return "utf-8"
        if (encoding := guess_encoding(head)) == "utf-8":
            raise RecordError(f"{self.name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
        return encoding
