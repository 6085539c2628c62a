"""The two plain views: a stream's windows, and any storage's records."""

from typing import Any, TypeVar

import numpy as np

from guideloom._core import Ints, is_arrays, stack, whole_number
from guideloom._io import Plan, both, run, without_secrets
from guideloom.storage import Collate, Decoder, LazyBatch, Reads, Storage
from guideloom.views._descriptions import Documents, Windows
from guideloom.views._open_view import OpenView, SampleType, Trace
from guideloom.views._stored import MIB, StoredView, checked_stream, fitting
from guideloom.views._view import View

T = TypeVar("T")


class StreamDataset(View[T]):
    """A stream's complete, non-overlapping windows of `sequence_length` rows, across records and shards."""

    def __init__(self, storage: Storage[Any, T] | View[T], sequence_length: int) -> None:
        self.storage = checked_stream(storage, "StreamDataset")
        self.sequence_length = whole_number("sequence_length", sequence_length, 1, 2**40)

    def _open(self) -> OpenView:
        return _OpenWindows(self.storage._open(), self.sequence_length)

    def __repr__(self) -> str:
        return f"StreamDataset({self.storage!r}, sequence_length={self.sequence_length})"


class _OpenWindows(StoredView):
    def __init__(self, decoder: Decoder, width: int) -> None:
        super().__init__(decoder)
        self._width, size = width, width * self.dtype.itemsize
        length = self.source.num_rows // width
        description = Windows(path=self.path, data=self.source.fingerprint, length=length, sequence_length=width)
        samples = _sample_type(self, f"windows of {width:,} rows", width, stack, size)
        self.describe(description, samples, fitting(2 * MIB, size), self.lazy_group_size(size))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.source.extents(indices * self._width, self._width)
        return (yield from self.decoder.read(Reads(extents, self._width, stack)))

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self.trace_rows(self.source.extents(np.array([index * self._width]), self._width))

    def holding_rows(self, start: int, stop: int) -> Ints:
        return np.arange(start // self._width, min(self.info.length, -(-stop // self._width)))


class DocumentDataset(View[T]):
    """The records of any storage, each as it was appended.

    They are batched as a list, unless they are arrays and all records in the dataset have the same size.
    """

    def __init__(self, storage: Storage[Any, T]) -> None:
        if not isinstance(storage, Storage):
            raise TypeError(
                f"DocumentDataset needs a storage, not {without_secrets(repr(storage))}. Try open_storage(path)."
            )
        self.storage = storage

    def _open(self) -> OpenView:
        return _OpenDocuments(self.storage._open())

    def _of_records(self) -> Storage[Any, T] | None:
        return self.storage

    def __repr__(self) -> str:
        return f"DocumentDataset({self.storage!r})"


class _OpenDocuments(StoredView):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder)
        self.require_boundaries()
        length, rows = self.source.num_records, self.source.num_rows
        # The whole dataset decides. Otherwise ragged data would change type whenever a batch happened to be even.
        self._width = rows // length if self.source.uniform and length else None
        self._collate: Collate = list if self._width is None else _stack_arrays
        size = rows * self.dtype.itemsize // max(1, length)
        group_size = fitting(4 * MIB, size, 4096) if decoder.has_array_batches else fitting(2 * MIB, size)
        description = Documents(path=self.path, data=self.source.fingerprint, length=length)
        samples = _sample_type(self, "records", self._width, self._collate, size)
        self.describe(description, samples, group_size, group_size)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.source.records(indices)
        return (yield from self.decoder.read(Reads(extents, self._width, self._collate, indices)))

    def lengths(self, indices: Ints) -> Ints:
        return run(self.source.records(indices)).lengths

    def trace(self, index: int) -> Plan[list[Trace]]:
        indices = np.array([index])
        extents, records = yield from both(self.source.records(indices), self.source.numbers(indices))
        return (yield from self.trace_records(extents.shards, records, np.zeros_like(records), extents.lengths))

    def holding(self, path: str, record: int, spans: Ints | None) -> Ints:
        return run(self.source.find(record))[0] if path == self.path else np.empty(0, np.int64)


def _stack_arrays(samples: list[Any]) -> Any:
    return stack(samples) if samples and is_arrays(samples[0]) else samples


def _sample_type(view: StoredView, noun: str, rows: int | None, collate: Collate, size: int) -> SampleType:
    decoded_by = type(view.decoder.format).__name__
    content = decoded_by if view.table.schema.kind == "documents" else f"{view.dtype} in {decoded_by}"
    return SampleType(
        form=f"{noun} of {content}",
        collate=None if rows and view.decoder.has_array_batches else collate,
        rows=rows,
        tokenizer=view.tokenizer,
        size=size,
        stored_size=size,
    )
