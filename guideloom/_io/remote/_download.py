"""A file on a web server, read as a blocking stream. Unlike a shard, it need not have a known size or ranges.

fsspec's HTTP file is not used: it takes a gzip reply that broke off for the whole file, and never resumes a download.
"""

import asyncio
import io
import os
from collections.abc import Awaitable, Callable
from typing import Any, cast

from guideloom._io._url import Url
from guideloom._io.remote._connections import T
from guideloom._io.remote._diagnosis import WrongReplyError
from guideloom._io.remote._drivers import FileInfo, receive
from guideloom._io.remote._store import RemoteStore
from guideloom._io.remote._web import WebDriver, info_from, is_compressed
from guideloom.errors import ReadError

_BLOCK = 8 * 2**20  # What one request for a range asks for.
_STEP = 2**18  # What is taken at a time from a reply that holds the whole file.


class WebFile:
    """A small, picklable description of a file. The constructor asks the server, and may raise `FileNotFoundError`."""

    def __init__(self, address: str, url: Url) -> None:
        self._address, self.url = address, url  # The address is exactly as given: a final slash can matter.
        self.info, is_index = self.request(WebDriver.describe)
        if is_index:
            raise ReadError(f"{url.path} is a folder's page on a web server. Give the URL of each file.")

    def request(self, attempt: Callable[[WebDriver, str], Awaitable[T]]) -> T:
        """Make a request, with the same connections and retries as any other request, and wait for it."""
        remote = RemoteStore(self.url).remote(self.url.path)
        failure = f"{self.url.path} cannot be read"
        return remote.run("read", lambda driver, _: attempt(cast(WebDriver, driver), self._address), failure)

    def has_ranges(self) -> bool:
        size = self.info.size
        return self.request(lambda driver, name: driver.has_ranges(name, size)) if size else False

    def open(self, *, in_ranges: bool) -> io.RawIOBase:
        """Open the file. Not every server answers range requests, so without `in_ranges` one request reads it all."""
        return _Download(self, in_ranges=in_ranges and self.info.size is not None)


class _WholeFileReply:
    """A reply with the whole file, of which `position` bytes have been taken."""

    def __init__(self, driver: WebDriver, response: Any) -> None:
        self._driver, self._response = driver, response
        self._loop = asyncio.get_running_loop()
        self._owner = os.getpid()
        self.position = 0

    async def take(self) -> bytes:
        if self._response.content.at_eof() and not self._response.content.exception():
            return b""  # aiohttp logs a stack trace if it is asked for more too often.
        data = await receive(self._response.content, _STEP, self._driver.timeout)
        self.position += len(data)
        return data

    def close(self) -> None:
        if self._owner == os.getpid():
            self._loop.call_soon_threadsafe(self._response.close)


class _Download(io.RawIOBase):
    """An open file whose reads go on, after a transient error, at the byte that they had reached."""

    def __init__(self, file: WebFile, *, in_ranges: bool) -> None:
        self._file = file
        self._size = file.info.size
        self._in_ranges = in_ranges
        self._position = self._buffer_start = 0
        self._buffer = b""
        self._reply: _WholeFileReply | None = None
        self._is_gzip = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position - self._buffer_start < len(self._buffer):
            if self._in_ranges and self._position >= (self._size or 0):
                return 0
            self._buffer = self._file.request(self._fetch)
            self._buffer_start = self._position
        offset = self._position - self._buffer_start
        data = memoryview(self._buffer)[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = (0, self._position, self._size)[whence]
        if start is None:
            raise ReadError(f"The server does not tell the size of {self._file.url.path}. Download it first.")
        self._position = start + offset
        return self._position

    def close(self) -> None:
        self._disconnect()
        super().close()

    async def _fetch(self, driver: WebDriver, name: str) -> bytes:
        """Return some bytes from the position on, or none at the end of the file."""
        left = (self._size or 0) - self._position
        if self._position and left > 0 and self._reply is None and not self._in_ranges:
            self._in_ranges = await driver.has_ranges(name, self._size or 0)
        if self._in_ranges:
            data, _ = await driver.exact_range(name, self._position, min(left, _BLOCK), self._check)
            return data
        try:
            data = await self._from_whole_file(driver, name)
            if not data and left > 0:
                raise WrongReplyError(f"the reply ended after {self._position:,} of {self._size:,} bytes")
        except BaseException:
            self._disconnect()
            raise
        return data

    async def _from_whole_file(self, driver: WebDriver, name: str) -> bytes:
        """Return the next bytes from a reply that holds the whole file. After an error, request the file again."""
        if self._reply is None or self._reply.position > self._position:
            self._disconnect()
            response = await self._get(driver, name)
            self._reply = _WholeFileReply(driver, response)
            if not is_compressed(response):  # Servers give a compressed reply an ETag of its own.
                self._check(info_from(response.headers, None))
        reply = self._reply
        while (data := await reply.take()) and reply.position <= self._position:
            pass  # These were read before the error.
        if reply.position < self._position:
            raise WrongReplyError("the reply was shorter than the one before")
        return data[len(data) - (reply.position - self._position) :]

    async def _get(self, driver: WebDriver, name: str) -> Any:
        """Request the whole file.

        Without a size, only gzip's own ending shows that a reply is whole, and aiohttp does not check that ending. So
        the gzip is left on, for `open_text` to take off.
        """
        if self._size is not None:
            return await driver.send("GET", name, {})
        response = await driver.send("GET", name, {"Accept-Encoding": "gzip"}, auto_decompress=False)
        is_gzip = response.headers.get("Content-Encoding", "").lower() == "gzip"
        if self._position and is_gzip != self._is_gzip:
            response.close()
            raise WrongReplyError("the reply was not compressed as the one before was")
        self._is_gzip = is_gzip
        if is_compressed(response) and not is_gzip:
            response.close()
            return await driver.send("GET", name, {})
        return response

    def _check(self, info: FileInfo) -> None:
        """Raise if a reply comes from another version of the file."""
        known = self._file.info
        has_new_version = known.settled_version and info.version and info.version != known.version
        if has_new_version or info.size not in (None, known.size):
            raise ReadError(f"{self._file.url.path} was replaced while it was being read. Run this again.")

    def _disconnect(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None:
            reply.close()
