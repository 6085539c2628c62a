"""Some records of a dataset, in any order, read as if they were all that it held.

A `RecordList` has an entry for each chosen record, and one more that closes the last. It lies in memory or, once it
is saved, in a file. `SelectedRecords` finds rows through either.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._core import Ints, ranges, running_total
from guideloom._io import Plan, ready
from guideloom.errors import SelectionError, ShardCorruptError
from guideloom.storage.shards._offsets import Segments
from guideloom.storage.shards._records import AllRecords, RecordSource
from guideloom.storage.shards._rows import Extents
from guideloom.storage.shards._shards import Shards

_SPARSE = 32  # Below one record in this many, their offsets are read one by one.


class Entries(NamedTuple):
    numbers: Ints  # The record's number in the dataset.
    stored_rows: Ints  # Its first row in the dataset,
    starts: Ints  # and in the selection.


class ListFacts(msgspec.Struct, frozen=True):
    """What is known of a list without reading it. Saved selections store this."""

    dataset: str  # The fingerprint of the dataset that it chooses from.
    fingerprint: str
    records: int
    rows: int
    uniform: bool
    has_repeats: bool


class RecordList(ABC):
    facts: ListFacts
    is_remote = False

    @abstractmethod
    def entries(self, first: Ints, count: Ints) -> Plan[Entries]:
        """Read `count` entries from each `first` on, end to end."""

    @abstractmethod
    def all_entries(self) -> Plan[Entries]: ...

    @abstractmethod
    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        """Return, for each run of rows, the first and the number of two or more entries that enclose it."""

    def close(self) -> None:  # noqa: B027
        """Let go of its files, if it has any."""


class ListInMemory(RecordList):
    def __init__(self, facts: ListFacts, entries: Entries) -> None:
        self.facts, self._entries = facts, entries

    def entries(self, first: Ints, count: Ints) -> Plan[Entries]:
        places = ranges(first, count)
        return ready(Entries(*(column[places] for column in self._entries)))

    def all_entries(self) -> Plan[Entries]:
        return ready(self._entries)

    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        edges = self._entries.starts
        first = edges.searchsorted(starts, "right") - 1
        return ready((first, np.maximum(edges.searchsorted(ends) - first, 1) + 1))


def list_records(shards: Shards, numbers: Ints) -> Plan[ListInMemory]:
    """Make the list of these records, of which there is at least one."""
    everything = AllRecords(shards)
    if len(numbers) * _SPARSE < shards.num_records:
        extents = yield from everything.records(numbers)
        stored_rows, lengths = shards.first_row[extents.shards] + extents.starts, extents.lengths
    else:
        edges = yield from everything.record_starts()
        stored_rows = edges[numbers]
        lengths = edges[1:][numbers] - stored_rows
    starts, rises = running_total(lengths), bool((numbers[1:] > numbers[:-1]).all())
    is_everything = rises and len(numbers) == shards.num_records
    facts = ListFacts(
        dataset=everything.fingerprint,
        fingerprint=everything.fingerprint if is_everything else _fingerprint(everything.fingerprint, numbers),
        records=len(numbers),
        rows=int(starts[-1]),
        uniform=everything.uniform if is_everything else bool(lengths.min() == lengths.max()),
        has_repeats=not rises and bool((np.diff(np.sort(numbers)) == 0).any()),
    )
    return ListInMemory(facts, Entries(np.append(numbers, 0), np.append(stored_rows, 0), starts))


def _fingerprint(dataset: str, numbers: Ints) -> str:
    """Hash which records were chosen, and nothing of how. Checkpoints store this: never change it."""
    digest = xxhash.xxh3_128(dataset.encode())
    digest.update(np.ascontiguousarray(numbers, "<i8").data)
    return digest.hexdigest()


class SelectedRecords(RecordSource):
    """The records that a list names. No run of its extents leaves a record. `path` names the dataset in errors."""

    def __init__(self, shards: Shards, records: RecordList, path: str) -> None:
        self.shards, self.list, self._path, facts = shards, records, path, records.facts
        if facts.dataset != shards.table.fingerprint:
            self.close()
            raise SelectionError(f"{path} has changed since records were selected from it. Select them again.")
        self.fingerprint, self.num_records, self.num_rows = facts.fingerprint, facts.records, facts.rows
        self.uniform, self.has_repeats = facts.uniform, facts.has_repeats
        self.is_remote = shards.is_remote or records.is_remote
        self.rows_by_shard, self.records_by_shard = np.array([facts.rows]), np.array([facts.records])

    def extents(self, starts: Ints, lengths: Ints | int) -> Plan[Extents]:
        reads, ends = np.arange(len(starts)), starts + lengths
        if (ends > self.num_rows).any():
            reads, starts, ends = self._unwrapped(starts, ends)
        first, count = yield from self.list.bracket(starts, ends)
        entries = yield from self.list.entries(first, count)
        owner, edges = np.arange(len(count)).repeat(count), running_total(count)
        clipped = np.minimum(np.maximum(entries.starts, starts[owner]), ends[owner])
        run_lengths = np.diff(clipped, append=0)
        run_lengths[edges[1:] - 1] = 0  # The last entry of each bracket only closes the one before it.
        self._refuse(run_lengths.sum() != (ends - starts).sum())
        is_run = run_lengths != 0
        is_run[edges[:-1][starts == ends]] = True  # Even an empty read has a run.
        kept = is_run.nonzero()[0]
        skipped = np.where(run_lengths[kept] > 0, clipped[kept] - entries.starts[kept], 0)
        rows = entries.stored_rows[kept] + skipped
        return self._in_shards(reads[owner[kept]], entries.numbers[kept], rows, run_lengths[kept])

    def _unwrapped(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """Cut reads where they go on from the first row. Return each part's read, start and end."""
        counts = np.maximum(-(-ends // self.num_rows), 1)
        reads = np.arange(len(starts)).repeat(counts)
        passed = ranges(np.zeros_like(counts), counts) * self.num_rows
        return reads, np.maximum(starts[reads] - passed, 0), np.minimum(ends[reads] - passed, self.num_rows)

    def _in_shards(self, reads: Ints, numbers: Ints, rows: Ints, lengths: Ints) -> Extents:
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
