"""Refusing to look at a view whose data has changed, since the answers would not be about the run's samples."""

from collections.abc import Mapping
from contextlib import closing
from typing import TypeAlias

from guideloom.errors import ShardCorruptError
from guideloom.storage import StorageSpec
from guideloom.views._open_view import OpenView

Fingerprints: TypeAlias = Mapping[StorageSpec, str]


def fingerprints_in(view: OpenView) -> Fingerprints:
    """Return the fingerprint that each storage under an open view had when it was opened."""
    return {each.spec: each.decoder.source.fingerprint for each in view.walk() if each.spec and each.decoder}


def refuse_changed_data(view: OpenView, loaded: Fingerprints) -> None:
    """Refuse an open view if any of its storages has changed since it was opened, or since a loader opened it."""
    for spec, opened in fingerprints_in(view).items():
        with closing(spec.open_records()) as source:
            if {opened, loaded.get(spec, opened)} != {source.fingerprint}:
                raise ShardCorruptError(
                    f"{spec.path} has changed since this view was first used, so its samples are no longer the same. "
                    "To look at the new data, make the view again, or copy it with dataclasses.replace(view)."
                )
