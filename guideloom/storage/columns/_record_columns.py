"""The columns of a dataset's records, or of a selection's, read and written a shard at a time."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from guideloom._core import Ints, in_parallel
from guideloom._ingest.files import listed
from guideloom._io import run
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa
from guideloom.storage.columns._names import BUILT_IN, POSITION
from guideloom.storage.columns._origins import has_text_ids, origins_of
from guideloom.storage.columns._record import Column
from guideloom.storage.columns._store import ColumnStore
from guideloom.storage.columns._types import for_sql, stored_field
from guideloom.storage.columns._values import common_schema, from_parquet, table_of
from guideloom.storage.columns._writing import Write, write_columns
from guideloom.storage.shards import RecordSource

T = TypeVar("T")

_READERS = 2  # Shards that are read and decoded at once, while DuckDB works on another.


class Part(NamedTuple):
    """The records that one shard contributes, in the order in which it stores them."""

    shard: int
    within: Ints | None  # Their numbers there, or None for all of its records.
    positions: Ints  # Their numbers in the source.


class RecordColumns:
    """A table with a row for each record of a source."""

    def __init__(self, source: RecordSource, store: ColumnStore) -> None:
        self.source, self.store, self._shards = source, store, source.shards
        self._stored: dict[str, Column] = {}

    @cached_property
    def names(self) -> list[str]:
        return [*BUILT_IN, *(column.name for column in self.store.columns())]

    def reading(self, read: Callable[[], T]) -> T:
        """Call a function that reads columns from here, and again if another process replaces one meanwhile."""

        def afresh() -> T:
            self._stored.clear()
            return read()

        return self.store.reading(afresh)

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
        if (column := self._stored.get(name)) is None:
            if (column := self.store.find(name)) is None:
                raise self.unknown(name)
            self.store.refuse_stale(column)
            self._stored[column.name] = column
        field = stored_field(column)
        return field.with_type(for_sql(field.type))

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
        return self.reading(lambda: self._column(name))

    def _column(self, name: str) -> Any:
        field = self.field(name)
        tables = list(self.tables([field]))
        values = pa.chunked_array([chunk for table in tables for chunk in table.column(0).chunks], field.type)
        if self.source.fingerprint == self._shards.table.fingerprint:
            return values
        return values.take(pa.concat_tables(tables)[POSITION].to_numpy().argsort())

    def check_writable(self, names: Iterable[str]) -> None:
        if self.source.has_repeats:
            raise ColumnError(
                "This selection repeats records, but each has one value. Write through one that does not."
            )
        for name in names:
            self.store.check_writable(name)

    def add(self, name: str, values: Any, overwrite: bool) -> None:
        """Store a user's values, which are in the source's order."""
        self.check_writable([name])
        if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
            raise TypeError(f"values must be an array or a list, with a value for each record, not {type(values)}.")
        table = table_of({name: values if hasattr(values, "__array__") else list(values)})
        if len(table) != self.source.num_records:
            raise ColumnError(
                f"There are {len(table):,} values of {name!r} for {self.source.num_records:,} records. Give one for "
                "each, or match them by a key with join_columns."
            )
        parts = list(self.parts())
        how = Write(overwrite, rows=[part.within for part in parts])
        write_columns(self.store, common_schema([table]), lambda: (table.take(part.positions) for part in parts), how)


Documents = RecordColumns  # OLD
