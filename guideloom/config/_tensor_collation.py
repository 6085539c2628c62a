"""Lists of samples into batches of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from guideloom._core import is_numeric, is_small_float, pad, rebuild
from guideloom._core.kernels import IGNORED
from guideloom.pytorch import to_tensors


def collate_batch(batch: Sequence[Any]) -> Any:
    """Collate samples by what they are.

    - Dicts keep every key. Arrays, tensors, numbers and lists of numbers are stacked into tensors, padded at the end
      with 0, or `labels` with -100. Other values, such as stored bytes, become lists. Dicts with `input_ids`, or with
      ids in `tokens`, get a boolean `attention_mask`.
    - Tuples or lists of equal width give a tuple, with each field of tensors stacked and any other as a list.
    - Tensors are stacked.
    - Anything else stays a list.
    """
    if not len(batch):
        raise ValueError("Cannot collate an empty batch.")
    if all(isinstance(sample, Mapping) for sample in batch):
        if "input_ids" in batch[0]:
            return collate_causal(batch)
        return _masked(batch, "tokens") if all(_are_ids(sample.get("tokens")) for sample in batch) else _fields(batch)
    if all(isinstance(sample, tuple | list) for sample in batch):
        widths = {len(sample) for sample in batch}
        if len(widths) > 1:
            raise ValueError(f"Cannot collate tuples of different widths: {sorted(widths)}.")
        columns = [_stacked(list(column), f"field {n}") for n, column in enumerate(zip(*batch, strict=True))]
        return rebuild(batch[0], columns)
    return _stacked(batch, "samples")


def collate_causal(batch: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Pad dicts to the longest: `input_ids` with 0, `labels` with -100 and `attention_mask` with False.

    A sample without a mask attends to all of its ids. Other keys are kept, as by `collate_batch`. Unpadded samples with
    `position_ids` get no mask, since a mask would hide their document boundaries from the model.
    """
    if not len(batch):
        raise ValueError("Cannot collate an empty batch.")
    return _masked(batch, "input_ids")


def _are_ids(value: Any) -> bool:
    row = _numbers(value)
    if isinstance(row, torch.Tensor):
        return row.ndim == 1 and not row.is_floating_point()
    return row is not None and row.ndim == 1 and row.dtype.kind in "iu"


def _masked(batch: Sequence[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """Collate dicts whose ids are under `key`, and add their attention mask."""
    collated = _fields([_with_mask(sample, key) for sample in batch])
    masked = any("attention_mask" in sample for sample in batch)
    if "position_ids" in collated and not masked and collated["attention_mask"].all():
        del collated["attention_mask"]
    labels = collated.get("labels")
    if isinstance(labels, torch.Tensor) and labels.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32):
        collated["labels"] = labels.long()  # As losses take them, whether or not this batch needed padding.
    return collated


def _with_mask(sample: Mapping[str, Any], key: str) -> dict[str, Any]:
    ids = sample[key]
    mask = sample.get("attention_mask")
    ids = ids.long() if isinstance(ids, torch.Tensor) else np.asarray(ids, np.int64)
    mask = np.ones(ids.shape, bool) if mask is None else np.asarray(mask, bool)
    return {**sample, key: ids, "attention_mask": mask}


def _stacked(values: Any, name: str) -> Any:
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    shapes = {tuple(value.shape) for value in values}
    if len(shapes) > 1:
        raise ValueError(f"Cannot stack {name} of different shapes: {sorted(shapes)}. Use dicts, which are padded.")
    return torch.stack(list(values))


def _fields(batch: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    for sample in batch:
        if sample.keys() != batch[0].keys():
            raise ValueError(f"Cannot collate dicts with different keys: {list(batch[0])} and {list(sample)}.")
    return {key: _field(key, [sample[key] for sample in batch]) for key in batch[0]}


def _field(key: str, values: list[Any]) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        return _fields(values) if all(value.keys() == values[0].keys() for value in values) else values
    rows = [_numbers(value) for value in values]
    if any(row is None for row in rows):
        return values
    if len({row.ndim for row in rows}) > 1:
        raise ValueError(f"Cannot stack {key!r}, which has shapes {sorted({tuple(row.shape) for row in rows})}.")
    if any(isinstance(row, torch.Tensor) for row in rows):
        rows = [row if isinstance(row, torch.Tensor) else to_tensors(row.copy()) for row in rows]
    if all(row.shape == rows[0].shape for row in rows):
        return torch.stack(rows) if isinstance(rows[0], torch.Tensor) else to_tensors(np.stack(rows))
    if key == "labels":
        rows = [_fitting_ignored(row) for row in rows]
    return to_tensors(pad(rows, IGNORED if key == "labels" else 0))


def _numbers(value: Any) -> Any:
    """Return a tensor or an array of numbers, or None for a value that is neither."""
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, memoryview) and value.readonly and value.format == "B":  # Padding would spoil a stored file.
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if not hasattr(value, "dtype") and array.dtype == np.float64:  # Python's floats, or an empty list.
        return array.astype(np.float32 if array.size else np.uint8)
    return array if is_numeric(array.dtype) else None


def _fitting_ignored(row: Any) -> Any:
    """Widen labels whose type cannot hold -100: unsigned types, and float8, which would round it."""
    if isinstance(row, torch.Tensor):
        if row.is_floating_point():
            return row.float() if row.itemsize == 1 else row
        return row if row.dtype.is_signed else row.long()
    if is_small_float(row.dtype) and row.itemsize == 1:
        return row.astype(np.float32)
    return row.astype(np.int64) if row.dtype.kind in "bu" else row
