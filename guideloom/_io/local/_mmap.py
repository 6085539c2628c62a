"""The default local backend: files are mapped, so a range is a view, and the kernels read batches in place."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._core.kernels import BLOCK, Memory, Pieces, check
from guideloom._io._buffers import Buffers, JoinedBuffers
from guideloom._io._checksums import UNCHECKED, CheckedFiles, Checksums, SelfCheckingFiles, mismatch
from guideloom._io._files import EMPTY, Files, Ranges, Wait
from guideloom._io.local._hints import ScanDetector, is_cold, wait_for_hints, will_need, will_need_once
from guideloom._io.local._libc import MappedFile, mapping_budget
from guideloom._io.local._local_files import LocalBackend, LocalFiles
from guideloom._io.local._positional import PreadFiles

# These stand in the place of a file's address.
_REFUSED = -1  # It cannot be mapped.
_UNOPENED = 0
_EMPTY_FILE = 1  # It has nothing to map.

_Places: TypeAlias = tuple[list[NDArray[Any]], list[int], list[int]]


class _Maps:
    """What a reader has mapped, by file. A file's address is set last, so a thread that sees it sees the rest too."""

    def __init__(self, count: int) -> None:
        self.addresses = np.full(count, _UNOPENED, np.int64)
        self.memories = np.empty(count, object)
        self.mappings: dict[int, MappedFile] = {}
        self.arrays: dict[np.dtype[Any], dict[int, NDArray[Any]]] = {}


