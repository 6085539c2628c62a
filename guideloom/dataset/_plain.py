"""The two plain views: a stream's windows, and any storage's records."""

from typing import Any, TypeVar

import numpy as np

from guideloom._support import Ints, whole_number
from guideloom.dataset._samples import Samples, StoredSamples, Trace
from guideloom.dataset._view import View
from guideloom.engine._collate import is_arrays, stack
from guideloom.io._plan import Plan
from guideloom.storage._decoders import Decoder
from guideloom.storage._storages import AnyStreamStorage, Storage

T = TypeVar("T")


def checked_stream(storage: Any, view: str) -> AnyStreamStorage[Any, Any]:
    if not isinstance(storage, AnyStreamStorage):
        way_out = "Use DocumentDataset for it." if isinstance(storage, Storage) else "Try open_storage(path)."
        if isinstance(storage, View):
            way_out = "Split or mix the views that you make of it, or hold documents out with `build --validation`."
        raise TypeError(f"{view} needs a StreamStorage or StreamWithMetaStorage, not {storage!r}. {way_out}")
    return storage


class StreamDataset(View[T]):
    """A stream's complete, non-overlapping windows of `sequence_length` rows, across records and shards."""

    def __init__(self, storage: AnyStreamStorage[Any, T], sequence_length: int) -> None:
        self.storage = checked_stream(storage, "StreamDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, 2**40)

    def _open(self) -> Samples:
        return _Windows(self.storage.storage_dir, self.storage._open(), self.sequence_length)

    def __repr__(self) -> str:
        return f"StreamDataset({self.storage!r}, sequence_length={self.sequence_length})"


class _Windows(StoredSamples):
    def __init__(self, path: str, decoder: Decoder, size: int) -> None:
        super().__init__(path, decoder)
        self._size = size
        self.length = self.shards.num_rows // size
        self.description = f"StreamDataset(sequence_length={size})"
        self.sample_bytes = size * self.shards.dtype.itemsize
        self.divisible = decoder.is_built_in
        self.form, self.rows = f"windows of {size:,} rows of {self.stored_form()}", size

    @property
    def draft_size(self) -> int:
        return min(8192, max(1, 4 * 2**20 // self.sample_bytes))

    def draft(self, indices: Ints) -> Plan[Any]:
        return self.decoder.draft(indices * self._size, self._size)

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return self.decoder.decode(self.shards.split(indices * self._size, self._size), len(indices))

    def batch(self, indices: Ints) -> Plan[Any]:
        return self.decoder.windows(indices * self._size, self._size)

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self.shards.split(np.array([index * self._size]), self._size))


class DocumentDataset(View[T]):
    """The records of any storage, each as it was appended.

    They are batched as a list, unless they are arrays and all records in the dataset have the same size.
    """

    def __init__(self, storage: Storage[Any, T]) -> None:
        if not isinstance(storage, Storage):
            raise TypeError(f"DocumentDataset needs a storage, not {storage!r}. Try open_storage(path).")
        self.storage = storage

    def _open(self) -> Samples:
        return _Records(self.storage.storage_dir, self.storage._open())

    def __repr__(self) -> str:
        return f"DocumentDataset({self.storage!r})"


class _Records(StoredSamples):
    description = "DocumentDataset()"

    def __init__(self, path: str, decoder: Decoder) -> None:
        super().__init__(path, decoder)
        self.require_boundaries()
        self.length = self.shards.num_records
        self.sample_bytes = self.shards.num_rows * self.shards.dtype.itemsize // max(1, self.length)
        self.divisible = not self.shards.table.uniform or (
            decoder.is_built_in and self.shards.table.schema.kind == "stream"
        )
        self.form = f"records of {self.stored_form()}"
        self.rows = self.shards.num_rows // self.length if self.shards.table.uniform and self.length else None

    @property
    def group_size(self) -> int:
        is_put_off = self.rows is None and self.decoder.is_built_in and self.shards.table.schema.kind == "stream"
        return super().group_size * (2 if is_put_off else 1)

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return self.decoder.records(indices)

    def pending_items(self, indices: Ints) -> Plan[Any]:
        return (yield from self.decoder.pending((yield from self.shards.locate(indices)), len(indices), indices))

    def draft(self, indices: Ints) -> Plan[Any]:
        return self.pending_items(indices) if self.rows is None else self.batch(indices)

    def batch(self, indices: Ints) -> Plan[Any]:
        # The whole dataset decides. Otherwise ragged data would change type whenever a batch happened to be even.
        return self.items(indices) if self.rows is None else self.collated(indices)

    def collate(self, samples: list[Any], like: Any) -> Any:
        return stack(samples, like) if is_arrays(like) else samples

    def trace(self, index: int) -> Plan[list[Trace]]:
        records = np.array([index])
        pieces = yield from self.shards.locate(records)
        return (yield from self.trace_records(pieces.shards, records, 0 * records, pieces.lengths))
