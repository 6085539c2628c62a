"""Local files, read with system calls, and with few descriptors however many files there are."""

import errno
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom._core.kernels import read_ranges
from guideloom._io._buffers import Buffers, JoinedBuffers
from guideloom._io._coalescing import runs_of
from guideloom._io._files import EMPTY, Files, Ranges, Wait, each_range
from guideloom._io.local._hints import ScanDetector, in_parts, is_cold, wait_for_hints, will_read
from guideloom._io.local._local_files import Descriptor, LocalBackend, LocalFiles, descriptor_budget

_FEW = 16  # Up to this many ranges cost least when they are read one by one.

# One cache for the process, since a mix can hold hundreds of readers. Its single operations are atomic, so there is
# no lock that a fork could leave held. An OrderedDict's operations are not atomic when they close a descriptor.
_descriptors: dict[tuple[object, int], Descriptor] = {}


class PreadFiles(LocalFiles):
    """Files that are read with `pread`, through the process's cache of descriptors."""

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._owner = object()
        self._scans = ScanDetector()
        self._most_descriptors = descriptor_budget()

    def close(self) -> None:
        super().close()
        wait_for_hints()
        for key in list(_descriptors):
            if key[0] is self._owner:
                _descriptors.pop(key, None)

    def _descriptor(self, file: int) -> Descriptor:
        descriptor = _descriptors.get((self._owner, file))
        if descriptor is None:
            descriptor = _descriptors[self._owner, file] = self._open(file)
            if len(_descriptors) > self._most_descriptors:  # Close the oldest eighth, so that listing them is rare.
                for key in list(_descriptors)[: self._most_descriptors // 8 - self._most_descriptors]:
                    _descriptors.pop(key, None)
        return descriptor

    def _start(self, request: Ranges) -> Wait:
        count = len(request.ids)
        if count > 1 and hasattr(os, "posix_fadvise") and is_cold(request) and not self._scans.is_scan(request):
            numbers, starts, sizes = in_parts(request.starts, request.each_size())
            for ranges, held in self._with_descriptors(request.ids[numbers], starts, sizes):
                will_read(ranges, held)
                del held  # Before the next group is opened.
        return partial(self._read, request)

    def _read(self, request: Ranges) -> Buffers:
        if len(request.ids) <= _FEW:
            return Buffers.of([self._pread(*item) for item in each_range(request)])
        runs, owners = runs_of(request)
        data = self._read_joined(runs.ids, runs.starts, runs.each_size())
        if len(data) == request.each_size().sum():
            return JoinedBuffers(data, request.each_size())
        return JoinedBuffers(data, runs.each_size()).parts(owners, request.starts - runs.starts[owners], request.sizes)

    def _with_descriptors(self, ids: Ints, starts: Ints, sizes: Ints) -> Iterator[tuple[Ints, list[Descriptor]]]:
        """Yield the ranges in groups that fit the budget of descriptors.

        A group is its rows of (descriptor, start, size), and the objects that keep those descriptors open.
        """
        # All threads together may hold a few times the budget, beyond what the cache does.
        most = max(1, min(self._most_descriptors, 4 * self._most_descriptors // threading.active_count()))
        step = len(ids) if len(set(ids.tolist())) <= most else most
        for first in range(0, len(ids), max(1, step)):
            group = slice(first, first + step)
            files, places = np.unique(ids[group], return_inverse=True)
            held = list(map(self._descriptor, files.tolist()))
            numbers = np.array([descriptor.number for descriptor in held])[places]
            yield np.stack([numbers, starts[group], sizes[group]], axis=1), held
            del held

    def _read_joined(self, ids: Ints, starts: Ints, sizes: Ints) -> NDArray[np.uint8]:
        """Read ranges end to end into one array."""
        edges = running_total(sizes)
        done = 0
        data = np.empty(edges[-1], np.uint8)
        for ranges, _held in self._with_descriptors(ids, starts, sizes):
            first, last = done, done + len(ranges)
            while (done := done + read_ranges(ranges[done - first :], data.data[edges[done] :])) < last:
                # The slow way goes on after a short read, and otherwise says what is wrong.
                data[edges[done] : edges[done + 1]] = self._pread(int(ids[done]), int(starts[done]), int(sizes[done]))
                done += 1
            del _held  # Before the next group is opened.
        return data

    def _pread(self, file: int, start: int, size: int, *, may_reopen: bool = True) -> memoryview:
        if not size:
            return EMPTY
        descriptor = self._descriptor(file)
        try:
            data = os.pread(descriptor.number, size, start)
            while len(data) < size:  # One call gives 2 GiB at most.
                more = os.pread(descriptor.number, size - len(data), start + len(data))
                if not more:
                    raise self._cut_short(file)
                data += more
            return memoryview(data)
        except OSError as error:
            if error.errno != errno.ESTALE or not may_reopen:
                raise self._failure(file, error) from None
        _descriptors.pop((self._owner, file), None)  # On NFS, another machine may have put an equal file in its place.
        return self._pread(file, start, size, may_reopen=False)


class _SeekFiles(LocalFiles):
    """Opens files anew for each request: a shared file position is safe under neither threads nor fork."""

    def _start(self, request: Ranges) -> Wait:
        return partial(self._read, request)

    def _read(self, request: Ranges) -> Buffers:
        views = [EMPTY] * len(request.ids)
        by_file = defaultdict(list)
        for place, (file, start, size) in enumerate(each_range(request)):
            by_file[file].append((start, size, place))
        for file, ranges in by_file.items():
            try:
                with open(self.path(file), "rb", buffering=0) as stream:
                    self._check_opened(file, stream.fileno())
                    for start, size, place in sorted(ranges):
                        stream.seek(start)
                        data = stream.read(size)
                        while len(data) < size:  # One call gives 2 GiB at most.
                            if not (more := stream.read(size - len(data))):
                                raise self._cut_short(file)
                            data += more
                        views[place] = memoryview(data)
            except OSError as error:
                raise self._failure(file, error) from None
        return Buffers.of(views)


class PosixPreadIO(LocalBackend):
    """Reads with `pread`. Choose it where mapping is slow, or where files may be cut while they are being read."""

    @classmethod
    def is_supported(cls) -> bool:
        """Say whether this system has `pread`."""
        return hasattr(os, "pread")

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        return PreadFiles(path, sizes)


class SeekIO(LocalBackend):
    """Reads with `seek` and `read`, which work everywhere, and keeps no file open."""

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        return _SeekFiles(path, sizes)
