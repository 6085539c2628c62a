"""Whole documents, packed into rows of one length. Only their stored lengths are read to plan that."""

from __future__ import annotations

import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, get_args
from weakref import WeakValueDictionary

import numpy as np

from guideloom._core import Ints, ranges, running_total
from guideloom._io import Plan, run
from guideloom.errors import RecordError
from guideloom.storage.reading import Decoder, LazyBatch, held_by
from guideloom.storage.shards.read import Extents, RecordSource
from guideloom.views._open_view import OpenView
from guideloom.views._stored import StorageView
from guideloom.views._view import shared_reader
from guideloom.views.tokens._best_fit import best_fit
from guideloom.views.tokens._fields import FieldSides
from guideloom.views.tokens._overflow import (
    CONVERSATION_CHOICES,
    described_overflow,
    losing_all_targets,
    overflow_among,
)
from guideloom.views.tokens._tokens import DocumentPieces, OpenTokenView, ShiftLabels, TokenCount, TokenId

MAX_PIECES = 500_000_000  # Planning takes about 75 bytes for each.

_Choice = Literal["split", "truncate", "truncate_all", "drop", "error"]
PackOverflow = Annotated[_Choice | None, overflow_among(*get_args(_Choice))]


@dataclass(frozen=True)
class PackingReport:
    """How well the documents fit. `fill` is the share of all packs' slots that hold tokens rather than padding."""

    packs: int
    fill: float
    tokens: int
    dropped_tokens: int
    documents: int
    long_documents: int


@dataclass(frozen=True)
class PackedDataset(StorageView[dict[str, Any]], tag="packed"):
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

    sequence_length: TokenCount
    _: KW_ONLY
    shift_labels: ShiftLabels = None
    overflow: PackOverflow = None
    pad_id: TokenId = 0
    fields: FieldSides = None

    def report(self) -> PackingReport:
        """Count the packs, their fill, and what `overflow` did."""
        view = held_by(shared_reader(self))
        assert isinstance(view, _OpenPacks)
        return view.packing.report

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenPacks(self, decoder)


class _Packing:
    """The plan of all packs. Pack i has the pieces from `edges[i]` to `edges[i + 1]`.

    A piece is a document or a part of one: `lengths[n]` rows of the storage, from row `starts[n]` on.
    """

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
        packs = len(self.edges) - 1
        tokens = int(lengths.sum(dtype=np.int64))
        fill = tokens / (packs * capacity) if packs else 0.0
        self.report = PackingReport(packs, fill, tokens, source.num_rows - tokens, len(long), int(long.sum()))


# Readers that are open at once, such as a view's own and a loader's, share one packing. So do forked workers.
_packings: WeakValueDictionary[tuple[str, str, int, str | None], _Packing] = WeakValueDictionary()


class _OpenPacks(OpenTokenView):
    def __init__(self, view: PackedDataset, decoder: Decoder) -> None:
        super().__init__(
            view, decoder, view.sequence_length, view.shift_labels, view.fields, positions=True, pad_id=view.pad_id
        )
        key = self.path, self.source.fingerprint, view.sequence_length, view.overflow
        packing = _packings.get(key) or _Packing(self.path, self.source, view.sequence_length, view.overflow)
        self.packing = _packings[key] = packing
        self.truncation_drops_records = view.overflow == "truncate" and packing.dropped_documents > 0
        overflow = described_overflow(view.overflow, "split", packing.dropped_documents)
        self.set_info(packing.report.packs, self.full_length_samples(), found={"overflow": overflow})

    def _extents(self, indices: Ints) -> Plan[Extents]:
        """Return the row ranges that hold each piece of some packs."""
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
        return self.token_batch(rows.grouped(edges), DocumentPieces(lengths, edges + running_total(padded)))

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        extents = yield from self._extents(indices)
        piece_counts = self.packing.edges[indices + 1] - self.packing.edges[indices]
        packs = np.arange(len(indices)).repeat(piece_counts)
        return extents._replace(reads=packs[extents.reads])

    def samples_with_rows(self, start: int, stop: int) -> Ints:
        pieces = ((self.packing.starts >= start) & (self.packing.starts < stop)).nonzero()[0]
        return self.packing.edges.searchsorted(pieces, "right") - 1
