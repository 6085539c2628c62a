"""Files in a store, read through a cache on a local disk."""

import asyncio
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from guideloom._core import Ints
from guideloom._io._versions import checksum_in
from guideloom._io.remote._cache import ChunkCache
from guideloom._io.remote._connections import all_of
from guideloom._io.remote._remote_files import RemoteFiles
from guideloom._io.remote._store import RemotePath

_CHUNK = 2**20  # What the cache holds in one file.


class CachedFiles(RemoteFiles):
    """Asks for each file's version once, and then reads whole chunks through the cache."""

    def __init__(
        self, path: Callable[[int], str], sizes: Ints, remote: Callable[[int], RemotePath], disk: ChunkCache
    ) -> None:
        super().__init__(path, sizes, remote)
        self._cache = disk
        self._identities: dict[int, str | None] = {}

    async def _identify(self, file: int) -> None:
        """Work out the text that names this version of a file in the cache. A file that has none is not cached."""
        version = (await self._info(file)).settled_version
        path = self.path(file)
        checksum = checksum_in(path)
        # The version counts for GuideLoom's own files too: a damaged one is mended by uploading it again.
        identity = f"{checksum or path} {self.sizes[file]} {version}"
        if self._is_checked(file):  # Chunks that came in unchecked must never pass for checked ones.
            identity += " checked"
        self._identities[file] = identity if checksum or version else None
        if self._identities[file] is None:
            warnings.warn(f"{path} is not cached, since its store would not show a change to it.", stacklevel=1)

    async def _read_all(self, ranges: list[tuple[int, int, int]]) -> list[bytes]:
        await all_of(map(self._identify, {file for file, _, _ in ranges}.difference(self._identities)))
        parts = [self._parts(*item) for item in ranges]
        flat = [part for of_one_range in parts for part in of_one_range]
        found = await asyncio.to_thread(lambda: [self._look_up(*part) for part in flat])
        missed = [part for part, data in zip(flat, found, strict=True) if data is None]
        filled = iter(await all_of(self._fill(*part) for part in missed))
        await self._check_again({file for file, _, _ in missed})
        pieces = (next(filled) if data is None else data for data in found)
        return [b"".join([next(pieces) for _ in of_one_range]) for of_one_range in parts]

    @staticmethod
    def _parts(file: int, start: int, size: int) -> list[tuple[int, int, int]]:
        """Cut a range at the edges of chunks."""
        edges = [start, *range(start - start % _CHUNK + _CHUNK, start + size, _CHUNK), start + size]
        return [(file, first, last - first) for first, last in pairwise(edges)]

    def _look_up(self, file: int, start: int, size: int) -> bytes | None:
        identity = self._identities[file]
        return self._cache.get(self._cache.key(identity, start // _CHUNK), start % _CHUNK, size) if identity else None

    async def _fill(self, file: int, start: int, size: int) -> bytes:
        """Download a part that the cache lacks: with its whole chunk if the cache has room, and otherwise alone."""
        chunk, offset = divmod(start, _CHUNK)
        async with self._remote(file).connection.chunks:
            identity = self._identities[file]
            # It may have come while this read was waiting.
            data = await asyncio.to_thread(self._look_up, file, start, size) if self._cache.has_room else None
            if data is None and identity and self._cache.has_room:
                whole = await self._shared.once((file, chunk), partial(self._download_chunk, file, chunk, identity))
                data = whole[offset : offset + size]
        if data is None:
            data, _ = await self._download(file, start, size)
        return data

    async def _download_chunk(self, file: int, chunk: int, identity: str) -> bytes:
        """Download a chunk, and keep it unless the file has changed since it was identified."""
        data, info = await self._download(file, chunk * _CHUNK, min(_CHUNK, int(self.sizes[file]) - chunk * _CHUNK))
        version = self._infos[file].settled_version
        if version is None or version == (info.version or (await self._request_info(file)).version):
            await asyncio.to_thread(self._cache.put, self._cache.key(identity, chunk), data)
        return data
