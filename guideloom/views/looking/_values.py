"""Bytes and arrays in a few words, since printing them would fill the terminal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import is_float
from guideloom.storage.looking import counted

FEW = 16  # The most values, or bytes, that are shown as they are.


class _Placeholder:
    """Stands for a value, and so is printed without quotes."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return f"<{self._text}>"


def abridged(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Return a record with descriptions in place of its bytes and arrays."""
    if isinstance(value, bytes | bytearray | memoryview):
        return _Placeholder(f"{counted(len(value), 'byte')}: {bytes(value[:FEW])!r}{'...' if len(value) > FEW else ''}")
    if isinstance(value, np.ndarray):
        return _Placeholder(f"{value.dtype} array of shape {value.shape}{_contents(value)}")
    if type(value) not in (dict, list, tuple) or id(value) in within:  # A pickled record can contain itself.
        return value
    within = (*within, id(value))
    if isinstance(value, dict):
        return {key: abridged(item, within) for key, item in value.items()}
    return type(value)(abridged(item, within) for item in value)


def _contents(array: NDArray[Any]) -> str:
    if not array.size:
        return ""
    if array.size <= FEW:
        return f": {array.tolist()}"
    if array.dtype.kind in "biu":
        return f", from {array.min()} to {array.max()}"
    if not is_float(array.dtype):
        return ""
    finite = array[np.isfinite(array)].astype(np.float64)
    span = f", from {finite.min():.4g} to {finite.max():.4g}" if finite.size else ""
    return span if finite.size == array.size else f"{span}, {array.size - finite.size:,} not finite"
