"""The three forms that a view has in a recipe. Its base class decides the form, and its fields give the keys.

A `StorageView`   {path: data/web, view: TAG, sequence_length: 16}   Its settings may also stand further up.
A `WrapperView`   then: [{TAG: first setting, name: ...}]            A step after the view that it wraps.
Any other view    {TAG: first field, seed: ...}                      A join, such as `concat: [...]`.
"""

from typing import Any

from guideloom.views._settings import Setting, settings_of
from guideloom.views._stored import StorageView
from guideloom.views._view import VIEWS_BY_TAG, View, WrapperView

MAX_LEVELS = 128  # Of views and steps above a storage. Opening and reading take a few of Python's frames for each.


def views_by_tag(base: type | None) -> dict[str, type[View[Any]]]:
    """Return the views of one form: `StorageView`, `WrapperView`, or None for joins."""
    return {tag: kind for tag, kind in sorted(VIEWS_BY_TAG.items()) if _form_of(kind) is base}


def _form_of(kind: type[View[Any]]) -> type | None:
    return next((base for base in (StorageView, WrapperView) if issubclass(kind, base)), None)


def keys_of(kind: type[View[Any]]) -> dict[str, Setting | None]:
    """Return a view's own keys with their fields. A step that has no setting is written `{TAG: true}`."""
    settings = settings_of(kind)
    form = _form_of(kind)
    if form is StorageView:
        return {setting.name: setting for setting in settings[1:]}
    if form is WrapperView:
        settings = settings[1:]
    first = settings[0] if settings else None
    return {str(kind.recipe_tag): first, **{setting.name: setting for setting in settings[1:]}}
