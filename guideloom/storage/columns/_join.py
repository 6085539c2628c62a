"""Columns from a table of the user's, matched to the records by a key."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guideloom._core import Progress
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import pa
from guideloom.storage.columns._cells import Spelling
from guideloom.storage.columns._database import Database
from guideloom.storage.columns._given import GivenTable
from guideloom.storage.columns._keys import JoinSide, comparable
from guideloom.storage.columns._names import POSITION, named_paths
from guideloom.storage.columns._record_columns import RecordColumns
from guideloom.storage.columns._reports import JoinReport
from guideloom.storage.columns._types import carrier, with_text_for_null
from guideloom.storage.columns._values import common_schema, conformed, from_parquet, to_parquet
from guideloom.storage.columns._writing import Write, write_columns

_EXAMPLES = 3


@dataclass(frozen=True)
class JoinOptions:
    """The arguments of `Storage.join_columns`, which documents them."""

    on: str | Iterable[str]
    keep: str | Iterable[str] | None
    mark: str | None
    overwrite: bool
    spelling: Spelling
    encoding: str | None
    storage_options: Mapping[str, Any] | None


def join(columns: RecordColumns, table: Any, options: JoinOptions, progress: Progress) -> JoinReport:
    """Match a table's rows with the records, and store its fields as columns."""
    keys = named_paths("on", options.on)
    if not keys:
        raise ValueError("on must name at least one column to match by, such as 'id'.")
    keeps_all = options.keep is None and options.mark is None
    kept = None if keeps_all else named_paths("keep", options.keep or ())
    for name in keys:
        columns.field(name)
    columns.check_writable(kept or ())
    columns.check_writable([] if options.mark is None else [options.mark])
    given = GivenTable(table, keys, kept, options.spelling, options.encoding, options.storage_options)
    num_shards = len(columns.store.table.records)
    with Database() as database:
        spool = _Spool(database.scratch, given.pieces(lambda done: progress(done, given.num_inputs + num_shards)))
        has_a_say = given.is_in_files or options.spelling.as_text
        schema = common_schema(spool, options.spelling if has_a_say else None, keys)
        their_keys = [pa.field(name, with_text_for_null(schema.field(name).type)) for name in keys]
        values = [_storable(field) for field in schema if field.name not in keys]
        written = _written_schema(values, options.mark, given.name)
        columns.check_writable(written.names)
        sides = columns.reading(lambda: _BothSides(database, columns, given, spool, their_keys, values))
        sides.refuse_repeats(given.name, columns.store.path)
        report = sides.report(tuple(written.names))
        if not report.matched_records and not given.is_empty:
            raise ColumnError(
                f"No row of {given.name} matches a record of {columns.store.path} by {' and '.join(keys)}. The rows "
                f"have keys such as {list(report.unmatched_row_keys)}, and the records "
                f"{list(report.unmatched_record_keys)}. See --on: data without ids can be matched by record."
            )
        rows = [share.within for share in columns.shares()]
        counts = columns.store.table.records.tolist()
        sizes = [count if own is None else len(own) for own, count in zip(rows, counts, strict=True)]
        shards_done = 0

        def tables() -> Iterator[Any]:
            nonlocal shards_done
            for shard, joined in enumerate(sides.tables(written, sizes)):
                yield joined
                shards_done = max(shards_done, shard + 1)  # A write may go through the tables more than once.
                progress(given.num_inputs + shards_done, given.num_inputs + num_shards)

        write_columns(columns.store, written, tables, Write(options.overwrite, rows=rows, only_adds=True))
    return report


def _storable(field: Any) -> Any:
    """Type empty lists as lists of text. A field without values stays untyped, to take a stored column's type."""
    return field if field.type == pa.null() else field.with_type(with_text_for_null(field.type))


def _written_schema(values: list[Any], mark: str | None, table_name: str) -> Any:
    if mark is None:
        if not values:
            raise ColumnError(f"{table_name} has only the key. To store which records it lists, give --mark NAME.")
        return pa.schema(values)
    if mark.lower() in (field.name.lower() for field in values):
        raise ColumnError(f"{mark!r} is the name of the mark and of a kept field. Give one of them another.")
    return pa.schema([*values, pa.field(mark, pa.bool_())])


class _Spool:
    """Keeps tables on disk, so that they can be read more than once in bounded memory."""

    def __init__(self, folder: str, tables: Iterable[Any]) -> None:
        self._files: list[tuple[Path, Any]] = []
        for table in tables:
            file = Path(folder, f"{len(self._files)}.parquet")
            file.write_bytes(to_parquet(table))
            self._files.append((file, table.schema))

    def __iter__(self) -> Iterator[Any]:
        # Parquet has no seconds, for example.
        return (from_parquet(file.read_bytes()).cast(schema) for file, schema in self._files)


