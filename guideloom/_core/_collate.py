"""Stacking samples into batches, and cutting batches into smaller batches."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from guideloom._core._dtypes import as_array, is_numeric, is_tensor

_NUMBER = (int, float, complex, np.number, np.bool_)


class _RaggedError(Exception):
    """Samples differ in structure or shape, so they cannot be stacked."""

    pass


def is_arrays(sample: Any) -> bool:
    """Say whether a sample is an array, or a dict that holds one."""
    return any(map(is_arrays, sample.values())) if isinstance(sample, Mapping) else isinstance(sample, np.ndarray)


def rebuild(like: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """Return `values` as the same kind of tuple as `like`, which may be a named tuple."""
    return type(like)(*values) if hasattr(like, "_fields") else tuple(values)


def stack(samples: Sequence[Any]) -> Any:
    """Stack samples field by field, through dicts and tuples. If their arrays differ in shape, return them as a list.

    Fields that are neither arrays nor numbers become lists.
    """
    if not len(samples):
        return []
    try:
        return _stack(samples)
    except _RaggedError:
        return list(samples)


def _stack(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        if any(not isinstance(value, Mapping) or value.keys() != first.keys() for value in values):
            raise _RaggedError
        return {key: _stack([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        if any(not isinstance(value, tuple) or len(value) != len(first) for value in values):
            raise _RaggedError
        return rebuild(first, [_stack(column) for column in zip(*values, strict=True)])
    if (isinstance(first, np.ndarray) and not all(map(_is_number, values))) or is_tensor(first):
        if any(type(value) is not type(first) or value.shape != first.shape for value in values):
            raise _RaggedError
        return np.stack(values) if isinstance(first, np.ndarray) else sys.modules["torch"].stack(list(values))
    if all(map(_is_number, values)):
        array = np.array(values)
        is_rounded = array.dtype.kind == "f" and all(type(value) is int for value in values)
        return list(values) if is_rounded or array.dtype == object else array
    return list(values)


def _is_number(value: Any) -> bool:
    if isinstance(value, _NUMBER):
        return True
    is_scalar = isinstance(value, np.generic) or (type(value) is np.ndarray and not value.ndim)
    return is_scalar and is_numeric(value.dtype)


def cut(batch: Any, start: int, stop: int) -> Any:
    """Return the samples from `start` to `stop` of a stacked batch, without copying arrays."""
    if type(batch) is dict:
        return {key: cut(value, start, stop) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, [cut(value, start, stop) for value in batch])
    return batch[start:stop]


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to each value in nested dicts and tuples, and keep their structure."""
    if isinstance(batch, dict):
        return {key: map_leaves(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, [map_leaves(function, value) for value in batch])
    return function(batch)


def stack_leaves(samples: Sequence[Any], *, number_lists: bool = True, path: str = "record") -> Any:
    """Stack every leaf into a NumPy array, text and objects too. Raise an error that names a ragged leaf.

    Dicts, tuples and lists keep their structure, except that with `number_lists` a list of numbers is a leaf.
    """
    first = samples[0]
    if isinstance(first, Mapping):
        _check_alike(samples, lambda sample: sample.keys() if isinstance(sample, Mapping) else None, path, "keys")
        return {
            key: stack_leaves([sample[key] for sample in samples], number_lists=number_lists, path=f"{path}[{key!r}]")
            for key in first
        }
    if isinstance(first, tuple) or (isinstance(first, list) and not (number_lists and _holds_numbers(first))):
        _check_alike(samples, lambda sample: len(sample) if isinstance(sample, tuple | list) else None, path, "length")
        columns = enumerate(zip(*samples, strict=True))
        values = [stack_leaves(column, number_lists=number_lists, path=f"{path}[{n}]") for n, column in columns]
        return rebuild(first, values) if isinstance(first, tuple) else values
    if isinstance(first, (*_NUMBER, list)) or hasattr(first, "__array__"):
        return _stack_numbers(samples, path)
    if all(sample is None for sample in samples):
        return None
    if all(isinstance(sample, str) and not sample.endswith("\0") for sample in samples):  # NumPy drops final NULs.
        return np.array(samples)
    return np.fromiter(samples, object, len(samples))


def _holds_numbers(value: Any) -> bool:
    return all(map(_holds_numbers, value)) if isinstance(value, list) else isinstance(value, _NUMBER)


def _stack_numbers(samples: Sequence[Any], path: str) -> Any:
    try:
        array = as_array(list(samples))
    except ValueError:
        _check_alike(samples, np.shape, path, "shape")
        raise
    became_text = array.dtype.kind in "SU" and isinstance(samples[0], _NUMBER)
    is_rounded = array.dtype.kind == "f" and all(type(sample) is int for sample in samples)  # Beyond int64.
    return np.fromiter(samples, object, len(samples)) if became_text or is_rounded else array


def _check_alike(samples: Sequence[Any], feature: Callable[[Any], Any], path: str, name: str) -> None:
    """Raise unless all samples agree in a feature, such as their keys or their shape."""
    expected = feature(samples[0])
    for sample in samples:
        if (found := feature(sample)) != expected:
            raise ValueError(
                f"Cannot stack {path}: it has {name} {expected} in one record and {found} in another. Pad or pack the "
                "records first, or give a collate_fn; collate_fn=list keeps them as they are."
            )


def pad(rows: Sequence[Any], fill: Any, shape: Sequence[int] | None = None) -> Any:
    """Stack arrays or tensors of one rank. Each is padded at the end of every axis, to `shape` or to the largest."""
    shape = tuple(shape or map(max, zip(*(row.shape for row in rows), strict=True)))
    dtypes = {row.dtype for row in rows}
    if is_tensor(rows[0]):
        batch = rows[0].new_full((len(rows), *shape), fill, dtype=reduce(sys.modules["torch"].promote_types, dtypes))
    else:
        batch = np.full((len(rows), *shape), fill, np.result_type(*dtypes))
    for number, row in enumerate(rows):
        batch[(number, *map(slice, row.shape))] = row
    return batch
