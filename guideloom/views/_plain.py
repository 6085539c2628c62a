"""The two views whose samples are what the storage's format decodes: a stream's windows, and any storage's records."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np

from guideloom._core import Ints, is_arrays, stack
from guideloom._io import Plan, both, run
from guideloom.storage import Storage
from guideloom.storage.reading import Collate, Decoder, LazyBatch, Reads
from guideloom.storage.shards.read import Extents
from guideloom.views._open_view import OpenView, SampleType, Trace
from guideloom.views._settings import between
from guideloom.views._stored import MIB, OpenRecordView, OpenStorageView, StorageView, fitting

T = TypeVar("T")

WindowLength = Annotated[int, between(1, 2**40)]


@dataclass(frozen=True)
class StreamDataset(StorageView[T], tag="windows"):
    """A stream's complete, non-overlapping windows of `sequence_length` rows, across records and shards."""

    storage: Storage[Any, T] | Any
    sequence_length: WindowLength

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenStream(self, decoder, self.sequence_length, decoder.source.num_rows // self.sequence_length)


class OpenWindows(OpenStorageView):
    """`length` samples of `width` rows each, as the storage's format decodes them. A subclass has `rows_of`."""

    def __init__(self, view: StorageView[Any], decoder: Decoder, width: int, length: int) -> None:
        super().__init__(view, decoder)
        self.width = width
        size = width * self.dtype.itemsize
        samples = _sample_type(decoder, f"windows of {width:,} rows", width, stack, size)
        self.set_info(length, samples, group_size=fitting(2 * MIB, size))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.rows_of(indices)
        return (yield from self.decoder.read(Reads(extents, self.width, stack)))


class _OpenStream(OpenWindows):
    def rows_of(self, indices: Ints) -> Plan[Extents]:
        return self.source.extents(indices * self.width, self.width)

    def samples_with_rows(self, start: int, stop: int) -> Ints:
        return np.arange(start // self.width, min(self.info.length, -(-stop // self.width)))


@dataclass(frozen=True)
class DocumentDataset(StorageView[T], tag="documents"):
    """The records of any storage, each as it was appended.

    They are batched as a list, unless they are arrays and all records in the dataset have the same size.
    """

    storage: Storage[Any, T]

    _needs_a_stream = False

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenDocuments(self, decoder)

    def _records_storage(self) -> Storage[Any, T] | None:
        return self.storage


class _OpenDocuments(OpenRecordView):
    def __init__(self, view: DocumentDataset[Any], decoder: Decoder) -> None:
        super().__init__(view, decoder)
        self.require_boundaries()
        length, rows = self.source.num_records, self.source.num_rows
        # The whole dataset decides. Otherwise ragged data would change type whenever a batch happened to be even.
        self._width = rows // length if self.source.uniform and length else None
        self._collate: Collate = list if self._width is None else _stack_arrays
        size = rows * self.dtype.itemsize // max(1, length)
        group_size = fitting(4 * MIB, size, 4096) if decoder.has_array_batches else fitting(2 * MIB, size)
        samples = _sample_type(decoder, "records", self._width, self._collate, size)
        self.set_info(length, samples, group_size=group_size, lazy_group_size=group_size)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.source.records(indices)
        return (yield from self.decoder.read(Reads(extents, self._width, self._collate, indices)))

    def lengths(self, indices: Ints) -> Ints:
        return run(self.source.records(indices)).lengths

    def trace(self, index: int) -> Plan[list[Trace]]:
        """An empty record has a trace too."""
        indices = np.array([index])
        extents, records = yield from both(self.source.records(indices), self.source.numbers(indices))
        return (yield from self.trace_records(extents.shards, records, np.zeros_like(records), extents.lengths))


def _stack_arrays(samples: list[Any]) -> Any:
    return stack(samples) if samples and is_arrays(samples[0]) else samples


def _sample_type(decoder: Decoder, noun: str, rows: int | None, collate: Collate, size: int) -> SampleType:
    format_name = type(decoder.format).__name__
    has_documents = decoder.shards.table.schema.kind == "documents"
    content = format_name if has_documents else f"{decoder.dtype} in {format_name}"
    return SampleType(
        form=f"{noun} of {content}",
        collate=None if rows and decoder.has_array_batches else collate,
        rows=rows,
        size=size,
        stored_size=size,
    )
