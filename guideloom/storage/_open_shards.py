"""Opening whatever lies at a path: our own format if it is that, and otherwise another tool's files."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from guideloom._io import Backend, DeniedError
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError, SelectionError
from guideloom.storage.shards import Header, Location, Shards, parse_dtype


def open_at(location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None = None) -> Shards:
    """Open the data that `open_storage` would, with no format, so that nothing is decoded. The caller closes it."""
    absent: Exception | None = None
    if layout in (None, "guideloom"):
        try:
            return location.open(backend, dtype)
        # Other tools have files called manifest.json too, and some stores answer 403 for a file that is missing.
        except (DatasetNotFoundError, ManifestError, DeniedError) as error:
            if layout or isinstance(error, FormatVersionError):
                raise
            absent = error
    from guideloom.storage.foreign import open_foreign

    shards = open_foreign(location, layout, dtype, backend)
    if shards is None:
        assert absent is not None  # With a layout, finding nothing is an error already.
        raise absent
    return shards


class Parent(NamedTuple):
    """The dataset that a saved selection chooses from, and the arguments that open it."""

    location: Location
    layout: str | None
    dtype: DTypeLike | None
    columns: Location | None


def find_parent(
    selection: Location, header: Header, storage_options: Mapping[str, Any] | None, backend: Backend | None = None
) -> Parent:
    """Look for the dataset beside the selection, as it lay when that was saved, and then at its old path."""
    dtype, reasons = None if header.dtype is None else parse_dtype(header.dtype), []
    for place in header.dataset.places(selection, storage_options):
        try:
            with closing(
                open_at(place, header.layout, dtype, backend if place.is_url == selection.is_url else None)
            ) as shards:
                if shards.table.fingerprint == header.facts.dataset:
                    folders = header.columns.places(selection, storage_options) if header.columns else []
                    used = [folder for folder in folders if folder.is_web or folder.directory().names_if_any()]
                    return Parent(place, header.layout, dtype, next(iter(used or folders), None))
            reasons.append(f"{place.path} now holds other data.")
        except (DatasetNotFoundError, DeniedError) as error:
            reasons.append(str(error))
    raise SelectionError(
        f"The dataset that {selection.path} chooses from is gone or has changed. If it has moved, run "
        f"`guideloom relink SELECTION DATASET`. Otherwise put it back, or select the records again. {' '.join(reasons)}"
    )
