"""The default local backend: files are mapped, so a range is a view and a batch is one gather."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._util import Ints
from guideloom.io._buffers import Blocks, Buffers
from guideloom.io._files import EMPTY, Files, as_reply
from guideloom.io._hints import is_cold, wait_for_hints, will_need
from guideloom.io._memory import Mapping
from guideloom.io._plan import Ranges, Wait
from guideloom.io._positional import LocalBackend, PreadFiles

_UNOPENED, _REFUSED = 0, -1
_EMPTY_FILE = 1  # Stands in for the address of a file that has nothing to map.

_Places: TypeAlias = tuple[dict[int, NDArray[Any]], list[int], list[int]]


class _Maps:
    """What a reader has mapped. Entries are set once, so whoever holds this object may use its addresses."""

    def __init__(self, count: int) -> None:
        self.addresses = np.full(count, _UNOPENED, np.int64)
        self.mappings: dict[int, Mapping] = {}
        self.views: dict[int, memoryview] = {}
        self.arrays: dict[np.dtype[Any], dict[int, NDArray[Any]]] = {}

    def add(self, file: int, mapping: Mapping) -> None:
        mapping = self.mappings.setdefault(file, mapping)  # Of two threads, the first one counts.
        self.views[file] = np.asarray(mapping).data
        self.addresses[file] = mapping.address


class _MappedBuffers(Buffers):
    """Ranges of mapped files. Their views are made only as they are asked for, a step's few at a time."""

    def __init__(self, maps: _Maps, request: Ranges) -> None:
        self._maps, self._starts = maps, request.starts
        self._ids, self._ends = request.ids.tolist(), request.starts + request.sizes
        self._places: dict[np.dtype[Any], _Places | None] = {}

    def views(self, start: int = 0, stop: int | None = None) -> list[memoryview]:
        views, own = self._maps.views, slice(start, stop)
        places = zip(self._ids[own], self._starts[own].tolist(), self._ends[own].tolist(), strict=True)
        return [views[file][first:last] for file, first, last in places]

    def arrays(self, dtype: np.dtype[Any], start: int, stop: int) -> list[NDArray[Any]]:
        """Slice arrays of whole files: memoryviews are slower to turn into arrays, and burden the collector."""
        if dtype not in self._places:
            self._places[dtype] = self._find(dtype)
        if (found := self._places[dtype]) is None:
            return super().arrays(dtype, start, stop)
        arrays, firsts, lasts = found
        places = zip(self._ids[start:stop], firsts[start:stop], lasts[start:stop], strict=True)
        return [arrays[file][first:last] for file, first, last in places]

    def _find(self, dtype: np.dtype[Any]) -> _Places | None:
        """Return each file as an array, and where the ranges begin and end in those, if they are aligned."""
        size, views, arrays = dtype.itemsize, self._maps.views, self._maps.arrays.setdefault(dtype, {})
        if (self._starts % size).any():
            return None
        for file in set(self._ids).difference(arrays):
            arrays[file] = np.frombuffer(views[file], dtype, len(views[file]) // size)
        return arrays, (self._starts // size).tolist(), (self._ends // size).tolist()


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

    def _start(self, request: Ranges) -> Wait:
        maps, (_, ids, starts, sizes) = self._maps, request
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
        if isinstance(sizes, int):
            return partial(Blocks, addresses, sizes, maps, cached=not cold)
        return partial(_MappedBuffers, maps, request)

    def _read_now(self, request: Ranges) -> Buffers:
        """Touch every page: page faults belong in this thread, not in the event loop's."""
        reply = super()._read_now(request)
        if isinstance(reply, Blocks):
            return Blocks.of(reply.stacked())
        for view in reply.views():
            view[::4096].tobytes()
        return reply


class MmapIO(LocalBackend):
    """Maps files into memory. A read within one shard is a view, with no copy."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this is a 64-bit POSIX system."""
        return os.name == "posix" and sys.maxsize > 2**32

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        return _MappedFiles(path, sizes)
