"""Whole documents, packed into rows of one length. Only their stored lengths are read to plan that."""

import warnings
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np

from guideloom._support import Ints, flag, ranges, running_total, whole_number
from guideloom.dataset._best_fit import best_fit
from guideloom.dataset._causal import MAX_SEQUENCE_LENGTH, TokenSamples
from guideloom.dataset._drafts import Runs, TokenRows
from guideloom.dataset._plain import checked_stream
from guideloom.dataset._samples import Samples, Trace
from guideloom.dataset._view import View
from guideloom.errors import RecordError
from guideloom.filesystem._offsets import Pieces
from guideloom.filesystem._shards import FileSystemStream
from guideloom.io._plan import Plan, run, together
from guideloom.storage._decoders import Decoder
from guideloom.storage._storages import AnyStreamStorage

MAX_PIECES = 500_000_000  # Planning takes about 75 bytes for each.
_SHARDS_AT_ONCE = 256


@dataclass(frozen=True)
class PackingReport:
    """How well the documents fit. `fill` is the share of all packs' slots that hold tokens rather than padding."""

    packs: int
    fill: float
    tokens: int
    dropped_tokens: int
    documents: int
    long_documents: int


class PackedDataset(View[dict[str, Ints]]):
    """Whole documents, packed best-fit into `input_ids`, `labels` and `position_ids` of `sequence_length`.

    Positions start at 0 in each document, and again in the padding. A label is -100 on padding, where one document
    would predict the next, and where a stored "loss_mask" is 0. The packs follow from the stored lengths alone.

    Args:
        shift_labels: As in `CausalLMDataset`.
        overflow: What to do with a document that is longer than a pack: "split" it into full packs and a rest,
            "truncate" it, "drop" it, or raise an "error".
        pad_id: The input in the slots that are left over.
    """

    def __init__(
        self,
        storage: AnyStreamStorage[Any, Any],
        sequence_length: int,
        *,
        shift_labels: bool = True,
        overflow: Literal["split", "truncate", "drop", "error"] = "split",
        pad_id: int = 0,
    ) -> None:
        if overflow not in ("split", "truncate", "drop", "error"):
            raise ValueError(f"overflow must be 'split', 'truncate', 'drop' or 'error', not {overflow!r}.")
        self.storage = checked_stream(storage, "PackedDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, MAX_SEQUENCE_LENGTH)
        self.shift_labels, self.overflow = flag("shift_labels", shift_labels), overflow
        self.pad_id = whole_number("pad_id", pad_id, 0, 2**32 - 1)

    def report(self) -> PackingReport:
        """Count the packs, their fill, and what `overflow` did."""
        samples = self._reader()._opened
        assert isinstance(samples, _Packs)
        return samples.packing.report

    def _open(self) -> Samples:
        return _Packs(self, self.storage._open())

    def _settings(self) -> str:
        return (
            f"sequence_length={self.sequence_length}, shift_labels={self.shift_labels}, overflow={self.overflow!r}, "
            f"pad_id={self.pad_id}"
        )

    def __repr__(self) -> str:
        return f"PackedDataset({self.storage!r}, {self._settings()})"


class _Packing:
    """Pack i is the runs of the stream's rows that `starts` and `lengths` give from `edges[i]` to `edges[i + 1]`."""

    def __init__(self, path: str, shards: FileSystemStream, capacity: int, overflow: str) -> None:
        pieces = max(shards.num_records, shards.num_rows // capacity if overflow == "split" else 0)
        if pieces > MAX_PIECES:
            raise ValueError(
                f"Packing {path} would place {pieces:,} documents or pieces of them, and the limit is {MAX_PIECES:,}. "
                "Use CausalLMDataset(document_masking=True), which plans nothing."
            )
        offsets = run(_record_offsets(shards))
        starts, lengths = offsets[:-1], np.diff(offsets)
        long = lengths > capacity
        if overflow == "error" and long.any():
            raise RecordError(
                f"Document {long.argmax():,} of {path} has {lengths[long.argmax()]:,} tokens, but sequence_length is "
                f"{capacity:,} (documents that are too long: {long.sum():,}). Raise it, or pass overflow='split', "
                "'truncate' or 'drop'."
            )
        if overflow != "drop" and long.any() and "loss_mask" in (shards.dtype.names or ()):
            warnings.warn(
                f"{long.sum():,} of {len(long):,} documents in {path} are cut to {capacity:,} tokens. With its "
                "loss_mask, a pack may then have no target, and a batch of such packs has a loss of NaN. Raise "
                "sequence_length, or pass overflow='drop'.",
                stacklevel=1,
            )
        counts = -(-lengths // capacity) if overflow == "split" else (lengths > 0) & ~(long & (overflow == "drop"))
        counts = counts.astype(np.int64, copy=False)
        skipped = capacity * ranges(np.zeros_like(counts), counts)
        starts = starts.repeat(counts) + skipped
        lengths = np.minimum(lengths.repeat(counts) - skipped, capacity).astype(np.int32)
        del offsets, counts, skipped

        order, self.edges = best_fit(lengths, capacity)
        self.starts, self.lengths = starts[order], lengths[order]
        packs, tokens = len(self.edges) - 1, int(lengths.sum(dtype=np.int64))
        fill = tokens / (packs * capacity) if packs else 0.0
        self.report = PackingReport(packs, fill, tokens, shards.num_rows - tokens, len(long), int(long.sum()))


def _record_offsets(shards: FileSystemStream) -> Plan[Ints]:
    """Read where each record starts in the stream, and where the last one ends."""
    offsets = np.full(shards.num_records + 1, shards.num_rows)
    used, counts = shards.table.records.nonzero()[0].tolist(), shards.table.records.tolist()
    for first in range(0, len(used), _SHARDS_AT_ONCE):
        group = used[first : first + _SHARDS_AT_ONCE]
        found = yield from together(*(shards.record_offsets(shard, 0, counts[shard]) for shard in group))
        for shard, entries in zip(group, found, strict=True):
            offsets[shards.first_record[shard] : shards.first_record[shard + 1]] = (
                entries[:-1] + shards.first_row[shard]
            )
    return offsets


# Readers that are open at once, such as a view's own and a loader's, share one packing. So do forked workers.
_packings: WeakValueDictionary[tuple[str, str, int, str], _Packing] = WeakValueDictionary()


class _Packs(TokenSamples):
    def __init__(self, view: PackedDataset, decoder: Decoder) -> None:
        super().__init__(view.storage.storage_dir, decoder, view.sequence_length, view.shift_labels, positions=True)
        key = self.path, self.fingerprint, self.rows, view.overflow
        packing = _packings.get(key) or _Packing(self.path, self.shards, self.rows, view.overflow)
        self.packing = _packings[key] = packing
        self.length, self._pad_id = packing.report.packs, view.pad_id
        self.description = f"PackedDataset({view._settings()})"

    @property
    def draft_size(self) -> int:
        # Each document is read as an object of its own, and thousands of those at once set off the garbage collector.
        return min(super().draft_size, max(1, 1024 * self.length // max(1, len(self.packing.starts))))

    def _pieces(self, indices: Ints) -> tuple[Pieces, Ints]:
        """Return the packs' documents, and where each pack starts and ends among them."""
        firsts = self.packing.edges[indices]
        counts = self.packing.edges[indices + 1] - firsts
        chosen = ranges(firsts, counts)
        lengths = self.packing.lengths[chosen].astype(np.int64)
        return self.shards.split(self.packing.starts[chosen], lengths), running_total(counts)

    def draft(self, indices: Ints) -> Plan[TokenRows]:
        pieces, edges = self._pieces(indices)
        views, dtype = (yield from self.shards.fetch(pieces)), self.shards.dtype
        used = np.diff(running_total(pieces.lengths)[edges])
        padding, shape = self.width - used, (len(indices), self.width)

        zeros, parts = memoryview(bytes(self.width * dtype.itemsize)), []
        for (first, last), size in zip(pairwise(edges.tolist()), (padding * dtype.itemsize).tolist(), strict=True):
            parts += views[first:last]
            parts.append(zeros[:size])
        tokens, loss_mask = self.fields(np.ndarray(shape, dtype, bytearray().join(parts)))

        if loss_mask is None or self._pad_id:
            real = np.tile([True, False], len(used)).repeat(np.column_stack([used, padding]).ravel()).reshape(shape)
            loss_mask = real if loss_mask is None else loss_mask  # A stored one is 0 on the padding already.
            if self._pad_id:
                tokens = tokens.astype(tokens.dtype if self._pad_id <= np.iinfo(tokens.dtype).max else "i8", copy=False)
                tokens[~real] = self._pad_id
        lengths = np.insert(pieces.lengths, edges[1:], padding)
        return TokenRows(tokens, loss_mask, Runs.of(lengths[lengths > 0], self.width), self.shifted)

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self._pieces(np.array([index]))[0])
