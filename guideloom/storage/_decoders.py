"""Records joined to a format: from where rows lie to the samples that they make. Readers and views both use these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from guideloom._shards import Extents, RecordSource, Segments
from guideloom._util import Ints, running_total
from guideloom.io import Buffers, Plan, both, coalesced
from guideloom.storage._batches import ArrayBatch, Collate, LazyBatch, SampleBatch, read_only, unstacked
from guideloom.storage_format import StreamNumpyFormat, StreamSpanFormat, only_field, split_fields


class Decoder(ABC):
    """An open storage."""

    has_array_batches = False  # Whether reads of one width give an `ArrayBatch`.

    def __init__(self, path: str, source: RecordSource, storage_format: Any) -> None:
        self.path, self.source, self.format = path, source, storage_format
        self.shards, self.dtype = source.shards, source.shards.dtype

    def close(self) -> None:
        self.shards.close()

    @abstractmethod
    def read(
        self, extents: Extents, width: int | None = None, collate: Collate = list, records: Ints | None = None
    ) -> Plan[LazyBatch]:
        """Read a sample for each read, to be decoded when it is due.

        Args:
            width: The rows of each read, if they are equal. A built-in format then decodes a whole batch at once.
            collate: Makes a batch of samples that are decoded one by one.
            records: The number of the record that each read is, if they are whole records. Errors name it.
        """

    def _unpacked(
        self, arguments: Callable[[int], tuple[Any, ...]], extents: Extents, records: Ints | None, start: int, stop: int
    ) -> Iterator[Any]:
        """Call the format's `unpack` with the arguments of each read. An error says which read it was."""
        for read in range(start, stop):
            try:
                sample = self.format.unpack(*arguments(read))
            except Exception as error:
                run = extents.reads.searchsorted(read)
                row = self.shards.first_row[extents.shards[run]] + extents.starts[run]
                what = f"from row {row}" if records is None else f"record {records[read]}"
                error.add_note(f"While decoding {what} of {self.path}.")
                raise
            yield sample


class DocumentDecoder(Decoder):
    def read(
        self, extents: Extents, width: int | None = None, collate: Collate = list, records: Ints | None = None
    ) -> Plan[LazyBatch]:
        views = (yield from self.shards.rows.read(extents)).views()
        arguments = list(zip(views, extents.shards.tolist(), strict=True))
        return SampleBatch(len(views), partial(self._unpacked, arguments.__getitem__, extents, records), collate)


class StreamDecoder(Decoder):
    def __init__(self, path: str, source: RecordSource, storage_format: Any) -> None:
        super().__init__(path, source, storage_format)
        self.has_array_batches = type(storage_format).unpack is StreamNumpyFormat.unpack

    def read(
        self, extents: Extents, width: int | None = None, collate: Collate = list, records: Ints | None = None
    ) -> Plan[LazyBatch]:
        if self.has_array_batches and width:
            rows = yield from self.shards.rows.read(extents, width)
            return ArrayBatch((rows.blocks(width * self.dtype.itemsize), self.dtype))
        rows = yield from self.shards.rows.read(extents)
        if self.has_array_batches:
            return SampleBatch(extents.num_reads, partial(self._fields, rows), collate)
        arrays, edges = rows.arrays(self.dtype, 0, extents.num_reads), extents.edges()

        def arguments(read: int) -> tuple[Any, ...]:
            own = slice(edges[read], edges[read + 1])
            return arrays[read], extents.lengths[own], extents.shards[own]

        return SampleBatch(len(arrays), partial(self._unpacked, arguments, extents, records), collate)

    def _fields(self, rows: Buffers, start: int, stop: int) -> list[Any]:
        if name := only_field(self.dtype):
            return [{name: values} for values in rows.arrays(self.dtype[name], start, stop)]
        return list(map(split_fields, rows.arrays(self.dtype, start, stop)))


class SpanDecoder(Decoder):
    def read(
        self, extents: Extents, width: int | None = None, collate: Collate = list, records: Ints | None = None
    ) -> Plan[LazyBatch]:
        if type(self.format).unpack is not StreamSpanFormat.unpack:
            width = None
        rows, (spans, request) = yield from both(self.shards.rows.read(extents, width), self.shards.spans_in(extents))
        if width:
            payloads = (yield from coalesced(request).read()).joined().tobytes()
            fields = ArrayBatch((rows.blocks(width * self.dtype.itemsize), self.dtype))
            return _SpanBatch(fields, width, spans, payloads, running_total(request.sizes))
        views = (yield from request.read()).views()
        arrays = rows.arrays(self.dtype, 0, extents.num_reads)
        edges = spans.reads.searchsorted(np.arange(len(arrays) + 1)).tolist()

        def arguments(read: int) -> tuple[Any, ...]:
            own = slice(edges[read], edges[read + 1])
            index = np.arange(own.stop - own.start, dtype=np.int32).repeat(spans.lengths[own])
            return arrays[read], spans.shards[own], read_only(index), views[own]

        return SampleBatch(len(arrays), partial(self._unpacked, arguments, extents, records), collate)


class _SpanBatch(LazyBatch):
    """Windows of `StreamSpanFormat`. The payload of span n is `payloads` from `edges[n]` to `edges[n + 1]`."""

    def __init__(self, fields: ArrayBatch, width: int, spans: Segments, payloads: bytes, edges: Ints) -> None:
        self.count, self._fields, self._width = fields.count, fields, width
        self._spans, self._payloads, self._edges = spans, payloads, edges
        self._firsts = spans.reads.searchsorted(np.arange(self.count + 1))  # Each window's first span.
        self._numbers = (np.arange(len(spans.reads)) - self._firsts[spans.reads]).astype(np.int32)

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        first, last = self._firsts[start], self._firsts[stop]
        index = self._numbers[first:last].repeat(self._spans.lengths[first:last]).reshape(stop - start, self._width)
        edges, shards = self._edges[first : last + 1], self._spans.shards[first:last]
        metadata = StreamSpanFormat._joined_metadata(self._payloads, edges, shards)
        spans = [metadata[begin:end] for begin, end in pairwise((self._firsts[start : stop + 1] - first).tolist())]
        return {**self._fields.batch(start, stop), "span_index": index, "spans": spans}

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(read_only(self.batch(start, stop)))
