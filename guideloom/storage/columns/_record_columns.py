"""The columns of a dataset's records, or of a selection's, read and written a shard at a time."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from guideloom._core import Ints
from guideloom._core.workers import in_parallel
from guideloom._ingest.files import listed
from guideloom._io import run
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa
from guideloom.storage.columns._commit import Column
from guideloom.storage.columns._names import BUILT_IN, ORIGIN_COLUMNS, POSITION
from guideloom.storage.columns._origins import has_text_ids, origin_fields, origins_of
from guideloom.storage.columns._store import ColumnStore
from guideloom.storage.columns._types import for_sql, stored_field
from guideloom.storage.columns._values import common_schema, from_parquet, table_of
from guideloom.storage.columns._writing import Write, write_columns
from guideloom.storage.shards.read import RecordSource

T = TypeVar("T")

_READERS = 2  # Shards that are read and decoded at once, while DuckDB works on another.


class ShardShare(NamedTuple):
    """The records that one shard contributes, in the order in which it stores them."""

    shard: int
    within: Ints | None  # The records' numbers within the shard, or None for all of its records.
    positions: Ints  # The records' numbers in the source.


class RecordColumns:
    """The built-in and the stored columns of a source's records, as a table with a row for each record."""

    def __init__(self, source: RecordSource, store: ColumnStore) -> None:
        self.source = source
        self.store = store
        self._shards = source.shards
        self._stored: dict[str, Column] = {}  # The commits that were looked up, so that all shards are read from one.

    @cached_property
    def names(self) -> list[str]:
        return [*BUILT_IN, *(column.name for column in self.store.columns())]

    def reading(self, read: Callable[[], T]) -> T:
        """Call a function that reads these columns. Call it again if another process replaces a column meanwhile."""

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
        """Return the field to scan a column as. Text that is tiny on disk is read as a dictionary."""
        column = self._stored.get(field.name)
        if column and field.type == TEXT and sum(piece.size for piece in column.pieces) < 2 * self._shards.num_records:
            return field.with_type(pa.dictionary(pa.int32(), TEXT))
        return field

    @cached_property
    def _has_text_ids(self) -> bool:
        return has_text_ids(self._shards)

    def shares(self) -> Iterator[ShardShare]:
        """Yield a share for every shard, even for a shard that contributes no record."""
        chosen = run(self.source.chosen())
        first = self._shards.first_record
        if chosen is None:
            yield from (
                ShardShare(shard, None, np.arange(*first[shard : shard + 2])) for shard in range(len(first) - 1)
            )
            return
        order = chosen.argsort(kind="stable")
        edges = chosen.searchsorted(first, sorter=order)
        for shard in range(len(first) - 1):
            positions = order[edges[shard] : edges[shard + 1]]
            yield ShardShare(shard, chosen[positions] - first[shard], positions)

    def tables(self, fields: Sequence[Any]) -> Iterator[Any]:
        """Yield a table for each shard's share. It has these columns, and then each record's position in the source."""

        def read(share: ShardShare) -> list[Any]:
            table = self.shard_table(fields, share.shard)
            columns = table.columns if share.within is None else [values.take(share.within) for values in table.columns]
            return [pa.table([*columns, share.positions], [*table.column_names, POSITION])]

        shares = (share for share in self.shares() if len(share.positions))
        return in_parallel(read, shares, workers=_READERS, method="thread", ahead=_READERS)

    def shard_table(self, fields: Sequence[Any], shard: int) -> Any:
        """Read these columns for all of one shard's records."""
        shards = self._shards
        columns = []
        origins = origins_of(shards, shard) if any(field.name in ORIGIN_COLUMNS for field in fields) else []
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
        return self.table([name]).column(0)

    def table(self, names: str | Iterable[str] | None) -> Any:
        """Read whole columns, in the source's order. None reads every column that the dataset has values for."""
        if not isinstance(names, Iterable | None):
            raise TypeError(f"columns must be a list of column names, not {names!r}.")
        if names is None:
            return self.reading(lambda: self._table(self._names_with_values()))
        wanted = [names] if isinstance(names, str) else list(names)
        return self.reading(lambda: self._table(wanted))

    def _names_with_values(self) -> list[str]:
        present = origin_fields(self._shards)
        built_in = [name for name in BUILT_IN if name in present or name not in ORIGIN_COLUMNS]
        return [*built_in, *(column.name for column in self.store.columns())]

    def _table(self, names: list[str]) -> Any:
        fields = list(map(self.field, names))
        if len({field.name for field in fields}) < len(fields):
            raise ColumnError(f"columns names a column twice: {listed(names)}. Case makes no difference.")
        schema = pa.schema([*fields, pa.field(POSITION, pa.int64())])
        table = pa.concat_tables(list(self.tables(fields)) or [schema.empty_table()])
        if self.source.fingerprint != self._shards.table.fingerprint:  # A selection may have an order of its own.
            table = table.take(table[POSITION].to_numpy().argsort())
        return table.drop_columns(POSITION)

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
        shares = list(self.shares())
        how = Write(overwrite, rows=[share.within for share in shares])
        write_columns(
            self.store, common_schema([table]), lambda: (table.take(share.positions) for share in shares), how
        )
