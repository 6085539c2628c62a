"""The fields that a build keeps as columns.

A column's type depends on all of its values. So each shard's values go into a note first, and the run that seals the
dataset makes the columns from the notes. The notes stay, for a rerun that makes only some shards anew.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from guideloom.corpus.jobs import Notes
from guideloom.errors import ShardCorruptError
from guideloom.storage import BUILD_FOLDER
from guideloom.storage.columns import ColumnStore, has_columns
from guideloom.storage.shards import Location

KEPT_FILE = re.compile(r"kept-([0-9]{7})-[01]")
_JOB = "build"  # Each column stores which job made it.


class KeptColumns:
    """`paths` has the path of each column's field in a record. Dataset 0 is the output, and 1 its validation set."""

    def __init__(self, paths: Mapping[str, str], datasets: Sequence[Location]) -> None:
        self.paths = paths
        self._datasets = datasets
        self._notes = Notes(datasets[0].child(BUILD_FOLDER))

    def save(self, shard: int, dataset: int, rows: Sequence[Sequence[Any]]) -> None:
        """Note one shard's values. There is a row for each record, with a value for each column."""
        if self.paths:
            from guideloom.storage.columns import table_of, to_parquet

            table = table_of({name: [row[at] for row in rows] for at, name in enumerate(self.paths)})
            self._notes.write(_note_name(shard, dataset), to_parquet(table))

    def write_columns(self, num_shards: int) -> None:
        """Make every dataset's columns from the notes, and drop the columns that only an earlier build kept."""
        if self.paths:
            self._write_from_notes(num_shards)
        for location in filter(has_columns, self._datasets):
            store = ColumnStore.of(location, location.claimed_table())
            for column in store.columns():
                if column.job != _JOB:
                    continue
                if column.name not in self.paths:
                    store.drop(column.name)
                elif column.missing and location is self._datasets[0]:
                    warnings.warn(
                        f"{column.missing:,} of {store.table.records.sum():,} documents have no "
                        f"{self.paths[column.name]!r}, so their values of the column {column.name!r} are missing.",
                        stacklevel=1,
                    )

    def _write_from_notes(self, num_shards: int) -> None:
        from guideloom.storage.columns import Write, common_schema, write_columns

        tables = [partial(self._tables, dataset, num_shards) for dataset in range(len(self._datasets))]
        schema = common_schema(table for read_tables in tables for table in read_tables())
        for location, read_tables in zip(self._datasets, tables, strict=True):
            store = ColumnStore.of(location, location.claimed_table())
            write_columns(store, schema, read_tables, Write(overwrite=True, job=_JOB))

    def _tables(self, dataset: int, num_shards: int) -> Iterator[Any]:
        from guideloom.storage.columns import from_parquet

        for shard in range(num_shards):
            name = _note_name(shard, dataset)
            data = self._notes.read(name)
            if data is None:
                raise ShardCorruptError(
                    f"{self._notes.path(name)} is missing or damaged. Delete shard-{shard:07d}.json beside it, and run "
                    "the build again."
                )
            yield from_parquet(data)


def _note_name(shard: int, dataset: int) -> str:
    return f"kept-{shard:07d}-{dataset}"
