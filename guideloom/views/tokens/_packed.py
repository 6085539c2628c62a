"""Whole documents, packed into rows of one length. Only their stored lengths are read to plan that."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from guideloom._core import Ints, ranges, running_total, whole_number
from guideloom._io import Plan, run
from guideloom.errors import RecordError
from guideloom.storage import Decoder, LazyBatch, Storage
from guideloom.storage.shards import Extents, RecordSource
from guideloom.views._descriptions import Packs
from guideloom.views._open_view import OpenView
from guideloom.views._stored import checked_stream
from guideloom.views._view import View
from guideloom.views.tokens._best_fit import best_fit
from guideloom.views.tokens._fields import Side, checked_fields, fields_repr
from guideloom.views.tokens._overflow import (
    CONVERSATION_CHOICES,
    checked_overflow,
    described_overflow,
    losing_all_targets,
)
from guideloom.views.tokens._tokens import MAX_SEQUENCE_LENGTH, Documents, TokenView, TrainingView, checked_shift

MAX_PIECES = 500_000_000  # Planning takes about 75 bytes for each.


@dataclass(frozen=True)
class PackingReport:
    """How well the documents fit. `fill` is the share of all packs' slots that hold tokens rather than padding."""

    packs: int
    fill: float
    tokens: int
    dropped_tokens: int
    documents: int
    long_documents: int


