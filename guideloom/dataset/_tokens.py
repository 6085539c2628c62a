"""What next-token windows and packs share: rows of tokens that become inputs, labels and positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from guideloom._kernels import DocumentSegments, next_token_batch
from guideloom._util import Ints, ranges, running_total
from guideloom.dataset._descriptions import Description
from guideloom.dataset._interleave import interleave
from guideloom.dataset._open_view import SampleType
from guideloom.dataset._stored import MIB, StoredView, fitting
from guideloom.errors import SchemaError
from guideloom.storage import Decoder, LazyBatch, unstacked

MAX_SEQUENCE_LENGTH = 2**30


def token_field(path: str, dtype: np.dtype[Any]) -> str | None:
    """Name the field that holds the tokens, or return None if the rows are plain integers."""
    names = [name for name in dtype.names or () if name != "loss_mask"]
    field = "tokens" if "tokens" in names else names[0] if len(names) == 1 else None
    if (dtype if field is None else dtype[field]).kind not in "iu":
        raise SchemaError(
            f"{path} has rows of {dtype}, but tokens must be one integer a row, in a field named 'tokens' or in the "
            "only one. For other data, use StreamDataset."
        )
    if "loss_mask" in (dtype.names or ()) and dtype["loss_mask"].kind not in "biuf":
        raise SchemaError(f"{path} has a loss_mask of {dtype['loss_mask']}, but it must be one number a row.")
    return field


def _token_dtype(path: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype through which the same rows have just "tokens" and, if one is stored, "loss_mask"."""
    field, stored = token_field(path, dtype), dtype.fields
    if field is None or stored is None:
        return np.dtype([("tokens", dtype)])
    fields = {"tokens": stored[field]} | ({"loss_mask": stored["loss_mask"]} if "loss_mask" in stored else {})
    formats, offsets = [entry[0] for entry in fields.values()], [entry[1] for entry in fields.values()]
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


class TokenView(StoredView):
    """A view whose samples are made from rows of `width` tokens: one more than its inputs, if labels are shifted."""

    def __init__(self, decoder: Decoder, sequence_length: int, shifted: bool, *, positions: bool) -> None:
        super().__init__(decoder)
        self.sequence_length, self.shift, self.positions = sequence_length, int(shifted), positions
        self.width = sequence_length + self.shift
        self.token_dtype = _token_dtype(self.path, self.dtype)
        self.has_loss_mask = "loss_mask" in (self.dtype.names or ())
        if positions:
            self.require_boundaries()

    def describe_tokens(self, description: Description, most_at_once: int = 2048) -> None:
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
        lazy_group_size = fitting(4 * MIB, samples.stored_size, most_at_once)
        self.describe(description, samples, fitting(8 * MIB, samples.size), lazy_group_size)


def laid_out(lengths: Ints, width: int) -> DocumentSegments:
    """Lay parts of documents end to end in rows of `width`. None is empty, or crosses the end of a row."""
    starts = lengths.cumsum() - lengths
    rows = starts // width
    return DocumentSegments(rows, (starts - rows * width).astype(np.min_scalar_type(width)), lengths)


class TokenBatch(LazyBatch):
    """Next-token samples. A batch of `rows` has "tokens", and may have a "loss_mask"."""

    kind = "tokens"

    def __init__(self, rows: LazyBatch, documents: DocumentSegments | None, shift: int) -> None:
        self.count, self._rows, self._documents, self._shift = rows.count, rows, documents, shift

    def batch(self, start: int, stop: int) -> dict[str, Ints]:
        columns, documents = self._rows.batch(start, stop), self._documents
        if documents is not None:
            own = slice(*documents.rows.searchsorted((start, stop)).tolist())
            documents = DocumentSegments(documents.rows[own] - start, documents.columns[own], documents.lengths[own])
        return next_token_batch(columns["tokens"], columns.get("loss_mask"), documents, self._shift)

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(self.batch(start, stop))

    @staticmethod
    def merge(parts: Sequence[TokenBatch], order: Ints) -> LazyBatch:
        owners = running_total([part.count for part in parts])[1:].searchsorted(order, "right")
        rows, documents = interleave([part._rows for part in parts], owners), None
        if found := [part._documents for part in parts if part._documents is not None]:
            _, columns, lengths = map(np.concatenate, zip(*found, strict=True))
            firsts = np.flatnonzero(columns == 0)
            counts = np.diff(firsts, append=len(columns))[order]
            picked = ranges(firsts[order], counts)
            documents = DocumentSegments(np.arange(len(order)).repeat(counts), columns[picked], lengths[picked])
        return TokenBatch(rows, documents, parts[0]._shift)
