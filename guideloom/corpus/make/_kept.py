"""The fields that a build keeps as columns.

A column's type depends on all of its values. So each shard's go into a note first, and the run that seals the dataset
makes the columns of those. The notes stay, for a rerun that makes only some shards anew.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from guideloom.corpus.jobs import Notes
from guideloom.errors import ShardCorruptError
from guideloom.storage import columns as _columns
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import Location

_JOB = "build"


def note_name(shard: int, part: int) -> str:
    """`part` is 1 for the validation set."""
    return f"kept-{shard:07d}-{part}"


def write_note(notes: Notes, shard: int, part: int, names: Sequence[str], rows: list[Sequence[Any]]) -> None:
    table = _columns.table_of({name: [row[at] for row in rows] for at, name in enumerate(names)})
    notes.write(note_name(shard, part), _columns.to_parquet(table))


def write_columns(notes: Notes, locations: Sequence[Location], keep: dict[str, str], shards: int) -> None:
    """Make the columns of the training set and of any validation set, and drop those that are no longer kept."""

    def tables(part: int) -> Iterator[Any]:
        for shard in range(shards):
            if (data := notes.read(note_name(shard, part))) is None:
                raise ShardCorruptError(
                    f"{notes.file(note_name(shard, part))} is missing or damaged. Delete shard-{shard:07d}.json beside "
                    "it, and run the build again."
                )
            yield _columns.from_parquet(data)

    schema = _columns.common_schema(table for part in range(len(locations)) for table in tables(part)) if keep else []
    for part, location in enumerate(locations):
        if not keep and not _columns.has_columns(location):
            continue
        store = ColumnStore.of(location, location.claimed_table())
        if keep:
            _columns.write_columns(store, schema, partial(tables, part), _columns.Write(overwrite=True, job=_JOB))
        for column in store.columns():
            if column.job == _JOB and column.name not in keep:
                store.drop(column.name)
            elif column.job == _JOB and column.missing and not part:
                warnings.warn(
                    f"{column.missing:,} of {store.table.records.sum():,} documents have no {keep[column.name]!r}, so "
                    f"their values of the column {column.name!r} are missing.",
                    stacklevel=1,
                )
