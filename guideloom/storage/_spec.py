"""The frozen value that a storage holds, which is also how the other packages open a storage's data.

A spec holds nothing open and caches nothing of the data: each `open_` method reads the dataset as it is then. A variant
comes from `dataclasses.replace`. A selection's spec is its dataset's spec with the field `chosen` replaced.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from guideloom._core.kernels import WERE_NOT_BUILT
from guideloom._core.workers import let_memoryviews_cross_processes
from guideloom._io import Backend
from guideloom.errors import DatasetNotFoundError, SchemaError, SelectionError, ShardExistsError
from guideloom.storage._open_shards import open_at
from guideloom.storage.columns import ColumnStore
from guideloom.storage.formats import FORMAT_NAMES, stored_dtype
from guideloom.storage.reading import DECODERS, Decoder
from guideloom.storage.shards import Location, Schema, StorageKind, describe_dtype, refuse_selection
from guideloom.storage.shards.read import AllRecords, RecordSource, Shards, ShardTable
from guideloom.storage.shards.selections import ListFacts, ListInMemory, RecordList, SavedList, SelectedRecords
from guideloom.storage.shards.write import refuse_guideloom1
from guideloom.storage.writing import ENCODERS, Encoded

if TYPE_CHECKING:
    from guideloom.storage.columns import RecordColumns

CLASS_NAMES = {"stream": "StreamStorage", "stream_with_meta": "StreamWithMetaStorage", "documents": "DocumentStorage"}


@dataclass(frozen=True)
class Chosen:
    """The records of a selection. Two are equal if they list the same records in the same order."""

    facts: ListFacts
    records: ListInMemory | Location = field(compare=False)  # The list, or the folder of a saved selection.
    made_by: str = field(compare=False)  # How the records were chosen, for people to read.
    missing: int = field(default=0, compare=False)  # Records for which the condition was neither true nor false.


@dataclass(frozen=True)
class StorageSpec:
    """Where a storage's data lies, how it is read, and which of its records the storage has."""

    location: Location
    kind: StorageKind
    format: Any = field(compare=False)  # `_format_key` compares it.
    backend: Backend | None = None
    check: bool = True  # Whether reads are compared with their checksums.
    is_foreign: bool = False  # Whether the files are another tool's.
    # What to give `open_storage` to open the data again. Both are None for our own files, read as their stored type.
    layout: str | None = None
    dtype: np.dtype[Any] | None = None
    columns_dir: Location | None = None
    # These open the other datasets that marks of duplicates depend on. `location` has its own copy.
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    chosen: Chosen | None = None  # None for a whole dataset.
    # Whether `train_validation_split` chose the records, or those that they were chosen from, by whole documents.
    is_split_by_document: bool = field(default=False, compare=False)

    row_dtype: np.dtype[Any] = field(init=False)  # The type of a stored row. The rows of documents are their bytes.
    _format_key: object = field(init=False, repr=False)

    def __post_init__(self) -> None:
        row = "u1" if self.kind == "documents" else self.format.stream_dtype
        object.__setattr__(self, "row_dtype", stored_dtype(np.dtype(row)))
        object.__setattr__(self, "_format_key", _comparable(self.format))

    def __hash__(self) -> int:
        """Leave out the format and the backend, which may be a user's unhashable objects."""
        return hash((self.location.path, self.kind, self.chosen))

    @property
    def path(self) -> str:
        """Where the dataset lies, without any secret. For a selection, that is the dataset it chooses from."""
        return self.location.path

    def as_call(self) -> str:
        """Name the storage briefly, for an error or within another object's repr. This reads nothing."""
        if self.chosen is None:
            return f"{CLASS_NAMES[self.kind]}({self.path!r}, {type(self.format).__name__})"
        return f"<Selection of {self.chosen.facts.records:,} records from {self.path!r}: {self.chosen.made_by[:200]}>"

    def encode(self, record: Any) -> Encoded:
        """Check one record in full, and encode it."""
        return ENCODERS[self.kind](self.format, self.row_dtype, record)

    def schema(self, attributes: dict[str, Any] | None = None) -> Schema:
        """Return the schema that this storage writes, and that it expects of what it reads."""
        format_name = FORMAT_NAMES.get(type(self.format), "custom")
        return Schema(self.kind, describe_dtype(self.row_dtype), format_name, attributes or {})

    def refuse_read_only(self) -> None:
        """Raise unless records can be written through this storage."""
        if self.chosen is not None:
            raise ShardExistsError("A selection is read-only. Write to its dataset, or to a copy from save(copy=True).")
        if self.is_foreign:
            raise ShardExistsError(
                f"{self.path} holds another tool's files, which are read-only. "
                "Run `guideloom convert` to make a dataset that can be written to."
            )
        if self.dtype is not None:
            raise ShardExistsError(f"{self.path} was opened as another type. To write to it, leave dtype out.")
        refuse_guideloom1(self.location)

    def open_shards(self) -> Shards:
        """Open the whole dataset, whichever records are chosen. The caller closes it."""
        if self.is_foreign:
            return open_at(self.location, self.layout, self.dtype, self.backend)
        try:
            return self.location.open(self.backend, self.dtype, check=self.check)
        except DatasetNotFoundError as error:
            absent = error
        from guideloom.storage.foreign import open_guideloom1

        dtype = "u1" if self.kind == "documents" else self.format.stream_dtype
        if shards := open_guideloom1(self.location, dtype, self.backend):
            return shards
        raise absent

    def open_records(self) -> RecordSource:
        """Open the storage's records, without decoding any. The caller closes them."""
        shards = self.open_shards()
        if self.chosen is not None:
            return SelectedRecords(shards, self.open_list(), self.path)
        refuse_selection(shards.table.schema, self.path)
        return AllRecords(shards)

    def open_list(self) -> RecordList:
        """Open the list of a selection's records. The caller closes it."""
        assert self.chosen is not None
        records = self.chosen.records
        if isinstance(records, ListInMemory):
            return records
        backend = self.backend if records.is_url == self.location.is_url else None
        saved = SavedList(records.open(backend, check=self.check), records.path)
        if saved.facts != self.chosen.facts:
            saved.close()
            raise SelectionError(f"{records.path} was replaced after it was opened. Open it again.")
        return saved

    def open_decoder(self) -> Decoder:
        """Open the storage's records together with its format, to read samples. The caller closes the decoder."""
        source = self.open_records()
        table = source.shards.table
        if not table.schema.accepts(self.schema()):
            source.close()
            raise SchemaError(
                f"{self.path} holds {table.schema}, but this {CLASS_NAMES[self.kind]} reads {self.schema()}. "
                "Use the class and dtype that wrote it, or let open_storage(path) choose them."
            )
        if WERE_NOT_BUILT and table.parts["rows"].checksum_starts is not None:
            warnings.warn(
                "GuideLoom was installed without its C kernels, so checked reads are about ten times slower. Install "
                "GCC or Clang and Python's headers, and then GuideLoom again. GUIDELOOM_NO_KERNELS=1 hides this.",
                stacklevel=1,
            )
        if self.kind != "stream":
            let_memoryviews_cross_processes()  # Such records may hold views of their files.
        made_by = None if self.chosen is None else self.chosen.made_by
        return DECODERS[self.kind](self.location, source, self.format, made_by)

    def column_store(self, table: ShardTable) -> ColumnStore:
        """Return the stored columns of the dataset, whose open shards have this table."""
        return ColumnStore(self.location, table, self.columns_dir, self.storage_options, self.read_table)

    def read_table(self) -> ShardTable:
        """Describe the whole dataset's shards as they are."""
        with closing(self.open_shards()) as shards:
            return shards.table

    @contextmanager
    def records_and_store(self) -> Iterator[tuple[RecordSource, ColumnStore]]:
        """Open the records and their stored columns for a `with` block. This needs no extra."""
        with closing(self.open_records()) as source:
            if not source.shards.table.has_boundaries:
                raise no_boundaries(self.path, "so none can be described or chosen")
            yield source, self.column_store(source.shards.table)

    @contextmanager
    def columns(self) -> Iterator[RecordColumns]:
        """Open the table of the records' columns for a `with` block. This needs the extra `select`."""
        with self.records_and_store() as (source, store):
            from guideloom.storage.columns import RecordColumns

            yield RecordColumns(source, store)


def no_boundaries(path: str, consequence: str) -> SchemaError:
    return SchemaError(
        f"{path} does not say where its documents end, {consequence}. "
        "`guideloom convert SOURCE -o OUT --eos-id N` (or --bos-id N) finds them by their delimiter."
    )


def _comparable(storage_format: Any) -> object:
    """Return the class of a format that holds nothing but its dtype, as ours do. Any other format has its own `==`."""
    state = object.__getstate__(storage_format)
    is_stateless = state is None or (isinstance(state, dict) and state.keys() == {"stream_dtype"})
    return type(storage_format) if is_stateless else storage_format
