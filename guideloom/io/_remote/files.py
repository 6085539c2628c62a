"""Files in a store, open for reading.

The first version seen of a file is the one that later replies must have. Where replies give none, it is asked for after
a read. A file with another version is refused, unless it is one of ours and still has the checksum in its name.
"""

import asyncio
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import cache, partial
from itertools import pairwise
from typing import Any

import xxhash

from guideloom._util import Ints
from guideloom.io._buffers import Buffers
from guideloom.io._coalescing import CoalescedRead
from guideloom.io._files import Files, each_range
from guideloom.io._plan import Ranges
from guideloom.io._remote.cache import Cache
from guideloom.io._remote.connections import LoopFuture, T, all_of
from guideloom.io._remote.drivers import FileInfo
from guideloom.io._remote.store import Remote
from guideloom.io._versions import CheckBudget, checksum_in

_CHUNK = 2**20  # What the cache holds in one file.
_HASHED_AT_ONCE = 16 * 2**20
_MOST_VERSIONS = 8  # A server that gives this many for one content says nothing by them.


class _StartedRead:
    """A request under way. Its reply is put together by whoever waits for it, to keep the loop free."""

    def __init__(self, read: CoalescedRead, replies: LoopFuture[list[bytes]]) -> None:
        self._read, self.replies, self.done = read, replies, replies.future.done

    def __call__(self) -> Buffers:
        self._read.receive([memoryview(data) for data in self.replies()])
        return self._read.reply(0)


class RemoteFiles(Files):
    is_remote = True

    def __init__(self, path: Callable[[int], str], sizes: Ints, remote: Callable[[int], Remote]) -> None:
        super().__init__(path, sizes)
        self._remote = cache(remote)
        self._infos: dict[int, FileInfo] = {}
        self._verified: defaultdict[int, set[str | None]] = defaultdict(set)  # Versions with the right checksum.
        self._budget = CheckBudget()
        self._shared: dict[tuple[int, object], asyncio.Task[Any]] = {}

    def _start(self, request: Ranges) -> _StartedRead:
        read = CoalescedRead([request])
        return _StartedRead(read, LoopFuture(partial(self._read_all, list(each_range(read.request)))))

    async def read_async(self, request: Ranges) -> Buffers:
        self._check(request)
        started = self._start(request)
        await asyncio.wrap_future(started.replies.future)
        return started()

    async def _read_all(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        replies = await all_of(self._download(*item) for item in ranges)
        await self._check_again({file for file, _, _ in ranges})
        return [data for data, _ in replies]

    async def _download(self, file: int, start: int, size: int) -> tuple[bytes, FileInfo]:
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
        """After reads whose replies gave no version, ask for it: of our own files, as often as is cheap."""
        if not files or await self._remote(min(files)).describes_replies():
            return
        if checksum_in(self.path(min(files))) is None or self._budget.allows():
            with self._budget.spending():
                await all_of(map(self._ask, files))

    async def _info(self, file: int) -> FileInfo:
        if file not in self._infos:
            self._infos[file] = await self._once(file, partial(self._ask, file))
        return self._infos[file]

    async def _ask(self, file: int) -> FileInfo:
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
        if info.version is None or self._versions.get(file, info.version) == info.version:
            return True
        return info.version in self._verified[file] or len(self._verified[file]) >= _MOST_VERSIONS

    async def _verify(self, file: int) -> None:
        """Refuse a file that has a new version, unless it is one of ours and still has its checksum."""
        checksum = checksum_in(self.path(file))
        if checksum is None or checksum != await self._once((file, "checksum"), partial(self._checksum, file)):
            raise self._replaced(file)

    async def _checksum(self, file: int) -> str:
        digest, size, versions = xxhash.xxh3_64(), int(self.sizes[file]), set()
        for start in range(0, size, _HASHED_AT_ONCE):
            data, info = await self._range(file, start, min(_HASHED_AT_ONCE, size - start))
            digest.update(data)
            versions.add(info.version)
        if digest.hexdigest() == checksum_in(self.path(file)):
            self._verified[file] |= versions
        return digest.hexdigest()

    async def _once(self, name: object, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Let all who need the same thing at the same time share one request for it."""
        key = (os.getpid(), name)
        if key not in self._shared:
            self._shared[key] = asyncio.create_task(work())
            self._shared[key].add_done_callback(partial(self._forget, key))
        result: T = await asyncio.shield(self._shared[key])
        return result

    def _forget(self, key: tuple[int, object], task: asyncio.Task[Any]) -> None:
        del self._shared[key]
        if not task.cancelled():
            task.exception()  # If all who waited have gone, asyncio would log it.


class CachedFiles(RemoteFiles):
    """Asks for each file's version once, and then reads whole chunks through the cache."""

    def __init__(self, path: Callable[[int], str], sizes: Ints, remote: Callable[[int], Remote], disk: Cache) -> None:
        super().__init__(path, sizes, remote)
        self._cache = disk
        self._identities: dict[int, str | None] = {}

    async def _identify(self, file: int) -> None:
        info, path = await self._info(file), self.path(file)
        checksum, version = checksum_in(path), info.settled_version
        # The version counts for our own files too: a damaged one is mended by uploading it again.
        identity = f"{checksum or path} {self.sizes[file]} {version}"
        self._identities[file] = identity if checksum or version else None
        if self._identities[file] is None:
            warnings.warn(f"{path} is not cached, since its store would not show a change to it.", stacklevel=1)

    async def _read_all(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        await all_of(map(self._identify, {file for file, _, _ in ranges}.difference(self._identities)))
        parts = [self._parts(*item) for item in ranges]
        flat = [part for own in parts for part in own]
        found = await asyncio.to_thread(lambda: [self._look_up(*part) for part in flat])
        missed = [part for part, data in zip(flat, found, strict=True) if data is None]
        filled = iter(await all_of(self._fill(*part) for part in missed))
        await self._check_again({file for file, _, _ in missed})
        pieces = (next(filled) if data is None else data for data in found)
        return [b"".join([next(pieces) for _ in own]) for own in parts]

    @staticmethod
    def _parts(file: int, start: int, size: int) -> list[tuple[int, int, int]]:
        edges = [start, *range(start - start % _CHUNK + _CHUNK, start + size, _CHUNK), start + size]
        return [(file, first, last - first) for first, last in pairwise(edges)]

    def _look_up(self, file: int, start: int, size: int) -> bytes | None:
        identity = self._identities[file]
        return self._cache.get(self._cache.key(identity, start // _CHUNK), start % _CHUNK, size) if identity else None

    async def _fill(self, file: int, start: int, size: int) -> bytes:
        chunk, offset = divmod(start, _CHUNK)
        async with self._remote(file).connection.chunks:
            identity = self._identities[file]
            # It may have come while this read was waiting.
            data = await asyncio.to_thread(self._look_up, file, start, size) if self._cache.has_room else None
            if data is None and identity and self._cache.has_room:
                whole = await self._once((file, chunk), partial(self._download_chunk, file, chunk, identity))
                data = whole[offset : offset + size]
        if data is None:
            data, _ = await self._download(file, start, size)
        return data

    async def _download_chunk(self, file: int, chunk: int, identity: str) -> bytes:
        data, info = await self._download(file, chunk * _CHUNK, min(_CHUNK, int(self.sizes[file]) - chunk * _CHUNK))
        version = self._infos[file].settled_version
        if version is None or version == (info.version or (await self._ask(file)).version):
            await asyncio.to_thread(self._cache.put, self._cache.key(identity, chunk), data)
        return data
