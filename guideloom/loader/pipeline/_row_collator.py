"""Rows of text or ids, with their masks and labels, into padded arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, as_array, is_float, pad
from guideloom._ingest.tokenizers import UserTokenizer, as_ids
from guideloom.errors import RecordError

_INT32 = np.iinfo(np.int32)


@dataclass(frozen=True)
class RowCollator:
    """Makes a batch of rows. The fields are `DataPipeline`'s arguments."""

    tokenizer: UserTokenizer | None
    max_length: int
    ids_only: bool
    text_column: str
    ids_column: str
    mask_column: str
    pad_id: int
    label_column: str | None
    label_pad_id: int

    def __call__(self, rows: list[Any]) -> Any:
        ids: list[Any] = [self._content(row) for row in rows]
        texts = {number: content for number, content in enumerate(ids) if isinstance(content, str)}
        text_lengths = {}  # By row, the number of ids before a text was cut.
        if texts:
            if self.tokenizer is None:
                raise RecordError("The source has text, so the pipeline needs a tokenizer.")
            for number, encoded in zip(texts, self.tokenizer.encode_batch(list(texts.values())), strict=True):
                ids[number], text_lengths[number] = self.tokenizer.truncated(encoded, self.max_length), len(encoded)
        padded = self._padded(ids, self.pad_id)
        if padded.min() < _INT32.min or padded.max() > _INT32.max:
            raise RecordError(f"Token ids must fit 32 bits, but they range from {padded.min():,} to {padded.max():,}.")
        if self.ids_only:
            return padded.astype(np.int32)
        mask = (np.arange(self.max_length) < np.array([[len(row)] for row in ids])).astype(np.int32)
        for number, row in enumerate(rows):
            given = None if number in texts else self._given_mask(row, len(ids[number]))
            if given is not None:
                mask[number, : len(given)] = given[: self.max_length]
        batch = {"input_ids": padded.astype(np.int32), "attention_mask": mask}
        return batch if self.label_column is None else {**batch, "labels": self._labels(rows, text_lengths)}

    def _content(self, row: Any) -> str | Ints:
        """Return a row's ids if it has them, and otherwise its text."""
        if isinstance(row, str):
            return row
        if isinstance(row, Mapping):
            if row.get(self.ids_column) is not None:
                return as_ids(row[self.ids_column], f"The column {self.ids_column!r}")
            if row.get(self.text_column) is not None:
                return _as_text(row[self.text_column], self.text_column)
            if self.ids_column == "input_ids" and "tokens" in row and np.asarray(row["tokens"]).dtype.kind in "iu":
                return as_ids(row["tokens"], "The column 'tokens'")  # As `guideloom build` stores them.
            raise RecordError(
                f"A row has no value for {self.ids_column!r} or {self.text_column!r}; its columns are {list(row)}. "
                "Set text_column or ids_column, or leave such rows out."
            )
        if isinstance(row, list | tuple) or hasattr(row, "__array__"):
            return as_ids(row, "A row that is a list or an array")
        raise TypeError(f"A row must be a string, a dict, or a list or array of ids, not {type(row).__name__}.")

    def _given_mask(self, row: Any, length: int) -> Ints | None:
        if not isinstance(row, Mapping) or row.get(self.mask_column) is None:
            return None
        mask = as_ids(row[self.mask_column], f"The column {self.mask_column!r}")
        if len(mask) != length:
            raise RecordError(f"A row has {length:,} ids, but {len(mask):,} values in {self.mask_column!r}.")
        return mask

    def _labels(self, rows: list[Any], text_lengths: dict[int, int]) -> NDArray[Any]:
        labels = [self._label(row) for row in rows]
        for number, length in text_lengths.items():
            if self.tokenizer and labels[number].shape == (length,):  # A label for each token: cut as the ids were.
                labels[number] = self.tokenizer.truncated(labels[number], self.max_length)
        if len({label.ndim for label in labels}) > 1:
            raise RecordError(f"The column {self.label_column!r} has a number in some rows and a list in others.")
        # Python's floats have become float32. NumPy's floats keep their type, and integers beside them take it.
        floats = [label.dtype for label in labels if is_float(label.dtype) and label.size]
        dtype = np.result_type(*floats) if floats else np.dtype(np.int64)
        if dtype.itemsize == 1 and labels[0].ndim:  # float8 would round the padding.
            dtype = np.dtype(np.float32)
        labels = [label.astype(dtype, copy=False) for label in labels]
        return self._padded(labels, self.label_pad_id) if labels[0].ndim else np.stack(labels)

    def _label(self, row: Any) -> NDArray[Any]:
        if not isinstance(row, Mapping) or row.get(self.label_column) is None:
            found = f"its columns are {list(row)}" if isinstance(row, Mapping) else f"it is a {type(row).__name__}"
            raise RecordError(f"A row has no value for the label_column {self.label_column!r}; {found}.")
        value = row[self.label_column]
        label = as_array(value)
        if not (label.dtype.kind in "biu" or is_float(label.dtype)) or label.ndim > 1:
            raise RecordError(
                f"A label in {self.label_column!r} must be a number or a list of numbers, not {repr(value)[:80]}. "
                "Map class names to numbers first."
            )
        if not label.ndim and np.isnan(label):
            raise RecordError(f"A label in {self.label_column!r} is NaN, as an empty cell is. Leave such rows out.")
        return label.astype(np.float32) if label.dtype.kind == "f" and not hasattr(value, "dtype") else label

    def _padded(self, rows: list[NDArray[Any]], fill: int) -> NDArray[Any]:
        padded: NDArray[Any] = pad([row[: self.max_length] for row in rows], fill, (self.max_length,))
        return padded


def _as_text(value: Any, column: str) -> str:
    if isinstance(value, str) or (isinstance(value, int | float) and value == value):  # NaN marks an empty cell.
        return str(value)
    raise RecordError(f"The column {column!r} must hold text, not {repr(value)[:80]}.")
