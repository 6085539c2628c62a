"""Writing columns: which earlier values stay, which may be replaced, and the files of each shard."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, running_total
from guideloom.errors import ColumnError, ShardCorruptError
from guideloom.storage.columns._arrow import TEXT, pa
from guideloom.storage.columns._commit import NO_PIECE, Column, DedupRun, Piece
from guideloom.storage.columns._folder import OvertakenError
from guideloom.storage.columns._names import folder_of
from guideloom.storage.columns._store import ColumnStore
from guideloom.storage.columns._types import cast_to, common_type, stored_field, with_text_for_null
from guideloom.storage.columns._values import conformed, from_parquet, to_parquet


@dataclass(frozen=True)
class Write:
    """How to write columns. Without `overwrite` no stored value may change, so a repeated write is harmless."""

    overwrite: bool
    job: str | None = None  # A job may replace its own columns, and take over a column that has the same values.
    dedup_runs: Mapping[str, DedupRun | None] = field(default_factory=dict)  # By column.
    rows: Sequence[Ints | None] | None = None  # For each shard, which of its records the values are for. None is all.
    only_adds: bool = False  # Whether a missing value keeps the stored value. It never does with `overwrite`.


def write_columns(store: ColumnStore, schema: Any, tables: Callable[[], Iterable[Any]], how: Write) -> None:
    """Store the columns of a schema. `tables` gives a table for each shard, and is called again after a conflict."""

    def by_shard() -> Iterator[tuple[int, list[Any]]]:
        return enumerate(conformed(table, schema).columns for table in tables())

    def write() -> None:
        writers = [_ColumnWriter(store, each, how) for each in schema]
        if any(writer.must_compare for writer in writers):  # First, so that a refusal leaves no files.
            for shard, columns in by_shard():
                for writer, values in zip(writers, columns, strict=True):
                    writer.refuse_change(shard, values)
        try:
            for shard, columns in by_shard():
                for writer, values in zip(writers, columns, strict=True):
                    writer.add(shard, values)
            store.refuse_changed_dataset()
            for writer in writers:
                writer.commit()
        except OvertakenError:
            for writer in writers:
                writer.clear_if_overtaken()
            raise

    store.writing(write)


class _ColumnWriter:
    """One attempt to write one column. It takes the values of every shard in turn, and then commits them."""

    def __init__(self, store: ColumnStore, given: Any, how: Write) -> None:
        self._store = store
        self._how = how
        self._name = given.name
        self._key = folder_of(given.name)
        self._records = store.table.records.tolist()
        self._first_record = running_total(self._records)
        self._rows = how.rows or [None] * len(self._records)
        self._is_whole = all(map(self._covers, range(len(self._records))))
        last_generation, old = store.latest(given.name)
        self._generation = last_generation + 1
        old = old or self._column_elsewhere()
        self._old = old
        self.must_compare = old is not None and not (how.overwrite or (how.job and old.job == how.job))
        if old and self.must_compare and (old.name != given.name or store.has_outlived_shards(old)):
            raise store.name_is_taken(old)
        if old and store.has_outlived_shards(old):
            self._refuse_gaps(old)
        self._keeps_values = old is not None and (self.must_compare or not self._is_whole)
        self._type = with_text_for_null(self._type_with(old, given.type) if old and self._keeps_values else given.type)
        self._pieces: list[Piece] = []
        self._new_files: set[str] = set()
        self._missing = 0

    def _covers(self, shard: int) -> bool:
        rows = self._rows[shard]
        return rows is None or len(rows) == self._records[shard]

    def _refuse_gaps(self, old: Column) -> None:
        """Raise unless the write covers every new shard, where the records of a replaced shard may lie."""
        for shard, count in enumerate(self._records):
            if not self._store.describes(old, shard) and not self._covers(shard):
                first = int(self._first_record[shard])
                raise ColumnError(
                    f"Shards of {self._store.path} were replaced since the column {old.name!r} was written, so the "
                    f"records that this write leaves out would lose their values, first among {first:,} to "
                    f"{first + count - 1:,}. Write all records of the new shards at once, or first remove the column "
                    "with `annotate --drop`."
                )

    def _column_elsewhere(self) -> Column | None:
        """Find the dataset's own column of this name, which a new column in `columns_dir` will hide."""
        try:
            column = self._store.find(self._name)
        except ShardCorruptError:
            if self._how.overwrite and self._is_whole:
                return None
            raise
        if column and self._store.is_at_home(column):
            raise OvertakenError(self._store.path)
        return column

    def _type_with(self, old: Column, given: Any) -> Any:
        """Find a type that holds both the given values and the stored values that stay."""
        described = [count for shard, count in enumerate(self._records) if self._store.describes(old, shard)]
        if not described or (old.missing == sum(described) and not self._store.has_outlived_shards(old)):
            return given
        stored = stored_field(old).type
        if (kind := common_type({stored, given})) is not None:
            return kind
        if self._is_whole:
            raise self._store.name_is_taken(old)
        raise ColumnError(
            f"The column {old.name!r} of {self._store.path} holds {old.type}, and these values are "
            f"{'text' if given == TEXT else given}. Convert them, or write the whole column with --overwrite."
        )

    def _old_table(self, shard: int) -> Any:
        """Read a shard's file, if it still describes the shard. Damage matters only if values are to stay."""
        if self._old is None or not self._store.describes(self._old, shard):
            return None
        try:
            table = from_parquet(self._store.read(self._old, shard))
        except ShardCorruptError:
            if self.must_compare or not self._covers(shard):
                raise
            return None
        return pa.table([table.column(0), table.column(1).cast(stored_field(self._old).type)], table.column_names)

    def _merged(self, shard: int, given: Any, old: Any) -> tuple[Any, Any]:
        """Return a shard's values before and after this write."""
        count = self._records[shard]
        rows = self._rows[shard]
        before = old.column(1) if old is not None and self._keeps_values else pa.chunked_array([pa.nulls(count)])
        before, given = (cast_to(values, self._type, self._name) for values in (before, given))
        keeps_gaps = self._how.only_adds and self.must_compare
        if rows is None and not keeps_gaps:
            return before, given
        rows = np.arange(count) if rows is None else rows
        used = given.is_valid().to_numpy().nonzero()[0] if keeps_gaps else np.arange(len(rows))
        sources = np.arange(count)
        sources[rows[used]] = count + used
        return before, pa.chunked_array([*before.chunks, *given.chunks], self._type).take(sources)

    def refuse_change(self, shard: int, given: Any) -> None:
        """Raise if this write would change a stored value that it may not change."""
        if self._old and self.must_compare and (old := self._old_table(shard)) is not None:
            before, after = self._merged(shard, given, old)
            if self._how.job is None:  # The user may fill gaps.
                before, after = before.drop_null(), after.filter(before.is_valid())
            if not before.equals(after):
                raise self._store.name_is_taken(self._old)

    def add(self, shard: int, given: Any) -> None:
        old = self._old_table(shard)
        if old is None and not len(given) and self._records[shard] and self._is_stale_at(shard):
            self._pieces.append(NO_PIECE)
            return
        numbers = np.arange(*self._first_record[shard : shard + 2])
        table = pa.table([numbers, self._merged(shard, given, old)[1]], ["record", self._name])
        self._missing += table.column(1).null_count
        if self._old and old is not None and table.equals(old) and self._store.is_at_home(self._old):
            self._pieces.append(self._old.pieces[shard])
            return
        table = table.replace_schema_metadata({"guideloom.generation": str(self._generation)})
        self._pieces.append(self._store.put(self._name, shard, to_parquet(table)))
        self._new_files.add(self._pieces[-1].name(shard))

    def _is_stale_at(self, shard: int) -> bool:
        """Say whether a shard is newer than the column. If it gets no values, the column must stay stale for it."""
        return self._old is not None and not self._store.describes(self._old, shard)

    def commit(self) -> None:
        old = self._old
        how = self._how
        schema = bytes(pa.schema([pa.field(self._name, self._type)]).serialize())
        kind = "text" if self._type == TEXT else str(self._type)
        run = old.dedup_run() if old and self._keeps_values and not how.job else how.dedup_runs.get(self._name)
        column = Column(self._name, kind, schema, self._missing, how.job, self._pieces, self._generation, run)
        if old and not self._new_files and old.pieces == self._pieces:
            is_harmless_repeat = self._keeps_values and not how.job
            if is_harmless_repeat or old == replace(column, generation=old.generation):
                return
        self._store.home.commit(self._key, self._generation, column)
        self._new_files = set()

    def clear_if_overtaken(self) -> None:
        """Delete the files that were meant for a commit which another writer has made."""
        generation, column = self._store.latest(self._name)
        if generation >= self._generation:
            self._store.home.delete_files(self._key, self._new_files - (column.files() if column else set()))
