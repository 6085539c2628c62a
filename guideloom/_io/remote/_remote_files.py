"""Files in a store, open for reading.

Every reply must have the first version that was seen of its file. Where replies give no version, it is requested after
a read. A file with another version is refused, unless it is a GuideLoom file and still has the checksum in its name.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import cache, partial
from typing import Any

import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._core.kernels import BLOCK, block_checksums
from guideloom._io._buffers import Buffers
from guideloom._io._checksums import TRIES, UNCHECKED, Checksums, SelfCheckingFiles, mismatch
from guideloom._io._coalescing import CoalescedRead
from guideloom._io._files import Files, Ranges, each_range
from guideloom._io._versions import CheckBudget, checksum_in
from guideloom._io.remote._checksum_pages import ChecksumPages
from guideloom._io.remote._connections import LoopFuture, SharedWork, all_of
from guideloom._io.remote._drivers import FileInfo
from guideloom._io.remote._store import RemotePath

_HASHED_AT_ONCE = 16 * 2**20
_MOST_VERSIONS = 8  # A server that gives this many for one content says nothing by them.


class _StartedRead:
    """A request under way. Its reply is put together by whoever waits for it, to keep the loop free."""

    def __init__(self, read: CoalescedRead, replies: LoopFuture[list[bytes]]) -> None:
        self._read = read
        self.replies = replies
        self.done = replies.future.done

    def __call__(self) -> Buffers:
        self._read.receive(Buffers.of([memoryview(data) for data in self.replies()]))
        return self._read.reply(0)


class RemoteFiles(SelfCheckingFiles):
    """Reads on the process's loop. Nearby ranges become one request."""

    is_remote = True

    def __init__(self, path: Callable[[int], str], sizes: Ints, remote: Callable[[int], RemotePath]) -> None:
        super().__init__(path, sizes)
        self._remote = cache(remote)
        self._infos: dict[int, FileInfo] = {}
        self._verified: defaultdict[int, set[str | None]] = defaultdict(set)  # Versions with the right checksum.
        self._budget = CheckBudget()
        self._shared = SharedWork()
        self._checksums: Checksums | None = None
        self._pages = ChecksumPages(sizes)  # Used if these are the files of checksums.

    def start_checking(self, checksums: Checksums) -> Files:
        """Check each reply as it arrives, so that a bad reply is fetched again before anything keeps it."""
        self._checksums = checksums
        return self

    def close(self) -> None:
        super().close()
        self._pages = ChecksumPages(self.sizes)

    def _start(self, request: Ranges) -> _StartedRead:
        read = CoalescedRead([request])
        return _StartedRead(read, LoopFuture(partial(self._read_all, list(each_range(read.request)))))

    async def read_async(self, request: Ranges) -> Buffers:
        self._check_request(request)
        started = self._start(request)
        await asyncio.wrap_future(started.replies.future)
        return started()

    async def _read_all(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        replies = await all_of(self._download(*item) for item in ranges)
        await self._check_again({file for file, _, _ in ranges})
        return [data for data, _ in replies]

    def _is_checked(self, file: int) -> bool:
        return self._checksums is not None and self._checksums.starts[file] != UNCHECKED

    async def _download(self, file: int, start: int, size: int) -> tuple[bytes, FileInfo]:
        """Download a range. If its file has checksums, download whole blocks, and try again while they do not match."""
        if not self._is_checked(file):
            return await self._download_unchecked(file, start, size)
        assert self._checksums is not None and isinstance(self._checksums.files, RemoteFiles)
        checksums = self._checksums.files
        first = start // BLOCK
        blocks = -(-(start + size) // BLOCK) - first
        cover = file, first * BLOCK, min(blocks * BLOCK, int(self.sizes[file]) - first * BLOCK)
        stored = file, int(self._checksums.starts[file]) + 4 * first, 4 * blocks
        for attempt in range(TRIES):
            expected = b"" if attempt else checksums._pages.held(*stored)
            if not expected:  # Side by side, since one after the other would double the wait.
                works: list[Coroutine[Any, Any, Any]] = [
                    self._download_unchecked(*cover),
                    checksums._read_pages(*stored, attempt > 0),
                ]
                (data, info), expected = await all_of(works)
            else:
                data, info = await self._download_unchecked(*cover)
            found = block_checksums(data)
            if found == expected:
                return data[start % BLOCK : start % BLOCK + size], info
        await self._check_again({file})
        block = first + (np.frombuffer(found, "<u4") != np.frombuffer(expected, "<u4")).argmax()
        raise mismatch(self.path(file), checksums.path(file), int(block) * BLOCK)

    async def _read_pages(self, file: int, start: int, size: int, anew: bool) -> bytes:
        """Read a range through the kept pages. These files must be the checksum files of other files."""

        async def download(file: int, start: int, size: int) -> bytes:
            return (await self._download_unchecked(file, start, size))[0]

        return await self._pages.read(download, file, start, size, anew=anew)

    async def _download_unchecked(self, file: int, start: int, size: int) -> tuple[bytes, FileInfo]:
        """Download a range from an accepted version of its file, without comparing block checksums."""
        if not await self._remote(file).describes_replies():
            await self._info(file)
        for _ in range(_MOST_VERSIONS + 1):
            data, info = await self._range(file, start, size)
            if self._is_known(file, info):
                return data, info
            await self._verify(file)
        raise self._replaced(file)

    async def _range(self, file: int, start: int, size: int) -> tuple[bytes, FileInfo]:
        try:
            return await self._remote(file).range(start, size, partial(self._check_info, file))
        except FileNotFoundError:
            raise self._missing(file) from None

    async def _check_again(self, files: set[int]) -> None:
        """After reads whose replies gave no version, request it. For GuideLoom's own files, do so within the budget."""
        if not files or await self._remote(min(files)).describes_replies():
            return
        if checksum_in(self.path(min(files))) is None or self._budget.allows():
            with self._budget.spending():
                await all_of(map(self._request_info, files))

    async def _info(self, file: int) -> FileInfo:
        """Return a file's size and version, which are requested only once."""
        if file not in self._infos:
            self._infos[file] = await self._shared.once(file, partial(self._request_info, file))
        return self._infos[file]

    async def _request_info(self, file: int) -> FileInfo:
        """Request a file's size and version, and raise if the file has changed."""
        try:
            info = await self._remote(file).info()
        except FileNotFoundError:
            raise self._missing(file) from None
        self._check_info(file, info)
        if not self._is_known(file, info):
            await self._verify(file)
            self._verified[file].add(info.version)
        return info

    def _check_info(self, file: int, info: FileInfo) -> None:
        if info.size is not None:
            self._check_size(file, info.size)
        if info.settled_version:
            self._versions.setdefault(file, info.version)

    def _is_known(self, file: int, info: FileInfo) -> bool:
        """Say whether a reply's version is the file's first, or has been verified."""
        if info.version is None or self._versions.get(file, info.version) == info.version:
            return True
        return info.version in self._verified[file] or len(self._verified[file]) >= _MOST_VERSIONS

    async def _verify(self, file: int) -> None:
        """Refuse a file that has a new version, unless it is a GuideLoom file and still has its checksum."""
        checksum = checksum_in(self.path(file))
        if checksum is None or checksum != await self._shared.once((file, "checksum"), partial(self._checksum, file)):
            raise self._replaced(file)

    async def _checksum(self, file: int) -> str:
        """Hash a whole file. If the hash is right, accept the versions that the replies had."""
        digest = xxhash.xxh3_64()
        size = int(self.sizes[file])
        versions = set()
        for start in range(0, size, _HASHED_AT_ONCE):
            data, info = await self._range(file, start, min(_HASHED_AT_ONCE, size - start))
            digest.update(data)
            versions.add(info.version)
        if digest.hexdigest() == checksum_in(self.path(file)):
            self._verified[file] |= versions
        return digest.hexdigest()
