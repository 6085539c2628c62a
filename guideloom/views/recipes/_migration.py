"""Recipes without `version: 2` keep the meaning that release 0.2.0 gave them. All that differs is in this file.

A run that is restored from a state goes on. A new run is refused if the file relies on a default that has changed.
"""

import re
from contextlib import closing
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Annotated, Any

import msgspec

from guideloom.errors import RecordError
from guideloom.storage import spec_of
from guideloom.views._open_view import OpenView
from guideloom.views._settings import Mark
from guideloom.views._view import View, open_view
from guideloom.views.compose import Subset, train_validation_split
from guideloom.views.recipes._file import Unquoted
from guideloom.views.tokens import CausalLMDataset, PackedDataset, PaddedDataset, PreferenceDataset

_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_OCTAL = re.compile(r"[-+]?0[0-7_]+")
_BASE_60 = re.compile(r"([-+]?)([0-9][0-9_]*(?::[0-5]?[0-9])+)(\.[0-9_]*)?")
_SHIFTED_BY_DEFAULT = ("causal", "packed", "padded")
_OLD_OVERFLOW = {"packed": "split", "padded": "truncate_all", "preference": "truncate_all"}


@dataclass(frozen=True)
class _Flawed(View[Any]):
    """Gives a view the flaws of its recipe. They are a field, so that variants of the view keep them."""

    _: KW_ONLY
    recipe_flaws: Annotated[tuple[str, ...], Mark.INTERNAL]

    def _open(self) -> OpenView:
        opened = super()._open()  # type: ignore[safe-super]
        opened.info = msgspec.structs.replace(opened.info, flaws=(*opened.info.flaws, *self.recipe_flaws))
        return opened


@dataclass(frozen=True)
class _FlawedCausal(_Flawed, CausalLMDataset): ...


@dataclass(frozen=True)
class _FlawedPacked(_Flawed, PackedDataset): ...


@dataclass(frozen=True)
class _FlawedPadded(_Flawed, PaddedDataset): ...


@dataclass(frozen=True)
class _FlawedPreference(_Flawed, PreferenceDataset): ...


@dataclass(frozen=True)
class _FlawedSubset(_Flawed, Subset[Any]): ...


def _with_flaws(view: View[Any], file: str, reasons: list[str]) -> View[Any]:
    if not reasons:
        return view
    flawed: Any = next(kind for kind in _Flawed.__subclasses__() if kind.recipe_tag == view.recipe_tag)
    advice = f"To start a new run from {file}, write `version: 2` at its top. Without that, it relies on this:"
    arguments = {field.name: getattr(view, field.name) for field in fields(view)}
    return flawed(**arguments, recipe_flaws=[f"{advice} {reason}" for reason in reasons])  # type: ignore[no-any-return]


def old_value(scalar: Unquoted) -> Any:
    """Return what a scalar is in YAML 1.1, except that mere digits such as 0500 are decimal."""
    if scalar.lower() in _BOOLEANS:
        return _BOOLEANS[scalar.lower()]
    if scalar.isascii() and scalar.isdecimal():
        return int(scalar)
    digits = scalar.replace("_", "")
    if _OCTAL.fullmatch(scalar):
        return int(digits, 8)
    if match := _BASE_60.fullmatch(digits):
        sign, places, fraction = match.groups()
        number = sum(int(place) * 60**power for power, place in enumerate(reversed(places.split(":"))))
        return (-1 if sign == "-" else 1) * (number + (float(f"0{fraction}") if fraction else 0))
    return scalar.value


def old_defaults(tag: str) -> dict[str, Any]:
    """Return the settings that an old file need not give for a view of a storage."""
    return {"shift_labels": True} if tag in _SHIFTED_BY_DEFAULT else {}


def old_view(file: str, view: Any, used_defaults: bool) -> View[Any]:
    """Give a view of a storage the meaning that its settings have in an old file."""
    reasons = []
    if used_defaults:
        reasons.append(
            "shift_labels has no default any more. Also write `shift_labels: false` there for a model of "
            "transformers, or `shift_labels: true` for a loss of your own."
        )
    if view.recipe_tag in _OLD_OVERFLOW and view.overflow in (None, "truncate") and _has_loss_mask(view.storage):
        today = view
        view = replace(today, overflow="truncate_all" if today.overflow else _OLD_OVERFLOW[view.recipe_tag])
        reasons += _overflow_changes(view, today)
    return _with_flaws(view, file, reasons)


def _has_loss_mask(storage: Any) -> bool:
    with closing(spec_of(storage).open_shards()) as shards:
        return "loss_mask" in (shards.dtype.names or ())


def _overflow_changes(view: Any, today: Any) -> list[str]:
    """Say how the same settings would treat long records in a file of the present version."""
    try:
        with closing(open_view(today)) as opened:
            length = opened.info.length
    except RecordError as error:
        return [f"overflow has another default for conversations. {error}"]
    if today.overflow is None:
        return []
    with closing(open_view(view)) as opened:
        if opened.info.length == length:
            return []
    return [f"`overflow: truncate` keeps records of {view.storage.storage_dir} that have nothing left to learn."]


def old_split(file: str, view: View[Any], size: Any, options: dict[str, Any], is_validation: bool) -> View[Any]:
    """Make a part of a split that does not say `by`."""
    part = train_validation_split(view, size, **options, by="sample")[is_validation]
    reason = "a split divides samples, so a document may be on both sides. In version 2, it keeps documents whole."
    return _with_flaws(part, file, [reason])
