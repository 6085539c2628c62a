"""`Storage` and `Selection`: the methods that users call. Each method is thin, over the storage's frozen spec."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar, Generic, TypeVar

from numpy.typing import NDArray

from guideloom._core import Progress, flag
from guideloom._io import Backend
from guideloom.errors import ColumnError
from guideloom.storage._spec import Chosen, StorageSpec
from guideloom.storage.columns import BUILT_IN, JoinReport, checked_name
from guideloom.storage.reading import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage.selecting import choose_groups, choose_numbered, choose_where, save_selection
from guideloom.storage.shards import Kind, Location, PathLike, seal
from guideloom.storage.writing import Writer, checked_attributes

In = TypeVar("In")
Out = TypeVar("Out")
S = TypeVar("S", bound="Storage[Any, Any]")


class Storage(Generic[In, Out]):
    """The base of the three storages and of `Selection`. Subclassing it is not supported.

    A storage cannot be changed. Two storages are equal if they read the same records from the same place in the same
    way. The methods for columns need the extra `select`, except for `column_names`, `drop_column` and `take`.
    """

    __slots__ = ("__weakref__", "_spec")

    _kind_of_data: ClassVar[Kind]
    _format_base: ClassVar[type[Any]]

    def __init__(
        self,
        storage_dir: PathLike | Location,
        storage_format: Any,
        read_interface: Backend | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> None:
        if not hasattr(self, "_format_base"):
            raise TypeError(
                f"A {type(self).__name__} is not made directly. Use open_storage(path), or StreamStorage, "
                "StreamWithMetaStorage or DocumentStorage."
            )
        if not isinstance(storage_format, self._format_base):
            raise TypeError(
                f"{type(self).__name__} needs an instance of a {self._format_base.__name__} as its storage_format, "
                f"not {storage_format!r}."
            )
        location = storage_dir if isinstance(storage_dir, Location) else Location(storage_dir, storage_options)
        backend = checked_backend(read_interface)
        self._spec = StorageSpec(location, self._kind_of_data, storage_format, backend, flag("check", check))

    @property
    def storage_dir(self) -> str:
        """Where the data lies."""
        return self._spec.path

    @property
    def storage_format(self) -> Any:
        """The format that encodes and decodes the records."""
        return self._spec.format

    @property
    def read_interface(self) -> Backend | None:
        """The backend that was given to read the files, or None if the default is used."""
        return self._spec.backend

    @read_interface.setter  # OLD
    def read_interface(self, backend: Backend | None) -> None:  # OLD
        self._spec = replace(self._spec, backend=backend)  # OLD

    @property
    def num_records(self) -> int:
        """The number of records."""
        with closing(self._spec.open_records()) as records:
            return records.num_records

    @property
    def num_rows(self) -> int:
        """The number of the records' tokens, or other rows. For documents, the number of their bytes."""
        with closing(self._spec.open_records()) as records:
            return records.num_rows

    def sync_writer(self, overwrite: bool = False, *, attributes: Mapping[str, Any] | None = None) -> Writer[In]:
        """Make a writer. A committed shard is replaced only with `overwrite=True`, and then atomically.

        From a writer's first record until it is closed, opening the dataset raises `UnfinishedError`.

        `attributes` are JSON values that describe the whole dataset. Without them, new shards get those of shard 0.
        Their "tokenizer" is anything that `build` takes as one, or a dict, which is stored as it is.
        """
        spec = self._spec
        spec.refuse_read_only()
        overwrite = flag("overwrite", overwrite)
        checked, tokenizer_json = checked_attributes(attributes)
        return Writer(spec.location, spec.schema(checked), spec.encode, overwrite, spec.format, tokenizer_json)

    def seal(self) -> None:
        """Write the manifest, once all writers are done: opening then takes one read, and a lost last shard shows."""
        self._spec.refuse_read_only()
        seal(self._spec.location.directory())

    @property
    def column_names(self) -> list[str]:
        """`record`, `length`, `file`, `line` and `id`, and then the stored columns."""
        with self._spec.records_and_store() as (_, store):
            return [*BUILT_IN, *(column.name for column in store.columns())]

    def column(self, name: str) -> NDArray[Any]:
        """Read a column, with one value for each record. On a selection, `record` gives their numbers in the dataset.

        A missing value is NaN among floats and None among texts. Integers or booleans that lack some are masked.
        """
        with self._spec.columns() as columns:
            from guideloom.storage.columns import to_numpy

            return to_numpy(columns.column(name))

    def add_column(self, name: str, values: Any, *, overwrite: bool = False) -> None:
        """Store an array or a list, with one value for each record. None and NaN are missing values.

        The tokens and the fingerprint do not change. Through a selection, the other records keep any values they had.
        Only with `overwrite` may a stored value change. Several processes may write to one column at once.
        """
        with self._spec.columns() as columns:
            columns.add(name, values, flag("overwrite", overwrite))

    def drop_column(self, name: str) -> None:
        """Remove a stored column from the whole dataset."""
        with self._spec.records_and_store() as (_, store):
            if not store.drop(checked_name(name)):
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
        with self._spec.columns() as columns:
            from guideloom.storage.columns import checked_spelling, join

            overwrite = flag("overwrite", overwrite)
            spelling = checked_spelling(decimal, missing, as_text)
            report = join(columns, table, on, keep, mark, overwrite, spelling, encoding, storage_options)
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
        return holding(Selection, choose_where(self._spec, condition))

    def take(self, records: Any) -> Selection[Out]:
        """Choose records by their numbers, in that order and with any repeats, or by a boolean for each."""
        return holding(Selection, choose_numbered(self._spec, records))

    def group_by(self, column: str) -> dict[Any, Selection[Out]]:
        """Return a selection for each value of a column, in the order of the values. None holds the missing ones."""
        return {value: holding(Selection, spec) for value, spec in choose_groups(self._spec, column).items()}

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, Storage) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.storage_dir!r}, {type(self.storage_format).__name__})"

    # OLD: until the other packages use spec_of.
    _kind: Any = property(lambda self: self._spec.kind)
    _location: Any = property(lambda self: self._spec.location)
    _dtype: Any = property(lambda self: self._spec.row_dtype)
    _columns_dir: Any = property(lambda self: self._spec.columns_dir)
    _encode: Any = property(lambda self: self._spec.encode)
    _open: Any = property(lambda self: self._spec.open_decoder)
    _open_shards: Any = property(lambda self: self._spec.open_shards)
    _open_records: Any = property(lambda self: self._spec.open_records)
    _described: Any = property(lambda self: self._spec.records_and_store)
    _column_store: Any = property(lambda self: self._spec.column_store)
    _list: Any = property(lambda self: self._spec.chosen.records)
    _facts: Any = property(lambda self: self._spec.chosen.facts)
    _made_by: Any = property(lambda self: self._spec.chosen.made_by)
    _foreign: Any = property(
        lambda self: (self._spec.layout, self._spec.dtype) if self._spec.is_foreign or self._spec.layout else None
    )
    _check: Any = property(
        lambda self: self._spec.check, lambda self, check: setattr(self, "_spec", replace(self._spec, check=check))
    )
    _is_split_by_document: Any = property(
        lambda self: self._spec.is_split_by_document or self.absent,
        lambda self, value: setattr(self, "_spec", replace(self._spec, is_split_by_document=value)),
    )
    # END OLD


