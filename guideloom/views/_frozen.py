"""Dicts and arrays that cannot change."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    """A dict that refuses every change. Unlike a `MappingProxyType`, it can be pickled and written as JSON."""

    def _refuse_change(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("A view cannot be changed. Make another view, for example with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


def frozen(value: Any) -> Any:
    """Return a copy of nested dicts, lists, sets and arrays that cannot change. Other objects stay as they are."""
    if isinstance(value, np.ndarray):
        return _frozen_array(value)
    if isinstance(value, Mapping):
        return FrozenDict({key: frozen(item) for key, item in value.items()})
    if isinstance(value, list) or type(value) is tuple:
        return tuple(map(frozen, value))
    return frozenset(value) if isinstance(value, set) else value


def _frozen_array(array: NDArray[Any]) -> NDArray[Any]:
    """Keep the values in `bytes`, so that nobody can set the array's `writeable` flag again."""
    if isinstance(array.base, bytes) and not array.flags.writeable:
        return array
    if array.dtype.hasobject:
        array = array.copy()
        array.flags.writeable = False
        return array
    return np.ndarray(array.shape, array.dtype, array.tobytes())
