"""`merge`: making one dataset of several, with their columns."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from guideloom._core import ProgressArgument, shown
from guideloom.storage.columns import has_columns
from guideloom.storage.shards import Location, PathLike
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.write import join_datasets


def merge(
    inputs: Iterable[PathLike],
    output: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
) -> None:
    """Make one sealed dataset of the inputs' shards, in order. They must share a schema, and stay as they are.

    Nothing is decoded. Files are hard-linked where the system allows, and copied otherwise. Columns come along, and the
    inputs' held-out data, in `validation`, is merged into the output's. If it is interrupted, readers refuse the output
    until the same call is run again; once it has finished, that call changes nothing.

    Progress is shown on a terminal or in a notebook, unless `progress` is False. If it is a function, it is called with
    the shards done and the total.
    """
    if isinstance(inputs, str | os.PathLike):
        raise TypeError(f"inputs must be a list of datasets, such as [{os.fspath(inputs)!r}].")
    if hasattr(inputs, "storage_dir"):  # Iterating over a storage would give its records.
        raise TypeError(f"inputs must be a list of paths, such as [{inputs.storage_dir!r}], not a storage.")
    sources = [Location(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("inputs is empty. Name at least one dataset.")
    with shown(progress, "Merging shards", in_bytes=False) as report:
        join_datasets(sources, Location(output, storage_options), _carry_columns, report)


def _carry_columns(sources: Sequence[Location], output: Location, merged: ShardTable) -> Callable[[], None]:
    """Check the sources' columns, and return the function that writes them to the output."""
    if not any(map(has_columns, sources)):
        return lambda: None
    from guideloom.storage.columns import carry_columns  # It needs an extra, which a merge without columns does not.

    return carry_columns(sources, output, merged)
