"""Next-token samples in which some rows have become padding without loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from guideloom._core import Ints, distinct, ranges, running_total
from guideloom._io import Plan, both
from guideloom.storage.reading import LazyBatch
from guideloom.storage.shards.read import AllRecords
from guideloom.views._open_view import OpenView, Sought, Trace
from guideloom.views._view import WrapperView
from guideloom.views.tokens._tokens import Blank, OpenTokenView, TokenBatch

NEVER = np.iinfo(np.int64).max


class ExcludedRecords:
    """The records of one dataset that a mix's source ever excludes. All eras share this table.

    An era is the part of a run between two amendments, and is given by its number.
    """

    def __init__(self, by_era: Mapping[int, Ints]) -> None:
        eras = np.repeat([NEVER, *by_era], [1, *map(len, by_era.values())])
        self._records, firsts = np.unique(np.concatenate([[-1], *by_era.values()]), return_index=True)
        self._eras = eras[firsts]
        self.records: Ints = self._records[1:]
        self.rows: tuple[Ints, Ints] | None = None  # Where they start and end among the dataset's rows, once read.

    def eras_of(self, records: Ints) -> Ints:
        """Return the era from which each record is excluded, or `NEVER`."""
        places = self._records.searchsorted(records, "right") - 1
        return np.where(self._records[places] == records, self._eras[places], NEVER)


@dataclass(frozen=True)
class Blanked(WrapperView[dict[str, Ints]]):
    """Windows or packs without the records that are excluded by an `era`, and without each sample's first `head` rows.

    It has the description of its source, so that a random map above it draws the same numbers.
    """

    excluded: ExcludedRecords
    era: int
    head: int

    def _open_on(self, source: OpenView) -> OpenView:
        assert isinstance(source, OpenTokenView)
        return _OpenBlanked(source, self.excluded, self.era, self.head)


class _OpenBlanked(OpenView):
    def __init__(self, source: OpenTokenView, excluded: ExcludedRecords, era: int, head: int) -> None:
        self._source, self._excluded, self._era, self._head = source, excluded, era, head
        self.info = source.info
        self.children = {"": source}

    def _is_excluded(self, records: Ints) -> Any:
        return self._excluded.eras_of(records) <= self._era

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        if self._is_excluded(np.array(sought.record)):
            return np.empty(0, np.int64)
        return self._source.find(sought, within, most)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        samples, blanks = yield from both(self._source.read(indices, draws), self._blanks(indices))
        assert isinstance(samples, TokenBatch)
        samples.blanks = blanks
        return samples

    def _blanks(self, indices: Ints) -> Plan[dict[int, Blank]]:
        """Return the blank rows of each sample that has any, by the sample's place in `indices`."""
        view = self._source
        source = view.source
        chosen = np.arange(len(indices)) if self._head else (yield from self._touching(indices))
        if not len(chosen):
            return {}
        found = yield from source.boundaries((yield from view.rows_of(indices[chosen])))
        excluded = self._is_excluded(source.shards.first_record[found.shards] + found.numbers)
        edges = running_total(found.lengths)
        starts = edges[:-1] - edges[found.reads.searchsorted(found.reads)] + found.reads * view.width
        rows = np.zeros((len(chosen), view.width), bool)
        rows.flat[ranges(starts[excluded], found.lengths[excluded])] = True
        rows[:, : self._head] = True
        return {sample: Blank(own, view.pad_id) for sample, own in zip(chosen.tolist(), rows, strict=True) if own.any()}

    def _touching(self, indices: Ints) -> Plan[Ints]:
        """Return the places of the samples that reach into a record that any era excludes. It reads only offsets."""
        shards = self._source.source.shards
        excluded = self._excluded
        if excluded.rows is None:
            found = yield from AllRecords(shards).records(excluded.records)
            starts = shards.first_row[found.shards] + found.starts
            excluded.rows = np.append(starts, shards.num_rows), starts + found.lengths
        starts, ends = excluded.rows
        extents = yield from self._source.rows_of(indices)
        firsts = shards.first_row[extents.shards] + extents.starts
        return distinct(extents.reads[starts[ends.searchsorted(firsts, "right")] < firsts + extents.lengths])

    def trace(self, index: int) -> Plan[list[Trace]]:
        kept = []
        head = self._head
        for part in (yield from self._source.trace(index)):
            cut = min(head, part.length)
            head -= cut
            if cut < part.length and not self._is_excluded(np.array(part.record)):
                kept.append(replace(part, start=part.start + cut, length=part.length - cut))
        return kept
