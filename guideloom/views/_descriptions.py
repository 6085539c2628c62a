"""An open view as plain data: a tree of all that decides its samples, which is what checkpoints compare.

A description holds no path, so data that has moved is still the same data. Stored states and the seeds of random maps
depend on every character of `text` and `fingerprint`, so neither may change for a view that has been released.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from guideloom.views._description_text import description_text
from guideloom.views._settings import Mark, settings_of
from guideloom.views._value import is_instance_of_a_dataclass

_NOT_DESCRIBED = {Mark.NOT_IDENTITY, Mark.USERS_OWN}


@dataclass(frozen=True, eq=False)
class Description:
    """One view, and through `sources` all the views under it. `description_of` makes one from a view's fields."""

    kind: str
    settings: Mapping[str, Any]  # JSON values, under the names of the view's arguments.
    length: int
    data: str = ""  # The fingerprint of what the view reads itself, apart from its sources.
    sources: Mapping[str, Description] = field(default_factory=dict)  # A wrapper's only source is named "".
    probed_rows: str = ""  # For a user's sequence: a further hash of its rows, which only checkpoints compare.

    @cached_property
    def text(self) -> str:
        """The view and its settings in one line. It is a hash input and may be shown, but must not be parsed."""
        sources = {name: source.text for name, source in self.sources.items()}
        return description_text(self.kind, self.settings, self.length, sources)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the data under the view, which is equal for a copy of that data."""
        if not self.sources:
            return self.data
        is_wrapper = list(self.sources) == [""]
        below = self.sources[""].fingerprint if is_wrapper else joint_fingerprint(self.sources.values())
        return hash_of(below, self.data) if self.data else below

    def __post_init__(self) -> None:
        for source in self.sources.values():  # From the bottom up, so that a deep tree needs no deep recursion.
            source.text, source.fingerprint  # noqa: B018


def hash_of(*parts: object) -> str:
    """Hash strings, integers, and lists and tuples of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def joint_fingerprint(sources: Iterable[Description]) -> str:
    """Hash the settings, the data and the order of several views."""
    return hash_of([(source.text, source.fingerprint, source.length) for source in sources])


def described_settings(value: Any, found: Mapping[str, Any], skipped: Iterable[str] = ()) -> dict[str, Any]:
    """Return the fields of a dataclass that decide samples, as JSON values. `found` takes the place of some."""
    described = {}
    for setting in settings_of(type(value)):
        given = getattr(value, setting.name)
        if setting.name not in skipped and not setting.marks & _NOT_DESCRIBED and not setting.is_left_out(given):
            described[setting.name] = json_value(found.get(setting.name, given))
    return described


def json_value(value: Any) -> Any:
    """Return a setting as JSON holds it. An array is known by its checksum."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, range):
        return {"start": value.start, "stop": value.start + len(value) * value.step, "step": value.step}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
        return {"count": len(value), "checksum": xxhash.xxh3_64_hexdigest(content)}
    if isinstance(value, Mapping):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(json_value, value))
    if is_instance_of_a_dataclass(value):
        return {type(value).__name__: described_settings(value, {})}
    raise TypeError(f"A checkpoint cannot hold a {type(value).__name__}. Have the field's check return plain values.")
