"""What next-token windows and packs share: rows of tokens that become inputs, labels and positions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from guideloom._kernels import IGNORED, Objects, TokenRows, layout_of, next_token_batch, objects
from guideloom._shards import Extents
from guideloom._util import Ints, pick_groups, running_total
from guideloom.dataset._descriptions import Description
from guideloom.dataset._open_view import SampleType, Trace
from guideloom.dataset._stored import MIB, StoredView, fitting
from guideloom.io import Buffers, Plan
from guideloom.storage import Decoder, LazyBatch, unstacked
from guideloom.storage_format import token_field

MAX_SEQUENCE_LENGTH = 2**30


class TokenView(StoredView):
    """A view whose samples are made from rows of `width` tokens: one more than its inputs, if labels are shifted."""

    def __init__(
        self, decoder: Decoder, sequence_length: int, shifted: bool, *, positions: bool, pad_id: int = 0
    ) -> None:
        super().__init__(decoder)
        self.sequence_length, self.shift, self.positions = sequence_length, int(shifted), positions
        self.width, self.pad_id = sequence_length + self.shift, pad_id
        self._layout = objects([layout_of(self.dtype, token_field(self.path, self.dtype), pad_id)])
        self.has_loss_mask = "loss_mask" in (self.dtype.names or ())
        if positions:
            self.require_boundaries()

    def describe_tokens(self, description: Description) -> None:
        labels = "shifted labels" if self.shift else "unshifted labels"
        samples = SampleType(
            form=f"{self.sequence_length:,} input_ids with {labels}{' and position_ids' if self.positions else ''}",
            collate=None,
            rows=self.sequence_length,
            tokenizer=self.tokenizer,
            shifted=bool(self.shift),
            size=8 * self.sequence_length * (3 if self.positions else 2),
            stored_size=self.width * self.dtype.itemsize,
        )
        lazy_group_size = self.lazy_group_size(samples.stored_size)
        self.describe(description, samples, fitting(8 * MIB, samples.size), lazy_group_size)

    @abstractmethod
    def rows_of(self, indices: Ints) -> Plan[Extents]:
        """Find the samples' rows, one read for each."""

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self.rows_of(np.array([index])))

    def token_batch(self, rows: Buffers, documents: Documents | None) -> LazyBatch:
        """Make a sample of each buffer, padded to `width`."""
        return TokenBatch(rows, self._layout.repeat(len(rows)), documents, self.sequence_length, self.shift)


class Documents(NamedTuple):
    """The parts of documents that fill some samples: sample i has those from `edges[i]` to `edges[i + 1]`."""

    lengths: Ints
    edges: Ints


class Blank(NamedTuple):
    """The rows of one sample that become padding without loss."""

    rows: NDArray[np.bool_]
    pad_id: int

    def apply(self, sample: dict[str, Ints], shift: int) -> None:
        length, follows_blank = len(sample["input_ids"]), np.append(False, self.rows[:-1])
        sample["input_ids"][self.rows[:length]] = self.pad_id
        sample["labels"][(self.rows | follows_blank)[shift:]] = IGNORED
        if "position_ids" in sample:  # What follows padding is a document of its own.
            columns, begins = np.arange(length), (sample["position_ids"] == 0) | (follows_blank & ~self.rows)[:length]
            sample["position_ids"][:] = columns - np.maximum.accumulate(np.where(begins, columns, 0))


class TokenBatch(LazyBatch):
    """Next-token samples, one for each buffer of rows. Each has its layout, since the sources of a mix may differ."""

    def __init__(self, rows: Buffers, layouts: Objects, documents: Documents | None, length: int, shift: int) -> None:
        self.count, self.kind = len(rows), (length, shift, documents is None)
        self._rows, self._layouts, self._documents, self._length, self._shift = rows, layouts, documents, length, shift
        self._counts = rows.edges[1:] - rows.edges[:-1]
        self.blanks: dict[int, Blank] = {}  # By sample.

    def batch(self, start: int, stop: int) -> dict[str, Ints]:
        own, lengths = slice(start, stop), None
        if documents := self._documents:
            lengths = documents.lengths[documents.edges[start] : documents.edges[stop]]
        rows = TokenRows(self._rows.pieces_of(start, stop), self._counts[own], self._layouts[own], lengths)
        batch = next_token_batch(rows, self._length, self._shift)
        for at in self.blanks.keys() & range(start, stop) if self.blanks else ():
            self.blanks[at].apply({name: values[at - start] for name, values in batch.items()}, self._shift)
        return batch

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(self.batch(start, stop))

    @staticmethod
    def merge(parts: Sequence[TokenBatch], order: Ints) -> LazyBatch:
        rows, documents = Buffers.interleave([part._rows for part in parts], order), None
        if found := [part._documents for part in parts if part._documents]:
            picked, edges = pick_groups([each.edges for each in found], order)
            documents = Documents(np.concatenate([each.lengths for each in found])[picked], edges)
        layouts = np.concatenate([part._layouts for part in parts])[order]
        merged = TokenBatch(rows, layouts, documents, parts[0]._length, parts[0]._shift)
        if any(part.blanks for part in parts):
            places, firsts = order.argsort(), running_total([part.count for part in parts]).tolist()
            for part, first in zip(parts, firsts, strict=False):
                merged.blanks |= {int(places[first + at]): blank for at, blank in part.blanks.items()}
        return merged
