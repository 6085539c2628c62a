"""The columns of a dataset's records, or of a selection's, read and written a shard at a time."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from guideloom._columns._arrow import TEXT, pa
from guideloom._columns._names import BUILT_IN, POSITION
from guideloom._columns._origins import has_text_ids, origins_of
from guideloom._columns._store import Column, ColumnStore, Piece
from guideloom._columns._values import common_schema, conformed, from_parquet, table_of, to_parquet
from guideloom._inputs import listed
from guideloom._shards import RecordSource
from guideloom._util import Ints, running_total
from guideloom._workers import in_parallel
from guideloom.errors import ColumnError
from guideloom.io import run

_READERS = 2  # Shards that are read and decoded at once, while DuckDB works on another.


class ColumnWriter:
    """Takes the values of every shard in turn, and then commits them."""

    def __init__(self, store: ColumnStore, field: Any, job: str | None = None) -> None:
        self._store, self._field, self._job = store, field, job
        self._first_record = running_total(store.table.records)
        self._pieces: list[Piece] = []
        self.missing = 0

    def add(self, values: Any) -> None:
        shard, name = len(self._pieces), self._field.name
        table = pa.table({"record": np.arange(*self._first_record[shard : shard + 2]), name: values})
        self._pieces.append(self._store.put(name, shard, to_parquet(table)))
        self.missing += table[name].null_count

    def commit(self) -> None:
        field, schema = self._field, bytes(pa.schema([self._field]).serialize())
        kind = "text" if field.type == TEXT else str(field.type)
        self._store.commit(Column(field.name, kind, schema, self.missing, self._job, self._pieces))


def write_tables(store: ColumnStore, schema: Any, tables: Iterable[Any], job: str | None = None) -> None:
    """Store the columns of a schema, from a table for each shard. Those that a table lacks have no values there."""
    writers = [ColumnWriter(store, field, job) for field in schema]
    for table in tables:
        for writer, values in zip(writers, conformed(table, schema).columns, strict=True):
            writer.add(values)
    for writer in writers:
        writer.commit()


class Part(NamedTuple):
    """The records that one shard contributes, in the order in which it stores them."""

    shard: int
    within: Ints | None  # Their numbers there, or None for all of its records.
    positions: Ints  # Their numbers in the source.


class Documents:
    """A table with a row for each record of a source."""

    def __init__(self, source: RecordSource, store: ColumnStore) -> None:
        self.source, self.store, self._shards = source, store, source.shards
        self._stored: dict[str, Column] = {}

    @cached_property
    def names(self) -> list[str]:
        return [*BUILT_IN, *(column.name for column in self.store.columns())]

    def unknown(self, name: str, hint: str = "") -> ColumnError:
        close = difflib.get_close_matches(name, self.names, 1)
        advice = f"Did you mean {close[0]!r}?" if close else hint or self.store.how_to_add()
        return ColumnError(f"{self.store.path} has no column {name[:200]!r}, but {listed(self.names)}. {advice}")

    def field(self, name: str) -> Any:
        """Return a column's name as it is stored, and its type. Raises if it is unknown or stale."""
        if not isinstance(name, str):
            raise TypeError(f"A column's name must be a string, not {name!r}.")
        if name.lower() in BUILT_IN:
            is_text = name.lower() == "file" or (name.lower() == "id" and self._has_text_ids)
            return pa.field(name.lower(), TEXT if is_text else pa.int64())
        if (column := self._stored.get(name) or self.store.find(name)) is None:
            raise self.unknown(name)
        self.store.refuse_stale(column)
        self._stored[column.name] = column
        return pa.ipc.read_schema(pa.py_buffer(column.arrow_schema)).field(0)

    def compact(self, field: Any) -> Any:
        """Return the field in which to ask for a column, to scan it. Text that is very small on disk has few values."""
        column = self._stored.get(field.name)
        if column and field.type == TEXT and sum(piece.size for piece in column.pieces) < 2 * self._shards.num_records:
            return field.with_type(pa.dictionary(pa.int32(), TEXT))
        return field

    @cached_property
    def _has_text_ids(self) -> bool:
        return has_text_ids(self._shards)

    def parts(self) -> Iterator[Part]:
        """Yield a part for every shard, even one that contributes nothing."""
        chosen, first = run(self.source.chosen()), self._shards.first_record
        if chosen is None:
            yield from (Part(shard, None, np.arange(*first[shard : shard + 2])) for shard in range(len(first) - 1))
            return
        order = chosen.argsort(kind="stable")
        edges = chosen.searchsorted(first, sorter=order)
        for shard in range(len(first) - 1):
            positions = order[edges[shard] : edges[shard + 1]]
            yield Part(shard, chosen[positions] - first[shard], positions)

    def tables(self, fields: Sequence[Any]) -> Iterator[Any]:
        """Yield these columns, and then each record's position, for one part after another."""

        def read(part: Part) -> list[Any]:
            table = self.shard_table(fields, part.shard)
            columns = table.columns if part.within is None else [values.take(part.within) for values in table.columns]
            return [pa.table([*columns, part.positions], [*table.column_names, POSITION])]

        parts = (part for part in self.parts() if len(part.positions))
        return in_parallel(read, parts, workers=_READERS, method="thread", ahead=_READERS)

    def shard_table(self, fields: Sequence[Any], shard: int) -> Any:
        """Read these columns for all of one shard's records."""
        shards, columns = self._shards, []
        origins = origins_of(shards, shard) if any(field.name in ("file", "line", "id") for field in fields) else []
        for field in fields:
            values: Any
            if field.name == "record":
                values = np.arange(*shards.first_record[shard : shard + 2])
            elif field.name == "length":
                values = np.diff(run(shards.record_offsets(shard, 0, int(shards.table.records[shard]))))
            elif field.name == "id" and field.type == TEXT:
                values = pa.array([None if origin.id is None else str(origin.id) for origin in origins], TEXT)
            elif field.name in BUILT_IN:
                values = pa.array([getattr(origin, field.name) for origin in origins], field.type)
            else:
                data = self.store.read(self._stored[field.name], shard)
                values = from_parquet(data, field.name, pa.types.is_dictionary(field.type)).column(0)
                values = values.cast(field.type)  # Parquet has no seconds, for example.
            columns.append(values)
        return pa.table(columns, [field.name for field in fields])

    def column(self, name: str) -> Any:
        """Read a whole column, in the source's order."""
        field = self.field(name)
        tables = list(self.tables([field]))
        values = pa.chunked_array([chunk for table in tables for chunk in table.column(0).chunks], field.type)
        if self.source.fingerprint == self._shards.table.fingerprint:
            return values
        return values.take(pa.concat_tables(tables)[POSITION].to_numpy().argsort())

    def check_writable(self, names: Iterable[str], overwrite: bool) -> None:
        if self.source.has_repeats:
            raise ColumnError(
                "This selection repeats records, but each has one value. Write through one that does not."
            )
        for name in names:
            self.store.check_writable(name, overwrite)

    def add(self, name: str, values: Any, overwrite: bool) -> None:
        """Store a user's values, which are in the source's order."""
        self.check_writable([name], overwrite)
        if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
            raise TypeError(f"values must be an array or a list, with a value for each record, not {type(values)}.")
        table = table_of({name: values if hasattr(values, "__array__") else list(values)})
        if len(table) != self.source.num_records:
            raise ColumnError(
                f"There are {len(table):,} values of {name!r} for {self.source.num_records:,} records. Give one for "
                "each, or match them by a key with join_columns."
            )
        schema = common_schema([table])
        self.write(schema, (conformed(table.take(part.positions), schema) for part in self.parts()))

    def write(self, schema: Any, tables: Iterable[Any]) -> None:
        """Store columns, of which there is a table for each part. Records outside the source keep their values."""
        is_partial = self.source.num_records < self._shards.num_records
        earlier = [self.field(name) for name in schema.names if is_partial and self._is_current(name)]
        renamed = [next(name for name in schema.names if name.lower() == old.name.lower()) for old in earlier]
        if earlier:
            old_schema = pa.schema(old.with_name(name) for old, name in zip(earlier, renamed, strict=True))
            schema = common_schema([schema.empty_table(), old_schema.empty_table()])

        def of_shard(part: Part, given: Any) -> Any:
            if part.within is None:
                return given
            count, fields = int(self._shards.table.records[part.shard]), [self.field("record"), *earlier]
            others = self.shard_table(fields, part.shard).rename_columns(["record", *renamed])
            rows = np.arange(count)
            rows[part.within] = count + np.arange(len(part.within))
            return pa.concat_tables([conformed(others, schema), conformed(given, schema)]).take(rows)

        write_tables(self.store, schema, starmap(of_shard, zip(self.parts(), tables, strict=True)))

    def _is_current(self, name: str) -> bool:
        column = self.store.find(name)
        return column is not None and not self.store.staleness(column)
