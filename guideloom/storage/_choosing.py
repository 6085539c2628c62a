"""The methods by which every storage, and every selection, describes its records with columns and chooses some."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, checked_indices, flag
from guideloom._io import run
from guideloom.errors import ColumnError, SchemaError, SelectionError
from guideloom.storage import columns as _columns
from guideloom.storage.columns import BUILT_IN, ColumnStore, JoinReport
from guideloom.storage.shards import Location, RecordSource, Shards, ShardTable, list_records

if TYPE_CHECKING:
    from guideloom.storage._selection import Selection

Out = TypeVar("Out")

_FEW = 4  # With more records than this, only zeros and ones are a mask and no list of their numbers.


class Choosing(ABC, Generic[Out]):
    """A part of `Storage`. All but `column_names`, `drop_column` and `take` need the extra `select`."""

    _location: Location
    _columns_dir: Location | None = None
    _storage_options: Mapping[str, Any] | None = None  # For the other datasets that marks of copies depend on.

    @abstractmethod
    def _open_shards(self) -> Shards: ...

    @abstractmethod
    def _open_records(self) -> RecordSource: ...

    @contextmanager
    def _described(self) -> Iterator[tuple[RecordSource, ColumnStore]]:
        with closing(self._open_records()) as source:
            if not source.shards.table.has_boundaries:
                raise SchemaError(
                    f"{self._location.path} does not say where its documents end, so none can be described or chosen. "
                    "`guideloom convert SOURCE -o OUT --eos-id N` (or --bos-id N) finds them by their delimiter."
                )
            yield source, self._column_store(source.shards.table)

    def _column_store(self, table: ShardTable) -> ColumnStore:
        return ColumnStore(self._location, table, self._columns_dir, self._storage_options, self._current_table)

    def _current_table(self) -> ShardTable:
        with closing(self._open_shards()) as shards:
            return shards.table

    @contextmanager
    def _documents(self) -> Iterator[_columns.Documents]:
        with self._described() as (source, store):
            yield _columns.Documents(source, store)

    @property
    def column_names(self) -> list[str]:
        """`record`, `length`, `file`, `line` and `id`, and then the stored columns."""
        with self._described() as (_, store):
            return [*BUILT_IN, *(column.name for column in store.columns())]

    def column(self, name: str) -> NDArray[Any]:
        """Read a column, with one value for each record. On a selection, `record` gives their numbers in the dataset.

        A missing value is NaN among floats and None among texts. Integers or booleans that lack some are masked.
        """
        with self._documents() as documents:
            return _columns.to_numpy(documents.column(name))

    def add_column(self, name: str, values: Any, *, overwrite: bool = False) -> None:
        """Store an array or a list, with one value for each record. None and NaN are missing values.

        The tokens and the fingerprint do not change. Through a selection, the other records keep any values they had.
        Only with `overwrite` may a stored value change. Several processes may write to one column at once.
        """
        with self._documents() as documents:
            documents.add(name, values, flag("overwrite", overwrite))

    def drop_column(self, name: str) -> None:
        """Remove a stored column from the whole dataset."""
        with self._described() as (_, store):
            if not store.drop(_columns.checked_name(name)):
                raise ColumnError(f"{store.path} has no column {name!r} to drop. See column_names.")

    def join_columns(
        self,
        table: Any,
        *,
        on: str | Iterable[str] = "id",
        keep: str | Iterable[str] | None = None,
        mark: str | None = None,
        overwrite: bool = False,
        decimal: str | None = None,
        missing: str | Iterable[str] = (),
        as_text: str | Iterable[str] = (),
        encoding: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> JoinReport:
        """Store a table's columns, matched to the records by a key. It warns of what is unmatched on either side.

        Args:
            table: Files of Parquet, JSON or CSV, named as for `build`; or an Arrow table, a DataFrame or a dict.
            on: The column, or several, to match by. "id=meta.doc" matches the column `id` with that field. No two rows
                may have the same key.
            keep: The fields to store, as for `build`. By default all of them, unless `mark` is given.
            mark: The name of a further column, which is true for the records that the table lists.
            overwrite: Whether columns are replaced. Otherwise only records that have no value yet get one.
            decimal: The decimal mark of numbers in CSV: "." or ",". The other one then stands between thousands.
            missing: Further spellings of a missing value, such as "?" or "-999".
            as_text: The columns to store as text, whatever their values look like.
            encoding: The encoding of files that are not in UTF-8, UTF-16 or UTF-32.
            storage_options: Passed to fsspec, for files at URLs.
        """
        with self._documents() as documents:
            overwrite, spelling = flag("overwrite", overwrite), _columns.checked_spelling(decimal, missing, as_text)
            report = _columns.join(documents, table, on, keep, mark, overwrite, spelling, encoding, storage_options)
        if report.unmatched_rows:
            warnings.warn(
                f"No record matches {report.unmatched_rows:,} of the rows, such as {list(report.unmatched_row_keys)}.",
                stacklevel=2,
            )
        if report.unmatched_records and mark is None:
            warnings.warn(
                f"No row matches {report.unmatched_records:,} of the records, such as "
                f"{list(report.unmatched_record_keys)}. They get no values from this table.",
                stacklevel=2,
            )
        return report

    def where(self, condition: str) -> Selection[Out]:
        """Choose the records that meet a condition on their columns, in DuckDB's SQL. They keep their order.

        Where missing values leave the condition neither true nor false, the record is left out, with a warning.
        """
        with self._documents() as documents:
            positions, unknown = documents.reading(lambda: _columns.where(documents, condition))
            total, shown = documents.source.num_records, repr(condition[:300])
            lacking = f"{unknown:,} of {total:,} records lack a value that {shown} needs"
            if not len(positions):
                raise SelectionError(
                    f"None of the {total:,} records of {self._location.path} meets {shown}"
                    f"{f' ({lacking})' if unknown else ''}. `guideloom inspect` shows what the columns hold."
                )
            if unknown:
                warnings.warn(f"{lacking}, and are left out. IS NULL or coalesce in it decides for them.", stacklevel=2)
            selection = self._select(documents.source, positions, f"where {condition}")
        selection.missing = unknown
        return selection

    def take(self, records: Any) -> Selection[Out]:
        """Choose records by their numbers, in that order and with any repeats, or by a boolean for each."""
        with self._described() as (source, _):
            return self._select(source, _positions(records, source.num_records), "take")

    def group_by(self, column: str) -> dict[Any, Selection[Out]]:
        """Return a selection for each value of a column, in the order of the values. None holds the missing ones."""
        with self._documents() as documents:
            groups = documents.reading(lambda: _columns.group(documents, column))
            return {value: self._select(documents.source, own, f"{column} is {value!r}") for value, own in groups}

    def _select(self, source: RecordSource, positions: Ints, step: str) -> Selection[Out]:
        from guideloom.storage._selection import Selection

        return Selection(self, run(list_records(source.shards, run(source.numbers(positions)))), step)


def _positions(records: Any, count: int) -> Ints:
    if isinstance(records, slice):
        records = range(count)[records]
    if np.ma.is_masked(records):
        raise ValueError("records has missing values. Decide for them, as with records.filled(False).")
    array = np.asarray(records if hasattr(records, "__len__") and not isinstance(records, set) else _listed(records))
    if array.ndim != 1:
        raise TypeError(f"records must be a flat list of numbers or booleans, not an array of shape {array.shape}.")
    if array.dtype == bool and len(array) != count:
        raise ValueError(f"A mask needs a boolean for each of the {count:,} records, but this has {len(array):,}.")
    if array.dtype.kind in "iu" and len(array) == count > _FEW and 0 <= array.min() <= array.max() <= 1:
        raise ValueError(
            f"records has a 0 or a 1 for each of the {count:,} records, so it would choose only the first two. For a "
            "mask, give booleans, as with records == 1. To repeat those two, call take([0, 1]).take(records)."
        )
    positions = array.nonzero()[0] if array.dtype == bool else checked_indices(array, count, negative=True)
    if not len(positions):
        raise SelectionError("records chooses none, and a selection cannot be empty.")
    return positions


def _listed(records: Any) -> list[Any]:
    if not isinstance(records, Iterable):
        raise TypeError(f"records must be a list of numbers, not {records!r}. For the first n, give range(n).")
    return sorted(records) if isinstance(records, set) else list(records)
