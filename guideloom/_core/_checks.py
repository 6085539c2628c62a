"""Checking the arguments that users pass."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from guideloom._core._indices import Ints

F = TypeVar("F", bound=Callable[..., Any])


def whole_number(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return an integer argument as a Python int. Raise an error that names it if it is no integer, or out of range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum:,}, not {number:,}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {number:,}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Return an argument that must be True or False. Anything else is refused, since "false" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def checked_function(name: str, function: F) -> F:
    if not callable(function):
        raise TypeError(f"{name} must be callable, not {function!r}.")
    return function


def checked_indices(indices: Any, length: int, *, negative: bool = False) -> Ints:
    """Return indices as an int64 array within [0, length). With `negative`, -1 stands for the last index."""
    array = np.asarray(indices if hasattr(indices, "__len__") or np.isscalar(indices) else [*indices])
    if array.size == 0:
        return array.astype(np.int64)
    too_wide = array.dtype == object and all(isinstance(value, int) for value in array.flat)
    if array.dtype.kind not in "iu" and not too_wide:
        raise TypeError(f"Indices must be integers, not {array.dtype}.")
    low, high = int(array.min()), int(array.max())
    if high >= length or low < (-length if negative else 0):
        raise IndexError(f"Index {high if high >= length else low:,} is out of range for a length of {length:,}.")
    array = array.astype(np.int64, copy=False)
    return array % length if low < 0 else array