class _BothSides:
    """The records as the SQL table `ours`, and the user's rows as `theirs`. Keys are k0, k1..., and values v0, v1..."""

    def __init__(
        self,
        database: Database,
        columns: RecordColumns,
        given: GivenTable,
        spool: _Spool,
        their_keys: list[Any],
        values: list[Any],
    ) -> None:
        our_keys = [columns.field(key.name) for key in their_keys]
        self._database = database
        self._is_by_id = [key.name for key in our_keys] == ["id"]
        self._values = [f"v{number}" for number in range(len(values))]
        names = [f"k{number}" for number in range(len(our_keys))]
        self._keys = ", ".join(names)
        ours = [columns.field("record"), *our_keys]
        ours_renamed = _renamed([*ours, pa.field(POSITION, pa.int64())], ["record", *names, POSITION])
        database.register("our_rows", ours_renamed, lambda: columns.tables(ours))
        typed = pa.schema([*their_keys, *values])
        carried = pa.schema([*their_keys, *(field.with_type(carrier(field.type)) for field in values)])

        def their_tables() -> Iterator[Any]:
            return (conformed(table, typed, given.spelling.decimal).cast(carried) for table in spool)

        database.register("their_rows", _renamed(carried, [*names, *self._values]), their_tables)
        our_columns = ["record"]
        their_columns = [*self._values, "true AS is_listed"]
        for name, our_key, their_key in zip(names, our_keys, their_keys, strict=True):
            our_side = JoinSide("our_rows", columns.store.path, our_key.type)
            their_side = JoinSide("their_rows", given.name, their_key.type)
            our_expression, their_expression = comparable(database, name, our_key.name, our_side, their_side)
            our_columns.append(f"{our_expression} AS {name}")
            their_columns.append(f"{their_expression} AS {name}")
        database.rows(f"CREATE OR REPLACE TEMP TABLE ours AS SELECT {', '.join(our_columns)} FROM our_rows")
        select = "SELECT" if values else "SELECT DISTINCT"
        database.rows(f"CREATE TEMP TABLE theirs AS {select} {', '.join(their_columns)} FROM their_rows")

    def refuse_repeats(self, table: str, dataset: str) -> None:
        if found := self._repeated("theirs WHERE COLUMNS('^k[0-9]+$') IS NOT NULL"):
            raise ColumnError(f"{table} has {found[1]:,} rows with the key {found[0]!r}. Keep one row for each key.")
        if self._is_by_id and (found := self._repeated(f"ours SEMI JOIN theirs USING ({self._keys})")):
            raise ColumnError(
                f"{dataset} has {found[1]:,} records with the id {found[0]!r}, so it is unclear which one is meant. "
                "Match by more, as in --on id --on file, or annotate a selection in which the ids differ."
            )

    def _repeated(self, rows: str) -> tuple[Any, int] | None:
        query = f"SELECT {self._keys}, count(*) FROM {rows} GROUP BY ALL HAVING count(*) > 1 ORDER BY ALL LIMIT 1"
        return next(((_key(row[:-1]), row[-1]) for row in self._database.rows(query)), None)

    def report(self, columns: tuple[str, ...]) -> JoinReport:
        counts, examples = [], []
        for one, other in (("ours", "theirs"), ("theirs", "ours")):
            unmatched = f"{one} ANTI JOIN {other} USING ({self._keys})"
            counts.append(self._database.rows(f"SELECT count(*) FROM {unmatched}")[0][0])
            query = f"SELECT {self._keys} FROM {unmatched} ORDER BY ALL LIMIT {_EXAMPLES}"
            examples.append(tuple(map(_key, self._database.rows(query))) if counts[-1] else ())
        records = self._database.rows("SELECT count(*) FROM ours")[0][0]
        return JoinReport(columns, records - counts[0], counts[0], counts[1], examples[0], examples[1])

    def tables(self, schema: Any, sizes: list[int]) -> Iterator[Any]:
        """Yield a table for each shard, in the records' stored order. It has the values, and whether a row matched."""
        columns = ", ".join([*self._values, "is_listed IS NOT NULL"])
        query = f"SELECT {columns} FROM ours LEFT JOIN theirs USING ({self._keys}) ORDER BY record"
        for table in self._database.tables(query, sizes):
            arrays = [_typed(values, field.type) for field, values in zip(schema, table.columns, strict=False)]
            yield pa.table(arrays, schema.names)


def _typed(values: Any, kind: Any) -> Any:
    """Give values that came through DuckDB their own type again."""
    return values if values.null_count == len(values) else values.cast(kind)


def _renamed(fields: Iterable[Any], names: list[str]) -> list[Any]:
    return [field.with_name(name) for field, name in zip(fields, names, strict=True)]


def _key(row: tuple[Any, ...]) -> Any:
    return row[0] if len(row) == 1 else row
