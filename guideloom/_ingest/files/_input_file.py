"""One input file, local or remote, and opening it as bytes."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from guideloom._ingest.files._decoding import CHUNK, COMPRESSED
from guideloom._io import Url
from guideloom.errors import GuideLoomError, ReadError, RecordError

REQUEST_BYTES = 8 * 2**20  # What one request to a store asks for.


class InputFile(NamedTuple):
    """A description of one input file. It is picklable, and holds nothing open."""

    name: str  # As the user gave it, less any secret. This is what is stored and shown.
    size: int | None
    version: str  # Differs once the file has changed.
    path: str  # What its filesystem opens.
    address: str  # What a user's code can open: its absolute path, with links as they are, or its URL.
    filesystem: Any = None  # None on a disk, a `WebFile` on a web server, and otherwise fsspec's filesystem.
    url: Url | None = None  # Knows the secrets that must stay out of messages.
    is_marker: bool = False  # An empty object for a folder. It stays an input, since the shards' cuts depend on it.
    inode: tuple[int, int] | None = None  # The device and the inode, which links to one local file share.
    input_number: int = 0  # Which of the user's paths, folders or globs led to it.

    def can_seek(self) -> bool:
        """Say whether parts of the file can be read alone. For a file on the web, this asks the server."""
        return self.url is None or not self.url.is_web or self.filesystem.has_ranges()

    def refuse_failed_download(self) -> None:
        """Raise for an empty compressed, Parquet or Arrow file. Those have a header even if they hold no records."""
        has_header = COMPRESSED.search(self.name) or self.name.lower().endswith((".parquet", ".arrow", ".feather"))
        if self.size == 0 and has_header and not self.is_marker:
            raise RecordError(
                f"{self.name} has no bytes, so its download or copy failed. Fetch it again, or delete it."
            )

    def open(self, *, seekable: bool = True) -> Any:
        """Open the file as bytes. Without `seekable`, a file on the web is read from start to end in one request."""
        with errors_explained(self.name, self.url):
            if self.url is None:
                return open(self.path, "rb", buffering=0)
            if self.url.is_web:
                return self.filesystem.open(in_ranges=seekable)
            return self.filesystem.open(self.path, "rb", block_size=REQUEST_BYTES)

    def read(self, stream: IO[bytes], size: int) -> bytes:
        """Read from what `open` returned. An error names this file, and holds no secret."""
        with errors_explained(self.name, self.url):
            return stream.read(size)


@contextmanager
def errors_explained(name: str, url: Url | None) -> Iterator[None]:
    """Turn any filesystem's error into a `ReadError` that names the file, and holds no secret."""
    try:
        yield
    except GuideLoomError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        from guideloom._io.remote import explain

        reason = explain(error, url) if url else f"{type(error).__name__}: {error}"
        raise ReadError(f"{name} cannot be read: {reason}") from None


class CountingFile(io.RawIOBase):
    """An open input file that calls `advance` with the size of each read, for the job's progress."""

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


def printable_name(name: str) -> str:
    """Return a file name with its bytes that are not UTF-8 spelled out as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
