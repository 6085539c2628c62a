"""The stored datasets that a job reads, part by part. They must stay as they are until the job ends."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from guideloom._core import Ints, running_total
from guideloom.errors import ColumnError, SchemaError
from guideloom.storage import Selection, Storage, StorageSpec, open_storage, spec_of
from guideloom.storage.columns import ColumnStore
from guideloom.storage.reading import Part, parts_of
from guideloom.storage.shards.read import RecordSource


def whole_dataset(dataset: Any, storage_options: Mapping[str, Any] | None) -> StorageSpec:
    """Check an argument that is a dataset's path or its storage. A path is opened without decoding any record."""
    if isinstance(dataset, str | os.PathLike):
        dataset = open_storage(dataset, decode=False, storage_options=storage_options)
    if not isinstance(dataset, Storage):
        raise TypeError(f"A dataset must be a path or a storage, not {dataset!r}.")
    if isinstance(dataset, Selection):
        raise SchemaError(
            f"This job reads whole datasets, not selections. Give {dataset.storage_dir}. If the job writes a column, "
            "the dataset's selections then have it too."
        )
    return spec_of(dataset)


class JobDatasets:
    """The datasets of one job, numbered from 0. It holds nothing open, and is sent to the workers.

    Whatever opens a dataset raises if that dataset has changed since the job began.
    """

    def __init__(self, specs: Sequence[StorageSpec]) -> None:
        self.specs = specs
        tables = [_column_store(spec).table for spec in specs]
        self.fingerprints = [table.fingerprint for table in tables]
        # Where each dataset begins if the records are numbered through all datasets, and then the total.
        self.first_record: Ints = running_total([table.records.sum() for table in tables])

    def stores(self) -> list[ColumnStore]:
        """Return each dataset's stored columns, which also have its table of shards."""
        stores = list(map(_column_store, self.specs))
        for dataset, store in enumerate(stores):
            self._refuse_changed(dataset, store.table.fingerprint)
        return stores

    def parts(self) -> list[Part]:
        """Cut all datasets into the parts that workers take one at a time, and read with `read_part`."""
        return parts_of([store.table for store in self.stores()])

    @contextmanager
    def open(self, dataset: int) -> Iterator[RecordSource]:
        with closing(self.specs[dataset].open_records()) as source:
            self._refuse_changed(dataset, source.fingerprint)
            yield source

    def _refuse_changed(self, dataset: int, fingerprint: str) -> None:
        if fingerprint != self.fingerprints[dataset]:
            path = self.specs[dataset].path
            raise ColumnError(f"{path} has changed while the job was reading it. Run the same command again.")


def _column_store(spec: StorageSpec) -> ColumnStore:
    with spec.records_and_store() as (_, store):
        return store
