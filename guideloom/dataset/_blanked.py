"""Next-token samples in which some rows have become padding without loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._kernels import IGNORED
from guideloom._util import Ints, ranges, running_total
from guideloom.dataset._open_view import OpenView, Trace
from guideloom.dataset._tokens import TokenView
from guideloom.dataset._view import View
from guideloom.io import Plan, both
from guideloom.storage import LazyBatch, unstacked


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
        return _OpenBlanked(source, np.unique(np.concatenate([[-1], *own])), self._head)


class _OpenBlanked(OpenView):
    def __init__(self, source: TokenView, records: Ints, head: int) -> None:
        self._source, self._records, self._head = source, records, head
        self.info, self.children = source.info, {"": source}

    def _is_excluded(self, records: Ints) -> Any:
        return self._records[self._records.searchsorted(records, "right") - 1] == records

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        samples, blank = yield from both(self._source.read(indices, draws), self._blank_rows(indices))
        return samples if blank is None else _BlankedBatch(samples, blank, self._source.shift, self._source.pad_id)

    def _blank_rows(self, indices: Ints) -> Plan[NDArray[np.bool_] | None]:
        """Return a mask over the samples' rows, or None if none is blank."""
        source, width = self._source.source, self._source.width
        found = yield from source.boundaries((yield from self._source.rows_of(indices)))
        excluded = self._is_excluded(source.shards.first_record[found.shards] + found.numbers)
        if not (self._head or excluded.any()):
            return None
        edges = running_total(found.lengths)
        starts = edges[:-1] - edges[found.reads.searchsorted(found.reads)] + found.reads * width
        blank = np.zeros((len(indices), width), bool)
        blank.flat[ranges(starts[excluded], found.lengths[excluded])] = True
        blank[:, : self._head] = True
        return blank

    def trace(self, index: int) -> Plan[list[Trace]]:
        kept, head = [], self._head
        for part in (yield from self._source.trace(index)):
            cut, head = min(head, part.length), max(0, head - part.length)
            if cut < part.length and not self._is_excluded(np.array(part.record)):
                kept.append(replace(part, start=part.start + cut, length=part.length - cut))
        return kept


class _BlankedBatch(LazyBatch):
    kind = None

    def __init__(self, samples: LazyBatch, blank: NDArray[np.bool_], shift: int, pad_id: int) -> None:
        self.count, self._samples, self._blank, self._shift, self._pad_id = samples.count, samples, blank, shift, pad_id

    def batch(self, start: int, stop: int) -> dict[str, Ints]:
        batch: dict[str, Ints] = self._samples.batch(start, stop)
        blank, length = self._blank[start:stop], batch["input_ids"].shape[1]
        follows_blank = np.pad(blank[:, :-1], ((0, 0), (1, 0)))
        batch["input_ids"][blank[:, :length]] = self._pad_id
        batch["labels"][(blank | follows_blank)[:, self._shift :]] = IGNORED
        if "position_ids" in batch:  # What follows padding is a document of its own.
            columns, begins = np.arange(length), (batch["position_ids"] == 0) | (follows_blank & ~blank)[:, :length]
            batch["position_ids"][:] = columns - np.maximum.accumulate(np.where(begins, columns, 0), axis=1)
        return batch

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(self.batch(start, stop))
