"""A text file's characters, a part at a time."""

import codecs
import io
import os
import re
import zlib
from collections.abc import Generator
from gzip import BadGzipFile
from lzma import LZMAError

import fsspec

from guideloom.errors import RecordError

_PART = 2**16
# UTF-32's first, since one of its marks begins with one of UTF-16's.
_MARKS = {"utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_INVALID = re.compile("[\udc80-\udcff]")


class TextFile:
    """A path or URL, which may be compressed. The text is UTF-8, unless a byte-order mark says otherwise."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._filesystem, self._path = fsspec.core.url_to_fs(os.fspath(path))
        self.name = os.fspath(path).partition("?")[0]  # A query may hold a secret.
        if not self._filesystem.isfile(self._path):
            raise FileNotFoundError(f"There is no text file at {self.name}. For many files, use `guideloom build`.")

    def size(self) -> int:
        return int(self._filesystem.size(self._path) or 0)

    def parts(self, start: int = 0) -> Generator[str, None, None]:
        """Yield the text from character `start` on. Every kind of line end becomes one newline."""
        line = 1
        try:
            for part in self._decoded():
                if not part.isascii() and (invalid := _INVALID.search(part)):
                    line += part.count("\n", 0, invalid.start())
                    byte = ord(invalid[0]) - 0xDC00
                    raise RecordError(f"{self.name}, line {line:,}: byte {byte:#x} is not UTF-8. Save it as UTF-8.")
                line += part.count("\n")
                if start < len(part):
                    yield part[start:]
                start = max(0, start - len(part))
        except (UnicodeError, EOFError, BadGzipFile, zlib.error, LZMAError) as error:
            raise RecordError(f"{self.name} is damaged or cut short after line {line:,}: {error}.") from None

    def _decoded(self) -> Generator[str, None, None]:
        with self._filesystem.open(self._path, "rb", compression="infer") as file:
            data = file.read(_PART)
            encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
            if encoding == "utf-8-sig" and data.count(0) > len(data) // 4:
                raise RecordError(f"{self.name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
            decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8-sig" else "strict")
            lines = io.IncrementalNewlineDecoder(decoder, translate=True)
            while data:
                yield lines.decode(data)
                data = file.read(_PART)
            yield lines.decode(b"", final=True)
