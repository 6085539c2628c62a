"""Small helpers that every layer uses: argument checks and optional imports."""

import importlib
import operator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom.errors import MissingExtraError

Ints: TypeAlias = NDArray[np.int64]


def whole_number(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Return an argument as a Python int, or say what is wrong with it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum:,}, not {number:,}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, not {number:,}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Return an argument that must be True or False: the string "false" would count as true."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def checked_indices(indices: Any, length: int, *, negative: bool = False) -> Ints:
    """Return indices as an int64 array within [0, length). With `negative`, -1 is the last."""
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


def running_total(counts: Any) -> Ints:
    """Return the n + 1 offsets at which items of these n sizes start and end."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    return offsets.cumsum(out=offsets)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Join `arange(start, start + count)` for all pairs."""
    joined: Ints = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
    return joined


def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or give the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise MissingExtraError(
            f"This needs {module}, which is not installed. In your GuideLoom checkout, run: pip install '.[{extra}]'"
        ) from None
