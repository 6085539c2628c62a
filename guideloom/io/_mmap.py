"""The default local backend: files are mapped, so a range is a view and a batch is one gather."""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints
from guideloom.io._files import EMPTY, Files, as_reply, each_range
from guideloom.io._hints import wait_for_hints, will_need
from guideloom.io._memory import Mapping, PendingRows, can_gather, gather
from guideloom.io._plan import Blocks, Ranges, Request
from guideloom.io._positional import LocalBackend, PreadFiles
from guideloom.io._readahead import is_cold

_UNOPENED, _REFUSED = 0, -1
_EMPTY_FILE = 1  # Stands in for the address of a file that has nothing to map.


class _PendingSlices:
    """Parts of arrays, made only as they are asked for: a step's few objects stay in the processor's cache."""

    def __init__(self, arrays: dict[int, NDArray[Any]], ids: list[int], starts: list[int], ends: list[int]) -> None:
        self._arrays, self._ids, self._starts, self._ends = arrays, ids, starts, ends

    def __getitem__(self, part: slice) -> list[NDArray[Any]]:
        arrays, places = self._arrays, zip(self._ids[part], self._starts[part], self._ends[part], strict=True)
        return [arrays[file][start:end] for file, start, end in places]


class _Maps:
    """What a reader has mapped. Entries are set once, so whoever holds this object may use its addresses."""

    def __init__(self, count: int) -> None:
        self.addresses = np.full(count, _UNOPENED, np.int64)
        self.mappings: dict[int, Mapping] = {}
        self.views: dict[int, memoryview] = {}
        self.arrays: dict[np.dtype[Any], dict[int, NDArray[Any]]] = {}
        self.highest = 0

    def add(self, file: int, mapping: Mapping) -> None:
        mapping = self.mappings.setdefault(file, mapping)  # Of two threads, the first one counts.
        self.views[file] = np.asarray(mapping).data
        self.highest = max(self.highest, mapping.address + mapping.size)
        self.addresses[file] = mapping.address

    def slices(self, request: Ranges, dtype: np.dtype[Any]) -> _PendingSlices:
        """Slice arrays of whole files: memoryviews are slower to turn into arrays, and burden the collector."""
        size, ids = dtype.itemsize, request.ids.tolist()
        arrays = self.arrays.setdefault(dtype, {})
        for file in set(ids).difference(arrays):
            arrays[file] = np.frombuffer(self.views[file], dtype, len(self.views[file]) // size)
        starts, ends = (request.starts // size).tolist(), ((request.starts + request.sizes) // size).tolist()
        return _PendingSlices(arrays, ids, starts, ends)


class _MappedFiles(PreadFiles):
    """Files that cannot be mapped, or that come past the limit on mappings, are served by `pread`."""

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._maps = _Maps(len(sizes))

    def close(self) -> None:
        super().close()
        wait_for_hints()
        self._maps = _Maps(len(self.sizes))

    def _map(self, maps: _Maps, file: int) -> None:
        descriptor = self._open(file)
        if not self.sizes[file]:
            maps.views[file], maps.addresses[file] = EMPTY, _EMPTY_FILE
            return
        try:
            maps.add(file, Mapping(descriptor.number, int(self.sizes[file])))
        except OSError:
            maps.addresses[file] = _REFUSED

    def _start(self, request: Request) -> Callable[[], Any]:
        maps, (_, ids, starts, sizes, _) = self._maps, request
        if not len(ids):
            return partial(as_reply, request, [])
        bases = maps.addresses[ids]
        if bases.min() <= _UNOPENED:
            for file in set(ids[bases == _UNOPENED].tolist()):
                self._map(maps, file)
            bases = maps.addresses[ids]
            if bases.min() == _REFUSED:
                return super()._start(request)
        addresses = bases + starts
        if cold := is_cold(len(ids)):
            scan = self._scans.is_scan(request)
            for file in maps.mappings.keys() & set(ids.tolist()):
                maps.mappings[file].expect(scan=scan)
            if not scan:
                will_need(addresses, sizes)
        return partial(self._copy_or_view, maps, request, addresses, cold)

    @staticmethod
    def _copy_or_view(maps: _Maps, request: Request, addresses: Ints, cold: bool) -> Any:
        dtype = request.dtype
        if isinstance(request, Blocks) and can_gather(maps.highest, request.sizes):
            if dtype is not None:
                return PendingRows(addresses, request.sizes, dtype, maps, cold=cold)
            return gather(addresses, request.sizes)
        if isinstance(request, Ranges) and dtype is not None and not (request.starts % dtype.itemsize).any():
            return maps.slices(request, dtype)
        views = maps.views
        return as_reply(request, [views[file][start : start + size] for file, start, size in each_range(request)])

    def _read_now(self, request: Request) -> Any:
        """Put nothing off: page faults belong in this thread, not in the event loop's."""
        reply = super()._read_now(request._replace(dtype=None))
        for view in reply if isinstance(request, Ranges) else ():
            view[::4096].tobytes()
        return reply


class MmapIO(LocalBackend):
    """Maps files into memory. A read within one shard is a view, with no copy."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this is a 64-bit POSIX system."""
        return os.name == "posix" and ctypes.sizeof(ctypes.c_void_p) == 8

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        return _MappedFiles(path, sizes)
