"""`Storage` and `Selection`: the methods that users call. Each method is thin, over the storage's frozen spec."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, SupportsIndex, TypeVar, overload

from numpy.typing import NDArray

from guideloom._core import ProgressArgument, flag, shown
from guideloom._io import Backend
from guideloom.errors import ColumnError
from guideloom.storage._indexing import KeptOpen, iterate, read_samples
from guideloom.storage._named_records import NamedRecord
from guideloom.storage._spec import Chosen, StorageSpec
from guideloom.storage._texts import read_texts
from guideloom.storage.columns import BUILT_IN, JoinReport, checked_name
from guideloom.storage.reading import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage.selecting import choose_groups, choose_numbered, choose_where, save_selection
from guideloom.storage.shards import Location, PathLike, StorageKind
from guideloom.storage.shards.directory import seal
from guideloom.storage.writing import Writer, checked_attributes

if TYPE_CHECKING:
    from guideloom.storage.looking import Hits, StorageSummary

In = TypeVar("In")
Out = TypeVar("Out")
S = TypeVar("S", bound="Storage[Any, Any]")


class Storage(Generic[In, Out]):
    """The base of the three storages and of `Selection`. Subclassing it is not supported.

    `len(storage)` counts the records, and indexing and iteration read them. An empty storage is still true.

    A storage's attributes cannot be changed. Two storages are equal if they read the same records from the same place
    in the same way. The methods for columns need the extra `select`, except `column_names`, `drop_column` and `take`.
    """

    __slots__ = ("__weakref__", "_kept_open", "_spec")

    _kind_of_data: ClassVar[StorageKind]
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
        self._kept_open = KeptOpen()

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

    @property
    def num_records(self) -> int:
        """The number of records."""
        return self._kept_open.count(self._spec).records

    @property
    def num_rows(self) -> int:
        """The number of the records' tokens, or other rows. For documents, the number of their bytes."""
        return self._kept_open.count(self._spec).rows

    def __len__(self) -> int:
        return self.num_records

    def __bool__(self) -> bool:
        return True

    @overload
    def __getitem__(self, key: SupportsIndex | NamedRecord) -> Out: ...
    @overload
    def __getitem__(self, key: slice) -> list[Out]: ...
    def __getitem__(self, key: Any) -> Any:
        """Read a record, by its index, a hit or a trace, from the dataset as it is now. A slice gives a list."""
        return self._kept_open.get(self._spec, key, read_samples)

    def __iter__(self) -> Iterator[Out]:
        return iterate(self._spec, read_samples)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Stop NumPy from reading a whole dataset, as it would with anything that has a length and items."""
        raise TypeError(
            f"{self._spec.as_call()} is not an array. For its records, use storage[:]. For the numbers that they "
            "have in the dataset, use storage.column('record')."
        )

    def text(self, index: SupportsIndex | NamedRecord, *, tokenizer: Any = None) -> str:
        """Return a document's text, without the begin and end tokens that `build` added.

        A conversation's text is what its template rendered. A record that is no tokens must be a string, or have a
        field "text". `tokenizer` is anything that `build` takes as one, and is needed if the data names none.
        """
        if isinstance(index, slice):
            raise TypeError("index must be an integer. For several texts, use take(records).texts().")
        text: str = self._kept_open.get(self._spec, index, partial(read_texts, tokenizer=tokenizer))
        return text

    def texts(self, *, tokenizer: Any = None) -> Iterator[str]:
        """Yield each document's `text` in turn, holding only a few megabytes at a time."""
        return iterate(self._spec, partial(read_texts, tokenizer=tokenizer))

    def describe(self) -> StorageSummary:
        """Return the schema, sizes, lengths and columns: what `guideloom inspect` prints. Nothing is decoded."""
        from guideloom.storage.looking import describe_storage

        return describe_storage(self._spec)

    def find(
        self,
        texts: str | Iterable[str],
        *,
        limit: int | None = None,
        times: int | None = None,
        unselected: bool = False,
        tokenizer: Any = None,
        progress: ProgressArgument = None,
    ) -> Hits:
        """Return a `Hit` for each document that holds a text, however the text was cut into tokens.

        A list of texts reads the tokens only once. A hit's `positions` are indices of this storage or selection.

        Args:
            limit: The most documents to list. All are counted, in the result's `total`.
            times: The most positions to list for each hit.
            unselected: Whether a selection also lists the other documents of its dataset: last, with no positions.
            tokenizer: For data that does not name its own, anything that `build` takes as a tokenizer.
        """
        from guideloom.storage.looking import Query, find_in_storage

        return find_in_storage(self._spec, Query(texts, tokenizer, limit, times, unselected, progress))

    def indices_of(self, id: str | int) -> list[int]:
        """Return the indices of the documents that have an id. If none has, that is a `ValueError`."""
        from guideloom.storage.looking import indices_with_id

        return indices_with_id(self._spec, id)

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

    def to_arrow(self, columns: str | Iterable[str] | None = None) -> Any:
        """Read columns as a `pyarrow.Table`, with a row for each record. Missing values are null.

        By default it has `record` and `length`, each of `file`, `line` and `id` that the dataset has values for, and
        all stored columns.
        """
        with self._spec.columns() as record_columns:
            return record_columns.table(columns)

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
        progress: ProgressArgument = None,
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
            progress: Is called with the steps done and their total: one for each file read, and for each shard written.
        """
        with self._spec.columns() as columns, shown(progress, "Joining", in_bytes=False) as advance:
            from guideloom.storage.columns import JoinOptions, checked_spelling, join

            overwrite = flag("overwrite", overwrite)
            spelling = checked_spelling(decimal, missing, as_text)
            options = JoinOptions(on, keep, mark, overwrite, spelling, encoding, storage_options)
            report = join(columns, table, options, advance)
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
        """Choose records by their numbers, in that order and with any repeats, or by a boolean for each.

        Hits or traces choose their documents, each once.
        """
        return holding(Selection, choose_numbered(self._spec, records))

    def group_by(self, column: str) -> dict[Any, Selection[Out]]:
        """Return a selection for each value of a column, in the order of the values. None holds the missing ones."""
        return {value: holding(Selection, spec) for value, spec in choose_groups(self._spec, column).items()}

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, Storage) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        from guideloom.storage._reprs import storage_repr

        return storage_repr(self._spec)

    def _repr_html_(self) -> str:
        from guideloom.storage._reprs import storage_html

        return storage_html(self._spec)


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
        progress: ProgressArgument = None,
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

            with self._spec.records_and_store() as (source, store), shown(progress, "Copying", in_bytes=True) as report:
                copy_records(source, store, target, overwrite, report)
        else:
            save_selection(self._spec, target, overwrite)


def spec_of(storage: Storage[Any, Any]) -> StorageSpec:
    """Return the frozen value that a storage holds. The other packages reach a storage's data through it."""
    return storage._spec


def holding(kind: type[S], spec: StorageSpec) -> S:
    """Make a storage of this class that holds a spec."""
    storage = object.__new__(kind)
    storage._spec = spec
    storage._kept_open = KeptOpen()
    return storage


def checked_backend(read_interface: Backend | None) -> Backend | None:
    if read_interface is not None and (isinstance(read_interface, type) or not isinstance(read_interface, Backend)):
        raise TypeError(f"read_interface must be a backend, such as PosixPreadIO(), not {read_interface!r}.")
    return read_interface
