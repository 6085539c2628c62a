"""Walking through what a `collate_fn` may return: mappings, dataclasses, tuples and lists, nested in any way."""

import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any

from guideloom._util import rebuild

_SEQUENCES = (tuple, list, deque, UserList)


def has_method(value: Any, name: str) -> bool:
    return callable(getattr(type(value), name, None))


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in a batch that is not a container."""
    contents = _contents(batch)
    if contents is None:
        yield batch
    else:
        for value in contents.values():
            yield from leaves(value)


def map_having(method: str, function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to the outermost parts of a batch that have this method. Containers keep their types."""
    if has_method(batch, method):
        return function(batch)
    contents = _contents(batch) or {}
    mapped = {key: map_having(method, function, value) for key, value in contents.items()}
    return batch if all(mapped[key] is value for key, value in contents.items()) else _copy_with(batch, mapped)


def _contents(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, index or field name, or None if this is no container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _copy_with(container: Any, contents: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return rebuild(container, list(contents.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        try:
            return type(container)(contents)  # type: ignore[call-arg]
        except TypeError:  # It is not made from a dict. Torch's loader then gives a plain one too.
            return contents
    result: Any = copy(container)  # This keeps its other attributes, such as the offsets of a BatchEncoding.
    for key, value in contents.items():
        if isinstance(container, (MutableMapping, *_SEQUENCES)):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # A dataclass may be frozen.
    return result
