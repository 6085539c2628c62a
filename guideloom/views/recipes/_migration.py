"""Recipes without `version: 2` keep the meaning that release 0.2.0 gave them. All that differs is in this file.

A run that is restored from a state goes on. A new run is refused if the file relies on a default that has changed.
"""

import re
from contextlib import closing
from copy import copy
from typing import Any

from msgspec.structs import replace

from guideloom.errors import RecordError
from guideloom.views._open_view import OpenView
from guideloom.views._view import View
from guideloom.views.compose import Subset, train_validation_split
from guideloom.views.recipes._file import Unquoted

_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
_OCTAL = re.compile(r"[-+]?0[0-7_]+")
_BASE_60 = re.compile(r"([-+]?)([0-9][0-9_]*(?::[0-5]?[0-9])+)(\.[0-9_]*)?")
_OLD_OVERFLOW = {"packed": "split", "padded": "truncate_all", "preference": "truncate_all"}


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


def old_view(file: str, kind: str, make: Any, storage: Any, written: dict[str, Any]) -> View[Any]:
    """Make a view of a storage from the settings that an old file gives for it."""
    settings, reasons = dict(written), []
    if kind in ("causal", "packed", "padded") and "shift_labels" not in written:
        settings["shift_labels"] = True
        reasons.append(
            "shift_labels has no default any more. Also write `shift_labels: false` there for a model of "
            "transformers, or `shift_labels: true` for a loss of your own."
        )
    view = make(storage, **settings)
    if kind in _OLD_OVERFLOW and view.overflow in (None, "truncate") and _has_loss_mask(storage):
        today = copy(view)
        view.overflow = "truncate_all" if view.overflow else _OLD_OVERFLOW[kind]
        reasons += _overflow_changes(view, today)
    if reasons:
        view._flaws = tuple(_flaw(file, reason) for reason in reasons)
    return view  # type: ignore[no-any-return]


def _has_loss_mask(storage: Any) -> bool:
    with closing(storage._open_shards()) as shards:
        return "loss_mask" in (shards.dtype.names or ())


def _overflow_changes(view: Any, today: Any) -> list[str]:
    """Say how the same settings would treat long records in a file of the present version."""
    try:
        with closing(today._open()) as opened:
            length = opened.info.length
    except RecordError as error:
        return [f"overflow has another default for conversations. {error}"]
    if today.overflow is None:
        return []
    with closing(view._open()) as opened:
        if opened.info.length == length:
            return []
    return [f"`overflow: truncate` keeps records of {view.storage.storage_dir} that have nothing left to learn."]


def old_split(file: str, view: View[Any], size: Any, options: dict[str, Any], is_validation: bool) -> View[Any]:
    """Make a part of a split that does not say `by`."""
    part = train_validation_split(view, size, **options, by="sample")[is_validation]
    reason = "a split divides samples, so a document may be on both sides. In version 2, it keeps documents whole."
    return _FlawedSubset(part, _flaw(file, reason))


def _flaw(file: str, reason: str) -> str:
    return f"To start a new run from {file}, write `version: 2` at its top. Without that, it relies on this: {reason}"


class _FlawedSubset(Subset[Any]):
    def __init__(self, subset: Any, flaw: str) -> None:
        super().__init__(subset.view, subset.indices)
        self._flaw = flaw

    def _open(self) -> OpenView:
        opened = super()._open()
        opened.info = replace(opened.info, flaws=(*opened.info.flaws, self._flaw))
        return opened
