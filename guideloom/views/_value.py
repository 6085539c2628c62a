"""`FrozenValue`: a frozen dataclass whose fields give its checks, its equality and its repr."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, is_dataclass
from itertools import islice
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
import xxhash

from guideloom._io import without_secrets
from guideloom.storage import Storage, spec_of
from guideloom.views._frozen import frozen
from guideloom.views._settings import Mark, Setting, fields_of, settings_of

# A repr is bounded by these. What a container holds costs `_CONTAINER_LEVELS` of the `_MOST_LEVELS`.
_MOST_ITEMS = 5
_MOST_CHARACTERS = 300
_MOST_LEVELS = 12
_CONTAINER_LEVELS = 4


@dataclass(frozen=True, eq=False, repr=False)
class FrozenValue:
    """The base of values that are frozen all the way down. A subclass needs only `@dataclass(frozen=True)`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for method in ("__eq__", "__hash__", "__repr__"):  # `dataclass` leaves a class's own methods alone.
            setattr(cls, method, getattr(cls, method))

    def __post_init__(self) -> None:
        """Check each field, and keep a frozen copy of it."""
        kind: Any = type(self)
        if _is_decorated(kind) and kind.__setattr__ is not _refuse_assignment:
            kind.__setattr__ = _refuse_assignment  # `dataclass` forbids this in the class, and names no way out.
        for setting in fields_of(type(self)):
            value = getattr(self, setting.name)
            for check in setting.checks:
                value = check(setting.name, value)
            object.__setattr__(self, setting.name, value if Mark.USERS_OWN in setting.marks else frozen(value))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Freeze the arrays again, since `pickle` and `deepcopy` give writable ones."""
        vars(self).update(state)
        for setting in fields_of(type(self)):
            if Mark.USERS_OWN not in setting.marks:
                object.__setattr__(self, setting.name, frozen(state[setting.name]))

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or _fields_key(self) == _fields_key(other)

    def __hash__(self) -> int:
        return hash(_fields_key(self))

    def __repr__(self) -> str:
        return self._as_call(_MOST_LEVELS)

    def _as_call(self, levels: int) -> str:
        """Write the call that makes this value, showing so many levels of the values in it."""
        return call_text(type(self).__name__, self, settings_of(type(self)), levels)


def _is_decorated(kind: type) -> bool:
    """Say whether a class is a dataclass itself. A mere subclass of one may have state that its fields do not show."""
    return "__dataclass_fields__" in vars(kind)


def _refuse_assignment(self: Any, name: str, value: Any) -> None:
    if name in self.__dataclass_fields__ or _is_decorated(type(self)):
        raise FrozenInstanceError(
            f"A view cannot be changed, so {name} cannot be assigned. Make another view, such as "
            f"dataclasses.replace(view, {name if name in self.__dataclass_fields__ else 'FIELD'}=...)."
        )
    object.__setattr__(self, name, value)


def _fields_key(value: Any) -> Any:
    if not _is_decorated(type(value)):
        return id(value)
    keys = []
    for setting in fields_of(type(value)):
        field = getattr(value, setting.name)
        keys.append(_identity_key(field) if Mark.USERS_OWN in setting.marks else _value_key(field))
    return type(value), *keys


def _identity_key(value: Any) -> Hashable:
    """Each use of `thing.method` makes a new object, but those compare by the identity of `thing`."""
    return value if isinstance(value, FrozenValue | MethodType | BuiltinMethodType) else id(value)


def _value_key(value: Any) -> Any:
    """Return a hashable key that is equal for equal values. The order of a dict does not count."""
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return _value_key(value.tolist())
        return value.dtype, value.shape, xxhash.xxh3_128_digest(value.tobytes())
    if isinstance(value, np.floating):
        return float(str(value))  # As a mix reads a weight: float32(0.1) stands for 0.1.
    if isinstance(value, range | slice):
        return type(value), value.start, value.stop, value.step
    if isinstance(value, Mapping):
        return frozenset((key, _value_key(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_value_key, value))
    return _fields_key(value) if is_instance_of_a_dataclass(value) else value


def is_instance_of_a_dataclass(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type | Storage)


def call_text(name: str, value: Any, settings: Iterable[Setting], levels: int) -> str:
    """Write `name(first, other=...)` from some of a value's fields. Those at their default are left out."""
    if levels <= 0:
        return f"{name}(...)"
    arguments = []
    for place, setting in enumerate(settings):
        if not setting.is_default(getattr(value, setting.name)):
            text = field_text(value, setting, levels - 1)
            arguments.append(text if place == 0 and setting.is_required else f"{setting.name}={text}")
    return f"{name}({', '.join(arguments)})"


def field_text(value: Any, setting: Setting, levels: int = _MOST_LEVELS) -> str:
    """Show one field briefly. A user's object is only named, since its own repr could be slow, huge or secret."""
    field = getattr(value, setting.name)
    if Mark.USERS_OWN not in setting.marks or isinstance(field, FrozenValue):
        return brief(field, levels)
    name = getattr(field, "__qualname__", None) if callable(field) else None
    return name if isinstance(name, str) else f"<{type(field).__name__}>"


def brief(value: Any, levels: int = _MOST_LEVELS) -> str:
    """Return a repr of bounded length, without secrets. It reads nothing, unlike a storage's own repr."""
    if isinstance(value, FrozenValue):
        return value._as_call(levels)
    if is_instance_of_a_dataclass(value):
        return call_text(type(value).__name__, value, settings_of(type(value)), levels)
    inner = levels - _CONTAINER_LEVELS
    if isinstance(value, Mapping):
        items = (f"{brief(key)}: {brief(item, inner)}" for key, item in value.items())
        return f"{{{_listed(items, len(value))}}}"
    if isinstance(value, np.ndarray) and value.ndim:
        return f"[{_listed((brief(item, inner) for item in value[:_MOST_ITEMS].tolist()), len(value))}]"
    if isinstance(value, list | tuple):
        return f"[{_listed((brief(item, inner) for item in value), len(value))}]"
    text = without_secrets(spec_of(value).as_call() if isinstance(value, Storage) else repr(value))
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _listed(items: Iterable[str], count: int) -> str:
    rest = f", ... {count - _MOST_ITEMS:,} more" if count > _MOST_ITEMS else ""
    return ", ".join(islice(items, _MOST_ITEMS)) + rest
