"""Opening whatever lies at a path: our own format if it is that, and otherwise another tool's files."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from guideloom._io import Backend, DeniedError
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError, SelectionError
from guideloom.storage.shards import Location, parse_dtype
from guideloom.storage.shards.read import Shards
from guideloom.storage.shards.selections import SelectionHeader


def open_at(location: Location, layout: str | None, dtype: DTypeLike | None, backend: Backend | None = None) -> Shards:
    """Open the files that `open_storage` would open. No format is involved. The caller closes the result."""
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


class DatasetArguments(NamedTuple):
    """Where a dataset lies, and the other arguments that open it."""

    location: Location
    layout: str | None = None
    dtype: DTypeLike | None = None
    columns: Location | None = None  # A folder of the user's own columns.


def find_parent(
    selection: Location,
    header: SelectionHeader,
    storage_options: Mapping[str, Any] | None,
    backend: Backend | None = None,
) -> DatasetArguments:
    """Find the dataset that a saved selection chooses from: by its relative path, or else by its absolute path."""
    dtype = None if header.dtype is None else parse_dtype(header.dtype)
    reasons = []
    for place in header.dataset.places(selection, storage_options):
        fitting_backend = backend if place.is_url == selection.is_url else None
        try:
            with closing(open_at(place, header.layout, dtype, fitting_backend)) as shards:
                if shards.table.fingerprint == header.facts.dataset:
                    columns = _find_columns(selection, header, storage_options)
                    return DatasetArguments(place, header.layout, dtype, columns)
            reasons.append(f"{place.path} now holds other data.")
        except (DatasetNotFoundError, DeniedError) as error:
            reasons.append(str(error))
    raise SelectionError(
        f"The dataset that {selection.path} chooses from is gone or has changed. If it has moved, run "
        f"`guideloom relink SELECTION DATASET`. Otherwise put it back, or select the records again. {' '.join(reasons)}"
    )


def _find_columns(
    selection: Location, header: SelectionHeader, storage_options: Mapping[str, Any] | None
) -> Location | None:
    """Return the selection's folder of columns, if it names one. A place that holds files comes before an empty one."""
    if header.columns is None:
        return None
    folders = header.columns.places(selection, storage_options)
    return next((folder for folder in folders if folder.is_web or folder.directory().names_if_any()), folders[0])
