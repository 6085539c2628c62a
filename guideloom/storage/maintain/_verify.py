"""`verify`: a dataset of any layout, its columns and, for a selection, the dataset that it chooses from."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from guideloom._core import ProgressArgument, shown
from guideloom._io import DeniedError
from guideloom.errors import DatasetNotFoundError
from guideloom.storage._open_shards import DatasetArguments, find_parent, open_at
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import SELECTION, Location, PathLike
from guideloom.storage.shards.check import Problem, Verification, check_dataset
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.selections import header_of


class ProblemList(list[Problem]):
    """What `verify` found. `has_checksums` is False for another tool's files, where a changed token would not show."""

    has_checksums = True


def verify(
    path: PathLike,
    *,
    columns_dir: PathLike | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> ProblemList:
    """Check a dataset's records, sizes, checksums and offsets, and return every problem: none if it is sound.

    Nothing is decoded, so this is safe on any data. Other tools' files have no checksums, so only their headers, sizes
    and indexes are checked, and the list's `has_checksums` is False. If the data is sound, its columns are checked,
    with any in `columns_dir`. So are a build's held-out data, in `validation`, and the dataset that a selection chooses
    from.

    Progress is shown on a terminal or in a notebook, unless `progress` is False. If it is a function, it is called with
    the bytes done and the total.
    """
    columns = None if columns_dir is None else Location(columns_dir, storage_options)
    dataset = DatasetArguments(Location(path, storage_options), columns=columns)
    with shown(progress, "Verifying") as report:
        verification = Verification(report)
        has_checksums = _verify(dataset, verification, storage_options)
    problems = ProblemList(verification.problems)
    problems.has_checksums = has_checksums
    return problems


def _verify(dataset: DatasetArguments, verification: Verification, storage_options: Mapping[str, Any] | None) -> bool:
    """Check the data files. If they are sound, go on to the columns or, for a selection, to its dataset.

    Return whether the records have checksums, which another tool's files do not.
    """
    location = dataset.location
    tables = _check_data_files(location, verification)
    is_ours = tables is not None
    if verification.problems or not (tables or dataset.columns):
        return is_ours
    with verification.checking(location.path):
        if not tables:  # These are another tool's files, with a folder of columns.
            with closing(open_at(location, dataset.layout, dataset.dtype)) as shards:
                tables = {location: shards.table}
        schema = tables[location].schema
        if schema.format == SELECTION:
            parent = find_parent(location, header_of(schema, location.path), storage_options)
            return _verify(parent._replace(columns=dataset.columns or parent.columns), verification, storage_options)
        for place, table in tables.items():
            columns = dataset.columns if place == location else None  # The held-out data has only its own.
            ColumnStore(place, table, columns, storage_options).verify(verification)
    return is_ours


def _check_data_files(location: Location, verification: Verification) -> dict[Location, ShardTable] | None:
    """Check our own format and return what `check_dataset` does, or check another tool's files and return None."""
    try:
        return check_dataset(location, verification)
    except (DatasetNotFoundError, DeniedError):  # Some stores answer 403 for a manifest that is missing.
        from guideloom.storage.foreign import check_foreign_files

        if not check_foreign_files(location, verification):
            raise
        return None
