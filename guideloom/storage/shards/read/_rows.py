"""Reading runs of rows. Every token that a view or a reader gives has come through a `RowReader`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints
from guideloom._io import Buffers, Files, Plan, Ranges


class Extents(NamedTuple):
    """Where the rows of some reads lie. A read is one or more runs, and a run is consecutive rows of one shard.

    The arrays have an entry for each run, and `starts` counts from the first row of the run's shard.
    `reads` numbers the read that each run belongs to. It rises from 0, and every read has at least one run.
    """

    reads: Ints
    shards: Ints
    starts: Ints
    lengths: Ints

    @property
    def num_reads(self) -> int:
        return int(self.reads[-1]) + 1 if len(self.reads) else 0

    def edges(self) -> Ints:
        """Return where each read's runs begin, and where the last read's runs end."""
        return self.reads.searchsorted(np.arange(self.num_reads + 1))


class RowReader(ABC):
    """Turns extents into the bytes of their rows."""

    def read(self, extents: Extents, *, to_copy: bool = False) -> Plan[Buffers]:
        """Read one buffer for each read. `to_copy` says that the buffers will be copied later, and not viewed."""
        rows = yield from self.read_runs(extents)
        if to_copy:
            rows = rows.stable()
        return rows if len(rows) == extents.num_reads else rows.grouped(extents.edges())

    @abstractmethod
    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        """Read one buffer for each run."""


class FileRows(RowReader):
    """Rows of `row_size` bytes that lie end to end in one file for each shard, after a header if there is one."""

    def __init__(self, files: Files, row_size: int, header_sizes: Ints | None = None) -> None:
        self._files, self._row_size, self._header_sizes = files, row_size, header_sizes

    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        _, shards, starts, lengths = extents
        offsets = starts * self._row_size
        if self._header_sizes is not None:
            offsets += self._header_sizes[shards]
        return Ranges(self._files, shards, offsets, lengths * self._row_size).read()
