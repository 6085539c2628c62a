"""Reading from a web server through passing faults. The libraries of other stores retry on their own."""

import io
import time
from collections.abc import Callable
from functools import partial
from typing import IO, Any, TypeVar

from guideloom.errors import ReadError
from guideloom.io._remote.faults import WrongReply, diagnose, pause
from guideloom.io._url import Url

T = TypeVar("T")

BLOCK = 8 * 2**20  # What one request for a range asks for.
_RETRIES = 10


def retried(attempt: Callable[[], T], url: Url, *, has_answered: bool = True) -> T:
    """Call `attempt` until it works or is hopeless, and then raise what really went wrong."""
    retry = 0
    while True:
        try:
            return attempt()
        except Exception as error:
            # fsspec calls every failure to describe a file a missing file.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
            real = cause if isinstance(cause, Exception) else error
            fault = diagnose(real, url)
            has_answered |= fault.answered
            if fault.kind is FileNotFoundError:
                raise
            if fault.is_final(retry, _RETRIES, has_answered):
                raise real from None
        time.sleep(pause(retry))
        retry += 1


class Download(io.RawIOBase):
    """A file whose reads go on, after a fault, at the byte that they had reached.

    Not every server answers for a range, so unless `in_ranges` is set, one request reads the whole file.
    """

    def __init__(self, filesystem: Any, path: str, size: int | None, url: Url, *, in_ranges: bool) -> None:
        self._open = partial(filesystem.open, path, "rb", size=size)
        self._size, self._url, self._in_ranges = size, url, in_ranges
        self._file: IO[bytes] | None = None
        self._position = 0

    def has_ranges(self) -> bool:
        return retried(self._try_range, self._url)

    def read(self, size: int = -1) -> bytes:
        return retried(partial(self._read, size), self._url)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = (0, self._position, self._size)[whence]
        if start is None:
            raise ReadError(f"The server does not tell the size of {self._url.path}. Download it first.")
        self._position = start + offset
        return self._position

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _read(self, size: int) -> bytes:
        try:
            data = self._connected().read(size)
            if size and not data and self._position < (self._size or 0):
                raise WrongReply(f"the reply ended after {self._position:,} of {self._size:,} bytes")
        except Exception:
            self._disconnect()
            raise
        self._position += len(data)
        return data

    def _connected(self) -> IO[bytes]:
        """Return fsspec's file, at our position."""
        if self._file is None:
            self._in_ranges = self._in_ranges or (self._position > 0 and self._try_range())
            self._file = self._open(block_size=BLOCK if self._in_ranges else 0)
            while not self._in_ranges and (repeated := self._position - self._file.tell()):
                if not self._file.read(min(repeated, BLOCK)):
                    raise WrongReply("the reply was shorter than the one before")
        self._file.seek(self._position)
        return self._file

    def _disconnect(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _try_range(self) -> bool:
        if not self._size:
            return False
        with self._open(block_size=1) as file:
            try:
                file.seek(self._size - 1)
                return len(file.read(1)) == 1
            except ValueError:  # The server sent the whole file.
                return False
