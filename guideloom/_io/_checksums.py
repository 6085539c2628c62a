"""Reading files that have a checksum for each block, so that no damaged byte gets any further."""

from __future__ import annotations

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._core.kernels import BLOCK, checksums
from guideloom._io._buffers import Buffers
from guideloom._io._coalescing import runs_of
from guideloom._io._files import REPAIR, Files, Plan, Ranges, Wait
from guideloom._io._plan import StartedPlan, run_async
from guideloom.errors import ShardCorruptError

TRIES = 3  # The damage may have happened on the way, so bytes are read this often before it counts.
UNCHECKED = -1


class Checksums(NamedTuple):
    """Where the checksums of some files lie: those of file i in file i of `files`, from byte `starts[i]` on."""

    files: Files
    starts: Ints  # `UNCHECKED` for a file that has none.

    def of(self, ids: Ints, starts: Ints, sizes: Ints) -> Ranges:
        """Ask for the checksums of each block that some ranges touch."""
        firsts, lasts = starts // BLOCK, (starts + sizes + (BLOCK - 1)) // BLOCK
        return Ranges(self.files, ids, self.starts[ids] + 4 * firsts, 4 * (lasts - firsts))


def mismatch(path: str, checksums_path: str, offset: int) -> ShardCorruptError:
    return ShardCorruptError(
        f"The block at byte {offset:,} of {path} does not match its checksum in {checksums_path}. `guideloom verify` "
        f"tells which of the two is damaged. If it is the checksums, `guideloom upgrade` makes them anew. Otherwise: "
        f"{REPAIR} Then open the dataset again."
    )


class SelfCheckingFiles(Files):
    """Files that have a better way to check what they read than `CheckedFiles`."""

    @abstractmethod
    def checked(self, stored: Checksums) -> Files: ...


def checked(files: Files, stored: Checksums) -> Files:
    """Return the files in a form that checks all that it reads. Only that form may be used afterwards."""
    return files.checked(stored) if isinstance(files, SelfCheckingFiles) else CheckedFiles(files, stored)


class CheckedFiles(Files):
    """Reads whole blocks of other files, along with their checksums, and compares them before it replies."""

    def __init__(self, files: Files, stored: Checksums) -> None:
        super().__init__(files.path, files.sizes)
        self._files, self._stored = files, stored

    def close(self) -> None:
        super().close()
        self._files.close()

    def _start(self, request: Ranges) -> Wait:
        return StartedPlan(self._read(request)).result

    async def read_async(self, request: Ranges) -> Buffers:
        self._check(request)
        return await run_async(self._read(request))

    def _read(self, request: Ranges) -> Plan[Buffers]:
        _, ids, starts, sizes = request
        ends = starts + sizes
        # An empty range, or one of a file with no checksums, stays as it is.
        block = np.where((self._stored.starts[ids] != UNCHECKED) & (sizes > 0), BLOCK, 1)
        firsts, lasts = starts & -block, np.minimum((ends + block - 1) & -block, self.sizes[ids])
        runs, owners = runs_of(Ranges(self._files, ids, firsts, lasts - firsts))
        summed = np.flatnonzero((self._stored.starts[runs.ids] != UNCHECKED) & (runs.sizes > 0))
        stored = self._stored.of(runs.ids[summed], runs.starts[summed], runs.each_size()[summed])
        for _ in range(TRIES):
            data, expected = yield [runs, stored]
            wrong = checksums(data.pieces.at(summed)) != expected.joined("<u4")
            if not wrong.any():
                return data.parts(owners, starts - runs.starts[owners], sizes)
        edges = running_total(stored.sizes // 4)
        place = edges.searchsorted(wrong.argmax(), "right") - 1
        file, offset = int(stored.ids[place]), runs.starts[summed[place]] + BLOCK * (wrong.argmax() - edges[place])
        raise mismatch(self.path(file), self._stored.files.path(file), int(offset))
