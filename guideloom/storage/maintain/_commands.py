"""The public operations on whole datasets. They check their arguments, and `_shards` or `_layouts` does the work."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike

from guideloom._core import Progress, whole_number
from guideloom._io import DeniedError
from guideloom.errors import DatasetNotFoundError, FormatVersionError, ManifestError, SchemaError
from guideloom.storage import columns as _columns
from guideloom.storage.maintain._merge import merge_datasets
from guideloom.storage.maintain._upgrade import upgrade_dataset
from guideloom.storage.shards import Location, PathLike, ShardTable


def upgrade(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> int:
    """Add block checksums to the shards that have none, in place, and return how many shards changed.

    A checksums file that is missing or damaged is made anew. Each file is checked as it is read, so damaged data is an
    error. No data file and no fingerprint changes: readers may stay open, and checkpoints stay valid. Writers must be
    done. If it is interrupted, the dataset is sound, and the same call finishes the work. A build's held-out data, in
    `validation`, is upgraded too. `progress` is called with the bytes done and the total.
    """
    location = Location(path, storage_options)
    try:
        return upgrade_dataset(location, progress)
    except FormatVersionError:
        raise
    except (DatasetNotFoundError, ManifestError, DeniedError):  # Other tools have files called manifest.json too.
        from guideloom.storage.foreign import search

        _, found = search(location, None, thorough=True)
        if found is None:
            raise
    raise SchemaError(
        f"{location.path} is in the {found.layout} layout, which has no place for checksums. "
        "`guideloom convert` makes a dataset that has them."
    )


def merge(
    inputs: Iterable[PathLike],
    output: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Make one sealed dataset of the inputs' shards, in order. They must share a schema, and stay as they are.

    Nothing is decoded. Files are hard-linked where the system allows, and copied otherwise. Columns come along, and the
    inputs' held-out data, in `validation`, is merged into the output's. If it is interrupted, readers refuse the output
    until the same call is run again; once it has finished, that call changes nothing. `progress` is called with the
    shards done and the total.
    """
    if isinstance(inputs, str | os.PathLike):
        raise TypeError(f"inputs must be a list of datasets, such as [{os.fspath(inputs)!r}].")
    sources = [Location(path, storage_options) for path in inputs]
    if not sources:
        raise ValueError("inputs is empty. Name at least one dataset.")
    merge_datasets(sources, Location(output, storage_options), _carry_columns, progress)


def _carry_columns(sources: Sequence[Location], output: Location, merged: ShardTable) -> Callable[[], None]:
    """Only datasets that have columns need the extra."""
    if any(_columns.has_columns(source) for source in sources):
        return _columns.carry_columns(sources, output, merged)
    return lambda: None


def convert(
    source: PathLike,
    output: PathLike,
    *,
    to: Literal["guideloom", "megatron"] = "guideloom",
    layout: str | None = None,
    dtype: DTypeLike | None = None,
    column: str | None = None,
    eos_id: int | None = None,
    bos_id: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> None:
    """Copy token files into a sealed dataset of ours or, with `to="megatron"`, into `output.bin` and `output.idx`.

    This is the part of `guideloom.convert` that needs no format and no workers. A rerun compares what is there with the
    source.
    """
    from guideloom.storage.foreign.conversion import Delimiter, open_source, write_megatron
    from guideloom.storage.shards import write_guideloom

    if to not in ("guideloom", "megatron"):
        raise ValueError(f"to must be 'guideloom' or 'megatron', not {to!r}.")
    if not isinstance(column, str | None):
        raise TypeError(f"column must be a name, not {column!r}.")
    if eos_id is not None and bos_id is not None:
        raise ValueError("Give eos_id or bos_id, not both: one of them is enough to tell documents apart.")
    delimiter = None if eos_id is None else Delimiter(whole_number("eos_id", eos_id), ends=True)
    delimiter = delimiter if bos_id is None else Delimiter(whole_number("bos_id", bos_id), ends=False)
    target, location = Location(output, storage_options), Location(source, storage_options)
    write = write_megatron if to == "megatron" else write_guideloom
    with open_source(location, layout, dtype, column, delimiter, export=to == "megatron") as data:
        write(data, target, progress)
