"""Reading runs of rows. Every token that a view or a reader gives has come through a `RowReader`."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from guideloom._util import Ints
from guideloom.io import Blocks, Buffers, Files, Plan, Ranges


class Extents(NamedTuple):
    """Where the rows of some reads lie: in runs, none of which leaves its shard.

    `reads` numbers the read that each run belongs to. It rises from 0, and every read has at least one run.
    """

    reads: Ints
    shards: Ints
    starts: Ints
    lengths: Ints

    @property
    def num_reads(self) -> int:
        return int(self.reads[-1]) + 1 if len(self.reads) else 0

    def edges(self) -> list[int]:
        """Return where each read's runs begin, and where the last one's end."""
        edges: list[int] = self.reads.searchsorted(np.arange(self.num_reads + 1)).tolist()
        return edges


class RowReader(ABC):
    @abstractmethod
    def read(self, extents: Extents, width: int | None = None) -> Plan[Buffers]:
        """Read one buffer for each read. If all have `width` rows and will be stacked, saying so is much quicker."""


class FileRows(RowReader):
    """Rows of `row_size` bytes that lie end to end in one file for each shard, after a header if there is one."""

    def __init__(self, files: Files, row_size: int, header_sizes: Ints | None = None) -> None:
        self._files, self._row_size, self._header_sizes = files, row_size, header_sizes

    def read(self, extents: Extents, width: int | None = None) -> Plan[Buffers]:
        _, shards, starts, lengths = extents
        if len(shards) == extents.num_reads:
            return self._ranges(shards, starts, width or lengths).read()
        return self._read_blocks_in_parts(extents, width) if width else self._read_in_parts(extents)

    def _ranges(self, shards: Ints, starts: Ints, lengths: Ints | int) -> Ranges:
        offsets = starts * self._row_size
        if self._header_sizes is not None:
            offsets += self._header_sizes[shards]
        return Ranges(self._files, shards, offsets, lengths * self._row_size)

    def _read_in_parts(self, extents: Extents) -> Plan[Buffers]:
        views = (yield from self._ranges(extents.shards, extents.starts, extents.lengths).read()).views()
        groups = (views[first:last] for first, last in pairwise(extents.edges()))
        return Buffers([parts[0] if len(parts) == 1 else memoryview(b"".join(parts)) for parts in groups])

    def _read_blocks_in_parts(self, extents: Extents, width: int) -> Plan[Buffers]:
        """Read blocks of which some lie in several runs. Those are put together apart, and then take their places."""
        reads, shards, starts, lengths = extents
        size, is_part = width * self._row_size, lengths < width
        parts = self._ranges(shards[is_part], starts[is_part], lengths[is_part])
        if is_part.all():
            return Blocks.of((yield from parts.read()).joined().reshape(-1, size))
        runs = np.full(extents.num_reads, is_part.argmin())  # A whole block stands in for each of the others.
        runs[reads[~is_part]] = np.flatnonzero(~is_part)
        whole, rest = yield [self._ranges(shards[runs], starts[runs], width), parts]
        in_parts = np.flatnonzero(np.bincount(reads[is_part]))
        return whole.blocks(size).replaced(in_parts, Blocks.of(rest.joined().reshape(-1, size)))
