"""Local files, read with system calls, and with few descriptors however many files there are."""

import errno
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import xxhash

from guideloom._util import Ints
from guideloom.errors import ReadError, ShardCorruptError
from guideloom.io._buffers import Blocks, Buffers
from guideloom.io._coalescing import coalesced
from guideloom.io._files import EMPTY, BuiltInBackend, Files, as_reply, each_range
from guideloom.io._hints import ScanDetector, is_cold
from guideloom.io._plan import Ranges, Wait
from guideloom.io._versions import CheckBudget, LocalVersion, VersionedPaths, checksum_in

_FEW = 16  # Up to this many calls cost less than looking for ranges to coalesce.


def descriptor_budget() -> int:
    """Return how many descriptors may be kept for one purpose, leaving most of the limit to the user."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 512 if limit < 0 else max(1, min(512, limit // 8))


class Descriptor:
    """Closes when its last user lets go, so that no thread can read from a number that was reused."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


# One cache for the process, since a mix can hold hundreds of readers. Single dict operations are atomic, so there is
# no lock that a fork could leave held.
_descriptors: dict[tuple[object, int], Descriptor] = {}


class _LocalFiles(Files):
    """Checks a file whenever it is opened. Other tools rewrite theirs in place, so those are checked at reads too."""

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._budget = CheckBudget() if isinstance(path, VersionedPaths) else None

    def start(self, request: Ranges) -> Wait:
        if self._budget is None:
            return super().start(request)
        return partial(self._checked_reply, super().start(request), request.ids, self._budget)

    def _checked_reply(self, wait: Wait, ids: Ints, budget: CheckBudget) -> Buffers:
        if not budget.allows():
            return wait()
        reply = wait()
        if isinstance(reply, Blocks):  # Copy now, or that would happen after the check.
            with budget.spending():  # And check first too: copying from a map of a file that was cut is a bus error.
                self._check_unchanged(ids)
            reply = Blocks.of(reply.stacked())
        with budget.spending():
            self._check_unchanged(ids)
        return reply

    def _check_unchanged(self, ids: Ints) -> None:
        for file in self._versions.keys() & np.bincount(ids).nonzero()[0].tolist():
            try:
                status = os.stat(self.path(file))
            except FileNotFoundError:  # What is open of a deleted file stays as it was.
                continue
            except OSError as error:
                raise self._failure(file, error) from None
            if status.st_size < self.sizes[file]:
                raise self._cut_short(file)
            if self._versions[file].differs(LocalVersion.of(status)):
                raise self._replaced(file)

    def _check_opened(self, file: int, descriptor: int) -> None:
        """Check a file that has just been opened. This may move the descriptor's position."""
        status = os.fstat(descriptor)
        self._check_size(file, status.st_size)
        version = LocalVersion.of(status)
        if self._versions.setdefault(file, version).differs(version):
            import hashlib  # It loads OpenSSL, which would slow down every program's start.

            checksum = checksum_in(self.path(file))
            with open(descriptor, "rb", buffering=0, closefd=False) as stream:
                if checksum is None or checksum != hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest():
                    raise self._replaced(file)
            self._versions[file] = version

    def _failure(self, file: int, error: OSError) -> Exception:
        """Return what to raise for an error of the system's."""
        if isinstance(error, FileNotFoundError):
            return self._missing(file)
        if error.errno == errno.ESTALE:
            return ShardCorruptError(
                f"{self.path(file)} was deleted or replaced from another machine while it was open (stale file "
                "handle). Open the dataset again."
            )
        if error.filename is not None:
            return error
        return ReadError(error.errno, f"Could not read {self.path(file)}: {error.strerror}. Check its disk or mount.")


class PreadFiles(_LocalFiles):
    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._owner = object()
        self._scans = ScanDetector()
        self._most_descriptors = descriptor_budget()

    def close(self) -> None:
        super().close()
        for key in list(_descriptors):
            if key[0] is self._owner:
                _descriptors.pop(key, None)

    def _open(self, file: int) -> Descriptor:
        try:
            descriptor = Descriptor(self.path(file))
            self._check_opened(file, descriptor.number)
        except OSError as error:
            raise self._failure(file, error) from None
        return descriptor

    def _descriptor(self, file: int) -> Descriptor:
        descriptor = _descriptors.get((self._owner, file))
        if descriptor is None:
            while len(_descriptors) >= self._most_descriptors:
                with suppress(KeyError, RuntimeError, StopIteration):  # Another thread got there first.
                    del _descriptors[next(iter(_descriptors))]
            descriptor = _descriptors[self._owner, file] = self._open(file)
        return descriptor

    def _start(self, request: Ranges) -> Wait:
        count = len(request.ids)
        if count > 1 and hasattr(os, "posix_fadvise") and is_cold(count) and not self._scans.is_scan(request):
            for file, start, size in each_range(request):
                if size:
                    descriptor = self._descriptor(file)
                    with suppress(OSError):  # If it matters, the read will report it.
                        os.posix_fadvise(descriptor.number, start, size, os.POSIX_FADV_WILLNEED)
        fewest = coalesced(request) if isinstance(request.sizes, int) and count > _FEW else request
        return lambda: as_reply(request, [self._pread(*item) for item in each_range(fewest)])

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


class _SeekFiles(_LocalFiles):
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
        return as_reply(request, views)


class LocalBackend(BuiltInBackend):
    def _describe(self, path: str) -> tuple[int, LocalVersion]:
        status = os.stat(path)
        return status.st_size, LocalVersion.of(status)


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
