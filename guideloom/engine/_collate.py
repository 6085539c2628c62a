"""Samples into batches, and batches into smaller ones."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

_NUMBER = (int, float, complex, np.number, np.bool_)


class _RaggedError(Exception):
    pass


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_arrays(sample: Any) -> bool:
    """Say whether a sample is an array, or a dict that holds one."""
    return any(map(is_arrays, sample.values())) if isinstance(sample, Mapping) else isinstance(sample, np.ndarray)


def rebuild(like: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    """Make a tuple of the same kind, named or not."""
    return type(like)(*values) if hasattr(like, "_fields") else tuple(values)


def stack(samples: Sequence[Any], like: Any = None) -> Any:
    """Stack samples field by field, through dicts and tuples. If their arrays differ in shape, return them as a list.

    Fields that are neither arrays nor numbers become lists. With no samples, `like` shows what one would look like.
    """
    if not len(samples):
        return [] if like is None else cut(stack([like]), 0, 0)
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
    if isinstance(first, np.ndarray) or is_tensor(first):
        if any(type(value) is not type(first) or value.shape != first.shape for value in values):
            raise _RaggedError
        return np.stack(values) if isinstance(first, np.ndarray) else sys.modules["torch"].stack(list(values))
    if all(isinstance(value, _NUMBER) for value in values):
        array = np.array(values)
        exact = array.dtype != object and (array.dtype.kind != "f" or not all(type(value) is int for value in values))
        return array if exact else list(values)
    return list(values)


def cut(batch: Any, start: int, stop: int) -> Any:
    """Return some samples of a stacked batch, without copying arrays."""
    if type(batch) is dict:
        return {key: cut(value, start, stop) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return rebuild(batch, [cut(value, start, stop) for value in batch])
    return batch[start:stop]


def map_leaves(function: Callable[[Any], Any], batch: Any, *, into_lists: bool = False) -> Any:
    """Apply a function to everything in nested dicts and tuples and, if asked, lists."""
    if isinstance(batch, dict):
        mapped = {key: map_leaves(function, value, into_lists=into_lists) for key, value in batch.items()}
        return mapped if type(batch) is dict else _copy_with(batch, mapped)
    if isinstance(batch, tuple) or (into_lists and type(batch) is list):
        values = [map_leaves(function, value, into_lists=into_lists) for value in batch]
        return rebuild(batch, values) if isinstance(batch, tuple) else values
    return function(batch)


def _copy_with(mapping: dict[Any, Any], values: dict[Any, Any]) -> dict[Any, Any]:
    from copy import copy

    result = copy(mapping)
    for key, value in values.items():
        result[key] = value
    return result
