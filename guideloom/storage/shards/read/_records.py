"""`RecordSource`: the records that views and readers index, and where their rows lie in the shards."""

from abc import ABC, abstractmethod

import numpy as np

from guideloom._core import Ints
from guideloom._io import Plan, ready, together
from guideloom.storage.shards.read._offsets import Segments
from guideloom.storage.shards.read._rows import Extents
from guideloom.storage.shards.read._shards import Shards

_SHARDS_AT_ONCE = 256


class RecordSource(ABC):
    """All records of a dataset, or a selection of them, laid end to end as numbered rows.

    Indices count this source's own records and rows, and the caller has checked them. A record's *stored number* is its
    index in the whole dataset.
    """

    shards: Shards
    num_records: int
    num_rows: int
    fingerprint: str  # Equal for copies of the same records, wherever they lie. Checkpoints store it.
    uniform: bool  # Whether all records are known to be equally long.
    has_repeats: bool  # Whether a stored record comes more than once.
    is_remote: bool
    rows_by_shard: Ints  # As readers report them. A selection counts as one shard.
    records_by_shard: Ints

    @abstractmethod
    def extents(self, starts: Ints, lengths: Ints | int) -> Plan[Extents]:
        """Return where `lengths` rows from each of `starts` lie. After the last row comes the first again."""

    @abstractmethod
    def records(self, numbers: Ints) -> Plan[Extents]:
        """Return where the rows of each of these records lie."""

    @abstractmethod
    def pieces(self, extents: Extents) -> Plan[Extents | Segments]:
        """Cut this source's extents where records end. Use only the result's `reads` and `lengths`."""

    @abstractmethod
    def numbers(self, indices: Ints) -> Plan[Ints]:
        """Return the stored numbers of the records at these indices."""

    @abstractmethod
    def chosen(self) -> Plan[Ints | None]:
        """Return every record's stored number, or None if this is the whole dataset in its own order."""

    @abstractmethod
    def record_starts(self) -> Plan[Ints]:
        """Read the first row of every record, followed by `num_rows`."""

    @abstractmethod
    def find(self, number: int) -> Plan[tuple[Ints, Ints, int]]:
        """Find a record by its stored number. Return its indices here, its first row at each, and its length."""

    def boundaries(self, extents: Extents) -> Plan[Segments]:
        """Cut any extents where records end, and say which record of its shard each piece belongs to."""
        offsets = self.shards.offsets["offsets"]
        first, count = yield from offsets.bracket(extents)
        entries = yield from offsets.entries(extents.shards, first, count)
        return offsets.segments(extents, first, count, entries)

    def close(self) -> None:
        self.shards.close()


class AllRecords(RecordSource):
    """Every record of the shards, in order. Finding rows is then arithmetic, and reads nothing."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.fingerprint = shards.table.fingerprint
        self.num_records, self.num_rows = shards.num_records, shards.num_rows
        self.uniform = shards.table.uniform
        self.has_repeats = False
        self.is_remote = shards.is_remote
        self.rows_by_shard, self.records_by_shard = shards.table.rows, shards.table.records

    def extents(self, starts: Ints, lengths: Ints | int) -> Plan[Extents]:
        shards, firsts = self.shards.find_rows(starts)
        extents = Extents(np.arange(len(starts)), shards, firsts, np.full_like(starts, lengths))
        crossing = np.flatnonzero(firsts + lengths > self.shards.table.rows[shards])
        return ready(self._cut_at_shards(extents, crossing) if len(crossing) else extents)

    def _cut_at_shards(self, extents: Extents, crossing: Ints) -> Extents:
        """Split the reads that run past the end of their shard into one run for each shard."""
        rows = self.shards.table.rows
        further = []
        for read in crossing.tolist():
            shard = int(extents.shards[read])
            room = int(rows[shard] - extents.starts[read])
            left = int(extents.lengths[read]) - room
            extents.lengths[read] = room
            while left:
                shard = (shard + 1) % len(rows)
                if taken := min(left, int(rows[shard])):
                    further.append((read, shard, 0, taken))
                    left -= taken
        columns = np.array(further, np.int64).T
        return Extents(*np.insert(np.array(extents), columns[0] + 1, columns, axis=1))

    def records(self, numbers: Ints) -> Plan[Extents]:
        shards, within = self.shards.find_records(numbers)
        starts, lengths = yield from self.shards.offsets["offsets"].bounds(shards, within)
        return Extents(np.arange(len(numbers)), shards, starts, lengths)

    def pieces(self, extents: Extents) -> Plan[Extents | Segments]:
        return self.boundaries(extents)

    def numbers(self, indices: Ints) -> Plan[Ints]:
        return ready(indices)

    def chosen(self) -> Plan[Ints | None]:
        return ready(None)

    def find(self, number: int) -> Plan[tuple[Ints, Ints, int]]:
        numbers = np.array([number])
        extents = yield from self.records(numbers)
        return numbers, self.shards.first_row[extents.shards] + extents.starts, int(extents.lengths[0])

    def record_starts(self) -> Plan[Ints]:
        shards = self.shards
        starts = np.full(self.num_records + 1, self.num_rows)
        counts = shards.table.records.tolist()
        used = np.flatnonzero(shards.table.records).tolist()
        for first in range(0, len(used), _SHARDS_AT_ONCE):
            group = used[first : first + _SHARDS_AT_ONCE]
            found = yield from together([shards.record_offsets(shard, 0, counts[shard]) for shard in group])
            for shard, offsets in zip(group, found, strict=True):
                own = slice(shards.first_record[shard], shards.first_record[shard + 1])
                starts[own] = offsets[:-1] + shards.first_row[shard]
        return starts
