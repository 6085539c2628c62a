"""Columns from a table of the user's, matched to the records by a key."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import pa
from guideloom.storage.columns._cells import Spelling
from guideloom.storage.columns._database import Database
from guideloom.storage.columns._given import GivenTable
from guideloom.storage.columns._keys import Side, comparable
from guideloom.storage.columns._names import POSITION, named_paths
from guideloom.storage.columns._record_columns import RecordColumns
from guideloom.storage.columns._reports import JoinReport
from guideloom.storage.columns._types import carrier, with_text_for_null
from guideloom.storage.columns._values import common_schema, conformed, from_parquet, to_parquet
from guideloom.storage.columns._writing import Write, write_columns

_EXAMPLES = 3


def join(
    documents: RecordColumns,
    table: Any,
    on: str | Iterable[str],
    keep: str | Iterable[str] | None,
    mark: str | None,
    overwrite: bool,
    spelling: Spelling,
    encoding: str | None,
    storage_options: Mapping[str, Any] | None,
) -> JoinReport:
    """Do what `Storage.join_columns` describes."""
    keys = named_paths("on", on)
    if not keys:
        raise ValueError("on must name at least one column to match by, such as 'id'.")
    kept = None if keep is None and mark is None else named_paths("keep", keep or ())
    marks = [] if mark is None else [mark]
    for name in keys:
        documents.field(name)
    documents.check_writable([*(kept or ()), *marks])
    given = GivenTable(table, keys, kept, spelling, encoding, storage_options)
    with Database() as database:
        spool = _Spool(database.scratch, given.pieces())
        schema = common_schema(spool, spelling if given.is_in_files or spelling.as_text else None, keys)
        values = [field for field in schema if field.name not in keys]
        values = [
            field if field.type == pa.null() else field.with_type(with_text_for_null(field.type)) for field in values
        ]
        written = pa.schema([*values, *((name, pa.bool_()) for name in marks)])
        if not written.names:
            raise ColumnError(f"{given.name} has only the key. To store which records it lists, give --mark NAME.")
        if mark is not None and mark.lower() in (field.name.lower() for field in values):
            raise ColumnError(f"{mark!r} is the name of the mark and of a kept field. Give one of them another.")
        documents.check_writable(written.names)
        their_keys = [pa.field(name, with_text_for_null(schema.field(name).type)) for name in keys]
        match = documents.reading(lambda: _Match(database, documents, given, spool, their_keys, values))
        match.refuse_repeats(given.name, documents.store.path)
        report = match.report(tuple(written.names))
        if not report.matched_records and not given.is_empty:
            raise ColumnError(
                f"No row of {given.name} matches a record of {documents.store.path} by {' and '.join(keys)}. The rows "
                f"have keys such as {list(report.unmatched_row_keys)}, and the records "
                f"{list(report.unmatched_record_keys)}. See --on: data without ids can be matched by record."
            )
        rows = [part.within for part in documents.parts()]
        counts = documents.store.table.records.tolist()
        sizes = [count if own is None else len(own) for own, count in zip(rows, counts, strict=True)]
        how = Write(overwrite, rows=rows, only_adds=True)
        write_columns(documents.store, written, lambda: match.tables(written, sizes), how)
    return report


class _Spool:
    """Tables on disk, to go through more than once."""

    def __init__(self, folder: str, tables: Iterable[Any]) -> None:
        self._files: list[tuple[Path, Any]] = []
        for table in tables:
            file = Path(folder, f"{len(self._files)}.parquet")
            file.write_bytes(to_parquet(table))
            self._files.append((file, table.schema))

    def __iter__(self) -> Iterator[Any]:
        # Parquet has no seconds, for example.
        return (from_parquet(file.read_bytes()).cast(schema) for file, schema in self._files)


class _Match:
    """Both sides as the tables `ours` and `theirs`, with the keys k0, k1... and their values v0, v1..."""

    def __init__(
        self,
        database: Database,
        documents: RecordColumns,
        given: GivenTable,
        spool: _Spool,
        their_keys: list[Any],
        values: list[Any],
    ) -> None:
        our_keys = [documents.field(key.name) for key in their_keys]
        self._database, self._is_by_id = database, [key.name for key in our_keys] == ["id"]
        self._values = [f"v{number}" for number in range(len(values))]
        names = [f"k{number}" for number in range(len(our_keys))]
        self._keys = ", ".join(names)
        ours = [documents.field("record"), *our_keys]
        ours_renamed = _renamed([*ours, pa.field(POSITION, pa.int64())], ["record", *names, POSITION])
        database.register("our_rows", ours_renamed, lambda: documents.tables(ours))
        typed = pa.schema([*their_keys, *values])
        carried = pa.schema([*their_keys, *(field.with_type(carrier(field.type)) for field in values)])

        def their_tables() -> Iterator[Any]:
            return (conformed(table, typed, given.spelling.decimal).cast(carried) for table in spool)

        database.register("their_rows", _renamed(carried, [*names, *self._values]), their_tables)
        our_columns, their_columns = ["record"], [*self._values, "true AS is_listed"]
        for name, our_key, their_key in zip(names, our_keys, their_keys, strict=True):
            our_side = Side("our_rows", documents.store.path, our_key.type)
            their_side = Side("their_rows", given.name, their_key.type)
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
        """Yield the values, and then whether a row matched, in the order in which the records are stored."""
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
