"""The list of the records that a selection has chosen.

The list has an entry for each chosen record, and one more entry that says where the last record ends. It lies in
memory or, once it is saved, in a file.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._core import Ints, ranges, running_total
from guideloom._io import Plan, ready
from guideloom.storage.shards.read import AllRecords, Shards

_SPARSE = 32  # If fewer than one record in this many is chosen, only the chosen records' offsets are read.


class ListEntries(NamedTuple):
    """Some entries of a list."""

    numbers: Ints  # The record's number in the dataset.
    stored_rows: Ints  # Its first row in the dataset.
    starts: Ints  # Its first row in the selection.


class ListFacts(msgspec.Struct, frozen=True):
    """What is known of a list without reading it. Saved selections store this."""

    dataset: str  # The fingerprint of the dataset that it chooses from.
    fingerprint: str
    records: int
    rows: int
    uniform: bool
    has_repeats: bool


class RecordList(ABC):
    """A list of chosen records, wherever it lies."""

    facts: ListFacts
    is_remote = False

    @abstractmethod
    def entries(self, first: Ints, count: Ints) -> Plan[ListEntries]:
        """Read `count` entries from each `first` on, end to end."""

    @abstractmethod
    def all_entries(self) -> Plan[ListEntries]:
        """Read the whole list, with its closing entry."""

    @abstractmethod
    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        """Find two or more entries that enclose each run of rows. Return the first entry's number, and their count."""

    def close(self) -> None:  # noqa: B027
        """Close the list's files, if it has any."""


class ListInMemory(RecordList):
    """The list of a selection that has not been saved."""

    def __init__(self, facts: ListFacts, entries: ListEntries) -> None:
        self.facts, self._entries = facts, entries

    def entries(self, first: Ints, count: Ints) -> Plan[ListEntries]:
        places = ranges(first, count)
        return ready(ListEntries(*(column[places] for column in self._entries)))

    def all_entries(self) -> Plan[ListEntries]:
        return ready(self._entries)

    def bracket(self, starts: Ints, ends: Ints) -> Plan[tuple[Ints, Ints]]:
        edges = self._entries.starts
        first = edges.searchsorted(starts, "right") - 1
        return ready((first, np.maximum(edges.searchsorted(ends) - first, 1) + 1))


def list_records(shards: Shards, numbers: Ints) -> Plan[ListInMemory]:
    """Make the list of the records with these numbers. There must be at least one."""
    everything = AllRecords(shards)
    if len(numbers) * _SPARSE < shards.num_records:
        extents = yield from everything.records(numbers)
        stored_rows, lengths = shards.first_row[extents.shards] + extents.starts, extents.lengths
    else:
        edges = yield from everything.record_starts()
        stored_rows = edges[numbers]
        lengths = edges[1:][numbers] - stored_rows
    starts = running_total(lengths)
    rises = bool((numbers[1:] > numbers[:-1]).all())
    is_everything = rises and len(numbers) == shards.num_records
    facts = ListFacts(
        dataset=everything.fingerprint,
        fingerprint=everything.fingerprint if is_everything else _fingerprint(everything.fingerprint, numbers),
        records=len(numbers),
        rows=int(starts[-1]),
        uniform=everything.uniform if is_everything else bool(lengths.min() == lengths.max()),
        has_repeats=not rises and bool((np.diff(np.sort(numbers)) == 0).any()),
    )
    return ListInMemory(facts, ListEntries(np.append(numbers, 0), np.append(stored_rows, 0), starts))


def _fingerprint(dataset: str, numbers: Ints) -> str:
    """Hash which records were chosen, but not how. Checkpoints store the hash, so never change it."""
    digest = xxhash.xxh3_128(dataset.encode())
    digest.update(np.ascontiguousarray(numbers, "<i8").data)
    return digest.hexdigest()
