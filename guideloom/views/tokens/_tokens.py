"""What next-token windows and packs share: rows of tokens that become inputs, labels and positions."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from guideloom._core import Ints, flag, pick_groups, running_total
from guideloom._core.kernels import IGNORED, Objects, TokenRows, layout_of, next_token_batch, objects
from guideloom._io import Buffers, Plan
from guideloom.storage import Decoder, LazyBatch, Storage, unstacked
from guideloom.storage.formats import token_field
from guideloom.storage.shards import Extents
from guideloom.views._descriptions import Description
from guideloom.views._open_view import OpenView, SampleType, Trace
from guideloom.views._stored import StoredView, opened
from guideloom.views._view import View
from guideloom.views.tokens._fields import Fields, Side

MAX_SEQUENCE_LENGTH = 2**30


def checked_shift(shift_labels: bool | None) -> bool:
    """No default is right for all models, and the wrong value trains without an error."""
    if shift_labels is None:
        raise TypeError(
            "shift_labels must be given. Write shift_labels=False for a model of transformers, which shifts the labels "
            "itself, or shift_labels=True for a loss of your own that compares logits[i] with labels[i]. A run that "
            "was begun without it goes on with shift_labels=True."
        )
    return flag("shift_labels", shift_labels)


class TrainingView(View[dict[str, Any]]):
    """A view that makes a model's inputs and labels of a storage's tokens."""

    storage: Storage[Any, Any]
    _flaws: tuple[str, ...] = ()  # Given by a recipe that relies on a default that has changed.

    def _open_as(self, make: Callable[[Decoder, Any], StoredView]) -> OpenView:
        view = opened(self.storage, make, self)
        view.info = replace(view.info, flaws=(*view.info.flaws, *self._flaws))
        return view


class TokenView(StoredView):
    """A view whose samples are made from rows of `width` tokens: one more than its inputs, if labels are shifted."""

    def __init__(
        self,
        decoder: Decoder,
        sequence_length: int,
        shifted: bool,
        fields: Mapping[str, Side],
        *,
        positions: bool,
        pad_id: int = 0,
    ) -> None:
        super().__init__(decoder)
        self.sequence_length, self.shift, self.positions = sequence_length, int(shifted), positions
        self.width, self.pad_id = sequence_length + self.shift, pad_id
        self._layout = objects([layout_of(self.dtype, token_field(self.path, self.dtype), pad_id)])
        self.has_loss_mask = "loss_mask" in (self.dtype.names or ())
        self.fields, self.further_keys = Fields.of(self.path, self.dtype, fields), tuple(fields)
        if positions:
            self.require_boundaries()

    @property
    def label_form(self) -> str:
        """Say in words what a sample has for each input."""
        labels = "shifted labels" if self.shift else "unshifted labels"
        return labels + (" and position_ids" if self.positions else "") + (f" and {self.fields}" if self.fields else "")

    def describe_tokens(self, description: Description) -> None:
        samples = SampleType(
            form=f"{self.sequence_length:,} input_ids with {self.label_form}",
            collate=None,
            rows=self.sequence_length,
            tokenizer=self.tokenizer,
            shifted=bool(self.shift),
            size=self.sequence_length * ((24 if self.positions else 16) + (self.fields.size if self.fields else 0)),
            stored_size=self.width * self.dtype.itemsize,
        )
        self.describe_samples(description, samples)

    @abstractmethod
    def rows_of(self, indices: Ints) -> Plan[Extents]:
        """Find the samples' rows, one read for each."""

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self.rows_of(np.array([index])))

    def token_batch(self, rows: Buffers, documents: Documents | None) -> TokenBatch:
        """Make a sample of each buffer, padded to `width`."""
        layouts = self._layout.repeat(len(rows))
        return TokenBatch(rows, layouts, documents, self.sequence_length, self.shift, self.fields)


class Documents(NamedTuple):
    """The parts of documents that fill some samples: sample i has those from `edges[i]` to `edges[i + 1]`."""

    lengths: Ints
    edges: Ints


class Blank(NamedTuple):
    """The rows of one sample that become padding without loss."""

    rows: NDArray[np.bool_]
    pad_id: int

    def apply(self, sample: dict[str, Any], shift: int, fields: Fields | None) -> None:
        length, follows_blank = len(sample["input_ids"]), np.append(False, self.rows[:-1])
        sample["input_ids"][self.rows[:length]] = self.pad_id
        sample["labels"][(self.rows | follows_blank)[shift:]] = IGNORED
        for name, side in fields.sides if fields else ():
            sample[name][self.rows[shift:] if side == "label" else self.rows[:length]] = np.zeros(
                (), sample[name].dtype
            )
        if "position_ids" in sample:  # What follows padding is a document of its own.
            columns, begins = np.arange(length), (sample["position_ids"] == 0) | (follows_blank & ~self.rows)[:length]
            sample["position_ids"][:] = columns - np.maximum.accumulate(np.where(begins, columns, 0))


class TokenBatch(LazyBatch):
    """Next-token samples, one for each buffer of rows. Each has its layout, since the sources of a mix may differ."""

    def __init__(
        self,
        rows: Buffers,
        layouts: Objects,
        documents: Documents | None,
        length: int,
        shift: int,
        fields: Fields | None,
    ) -> None:
        self.count, self.kind = len(rows), (length, shift, documents is None, fields)
        self._rows, self._layouts, self._documents, self._length = rows, layouts, documents, length
        self.shift, self.fields = shift, fields
        self._counts = rows.edges[1:] - rows.edges[:-1]
        self.blanks: dict[int, Blank] = {}  # By sample.

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        return self.padded_to(self._length, start, stop)

    def padded_to(self, length: int, start: int, stop: int) -> dict[str, Any]:
        """Make a batch with this many inputs in each sample."""
        own, lengths = slice(start, stop), None
        if documents := self._documents:
            lengths = documents.lengths[documents.edges[start] : documents.edges[stop]]
        rows = TokenRows(self._rows.pieces_of(start, stop), self._counts[own], self._layouts[own], lengths)
        batch: dict[str, Any] = next_token_batch(rows, length, self.shift)
        if self.fields:
            batch |= self.fields.batch(self._rows, start, stop, length, self.shift)
        for at in self.blanks.keys() & range(start, stop) if self.blanks else ():
            self.blanks[at].apply({name: values[at - start] for name, values in batch.items()}, self.shift, self.fields)
        return batch

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(self.batch(start, stop))

    @staticmethod
    def merge(parts: Sequence[TokenBatch], order: Ints) -> TokenBatch:
        rows, documents = Buffers.interleave([part._rows for part in parts], order), None
        if found := [part._documents for part in parts if part._documents]:
            picked, edges = pick_groups([each.edges for each in found], order)
            documents = Documents(np.concatenate([each.lengths for each in found])[picked], edges)
        layouts = np.concatenate([part._layouts for part in parts])[order]
        merged = TokenBatch(rows, layouts, documents, parts[0]._length, parts[0].shift, parts[0].fields)
        if any(part.blanks for part in parts):
            places, firsts = order.argsort(), running_total([part.count for part in parts]).tolist()
            for part, first in zip(parts, firsts, strict=False):
                merged.blanks |= {int(places[first + at]): blank for at, blank in part.blanks.items()}
        return merged
