"""`Selection`: a storage that reads only some of a dataset's records."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, NoReturn, TypeVar

import numpy as np

from guideloom._core import Progress, flag
from guideloom.errors import SelectionError, ShardExistsError
from guideloom.storage._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage._storages import Storage
from guideloom.storage.shards import (
    Header,
    ListFacts,
    ListInMemory,
    Location,
    PathLike,
    RecordList,
    SavedList,
    SelectedRecords,
    describe_dtype,
    link_to,
    save_list,
    stride_for,
)

Out = TypeVar("Out")


class Selection(Storage[Any, Out]):
    """Some records of a dataset, which every view and reader takes for a storage that holds just those.

    `where`, `take` and `group_by` make one, and `open_storage` opens a saved one. `storage_dir` and traces name the
    dataset. A checkpoint knows a selection by its records and their order, however they were chosen.
    """

    missing: int = 0
    """For how many records the condition of `where` was neither true nor false."""

    def __init__(self, parent: Any, records: ListInMemory | tuple[Location, ListFacts], step: str) -> None:
        vars(self).update(vars(parent))
        self._kind, self._decoder, self.missing = parent._kind, parent._decoder, 0
        self._list = records if isinstance(records, ListInMemory) else records[0]
        self._facts = records.facts if isinstance(records, ListInMemory) else records[1]
        self._made_by: str = f"{parent._made_by}, then {step}" if isinstance(parent, Selection) else step

    @property
    def num_records(self) -> int:
        """The number of records, with their repeats."""
        return self._facts.records

    @property
    def num_rows(self) -> int:
        """The number of their tokens, or other rows. For documents, that of their bytes."""
        return self._facts.rows

    def sync_reader(self) -> Any:
        """Make a reader like the dataset's, to use in a `with` block."""
        return DocumentReader(self._open) if self._kind == "documents" else StreamReader(self._open)

    def async_reader(self) -> Any:
        """Make a reader like the dataset's, to use in an `async with` block."""
        return AsyncDocumentReader(self._open) if self._kind == "documents" else AsyncStreamReader(self._open)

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
        target, overwrite = Location(path, storage_options), flag("overwrite", overwrite)
        if flag("copy", copy):
            from guideloom.storage._copy import copy_records

            with self._described() as (source, store):
                copy_records(source, store, target, overwrite, progress)
            return
        layout, dtype = self._foreign or (None, None)
        header = Header(
            dataset=link_to(self._location, target),
            columns=link_to(self._columns_dir, target) if self._columns_dir else None,
            layout=layout,
            dtype=None if dtype is None else describe_dtype(np.dtype(dtype)),
            made_by=self._made_by[:10_000].encode(errors="backslashreplace").decode(),
            facts=self._facts,
            stride=stride_for(self._facts),
        )
        with closing(self._open_records()) as source:
            save_list(source.list, header, target, overwrite)

    def _open_records(self) -> SelectedRecords:
        return SelectedRecords(self._open_shards(), self._open_list(), self.storage_dir)

    def _open_list(self) -> RecordList:
        if isinstance(self._list, ListInMemory):
            return self._list
        backend = self.read_interface if self._list.is_url == self._location.is_url else None
        saved = SavedList(self._list.open(backend, check=self._check), self._list.path)
        if saved.facts != self._facts:
            saved.close()
            raise SelectionError(f"{self._list.path} was replaced after it was opened. Open it again.")
        return saved

    def _writable(self) -> NoReturn:
        raise ShardExistsError("A selection is read-only. Write to its dataset, or to a copy from save(copy=True).")

    def _encode(self, data: Any) -> NoReturn:
        self._writable()

    def __repr__(self) -> str:
        return f"<Selection of {self.num_records:,} records from {self.storage_dir!r}: {self._made_by[:200]}>"
