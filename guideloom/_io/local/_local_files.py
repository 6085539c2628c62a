"""What the local backends share: opening files, and noticing that a file has changed."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._io._backend import BuiltInBackend
from guideloom._io._buffers import Buffers
from guideloom._io._files import Files, Ranges, Wait
from guideloom._io._versions import CheckBudget, LocalVersion, VersionedPaths, checksum_in
from guideloom.errors import ReadError, ShardCorruptError

_MOST_DESCRIPTORS = 2**16
_SELECTABLE = 1024  # `select` takes only descriptors below this, so the low numbers are left to the user.


def descriptor_budget() -> int:
    """Return how many descriptors may be kept for one purpose, leaving most of the limit to the user."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_DESCRIPTORS if limit < 0 else max(1, min(_MOST_DESCRIPTORS, limit // 8))


class Descriptor:
    """An open file descriptor. It closes when its last user lets go, so no thread can read from a reused number."""

    number = -1

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        if _SELECTABLE // 2 <= self.number < _SELECTABLE and os.name == "posix":
            import fcntl

            with suppress(OSError):  # The limit allows no higher number.
                low = self.number
                self.number = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
                os.close(low)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.number >= 0:
            close(self.number)


class LocalFiles(Files):
    """Checks a file whenever it is opened. Other tools rewrite their files in place, so reads check those files too."""

    def __init__(self, path: Callable[[int], str], sizes: Ints) -> None:
        super().__init__(path, sizes)
        self._budget = CheckBudget() if isinstance(path, VersionedPaths) else None

    def start(self, request: Ranges) -> Wait:
        if self._budget is None:
            return super().start(request)
        return partial(self._checked_reply, super().start(request), request.ids, self._budget)

    def _checked_reply(self, wait: Wait, ids: Ints, budget: CheckBudget) -> Buffers:
        def check_unchanged() -> None:
            with budget.spending():
                self._check_unchanged(ids)

        return self._guarded(wait(), check_unchanged) if budget.allows() else wait()

    def _guarded(self, reply: Buffers, check_unchanged: Callable[[], None]) -> Buffers:
        """Return a reply after checking that its files are unchanged. A subclass may check again later."""
        check_unchanged()
        return reply

    def _open(self, file: int) -> Descriptor:
        try:
            descriptor = Descriptor(self.path(file))
            self._check_opened(file, descriptor.number)
        except OSError as error:
            raise self._failure(file, error) from None
        return descriptor

    def _check_unchanged(self, ids: Ints) -> None:
        """Raise if any of these files has been cut short or replaced."""
        for file in self._versions.keys() & np.bincount(ids).nonzero()[0].tolist():
            try:
                status = os.stat(self.path(file))
            except FileNotFoundError:  # A deleted file that is open keeps its content.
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
        """Return the error to raise for an `OSError` from a file."""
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


class LocalBackend(BuiltInBackend):
    """The base of the backends for local files."""

    def _describe(self, path: str) -> tuple[int, LocalVersion]:
        status = os.stat(path)
        return status.st_size, LocalVersion.of(status)