class _MappedBuffers(Buffers):
    """Ranges of mapped files. Views of them cost no memory, so they are not copies."""

    check_unchanged: Callable[[], None] | None = None  # Raises if another tool has changed the files.

    def __init__(self, maps: _Maps, request: Ranges, is_checked: bool) -> None:
        super().__init__(Pieces(maps.memories[request.ids], request.starts, request.each_size()))
        self._maps, self._ids, self._is_checked = maps, request.ids, is_checked
        self._places: dict[np.dtype[Any], _Places | None] = {}

    def stable(self) -> Buffers:
        return JoinedBuffers(self.joined(), self.pieces.sizes) if self.check_unchanged else self

    def joined(self, dtype: Any = np.uint8, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        copied = super().joined(dtype, start, stop)
        if self.check_unchanged:
            self.check_unchanged()
        return copied

    def views(self, start: int = 0, stop: int | None = None) -> list[memoryview]:
        pieces = self.pieces.at(slice(start, stop))
        check(pieces)
        return pieces.views()

    def arrays(self, dtype: np.dtype[Any], start: int, stop: int) -> list[NDArray[Any]]:
        """Slice arrays of whole files: memoryviews are slower to turn into arrays, and burden the collector."""
        if dtype not in self._places:
            self._places[dtype] = self._find(dtype)
        if (found := self._places[dtype]) is None:
            return super().arrays(dtype, start, stop)
        wanted = slice(start, stop)
        if self._is_checked:
            check(self.pieces.at(wanted))
        arrays, firsts, lasts = found
        places = zip(arrays[wanted], firsts[wanted], lasts[wanted], strict=True)
        return [array[first:last] for array, first, last in places]

    def _find(self, dtype: np.dtype[Any]) -> _Places | None:
        """Return each range's file as an array, and the range's bounds in that array. None if a range is unaligned."""
        size = dtype.itemsize
        arrays = self._maps.arrays.setdefault(dtype, {})
        ids = self._ids.tolist()
        _, starts, sizes = self.pieces
        if (starts % size).any():
            return None
        for file in set(ids).difference(arrays):
            data = self._maps.memories[file].data
            arrays[file] = np.frombuffer(data, dtype, len(data) // size)
        return [arrays[file] for file in ids], (starts // size).tolist(), ((starts + sizes) // size).tolist()


class _MappedFiles(LocalFiles, SelfCheckingFiles):
    """Files that are mapped at their first read.

    A request falls back on `pread` if one of its files cannot be mapped, or would pass the limits on mappings.
    """

    is_mapped = True

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._maps = _Maps(len(sizes))
        self._scans = ScanDetector()
        self._unmapped: Files = PreadFiles(path, sizes)
        self._checksums: Checksums | None = None

    def start_checking(self, checksums: Checksums) -> Files:
        """Map each file together with its checksums, so that the kernels check each block as they use it."""
        if not isinstance(checksums.files, _MappedFiles):
            return CheckedFiles(self, checksums)
        self._checksums = checksums
        self._unmapped = CheckedFiles(self._unmapped, checksums)
        return self

    def close(self) -> None:
        super().close()
        self._unmapped.close()
        wait_for_hints()
        self._maps = _Maps(len(self.sizes))

    def _mapped(self, file: int) -> memoryview | None:
        """Return a whole file, if it can be mapped."""
        maps = self._maps
        if maps.addresses[file] == _UNOPENED:
            self._map(maps, file)
        return None if maps.addresses[file] == _REFUSED else maps.memories[file].data

    def _map(self, maps: _Maps, file: int) -> None:
        descriptor = self._open(file)
        size = int(self.sizes[file])
        if not size:
            maps.memories[file], maps.addresses[file] = Memory(EMPTY), _EMPTY_FILE
            return
        try:
            # If two threads map the file at once, both use the first mapping.
            mapping = maps.mappings.setdefault(file, MappedFile(descriptor.number, size))
        except OSError:
            maps.addresses[file] = _REFUSED
            return
        if (memory := self._with_checksums(file, np.asarray(mapping).data)) is None:
            maps.addresses[file] = _REFUSED
        else:
            maps.memories[file], maps.addresses[file] = memory, mapping.address

    def _with_checksums(self, file: int, data: memoryview) -> Memory | None:
        """Pair a mapped file with its checksums, if it has any. Return None if the checksums cannot be mapped."""
        if self._checksums is None or self._checksums.starts[file] == UNCHECKED:
            return Memory(data)
        files, start = self._checksums.files, int(self._checksums.starts[file])
        assert isinstance(files, _MappedFiles)
        if (whole := files._mapped(file)) is None:
            return None
        checksums = whole[start : start + 4 * -(-len(data) // BLOCK)]
        return Memory(data, checksums, partial(mismatch, self.path(file), files.path(file)))

    def _start(self, request: Ranges) -> Wait:
        maps, ids = self._maps, request.ids
        if not len(ids):
            return partial(Buffers.of, [])
        if maps.addresses[ids].min() <= _UNOPENED:
            for file in set(ids[maps.addresses[ids] == _UNOPENED].tolist()):
                self._map(maps, file)
            if maps.addresses[ids].min() == _REFUSED:
                return self._unmapped.start(request)
        if is_cold(request):
            self._hint(maps, request)
        return partial(_MappedBuffers, maps, request, self._checksums is not None)

    def _hint(self, maps: _Maps, request: Ranges) -> None:
        """Tell the kernel about the ranges that will be read, and about their checksums."""
        ids, starts, sizes = request.ids, request.starts, request.each_size()
        if self._checksums is not None:
            checkable = self._checksums.starts[ids] != UNCHECKED
            stored = self._checksums.of(ids[checkable], starts[checkable], sizes[checkable])
            assert isinstance(stored.files, _MappedFiles)
            will_need_once(stored.files._maps.addresses[stored.ids] + stored.starts, stored.each_size())
        scan = self._scans.is_scan(request)
        for file in maps.mappings.keys() & set(ids.tolist()):
            maps.mappings[file].expect(scan=scan)
        if not scan:
            will_need(maps.addresses[ids] + starts, sizes)

    def _guarded(self, reply: Buffers, check_unchanged: Callable[[], None]) -> Buffers:
        """Check after a copy, and before it too: copying from a map of a shortened file is a bus error."""
        if isinstance(reply, _MappedBuffers):
            reply.check_unchanged = check_unchanged
        return super()._guarded(reply, check_unchanged)

    def read_now(self, request: Ranges) -> Buffers:
        """Read, and touch every page, so that the page faults happen in this thread and not in the event loop's."""
        reply = super().read_now(request)
        if isinstance(request.sizes, int):
            return JoinedBuffers(reply.joined(), reply.pieces.sizes)
        for view in reply.views():
            view[::4096].tobytes()
        return reply


class MmapIO(LocalBackend):
    """Maps files into memory, up to 64 GiB for a process. A read within one mapped shard is a view, with no copy."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this is a 64-bit POSIX system."""
        return os.name == "posix" and sys.maxsize > 2**32

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        return _MappedFiles(path, sizes) if sizes.sum() <= mapping_budget() else PreadFiles(path, sizes)
