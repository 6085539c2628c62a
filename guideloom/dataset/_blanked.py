"""Next-token samples in which some rows have become padding without loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from guideloom._shards import AllRecords
from guideloom._util import Ints, distinct, ranges, running_total
from guideloom.dataset._open_view import OpenView, Trace
from guideloom.dataset._tokens import Blank, TokenBatch, TokenView
from guideloom.dataset._view import View
from guideloom.io import Plan, both
from guideloom.storage import LazyBatch


class Exclusion(NamedTuple):
    """Some records of the dataset with a fingerprint, in rising order."""

    dataset: str
    records: Ints


class Blanked(View[dict[str, Ints]]):
    """Windows or packs without the excluded records, and without each sample's first `head` rows.

    It has the description of its source, so that a random map above it draws the same numbers.
    """

    def __init__(self, view: View[Any], exclusions: Sequence[Exclusion], head: int) -> None:
        self.view, self._exclusions, self._head = view, exclusions, head

    def _open(self) -> OpenView:
        source = self.view._open()
        assert isinstance(source, TokenView)
        own = [each.records for each in self._exclusions if each.dataset == source.table.fingerprint]
        return _OpenBlanked(source, distinct(np.concatenate([[-1], *own])), self._head)


class _OpenBlanked(OpenView):
    def __init__(self, source: TokenView, records: Ints, head: int) -> None:
        self._source, self._records, self._head = source, records, head
        self.info, self.children = source.info, {"": source}
        self._rows: tuple[Ints, Ints] | None = None  # Where the records start and end among the dataset's rows.

    def _is_excluded(self, records: Ints) -> Any:
        return self._records[self._records.searchsorted(records, "right") - 1] == records

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        samples, blanks = yield from both(self._source.read(indices, draws), self._blanks(indices))
        assert isinstance(samples, TokenBatch)
        samples.blanks = blanks
        return samples

    def _blanks(self, indices: Ints) -> Plan[dict[int, Blank]]:
        """Find the blank rows of the samples that have any."""
        view, source = self._source, self._source.source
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
        return {sample: Blank(own, view.pad_id) for sample, own in zip(chosen.tolist(), rows, strict=True)}

    def _touching(self, indices: Ints) -> Plan[Ints]:
        """Pick the samples that reach into an excluded record. That takes no offsets but those records' own."""
        shards = self._source.source.shards
        if self._rows is None:
            found = yield from AllRecords(shards).records(self._records[1:])
            starts = shards.first_row[found.shards] + found.starts
            self._rows = np.append(starts, shards.num_rows), starts + found.lengths
        extents, (starts, ends) = (yield from self._source.rows_of(indices)), self._rows
        firsts = shards.first_row[extents.shards] + extents.starts
        return distinct(extents.reads[starts[ends.searchsorted(firsts, "right")] < firsts + extents.lengths])

    def trace(self, index: int) -> Plan[list[Trace]]:
        kept, head = [], self._head
        for part in (yield from self._source.trace(index)):
            cut, head = min(head, part.length), max(0, head - part.length)
            if cut < part.length and not self._is_excluded(np.array(part.record)):
                kept.append(replace(part, start=part.start + cut, length=part.length - cut))
        return kept
