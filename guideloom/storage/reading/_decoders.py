"""Decoders read rows, and have a storage's format make samples of them. Readers and views both read through these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Buffers, Plan, both, coalesced
from guideloom.storage._tokenizer import stored_tokenizer
from guideloom.storage.formats import (
    StreamNumpyFormat,
    StreamSpanFormat,
    decode_joined_metadata,
    only_field,
    split_fields,
)
from guideloom.storage.reading._batches import ArrayBatch, Collate, LazyBatch, SampleBatch, read_only, unstacked
from guideloom.storage.shards import Location, StorageKind
from guideloom.storage.shards.read import Extents, RecordSource, Segments

if TYPE_CHECKING:
    from guideloom._ingest.tokenizers import Tokenizer


class Reads(NamedTuple):
    """The rows to read. Each read of the `extents` becomes one sample."""

    extents: Extents
    width: int | None = None  # The rows in each sample, if all have as many. A batch is then decoded at once.
    collate: Collate = list  # Makes a batch of samples that are decoded one by one.
    records: Ints | None = None  # The samples' record numbers, if they are whole records. Errors name them.


class Decoder(ABC):
    """An open storage: its records, and the format that decodes them."""

    has_array_batches = False  # Whether reads of one width give an `ArrayBatch`.

    def __init__(self, location: Location, source: RecordSource, storage_format: Any, made_by: str | None) -> None:
        self.location = location
        self.path = location.path
        self.source = source
        self.shards = source.shards
        self.dtype = source.shards.dtype
        self.format = storage_format
        self.made_by = made_by  # How a selection's records were chosen, or None for a whole dataset.
        self._own_tokenizer: Tokenizer | None = None

    def close(self) -> None:
        self.source.close()

    def tokenizer(self, given: Any = None) -> "Tokenizer | None":
        """Return what `stored_tokenizer` does for this dataset. Only the first call reads or loads anything."""
        attributes = self.shards.table.schema.attributes
        if given is not None:
            return stored_tokenizer(self.location, attributes, given)
        if self._own_tokenizer is None:
            self._own_tokenizer = stored_tokenizer(self.location, attributes, None)
        return self._own_tokenizer

    @abstractmethod
    def read(self, reads: Reads) -> Plan[LazyBatch]:
        """Read a sample for each read, to be decoded when it is due."""

    def _unpacked(self, reads: Reads, first: Callable[[int, int], Sequence[Any]], *others: Sequence[Any]) -> LazyBatch:
        """Have the format's `unpack` make each sample. `first` gives its first argument, and `others` the rest.

        `first` is called only when the samples are due, because it checks their rows against the checksums. The rows
        are then still in the processor's cache when they are used.
        """

        def make(start: int, stop: int) -> Iterator[Any]:
            samples: list[Any] = []
            columns = first(start, stop), *(column[start:stop] for column in others)
            try:
                for arguments in zip(*columns, strict=True):
                    samples.append(self.format.unpack(*arguments))  # noqa: PERF401
            except Exception as error:
                error.add_note(f"While decoding {self._name(reads, start + len(samples))} of {self.path}.")
                yield from samples
                raise
            yield from samples

        return SampleBatch(reads.extents.num_reads, make, reads.collate)

    def _name(self, reads: Reads, read: int) -> str:
        if reads.records is not None:
            return f"record {reads.records[read]}"
        run = reads.extents.reads.searchsorted(read)
        return f"from row {self.shards.first_row[reads.extents.shards[run]] + reads.extents.starts[run]}"


class DocumentDecoder(Decoder):
    def read(self, reads: Reads) -> Plan[LazyBatch]:
        rows = yield from self.shards.rows.read(reads.extents)
        return self._unpacked(reads, rows.views, reads.extents.shards.tolist())


class StreamDecoder(Decoder):
    def __init__(self, location: Location, source: RecordSource, storage_format: Any, made_by: str | None) -> None:
        super().__init__(location, source, storage_format, made_by)
        self.has_array_batches = type(storage_format).unpack is StreamNumpyFormat.unpack

    def read(self, reads: Reads) -> Plan[LazyBatch]:
        extents = reads.extents
        width = reads.width if self.has_array_batches else None
        rows = yield from self.shards.rows.read(extents, to_copy=bool(width))
        if width:
            return ArrayBatch(rows, width, self.dtype)
        if self.has_array_batches:
            return SampleBatch(extents.num_reads, partial(self._fields, rows, only_field(self.dtype)), reads.collate)
        arrays = partial(rows.arrays, self.dtype)
        edges = extents.edges()
        return self._unpacked(reads, arrays, _grouped(extents.lengths, edges), _grouped(extents.shards, edges))

    def _fields(self, rows: Buffers, only: str | None, start: int, stop: int) -> list[Any]:
        if only:
            return [{only: values} for values in rows.arrays(self.dtype[only], start, stop)]
        return list(map(split_fields, rows.arrays(self.dtype, start, stop)))


class SpanDecoder(Decoder):
    def read(self, reads: Reads) -> Plan[LazyBatch]:
        extents = reads.extents
        width = reads.width if type(self.format).unpack is StreamSpanFormat.unpack else None
        reading = self.shards.rows.read(extents, to_copy=bool(width))
        rows, (spans, request) = yield from both(reading, self.shards.spans_in(extents))
        edges = spans.reads.searchsorted(np.arange(extents.num_reads + 1))  # Each read's first span.
        if width:
            payloads = (yield from coalesced(request).read()).joined().tobytes()
            fields = ArrayBatch(rows, width, self.dtype)
            return _SpanBatch(fields, width, spans, edges, payloads, running_total(request.sizes))
        views = (yield from request.read()).views()
        arrays = partial(rows.arrays, self.dtype)
        shards = _grouped(spans.shards, edges)
        indices = [read_only(np.arange(len(own), dtype=np.int32).repeat(own)) for own in _grouped(spans.lengths, edges)]
        return self._unpacked(reads, arrays, shards, indices, _grouped(views, edges))


DECODERS: dict[StorageKind, type[Decoder]] = {
    "stream": StreamDecoder,
    "stream_with_meta": SpanDecoder,
    "documents": DocumentDecoder,
}


def _grouped(values: Any, edges: Iterable[int]) -> list[Any]:
    return [values[first:last] for first, last in pairwise(edges)]


class _SpanBatch(LazyBatch):
    """Windows of `StreamSpanFormat`. Window w begins with span `firsts[w]`, and span s at `payloads[edges[s]]`."""

    def __init__(
        self, fields: ArrayBatch, width: int, spans: Segments, firsts: Ints, payloads: bytes, edges: Ints
    ) -> None:
        self.count = fields.count
        self._fields = fields
        self._width = width
        self._spans = spans
        self._firsts = firsts
        self._payloads = payloads
        self._edges = edges
        self._numbers = (np.arange(len(spans.reads)) - self._firsts[spans.reads]).astype(np.int32)

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        first, last = self._firsts[start], self._firsts[stop]
        index = self._numbers[first:last].repeat(self._spans.lengths[first:last]).reshape(stop - start, self._width)
        edges = self._edges[first : last + 1]
        shards = self._spans.shards[first:last]
        metadata = decode_joined_metadata(self._payloads, edges, shards)
        spans = _grouped(metadata, (self._firsts[start : stop + 1] - first).tolist())
        return {**self._fields.batch(start, stop), "span_index": index, "spans": spans}

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(read_only(self.batch(start, stop)))
