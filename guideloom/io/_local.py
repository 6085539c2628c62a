"""What the local backends share: checking that a file is still the one that was opened, and naming it in errors."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import xxhash

from guideloom._util import Ints
from guideloom.errors import ReadError, ShardCorruptError
from guideloom.io._buffers import Blocks, Buffers
from guideloom.io._files import Files
from guideloom.io._plan import Ranges, Wait
from guideloom.io._versions import CheckBudget, VersionedPaths, checksum_in


class LocalVersion(NamedTuple):
    modified: int
    inode: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> LocalVersion:
        return cls(status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    def differs(self, other: LocalVersion) -> bool:
        """Neither of the last two counts alone: FUSE mounts renumber files, and `chmod` sets the change time."""
        return self.modified != other.modified or (self.inode != other.inode and self.changed != other.changed)


def _checksum_of(descriptor: int) -> str:
    digest = xxhash.xxh3_64()
    while chunk := os.read(descriptor, 2**20):
        digest.update(chunk)
    return digest.hexdigest()


class LocalFiles(Files):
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
        with budget.spending():  # Before the read as well, since a map of a file that was cut gives a bus error.
            self._check_unchanged(ids)
        reply = wait()
        if isinstance(reply, Blocks):  # Copy now, or that would happen after the check.
            reply = Blocks.of(reply.stacked())
        with budget.spending():
            self._check_unchanged(ids)
        return reply

    def _check_unchanged(self, ids: Ints) -> None:
        for file in self._versions.keys() & ids.tolist():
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
            checksum = checksum_in(self.path(file))
            if checksum is None or checksum != _checksum_of(descriptor):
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
