"""Single requests to one fsspec filesystem, with no retries.

fsspec's `cat_file` drops a reply's headers. The drivers for HTTP and S3 look at them, which shows that a reply is the
range that was asked for, of the object that was expected, without another request.

A time-out asks for a least rate, since a limit on silence would let a server that drips bytes hold a reader for ever.
"""

import asyncio
import re
import warnings
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from guideloom._io._url import Url
from guideloom._io._versions import version_in
from guideloom._io.remote._diagnosis import WrongReplyError

_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]+)-[0-9]+/([0-9]+|\*)")
_LEAST_PROGRESS = 32 * 1024  # The bytes that must come in each period of `timeout` seconds.
_WHOLE = 16 * 2**20  # Files up to this size are taken whole from a server that ignores ranges.


class FileInfo(NamedTuple):
    """What a store has said about a file. Either value is None if the store did not say."""

    size: int | None = None
    version: str | None = None
    is_recent: bool = False  # Whether the version is a date so recent that another change could share it.

    @property
    def settled_version(self) -> str | None:
        """Return the version, if it is sure to change when the content does."""
        return None if self.is_recent else self.version


@asynccontextmanager
async def deadline(timeout: float, size: int = 0) -> AsyncIterator[asyncio.Timeout]:
    """Limit the time of a step that brings `size` bytes, and whose progress cannot be seen."""
    try:
        async with asyncio.timeout(timeout * (1 + size / _LEAST_PROGRESS)) as limit:
            yield limit
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(f"less than {_LEAST_PROGRESS // 1024} KiB came in {timeout:g} s") from None


async def receive(stream: Any, limit: int, timeout: float) -> bytes:
    """Read a reply's body to its end, or up to `limit` bytes."""
    if hasattr(stream, "is_eof") and stream.is_eof():  # A small body comes with its headers, and needs no timer.
        return bytes(await stream.read(limit))
    chunks: list[bytes] = []
    received = at_last_extension = 0
    async with deadline(timeout) as time_limit:
        while received < limit and (chunk := await stream.read(min(2**20, limit - received))):
            chunks.append(chunk)
            received += len(chunk)
            if received - at_last_extension >= _LEAST_PROGRESS:
                at_last_extension = received
                time_limit.reschedule(asyncio.get_running_loop().time() + timeout)
    return b"".join(chunks)


class FilesystemDriver:
    """Makes requests to any asynchronous fsspec filesystem, through fsspec's documented methods alone."""

    describes_replies = False  # Whether `range` also gives the object's size and version.

    def __init__(self, filesystem: Any, timeout: float) -> None:
        self.fs, self.timeout = filesystem, timeout

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call one of the filesystem's methods, for as long as it takes."""
        return await getattr(self.fs, f"_{method}")(*arguments, **options)

    async def _call_in_time(self, size: int, method: str, *arguments: Any, **options: Any) -> Any:
        """Call one of the filesystem's methods, with the time limit for a reply of `size` bytes."""
        async with deadline(self.timeout, size):
            return await self.call(method, *arguments, **options)

    def name(self, url: Url) -> str:
        """Return the name by which the filesystem knows a URL. The other methods take this name."""
        return str(self.fs._strip_protocol(url.target()))

    async def info(self, name: str) -> FileInfo:
        info = await self._call_in_time(0, "info", name)
        if info.get("type") == "directory":
            raise FileNotFoundError
        return FileInfo(info.get("size"), version_in(info))

    async def range(self, name: str, start: int, size: int) -> tuple[bytes, FileInfo]:
        """Read a range. The reply may have another length than `size`."""
        data = await self._call_in_time(size, "cat_file", name, start=start, end=start + size)
        if isinstance(data, Exception):  # As a filesystem that is built on `cat_ranges` may do.
            raise data
        return data, FileInfo()

    async def exact_range(
        self, name: str, start: int, size: int, check: Callable[[FileInfo], None]
    ) -> tuple[bytes, FileInfo]:
        """Read exactly `size` bytes. `check` first sees what the reply says of the object, and may raise."""
        data, info = await self.range(name, start, size)
        check(info)
        if len(data) != size:
            raise WrongReplyError(f"{len(data):,} bytes came for the {size:,} at byte {start:,}")
        return data, info

    async def whole(self, name: str, limit: int) -> bytes:
        """Read a file from its start, up to `limit` bytes."""
        size = min((await self.info(name)).size or 0, limit)
        return (await self.range(name, 0, size))[0] if size else b""

    async def names(self, name: str) -> list[str]:
        """List the names in a folder."""
        self.fs.invalidate_cache()
        paths = [str(path).strip("/") for path in await self.call("ls", name, detail=False)]
        return [path.rpartition("/")[2] for path in paths if path != name.strip("/")]


class BlockingDriver(FilesystemDriver):
    """Runs a synchronous filesystem on threads. Few filesystems are thread-safe, so each call has its own instance.

    A filesystem that wraps another may fetch a whole file to give a part of it, so it gets no time-out.
    """

    def __init__(self, make: Callable[[], Any], timeout: float, threads: int, *, is_wrapper: bool) -> None:
        super().__init__(make(), timeout)
        self._make = make
        self._is_wrapper = is_wrapper
        self._can_make_more = True
        self._pool = ThreadPoolExecutor(threads, "guideloom-fsspec")
        self._turns = asyncio.Semaphore(threads)
        self._idle: SimpleQueue[Any] = SimpleQueue()
        self._idle.put(self.fs)

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._call_here, method, arguments, options)

    async def _call_in_time(self, size: int, method: str, *arguments: Any, **options: Any) -> Any:
        limit: AbstractAsyncContextManager[Any] = nullcontext() if self._is_wrapper else deadline(self.timeout, size)
        async with self._turns, limit:  # The wait for a thread does not count.
            return await self.call(method, *arguments, **options)

    def _call_here(self, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        filesystem = self._borrow()
        try:
            if method == "ls":
                filesystem.invalidate_cache()
            reads_by_opening = type(filesystem).cat_file is AbstractFileSystem.cat_file
            if method == "cat_file" and reads_by_opening and not self._is_wrapper:
                options = {**options, "cache_type": "none"}  # An open file would read 5 MiB ahead.
            return getattr(filesystem, method)(*arguments, **options)
        finally:
            self._idle.put(filesystem)

    def _borrow(self) -> Any:
        """Take an idle instance of the filesystem, or make a new instance, or else wait for one."""
        with suppress(Empty):
            return self._idle.get_nowait()
        if self._can_make_more:
            try:
                return self._make()
            except Exception:  # The server may limit each client's connections.
                self._can_make_more = False
        return self._idle.get()


def byte_range(start: int, size: int) -> str:
    return f"bytes={start}-{start + size - 1}"


def total_size(content_range: str, start: int) -> int | None:
    """Take the object's size from a Content-Range header, which must begin at `start`."""
    match = _CONTENT_RANGE.fullmatch(content_range)
    if not match or int(match[1]) != start:
        raise WrongReplyError("the server sent another range than the one asked for")
    return None if match[2] == "*" else int(match[2])


async def range_of_whole(body: Any, total: int | None, start: int, size: int, timeout: float) -> bytes:
    """Cut a range out of a reply that holds the whole file, of `total` bytes. Refuse to download a large file."""
    if total is None or total > _WHOLE:
        raise NotImplementedError("the server ignores Range, and would send the whole file for every read")
    if total > _WHOLE // 16:
        warnings.warn(
            "The server ignores Range, so each read downloads a whole file. Copy the data to a disk, or to a server "
            "that answers range requests.",
            stacklevel=1,
        )
    return (await receive(body, total + 1, timeout))[start : start + size]