class Selection(Storage[Any, Out]):
    """Some records of a dataset, which every view and reader takes for a storage that holds just those.

    `where`, `take` and `group_by` make one, and `open_storage` opens a saved one. `storage_dir` and traces name the
    dataset. A checkpoint knows a selection by its records and their order, however they were chosen.
    """

    __slots__ = ()

    @property
    def _chosen_records(self) -> Chosen:
        assert self._spec.chosen is not None
        return self._spec.chosen

    @property
    def missing(self) -> int:
        """For how many records the condition of `where` was neither true nor false."""
        return self._chosen_records.missing

    @property
    def num_records(self) -> int:
        """The number of records, with their repeats."""
        return self._chosen_records.facts.records

    @property
    def num_rows(self) -> int:
        """The number of the records' tokens, or other rows. For documents, the number of their bytes."""
        return self._chosen_records.facts.rows

    def sync_reader(self) -> Any:
        """Make a reader like the dataset's, to use in a `with` block."""
        reader = DocumentReader if self._spec.kind == "documents" else StreamReader
        return reader(self._spec.open_decoder)

    def async_reader(self) -> Any:
        """Make a reader like the dataset's, to use in an `async with` block."""
        reader = AsyncDocumentReader if self._spec.kind == "documents" else AsyncStreamReader
        return reader(self._spec.open_decoder)

    def save(
        self,
        path: PathLike,
        *,
        copy: bool = False,
        overwrite: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write a small dataset that refers to this one's, and that `open_storage` opens. Saving it again is harmless.

        With `copy`, write the records themselves, with their origins and columns. That can be run again after an
        interruption, and calls `progress` with the bytes done and the total. `overwrite` lets a selection replace
        another one, and a copy replace columns that were changed in it. A dataset's records are never replaced.
        """
        target = Location(path, storage_options)
        overwrite = flag("overwrite", overwrite)
        if flag("copy", copy):
            from guideloom.storage.selecting import copy_records

            with self._spec.records_and_store() as (source, store):
                copy_records(source, store, target, overwrite, progress)
        else:
            save_selection(self._spec, target, overwrite)

    def __repr__(self) -> str:
        made_by = self._chosen_records.made_by[:200]
        return f"<Selection of {self.num_records:,} records from {self.storage_dir!r}: {made_by}>"


def spec_of(storage: Storage[Any, Any]) -> StorageSpec:
    """Return the frozen value that a storage holds. The other packages reach a storage's data through it."""
    return storage._spec


def holding(kind: type[S], spec: StorageSpec) -> S:
    """Make a storage of this class that holds a spec."""
    storage = object.__new__(kind)
    storage._spec = spec
    return storage


def checked_backend(read_interface: Backend | None) -> Backend | None:
    if read_interface is not None and (isinstance(read_interface, type) or not isinstance(read_interface, Backend)):
        raise TypeError(f"read_interface must be a backend, such as PosixPreadIO(), not {read_interface!r}.")
    return read_interface
