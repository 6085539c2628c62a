"""Refusing to answer questions about a view whose data has changed, since they would not be about the run's samples.

A loader opens a view for itself. So it leaves the data's fingerprints on the view, and on all the views under it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, TypeAlias

from guideloom.errors import ShardCorruptError
from guideloom.storage import StorageSpec
from guideloom.views._open_view import OpenView

Fingerprints: TypeAlias = Mapping[StorageSpec, str]

LOADED_DATA = "_loaded_data"  # The attribute of a view that holds what its first loader opened.


def remember_data(view: Any, opened: OpenView) -> None:
    """Note what a loader has opened."""
    fingerprints = _fingerprints_in(opened)
    for each in _views_in(view):
        vars(each).setdefault(LOADED_DATA, fingerprints)


def refuse_other_data_than_loaded(view: Any, opened: OpenView) -> None:
    """Refuse an open view that does not read what the view's first loader did. This reads no file."""
    _refuse_differences(_fingerprints_in(opened), [vars(view).get(LOADED_DATA, {})])


def refuse_changed_data(view: Any, opened: OpenView) -> None:
    """Refuse an open view if a storage has changed since it was opened, or since a loader read any part of the view."""
    when_opened = _fingerprints_in(opened)
    current = {}
    for spec in when_opened:
        with closing(spec.open_records()) as source:
            current[spec] = source.fingerprint
    when_loaded = [vars(each).get(LOADED_DATA, {}) for each in _views_in(view)]
    _refuse_differences(current, [when_opened, *{id(each): each for each in when_loaded}.values()])


def _refuse_differences(current: Fingerprints, earlier: Iterable[Fingerprints]) -> None:
    for fingerprints in earlier:
        for spec, fingerprint in fingerprints.items():
            if current.get(spec, fingerprint) != fingerprint:
                raise ShardCorruptError(
                    f"{spec.path} has changed since this view was first used, so its samples are no longer the same. "
                    "To look at the new data, make the view and its sources again."
                )


def _fingerprints_in(opened: OpenView) -> Fingerprints:
    return {each.spec: each.decoder.source.fingerprint for each in opened.walk() if each.spec and each.decoder}


def _views_in(view: Any) -> Iterator[Any]:
    yield view
    for child in view.children.values():
        yield from _views_in(child)
