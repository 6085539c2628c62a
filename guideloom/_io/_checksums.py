"""Reading files that have a checksum for each block, so that no damaged byte reaches the caller.

`checked` turns any `Files` into files that check. `CheckedFiles` can do that for every backend, but mapped files and
remote files have faster ways of their own.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._core.kernels import BLOCK
from guideloom._core.kernels import checksums as checksums_of
from guideloom._io._buffers import Buffers
from guideloom._io._coalescing import runs_of
from guideloom._io._files import REPAIR, Files, Plan, Ranges, Wait
from guideloom._io._plan import StartedPlan, run_async
from guideloom.errors import ShardCorruptError

TRIES = 3  # The damage may have happened on the way, so bytes are read this often before it counts.
UNCHECKED = -1


class Checksums(NamedTuple):
    """Where the checksums of numbered files lie: file i's are in file i of `files`, from byte `starts[i]` on."""

    files: Files
    starts: Ints  # `UNCHECKED` for a file that has none.

    def of(self, ids: Ints, starts: Ints, sizes: Ints) -> Ranges:
        """Return the request for the checksums of every block that the given ranges touch."""
        firsts, lasts = starts // BLOCK, (starts + sizes + (BLOCK - 1)) // BLOCK
        return Ranges(self.files, ids, self.starts[ids] + 4 * firsts, 4 * (lasts - firsts))


def mismatch(path: str, checksums_path: str, offset: int) -> ShardCorruptError:
    """Make the error for a block that does not match its checksum."""
    return ShardCorruptError(
        f"The block at byte {offset:,} of {path} does not match its checksum in {checksums_path}. `guideloom verify` "
        f"tells which of the two is damaged. If it is the checksums, `guideloom upgrade` makes them anew. Otherwise: "
        f"{REPAIR} Then open the dataset again."
    )


class SelfCheckingFiles(Files):
    """Files that can check blocks themselves, faster than if `CheckedFiles` wrapped them."""

    @abstractmethod
    def start_checking(self, checksums: Checksums) -> Files:
        """Check every later read against `checksums`. Return the files to read through, which are usually these."""


def checked(files: Files, checksums: Checksums) -> Files:
    """Return files that compare every block that they read with its checksum.

    The result may be `files` itself, changed. Read only through the result, and close only the result.
    """
    if isinstance(files, SelfCheckingFiles):
        return files.start_checking(checksums)
    return CheckedFiles(files, checksums)


class CheckedFiles(Files):
    """Wraps other files. It reads whole blocks along with their checksums, and compares them before it replies."""

    def __init__(self, files: Files, checksums: Checksums) -> None:
        super().__init__(files.path, files.sizes)
        self._files = files
        self._checksums = checksums

    def close(self) -> None:
        super().close()
        self._files.close()

    def _start(self, request: Ranges) -> Wait:
        return StartedPlan(self._read(request)).result

    async def read_async(self, request: Ranges) -> Buffers:
        self._check_request(request)
        return await run_async(self._read(request))

    def _read(self, request: Ranges) -> Plan[Buffers]:
        _, ids, starts, sizes = request
        ends = starts + sizes
        # Widen each range to whole blocks, unless it is empty or its file has no checksums.
        block = np.where((self._checksums.starts[ids] != UNCHECKED) & (sizes > 0), BLOCK, 1)
        firsts, lasts = starts & -block, np.minimum((ends + block - 1) & -block, self.sizes[ids])
        runs, owners = runs_of(Ranges(self._files, ids, firsts, lasts - firsts))
        checkable = np.flatnonzero((self._checksums.starts[runs.ids] != UNCHECKED) & (runs.sizes > 0))
        stored = self._checksums.of(runs.ids[checkable], runs.starts[checkable], runs.each_size()[checkable])
        for _ in range(TRIES):
            data, expected = yield [runs, stored]
            wrong = checksums_of(data.pieces.at(checkable)) != expected.joined("<u4")
            if not wrong.any():
                return data.parts(owners, starts - runs.starts[owners], sizes)
        edges = running_total(stored.sizes // 4)
        damaged_run = edges.searchsorted(wrong.argmax(), "right") - 1
        file = int(stored.ids[damaged_run])
        offset = runs.starts[checkable[damaged_run]] + BLOCK * (wrong.argmax() - edges[damaged_run])
        raise mismatch(self.path(file), self._checksums.files.path(file), int(offset))
