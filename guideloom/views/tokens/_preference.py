"""Preference pairs. A pair is one record: the rows of the chosen side, and then those whose "rejected" is 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom._core.kernels import Objects, layout_of, objects
from guideloom._io import Buffers, Plan, both, run
from guideloom.errors import RecordError, SchemaError
from guideloom.storage.reading import Decoder, LazyBatch
from guideloom.views._open_view import OpenView, SampleType, Trace
from guideloom.views._scanning import rows_of_records
from guideloom.views._stored import StorageView
from guideloom.views.tokens._padded import OpenPaddedRecords, PaddedBatch, RowOverflow, pad_samples
from guideloom.views.tokens._tokens import TokenBatch, TokenCount, TokenId

_MASKS = {"chosen": "loss_mask", "rejected": "rejected_mask"}
_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class PreferenceDataset(StorageView[dict[str, Any]], tag="preference"):
    """The pairs that `build(schema="preference")` stores, as `input_ids`, `labels` and `attention_mask` of each side.

    The keys begin with `chosen_` and `rejected_`. Each side is the prompt and its answer, and is padded on the right
    to its longest in the batch. Labels are not shifted, and are -100 on all but the answer.

    Args:
        max_length: The most tokens of one side.
        overflow: What to do with a pair that has a longer side, as in `PaddedDataset`. The default is "error".
            "truncate" drops a pair if one side would keep no target, or both sides would be equal.
        pad_id: The input in the padding.
    """

    max_length: TokenCount
    _: KW_ONLY
    overflow: RowOverflow = None
    pad_id: TokenId = 0

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenPairs(self, decoder)


class _OpenPairs(OpenPaddedRecords):
    masks = tuple(_MASKS.values())

    def __init__(self, view: PreferenceDataset, decoder: Decoder) -> None:
        super().__init__(view, decoder)
        needed = ["tokens", "rejected", *self.masks]
        if any(name not in (self.dtype.names or ()) or self.dtype[name].kind not in "biu" for name in needed):
            raise SchemaError(
                f"{self.path} holds no preference pairs: its rows are {self.dtype}, and pairs have the integer fields "
                f"{needed}. Build it with --schema preference."
            )
        self.sequence_length = view.max_length
        self._pad_id = view.pad_id
        self.measure()
        if view.overflow in (None, "error"):
            self.refuse_long(self._has_long_side(), is_masked=True)
        elif view.overflow == "drop":
            self.leave_out(self._has_long_side(), "drop")
        elif view.overflow == "truncate":
            self.leave_out(self._spoiled(), "truncate")
        usual = self.source.num_rows // max(1, self.source.num_records) + 1
        samples = SampleType(
            form=f"preference pairs padded by {view.pad_id}",
            collate=None,
            pad=partial(pad_samples, view.pad_id),
            shifted=False,
            size=48 * min(view.max_length, usual),
            stored_size=usual * self.dtype.itemsize,
        )
        self.set_info(len(self.kept), samples, found=self.found_overflow(view.overflow))
        if view.overflow == "drop" and (spoiled := self.kept[self._spoiled()]).size:
            flaw = (
                f"{len(spoiled):,} pairs of {self.path}, such as record {spoiled[0]:,}, have equal sides or a side "
                "without a target. Build it again with --overwrite and --on-error skip, or pass overflow='truncate'. "
                "Either leaves them out."
            )
            self.info = replace(self.info, flaws=(flaw,))

    def _spoiled(self) -> NDArray[np.bool_]:
        """Mark the kept pairs that teach nothing. A short pair may be one too, since release 0.2.0 built any pair."""
        return np.fromiter(map(self._is_spoiled, rows_of_records(self.source, self.kept)), bool, len(self.kept))

    def _is_spoiled(self, pair: NDArray[Any]) -> bool:
        """Say whether a pair, once cut, has a side without a target, or prefers a text to itself."""
        chosen = pair[pair["rejected"] == 0][: self.sequence_length]
        rejected = pair[pair["rejected"] != 0][: self.sequence_length]
        has_targets = chosen["loss_mask"][1:].any() and rejected["rejected_mask"][1:].any()
        return not has_targets or np.array_equal(chosen["tokens"], rejected["tokens"])

    def _has_long_side(self) -> NDArray[np.bool_]:
        """Mark the pairs that have a side longer than `max_length`.

        Where the record's length does not tell, read the row that lies just beyond `max_length` from either end.
        """
        lengths, limit = self.record_lengths, self.sequence_length
        starts = running_total(lengths)
        long = lengths > 2 * limit
        unsure = ((lengths > limit) & ~long).nonzero()[0]
        for first in range(0, len(unsure), _ROWS_AT_ONCE):
            some = unsure[first : first + _ROWS_AT_ONCE]
            long[some] = ~self._is_rejected(starts[some] + limit) | self._is_rejected(starts[some + 1] - limit - 1)
        return long

    def _is_rejected(self, rows: Ints) -> Any:
        found = run(self.source.shards.rows.read(run(self.source.extents(rows, 1))))
        return found.joined(self.dtype)["rejected"] != 0

    def lengths(self, indices: Ints) -> Ints:
        return np.minimum(self.record_lengths[self.kept[indices]] // 2, self.sequence_length)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.source.records(self.kept[indices])
        rows = yield from self.source.shards.rows.read(extents, to_copy=True)
        limits = np.full_like(indices, self.sequence_length)
        paths = objects([self.path]).repeat(len(indices))
        return _PairBatch(rows, self.dtype, self._pad_id, extents.lengths, limits, paths)

    def trace(self, index: int) -> Plan[list[Trace]]:
        """A pair whose chosen side is cut has two parts."""
        records = self.kept[[index]]
        limit = self.sequence_length
        extents, numbers = yield from both(self.source.records(records), self.source.numbers(records))
        sides = (yield from self.source.shards.rows.read(extents)).joined(self.dtype)["rejected"]
        chosen = int(np.count_nonzero(sides == 0))
        rejected = min(len(sides) - chosen, limit)
        starts, lengths = np.array([(0, limit), (chosen, rejected)] if chosen > limit else [(0, chosen + rejected)]).T
        shards, numbers = extents.shards.repeat(len(starts)), numbers.repeat(len(starts))
        return (yield from self.trace_records(shards, numbers, starts, lengths))


class _PairBatch(LazyBatch):
    """Whole records of these `lengths`. Each has the limit for its sides, and the path that it comes from."""

    def __init__(
        self, rows: Buffers, dtype: np.dtype[Any], pad_id: int, lengths: Ints, limits: Ints, paths: Objects
    ) -> None:
        self.count = len(rows)
        self.kind = ("pairs", dtype, pad_id)
        self._rows, self._dtype, self._pad_id = rows, dtype, pad_id
        self._lengths, self._limits, self._paths = lengths, limits, paths

    def _sides(self, start: int, stop: int) -> dict[str, PaddedBatch]:
        data = self._rows.joined(np.uint8, start, stop)
        size = self._dtype.itemsize
        edges = running_total(self._lengths[start:stop])
        is_rejected = np.frombuffer(data, self._dtype)["rejected"] != 0
        turns = np.diff(is_rejected, prepend=False, append=False).nonzero()[0]
        changes = turns[::2]  # Where each rejected side begins. It must end with its record.
        if not np.array_equal(turns[1::2], edges[1:]) or (changes <= edges[:-1]).any():
            paths = " or ".join(sorted(set(self._paths[start:stop])))
            raise RecordError(
                f"A record of {paths} is no pair. Its field 'rejected' must be 0 on the chosen side, and then 1."
            )
        memory = Buffers.of([data.data.toreadonly()])
        sides = {}
        for (side, mask), firsts, ends in zip(_MASKS.items(), (edges[:-1], changes), (changes, edges[1:]), strict=True):
            lengths = np.minimum(ends - firsts, self._limits[start:stop])
            rows = memory.parts(np.zeros_like(firsts), firsts * size, lengths * size)
            layouts = objects([layout_of(self._dtype, "tokens", self._pad_id, mask)]).repeat(stop - start)
            sides[side] = PaddedBatch(TokenBatch(rows, layouts, None, 1, 0, None), lengths, {})
        return sides

    def batch(self, start: int, stop: int) -> dict[str, Ints]:
        return _joined({side: own.batch(0, own.count) for side, own in self._sides(start, stop).items()})

    def items(self, start: int, stop: int) -> list[Any]:
        chosen, rejected = (own.items(0, own.count) for own in self._sides(start, stop).values())
        return [_joined({"chosen": one, "rejected": other}) for one, other in zip(chosen, rejected, strict=True)]

    @staticmethod
    def merge(parts: Sequence[_PairBatch], order: Ints) -> LazyBatch:
        rows = Buffers.interleave([part._rows for part in parts], order)
        columns = zip(*((part._lengths, part._limits, part._paths) for part in parts), strict=True)
        return _PairBatch(rows, parts[0]._dtype, parts[0]._pad_id, *(np.concatenate(each)[order] for each in columns))


def _joined(sides: dict[str, dict[str, Ints]]) -> dict[str, Ints]:
    return {f"{side}_{key}": values for side, own in sides.items() for key, values in own.items()}
