"""`verify`: a dataset of any layout, its columns and, for a selection, the dataset that it chooses from."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from guideloom._core import Progress
from guideloom._io import DeniedError
from guideloom.errors import DatasetNotFoundError
from guideloom.storage._open_shards import Parent, find_parent, open_at
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import (
    SELECTION,
    Location,
    PathLike,
    Problem,
    ShardTable,
    Verification,
    header_of,
    verify_dataset,
)


def verify(
    path: PathLike,
    *,
    columns_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> list[Problem]:
    """Check a dataset's records, sizes, checksums and offsets, and return every problem: none if it is sound.

    Nothing is decoded, so this is safe on any data. Other tools' files have no checksums, so only their headers, sizes
    and indexes are checked. If the data is sound, its columns are checked, with any in `columns_dir`. So are a build's
    held-out data, in `validation`, and the dataset that a selection chooses from. `progress` is called with the bytes
    done and the total.
    """
    columns = None if columns_dir is None else Location(columns_dir, storage_options)
    return _verify(Parent(Location(path, storage_options), None, None, columns), storage_options, progress)


def _verify(dataset: Parent, storage_options: Mapping[str, Any] | None, progress: Progress | None) -> list[Problem]:
    location, layout, dtype, columns = dataset
    problems, tables = _verify_data(location, progress)
    if problems or not (tables or columns):
        return problems
    verification = Verification()
    with verification.checking(location.path):
        if not tables:
            with closing(open_at(location, layout, dtype)) as shards:
                tables = [(location, shards.table)]
        if (schema := tables[0][1].schema).format == SELECTION:
            parent = find_parent(location, header_of(schema, location.path), storage_options)
            return _verify(parent._replace(columns=columns or parent.columns), storage_options, progress)
        for place, table in tables:
            ColumnStore(place, table, columns if place is location else None, storage_options).verify(verification)
    return verification.problems


def _verify_data(
    location: Location, progress: Progress | None
) -> tuple[list[Problem], list[tuple[Location, ShardTable]]]:
    """Return the problems and, for our own format, the datasets that were checked."""
    try:
        return verify_dataset(location, progress)
    except (DatasetNotFoundError, DeniedError):  # Some stores answer 403 for a manifest that is missing.
        from guideloom.storage.foreign import verify_foreign

        problems = verify_foreign(location, progress)
        if problems is None:
            raise
        return problems, []
