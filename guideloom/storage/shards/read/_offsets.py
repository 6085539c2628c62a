"""Tables of offsets: where each record, span or payload of a shard starts and ends.

Offsets come from files, and reads and allocations are sized by them. So no offset is used before it is checked.
An *item* is a record, a span or a payload, and an *entry* is one offset of a table.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from guideloom._core import Ints, running_total
from guideloom._io import REPAIR, Buffers, Files, Plan, Ranges
from guideloom.errors import ShardCorruptError
from guideloom.storage.shards._catalog import checksum_mismatch
from guideloom.storage.shards._shard_files import INDEX_STRIDE
from guideloom.storage.shards.read._rows import Extents

_CHECKED_BYTES = 16 * 2**20  # Offsets files count as small if they have no more than this over all shards.


class Segments(NamedTuple):
    """The records or spans that some extents run through, in the order of the rows. Empty ones do not appear."""

    reads: Ints
    shards: Ints
    numbers: Ints  # Within the shard.
    skipped: Ints  # The item's rows that lie before the extent.
    lengths: Ints  # The item's rows that lie in the extent.
    entries: Ints  # Where the item's start stands among the entries that were read.


class Offsets(ABC):
    """A table of offsets, however it is stored. Each shard has `counts + 1` entries, which rise from 0 to `totals`."""

    repair = REPAIR  # What an error tells the user to do about wrong offsets.

    def __init__(self, files: Files, counts: Ints, totals: Ints) -> None:
        self.files, self.counts, self.totals = files, counts, totals

    @abstractmethod
    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        """Read `count` entries from `first` on in each shard, as one flat array, unchecked."""

    @abstractmethod
    def bracket(self, extents: Extents) -> Plan[tuple[Ints, Ints]]:
        """Find consecutive entries that enclose each run of rows. Return the first entry's number, and their count."""

    def bounds(self, shards: Ints, numbers: Ints) -> Plan[tuple[Ints, Ints]]:
        """Return the start and the length of each item."""
        entries = yield from self.entries(shards, numbers, 2)
        return self.checked_bounds(shards, entries[0::2], entries[1::2])

    def checked_bounds(self, shards: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """Check the offsets at which items start and end, and return the items' starts and lengths."""
        self.refuse(shards, (starts < 0) | (ends < starts) | (ends > self.totals[shards]))
        return starts, ends - starts

    def check_run(self, shard: int, entries: Ints) -> None:
        """Check consecutive entries of one shard."""
        is_wrong = entries[0] < 0 or entries[-1] > self.totals[shard] or (entries[1:] < entries[:-1]).any()
        self.refuse(np.array([shard]), np.array([is_wrong]))

    def segments(self, extents: Extents, first: Ints, count: Ints, entries: Ints) -> Segments:
        """Cut extents where items end. `first` and `count` are from `bracket`, and `entries` were read for them."""
        edges = running_total(count)
        ends = extents.starts + extents.lengths
        lowest, highest = entries[edges[:-1]], entries[edges[1:] - 1]
        self.refuse(extents.shards, (lowest < 0) | (lowest > extents.starts) | (highest < ends))
        owner = np.repeat(np.arange(len(count)), count)  # The run that each entry was read for.
        falls = entries[1:] < entries[:-1]
        falls[edges[1:-1] - 1] = False
        self.refuse(extents.shards[owner[1:]], falls)
        clipped = np.minimum(np.maximum(entries, extents.starts[owner]), ends[owner])
        lengths = clipped[1:] - clipped[:-1]
        lengths[edges[1:-1] - 1] = 0
        kept = lengths.nonzero()[0]
        owner = owner[kept]
        numbers = kept + (first - edges[:-1])[owner]
        return Segments(
            extents.reads[owner], extents.shards[owner], numbers, clipped[kept] - entries[kept], lengths[kept], kept
        )

    def refuse(self, shards: Ints, wrong: Any) -> None:
        """Raise if any of `wrong` is true, and name the file of the shard at that place in `shards`."""
        if wrong.any():
            path = self.files.path(int(shards[wrong.argmax()]))
            raise ShardCorruptError(f"{path} holds offsets that are out of order or out of range. {self.repair}")


class StoredOffsets(Offsets):
    """Offsets in our own format: int64 entries, followed (for records and spans) by an index of every 2048th row.

    `unchecked` says which shards' files have no block checksums. If such a file is small, it is compared with
    `checksum(shard)` as a whole, at its first use.
    """

    def __init__(
        self, files: Files, counts: Ints, totals: Ints, unchecked: Any, checksum: Callable[[int], str]
    ) -> None:
        super().__init__(files, counts, totals)
        self._checksum = checksum
        self._unchecked = unchecked & (files.sizes <= max(4096, _CHECKED_BYTES // len(counts)))

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        return (yield from self._read(Ranges(self.files, shards, 8 * first, 8 * count))).joined("<i8")

    def bracket(self, extents: Extents) -> Plan[tuple[Ints, Ints]]:
        _, shards, starts, lengths = extents
        counts = self.counts[shards]
        slots = starts // INDEX_STRIDE
        widths = -(-(starts + lengths) // INDEX_STRIDE) - slots + 1
        found = yield from self.entries(shards, counts + 1 + slots, widths)
        edges = running_total(widths)
        first, last = found[edges[:-1]], found[edges[1:] - 1]
        self.refuse(shards, (first < 0) | (last < first) | (last > counts))
        return first, np.minimum(last + 1, counts) - first + 1

    def _read(self, request: Ranges) -> Plan[Buffers]:
        """Read ranges. In the same round, check the small files among them that have not been checked yet."""
        new = self._unchecked[request.ids]
        if not new.any():
            return (yield from request.read())
        shards = np.array(sorted(set(request.ids[new].tolist())))
        reply, contents = yield [request, Ranges(self.files, shards, np.zeros_like(shards), self.files.sizes[shards])]
        for shard, content in zip(shards.tolist(), contents.views(), strict=True):
            if self._unchecked[shard] and xxhash.xxh3_64_hexdigest(content) != self._checksum(shard):
                raise checksum_mismatch(self.files.path(shard))
        self._unchecked[shards] = False
        return reply
