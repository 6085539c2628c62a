"""What windows, packs and padded rows share: their settings, and making inputs, labels and positions of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, flag, pick_groups, running_total
from guideloom._core.kernels import IGNORED, Objects, TokenRows, layout_of, next_token_batch, objects
from guideloom._io import Buffers
from guideloom.storage.formats import token_field
from guideloom.storage.reading import Decoder, LazyBatch, unstacked
from guideloom.views._open_view import SampleType
from guideloom.views._settings import Needed, between
from guideloom.views._stored import OpenStorageView, StorageView
from guideloom.views.tokens._fields import FurtherFields, Side

MAX_SEQUENCE_LENGTH = 2**30


def _checked_shift(name: str, shift_labels: bool | None) -> bool:
    """No default is right for all models, and the wrong value trains without an error."""
    if shift_labels is None:
        raise TypeError(
            "shift_labels must be given. Write shift_labels=False for a model of transformers, which shifts the labels "
            "itself, or shift_labels=True for a loss of your own that compares logits[i] with labels[i]. A run that "
            "was begun without it goes on with shift_labels=True."
        )
    return flag(name, shift_labels)


TokenCount: TypeAlias = Annotated[int, between(1, MAX_SEQUENCE_LENGTH)]
TokenId: TypeAlias = Annotated[int, between(0, 2**32 - 1)]
ShiftLabels: TypeAlias = Annotated[
    bool | None,
    _checked_shift,
    Needed("Write `shift_labels: false` for a model of transformers, or `shift_labels: true` for a loss of your own."),
]


class OpenTokenView(OpenStorageView):
    """Makes each sample of `width` rows of tokens. With shifted labels, that is one more than the sample's inputs."""

    def __init__(
        self,
        view: StorageView[Any],
        decoder: Decoder,
        sequence_length: int,
        shift_labels: bool | None,
        fields: Mapping[str, Side],
        *,
        positions: bool,
        pad_id: int = 0,
    ) -> None:
        super().__init__(view, decoder)
        self.sequence_length = sequence_length
        self.shift = 1 if shift_labels else 0
        self.width = sequence_length + self.shift
        self.positions = positions
        self.pad_id = pad_id
        self._layout = objects([layout_of(self.dtype, token_field(self.path, self.dtype), pad_id)])
        self.has_loss_mask = "loss_mask" in (self.dtype.names or ())
        self.fields = FurtherFields.of(self.path, self.dtype, fields)
        self.further_keys = tuple(fields)
        if positions:
            self.require_boundaries()

    @property
    def label_form(self) -> str:
        """Say in words what a sample has for each input."""
        labels = "shifted labels" if self.shift else "unshifted labels"
        return labels + (" and position_ids" if self.positions else "") + (f" and {self.fields}" if self.fields else "")

    def full_length_samples(self) -> SampleType:
        """Return the type of samples that all have `sequence_length` inputs."""
        return SampleType(
            form=f"{self.sequence_length:,} input_ids with {self.label_form}",
            collate=None,
            rows=self.sequence_length,
            shifted=bool(self.shift),
            size=self.sequence_length * ((24 if self.positions else 16) + (self.fields.size if self.fields else 0)),
            stored_size=self.width * self.dtype.itemsize,
        )

    def token_batch(self, rows: Buffers, documents: DocumentPieces | None) -> TokenBatch:
        """Make a sample of each buffer, padded to `width`."""
        layouts = self._layout.repeat(len(rows))
        return TokenBatch(rows, layouts, documents, self.sequence_length, self.shift, self.fields)


class DocumentPieces(NamedTuple):
    """The pieces of documents that fill some samples. Sample i has the pieces from `edges[i]` to `edges[i + 1]`."""

    lengths: Ints
    edges: Ints


class Blank(NamedTuple):
    """The rows of one sample that become padding without loss."""

    rows: NDArray[np.bool_]
    pad_id: int

    def apply(self, sample: dict[str, Any], shift: int, fields: FurtherFields | None) -> None:
        length = len(sample["input_ids"])
        follows_blank = np.append(False, self.rows[:-1])
        sample["input_ids"][self.rows[:length]] = self.pad_id
        sample["labels"][(self.rows | follows_blank)[shift:]] = IGNORED
        for name, side in fields.sides if fields else ():
            blank = self.rows[shift:] if side == "label" else self.rows[:length]
            sample[name][blank] = np.zeros((), sample[name].dtype)
        if "position_ids" in sample:  # What follows padding is a document of its own.
            columns = np.arange(length)
            begins = (sample["position_ids"] == 0) | (follows_blank & ~self.rows)[:length]
            sample["position_ids"][:] = columns - np.maximum.accumulate(np.where(begins, columns, 0))


class TokenBatch(LazyBatch):
    """Next-token samples, one for each buffer of rows. Each has its layout, since the sources of a mix may differ."""

    def __init__(
        self,
        rows: Buffers,
        layouts: Objects,
        documents: DocumentPieces | None,
        length: int,
        shift: int,
        fields: FurtherFields | None,
    ) -> None:
        self.count = len(rows)
        self.kind = (length, shift, documents is None, fields)
        self._rows, self._layouts, self._documents, self._length = rows, layouts, documents, length
        self.shift, self.fields = shift, fields
        self._counts = rows.edges[1:] - rows.edges[:-1]
        self.blanks: dict[int, Blank] = {}  # By sample.

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        return self.padded_to(self._length, start, stop)

    def padded_to(self, length: int, start: int, stop: int) -> dict[str, Any]:
        """Make a batch with this many inputs in each sample."""
        own = slice(start, stop)
        lengths = None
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
        rows = Buffers.interleave([part._rows for part in parts], order)
        documents = None
        if found := [part._documents for part in parts if part._documents]:
            picked, edges = pick_groups([each.edges for each in found], order)
            documents = DocumentPieces(np.concatenate([each.lengths for each in found])[picked], edges)
        layouts = np.concatenate([part._layouts for part in parts])[order]
        merged = TokenBatch(rows, layouts, documents, parts[0]._length, parts[0].shift, parts[0].fields)
        if any(part.blanks for part in parts):
            places = order.argsort()
            firsts = running_total([part.count for part in parts]).tolist()
            for part, first in zip(parts, firsts, strict=False):
                merged.blanks |= {int(places[first + at]): blank for at, blank in part.blanks.items()}
        return merged