class PackedDataset(TrainingView):
    """Whole documents, packed best-fit into `input_ids`, `labels` and `position_ids` of `sequence_length`.

    Positions start at 0 in each document, and again in the padding. A label is -100 on padding, where one document
    would predict the next, and where a stored "loss_mask" is 0. The packs follow from the stored lengths alone.

    Args:
        shift_labels: As in `CausalLMDataset`.
        overflow: What to do with a document that is longer than a pack: "split" it into full packs and a rest,
            "truncate" it, "drop" it, or raise an "error". The default is "error" for data with a loss mask, and else
            "split". "truncate" drops a document that would keep no target, and "truncate_all" keeps that too.
        pad_id: The input in the slots that are left over.
        fields: As in `CausalLMDataset`.
    """

    fields: Mapping[str, Side] = MappingProxyType({})  # Views that release 0.1.0 pickled have none of their own.

    def __init__(
        self,
        storage: Storage[Any, Any] | View[Any],
        sequence_length: int,
        *,
        shift_labels: bool | None = None,
        overflow: Literal["split", "truncate", "truncate_all", "drop", "error"] | None = None,
        pad_id: int = 0,
        fields: Mapping[str, Side] | None = None,
    ) -> None:
        self.storage = checked_stream(storage, "PackedDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, MAX_SEQUENCE_LENGTH)
        self.shift_labels = checked_shift(shift_labels)
        self.overflow = checked_overflow(overflow, ["split", "truncate", "truncate_all", "drop", "error"])
        self.pad_id = whole_number("pad_id", pad_id, 0, 2**32 - 1)
        self.fields = checked_fields(fields)

    def report(self) -> PackingReport:
        """Count the packs, their fill, and what `overflow` did."""
        view = self._reader()._opened
        assert isinstance(view, _OpenPacks)
        return view.packing.report

    def _open(self) -> OpenView:
        return self._open_as(_OpenPacks)

    def __repr__(self) -> str:
        return (
            f"PackedDataset({self.storage!r}, sequence_length={self.sequence_length}, "
            f"shift_labels={self.shift_labels}, overflow={self.overflow!r}, pad_id={self.pad_id}"
            f"{fields_repr(self.fields)})"
        )


class _Packing:
    """Pack i is the runs of the stream's rows that `starts` and `lengths` give from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, path: str, source: RecordSource, capacity: int, overflow: str | None) -> None:
        is_masked = "loss_mask" in (source.shards.dtype.names or ())
        overflow = overflow or ("error" if is_masked else "split")
        pieces = max(source.num_records, source.num_rows // capacity if overflow == "split" else 0)
        if pieces > MAX_PIECES:
            raise ValueError(
                f"Packing {path} would place {pieces:,} documents or pieces of them, and the limit is {MAX_PIECES:,}. "
                "Use CausalLMDataset(document_masking=True), which plans nothing."
            )
        offsets = run(source.record_starts())
        starts, lengths = offsets[:-1], np.diff(offsets)
        long = lengths > capacity
        if overflow == "error" and long.any():
            choices = "pass overflow='split', 'truncate' or 'drop'."
            if is_masked:
                choices = (
                    f"{CONVERSATION_CHOICES}. overflow='split' parts answers from their prompts, and continues a run "
                    "that was begun without overflow."
                )
            raise RecordError(
                f"Document {long.argmax():,} of {path} has {lengths[long.argmax()]:,} tokens, but sequence_length is "
                f"{capacity:,} (documents that are too long: {long.sum():,} of {len(long):,}, with up to "
                f"{lengths.max():,} tokens). Raise it, or {choices}"
            )
        if overflow == "split" and is_masked and long.any():
            warnings.warn(
                f"overflow='split' cuts {long.sum():,} of {len(long):,} documents in {path}, which has a loss_mask. A "
                "pack may then have no target, and a batch of such packs has a loss of NaN.",
                stacklevel=1,
            )
        if overflow == "truncate" and is_masked:
            dropped = losing_all_targets(source, long, capacity)
        else:
            dropped = long & (overflow == "drop")
        self.dropped_documents = int(dropped.sum())
        counts = -(-lengths // capacity) if overflow == "split" else (lengths > 0) & ~dropped
        counts = counts.astype(np.int64, copy=False)
        skipped = capacity * ranges(np.zeros_like(counts), counts)
        starts = starts.repeat(counts) + skipped
        lengths = np.minimum(lengths.repeat(counts) - skipped, capacity).astype(np.int32)
        del offsets, counts, skipped

        order, self.edges = best_fit(lengths, capacity)
        self.starts, self.lengths = starts[order], lengths[order]
        packs, tokens = len(self.edges) - 1, int(lengths.sum(dtype=np.int64))
        fill = tokens / (packs * capacity) if packs else 0.0
        self.report = PackingReport(packs, fill, tokens, source.num_rows - tokens, len(long), int(long.sum()))


# Readers that are open at once, such as a view's own and a loader's, share one packing. So do forked workers.
_packings: WeakValueDictionary[tuple[str, str, int, str | None], _Packing] = WeakValueDictionary()


class _OpenPacks(TokenView):
    def __init__(self, decoder: Decoder, view: PackedDataset) -> None:
        super().__init__(
            decoder, view.sequence_length, view.shift_labels, view.fields, positions=True, pad_id=view.pad_id
        )
        key = self.path, self.source.fingerprint, view.sequence_length, view.overflow
        packing = _packings.get(key) or _Packing(self.path, self.source, view.sequence_length, view.overflow)
        self.packing = _packings[key] = packing
        description = Packs(
            path=self.path,
            data=self.source.fingerprint,
            length=packing.report.packs,
            sequence_length=view.sequence_length,
            shift_labels=view.shift_labels,
            overflow=described_overflow(view.overflow, "split", packing.dropped_documents),
            pad_id=view.pad_id,
            fields=tuple(view.fields.items()),
        )
        self.describe_tokens(description)

    def _extents(self, indices: Ints) -> Plan[Extents]:
        """Find the packs' documents, one read for each."""
        firsts, lasts = self.packing.edges[indices], self.packing.edges[indices + 1]
        chosen = ranges(firsts, lasts - firsts)
        return self.source.extents(self.packing.starts[chosen], self.packing.lengths[chosen].astype(np.int64))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self._extents(indices)
        rows = yield from self.source.shards.rows.read(extents, to_copy=True)
        edges = running_total(self.packing.edges[indices + 1] - self.packing.edges[indices])
        padding = self.width - np.diff(running_total(extents.lengths)[edges])
        padded = padding > 0  # Positions start again in the padding, as in one more document.
        lengths = np.insert(extents.lengths, edges[1:][padded], padding[padded])
        return self.token_batch(rows.grouped(edges), Documents(lengths, edges + running_total(padded)))

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        extents, edges = (yield from self._extents(indices)), self.packing.edges
        return extents._replace(
            reads=np.arange(len(indices)).repeat(edges[indices + 1] - edges[indices])[extents.reads]
        )

    def holding_rows(self, start: int, stop: int) -> Ints:
        pieces = ((self.packing.starts >= start) & (self.packing.starts < stop)).nonzero()[0]
        return self.packing.edges.searchsorted(pieces, "right") - 1
