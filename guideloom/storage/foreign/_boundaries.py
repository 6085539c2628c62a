"""The `Offsets` of other tools' documents: computed, kept in memory, or searched for in the tool's own index."""

from __future__ import annotations

from itertools import count as count_up

import numpy as np

from guideloom._core import Ints, ranges, running_total
from guideloom._io import Files, Plan, Ranges, ready
from guideloom.storage.foreign._probe import RECOPY
from guideloom.storage.shards.read import Extents, Offsets

_IN_MEMORY_BYTES = 8 * 2**20  # An index of up to this size, over all its files, is read whole.
_WINDOW = 64  # Adjacent entries that an aimed round of a search reads.
_AIMED_ROUNDS = 6
_SPREAD = 15  # Evenly spaced entries that each later round reads.


def consecutive(first: Ints, count: Ints | int) -> Ints:
    """Return `count` numbers from each `first` on, as one flat array."""
    if isinstance(count, int):
        return (first[:, None] + np.arange(count)).ravel()
    return ranges(first, count)


class EvenOffsets(Offsets):
    """The records of a shard are equally long, so nothing is read."""

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        return ready(consecutive(first, count) * np.repeat(self._lengths(shards), count))

    def bracket(self, extents: Extents) -> Plan[tuple[Ints, Ints]]:
        lengths = self._lengths(extents.shards)
        first = extents.starts // lengths
        return ready((first, -(-(extents.starts + extents.lengths) // lengths) - first + 1))

    def _lengths(self, shards: Ints) -> Ints:
        return self.totals[shards] // np.maximum(1, self.counts[shards])


class InMemoryOffsets(Offsets):
    """All entries in one array. `source` is the entries, or an index to read them from at first use."""

    repair = RECOPY

    def __init__(self, files: Files, counts: Ints, totals: Ints, source: Ints | Offsets) -> None:
        super().__init__(files, counts, totals)
        self._first_entry, self._first_row = running_total(counts + 1), running_total(totals)
        self._source = source
        self._rows: Ints | None = None  # The entries as rows of the whole dataset, so that they rise throughout.

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        rows = yield from self._load()
        return rows[consecutive(self._first_entry[shards] + first, count)] - np.repeat(self._first_row[shards], count)

    def bracket(self, extents: Extents) -> Plan[tuple[Ints, Ints]]:
        rows = yield from self._load()
        starts = self._first_row[extents.shards] + extents.starts
        first = rows.searchsorted(starts, "right") - 1
        last = np.maximum(first, rows.searchsorted(starts + extents.lengths))
        return first - self._first_entry[extents.shards], last - first + 1

    def _load(self) -> Plan[Ints]:
        if self._rows is None:
            shards = np.arange(len(self.counts))
            entries = self._source
            if isinstance(entries, Offsets):
                entries = yield from entries.entries(shards, np.zeros_like(shards), self.counts + 1)
            owner = np.repeat(shards, self.counts + 1)
            self.refuse(owner, (entries < 0) | (entries > self.totals[owner]))
            rows = entries + self._first_row[owner]
            self.refuse(owner[1:], rows[1:] < rows[:-1])
            self._rows = rows
        return self._rows


class IndexOffsets(Offsets):
    """Entries that lie in files, and are found by a search that keeps nothing in memory. A layout implements `entries`.

    The layout has checked that each shard's first entry is 0, and that its last entry is the total.
    """

    repair = RECOPY

    def in_memory_if_small(self, size: int | None = None) -> Offsets:
        """Return offsets that read the index whole, if it is small. Give its `size` if its files hold more than it."""
        small = (self.files.sizes.sum() if size is None else size) <= _IN_MEMORY_BYTES
        return InMemoryOffsets(self.files, self.counts, self.totals, self) if small else self

    def integers(self, shards: Ints, starts: Ints, count: Ints | int) -> Plan[Ints]:
        """Read `count` int64 from each byte offset on."""
        return (yield from Ranges(self.files, shards, starts, 8 * count).read()).joined("<i8")

    def bracket(self, extents: Extents) -> Plan[tuple[Ints, Ints]]:
        """Search for the first and the last row of all extents at once, with one read for each extent in each round.

        Each read is aimed by the secant through the last two reads, which takes about four rounds however large the
        index is. Where lengths are too uneven for that, later rounds cut what is left into sixteenths.
        """
        _, shards, starts, lengths = extents
        targets = np.stack([starts, starts + np.maximum(lengths, 1) - 1])
        counts = self.counts[shards]
        zeros = np.zeros_like(starts)
        low, high = np.zeros_like(targets), np.stack([counts, counts])  # entry[low] <= target < entry[high]
        seen = np.stack([zeros, counts]).astype(float)  # The numbers of the last two entries that were read.
        rows = np.stack([zeros, self.totals[shards]]).astype(float)  # Their values.
        for step in count_up():
            wide = high - low > _WINDOW
            live = wide.any(0).nonzero()[0]
            if not len(live):
                break
            side = wide[:, live].argmax(0)
            below, above = low[side, live], high[side, live]
            if step < _AIMED_ROUNDS:
                width = _WINDOW if step else 1  # The first aim is far off, whatever the width.
                slope = abs(seen[1, live] - seen[0, live]) / np.maximum(1, abs(rows[1, live] - rows[0, live]))
                guess = seen[1, live] + (targets[side, live] - rows[1, live]) * slope
                guess += (side == 0) * np.minimum(lengths[live] * slope / 2, width // 4)  # To catch the last row too.
                first = np.clip(guess - width // 2, below + 1, above - width).astype(np.int64)
                numbers = first[:, None] + np.arange(width)
                found = (yield from self.entries(shards[live], first, width)).reshape(numbers.shape)
                seen[:, live] = seen[1, live], numbers[:, width // 2]
                rows[:, live] = rows[1, live], found[:, width // 2]
            else:
                numbers = below[:, None] + (above - below)[:, None] * np.arange(1, _SPREAD + 1) // (_SPREAD + 1)
                found = yield from self.entries(shards[live].repeat(_SPREAD), numbers.ravel(), 1)
                found = found.reshape(numbers.shape)
            self.refuse(shards[live], (found[:, 1:] < found[:, :-1]).any(1))
            passed = np.count_nonzero(found <= targets[:, live, None], axis=2)
            each = np.arange(len(live))
            before, after = numbers[each, passed - 1], numbers[each, passed % numbers.shape[1]]
            low[:, live] = np.maximum(low[:, live], np.where(passed > 0, before, 0))
            high[:, live] = np.minimum(high[:, live], np.where(passed < numbers.shape[1], after, high[:, live]))
        self.refuse(shards, high[1] <= low[0])
        first = np.maximum(low[0] - 1, 0)  # One more on each side, so that an entry out of order shows.
        return first, np.minimum(high[1] + 1, counts) - first + 1
