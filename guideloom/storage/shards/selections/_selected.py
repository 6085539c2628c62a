"""`SelectedRecords`: some records of a dataset, in any order, read as if the dataset held no others."""

import numpy as np

from guideloom._core import Ints, ranges, running_total
from guideloom._io import Plan, ready
from guideloom.errors import SelectionError, ShardCorruptError
from guideloom.storage.shards.read import Extents, RecordSource, Segments, Shards
from guideloom.storage.shards.selections._record_list import RecordList


class SelectedRecords(RecordSource):
    """The records that a list names. No run of their extents leaves its record. `path` names the dataset in errors."""

    def __init__(self, shards: Shards, records: RecordList, path: str) -> None:
        self.shards = shards
        self.list = records
        self._path = path
        facts = records.facts
        if facts.dataset != shards.table.fingerprint:
            self.close()
            raise SelectionError(f"{path} has changed since records were selected from it. Select them again.")
        self.fingerprint = facts.fingerprint
        self.num_records, self.num_rows = facts.records, facts.rows
        self.uniform, self.has_repeats = facts.uniform, facts.has_repeats
        self.is_remote = shards.is_remote or records.is_remote
        self.rows_by_shard, self.records_by_shard = np.array([facts.rows]), np.array([facts.records])

    def extents(self, starts: Ints, lengths: Ints | int) -> Plan[Extents]:
        reads = np.arange(len(starts))
        ends = starts + lengths
        if (ends > self.num_rows).any():
            reads, starts, ends = self._unwrapped(starts, ends)
        first, count = yield from self.list.bracket(starts, ends)
        entries = yield from self.list.entries(first, count)
        owner = np.arange(len(count)).repeat(count)  # The range of rows that each entry was read for.
        edges = running_total(count)
        clipped = np.minimum(np.maximum(entries.starts, starts[owner]), ends[owner])
        run_lengths = np.diff(clipped, append=0)
        run_lengths[edges[1:] - 1] = 0  # The last entry of each bracket only closes the entry before it.
        self._refuse(run_lengths.sum() != (ends - starts).sum())
        is_run = run_lengths != 0
        is_run[edges[:-1][starts == ends]] = True  # Even an empty read has a run.
        kept = is_run.nonzero()[0]
        skipped = np.where(run_lengths[kept] > 0, clipped[kept] - entries.starts[kept], 0)
        rows = entries.stored_rows[kept] + skipped
        return self._in_shards(reads[owner[kept]], entries.numbers[kept], rows, run_lengths[kept])

    def _unwrapped(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """Cut the reads that wrap around to the first row. Return each piece's read, start and end."""
        counts = np.maximum(-(-ends // self.num_rows), 1)
        reads = np.arange(len(starts)).repeat(counts)
        passed = ranges(np.zeros_like(counts), counts) * self.num_rows
        return reads, np.maximum(starts[reads] - passed, 0), np.minimum(ends[reads] - passed, self.num_rows)

    def _in_shards(self, reads: Ints, numbers: Ints, rows: Ints, lengths: Ints) -> Extents:
        """Make extents of runs that are given by their record and their first row in the whole dataset."""
        self._refuse(((numbers < 0) | (numbers >= self.shards.num_records) | (lengths < 0)).any())
        shards, _ = self.shards.find_records(numbers)
        return Extents(reads, shards, rows - self.shards.first_row[shards], lengths)

    def _refuse(self, is_wrong: bool | np.bool_) -> None:
        if is_wrong:
            raise ShardCorruptError(f"A saved selection of {self._path} does not fit it. Select the records again.")

    def records(self, numbers: Ints) -> Plan[Extents]:
        stored, rows, starts = yield from self.list.entries(numbers, np.full_like(numbers, 2))
        return self._in_shards(np.arange(len(numbers)), stored[::2], rows[::2], starts[1::2] - starts[::2])

    def pieces(self, extents: Extents) -> Plan[Extents | Segments]:
        return ready(extents)

    def numbers(self, indices: Ints) -> Plan[Ints]:
        return (yield from self.list.entries(indices, np.ones_like(indices))).numbers

    def chosen(self) -> Plan[Ints | None]:
        return (yield from self.list.all_entries()).numbers[:-1]

    def find(self, number: int) -> Plan[tuple[Ints, Ints, int]]:
        numbers, _, starts = yield from self.list.all_entries()
        found = (numbers[:-1] == number).nonzero()[0]
        return found, starts[found], int((starts[found + 1] - starts[found]).max(initial=0))

    def record_starts(self) -> Plan[Ints]:
        return (yield from self.list.all_entries()).starts

    def close(self) -> None:
        super().close()
        self.list.close()
