"""How a view declares a setting: as a dataclass field, with its check and its marks in the annotation.

    pad_id: Annotated[int, between(0, 2**32 - 1)] = 0
    shuffle_documents: Annotated[bool, flag, Mark.ADDED_LATER] = False

A check is called as `check(name, value)`. It raises an error that names the argument, or returns the value to keep.
Checks run again in `dataclasses.replace`, so a check must accept what it returns.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from enum import Enum, auto
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin, get_type_hints

from guideloom._core import whole_number

Check: TypeAlias = Callable[[str, Any], Any]


class Mark(Enum):
    """A way in which a field differs from the usual setting, which is in the repr, in recipes and in checkpoints."""

    ADDED_LATER = auto()
    """The field came after its view was first released. At its default it is left out of descriptions and saved
    recipes, so existing states restore and random maps draw the same numbers. That default must never change."""
    NOT_IDENTITY = auto()
    """The field changes no sample, so checkpoints ignore it."""
    NOT_INHERITED = auto()
    """In a recipe, the view does not take this setting from the views above it."""
    TEXT = auto()
    """In a recipe, `2024` or `no` is text here. A field of type `str` needs no such mark."""
    USERS_OWN = auto()
    """A user's function or sequence: not copied, compared by identity, and unknown to checkpoints. A recipe names
    a function by its import path."""
    INTERNAL = auto()
    """No setting at all. It is kept by `replace` and compared by `==`, and appears nowhere else."""


@dataclass(frozen=True)
class Needed:
    """Marks a field that recipes must give although it has a default. `advice` ends the error message."""

    advice: str


@dataclass(frozen=True)
class Setting:
    """What the declaration of one field says."""

    name: str
    default: Any  # `MISSING` if the field has none.
    types: tuple[type, ...]  # Every class that its annotation names, outermost first.
    checks: tuple[Check, ...]
    marks: frozenset[Mark]
    needed: Needed | None

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    @property
    def is_text(self) -> bool:
        return Mark.TEXT in self.marks or set(self.types) - {NoneType} == {str}

    def holds(self, base: type) -> bool:
        """Say whether the field holds instances of a class, alone or in a container."""
        return any(issubclass(each, base) for each in self.types)

    def is_default(self, value: Any) -> bool:
        """Say whether a checked value is the default. Checks turn None into an empty container, so those are alike."""
        if is_unset(self.default):
            return is_unset(value)
        return isinstance(value, type(self.default)) and bool(value == self.default)

    def is_left_out(self, value: Any) -> bool:
        """Say whether descriptions and recipes are to be as they were before this field existed."""
        return Mark.ADDED_LATER in self.marks and self.is_default(value)


_FIELDS_BY_CLASS: dict[type, tuple[Setting, ...]] = {}


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, Mapping | tuple | list) and not value)


def between(minimum: int, maximum: int | None = None) -> Check:
    """Return the check for an integer within limits, both of which it may equal."""
    return partial(whole_number, minimum=minimum, maximum=maximum)


def fields_of(kind: type) -> tuple[Setting, ...]:
    """Return the fields that a dataclass's constructor takes, in their order."""
    if kind not in _FIELDS_BY_CLASS:
        annotations = get_type_hints(kind, include_extras=True)
        _FIELDS_BY_CLASS[kind] = tuple(_setting(field, annotations[field.name]) for field in fields(kind) if field.init)
    return _FIELDS_BY_CLASS[kind]


def settings_of(kind: type) -> list[Setting]:
    """Return the fields of a dataclass that are not internal."""
    return [setting for setting in fields_of(kind) if Mark.INTERNAL not in setting.marks]


class PlainSignature:
    """As a class's `__signature__`, has `help` show plain types: no checks, no marks and no internal fields."""

    def __get__(self, _: object, kind: type) -> inspect.Signature | None:
        if "__dataclass_fields__" not in vars(kind):
            return None  # Python then looks at `__init__`.
        types = get_type_hints(kind)
        shown = {setting.name for setting in settings_of(kind)}
        parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
        return inspect.Signature(
            [each.replace(annotation=types[each.name]) for each in parameters if each.name in shown]
        )


def _setting(field: Field[Any], annotation: Any) -> Setting:
    notes = get_args(annotation)[1:] if get_origin(annotation) is Annotated else ()
    return Setting(
        name=field.name,
        default=field.default if field.default_factory is MISSING else field.default_factory(),
        types=tuple(_classes_in(annotation)),
        checks=tuple(filter(callable, notes)),
        marks=frozenset(note for note in notes if isinstance(note, Mark)),
        needed=next((note for note in notes if isinstance(note, Needed)), None),
    )


def _classes_in(annotation: Any) -> Iterator[type]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        arguments = arguments[:1]
    elif origin is Literal:
        arguments = ()
    elif origin not in (Union, UnionType) and isinstance(origin or annotation, type):
        yield origin or annotation
    for argument in arguments:
        yield from _classes_in(argument)
