"""Open shards joined to a format: plans that give decoded objects. Readers and views both run these."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, checked_indices, whole_number
from guideloom.engine._collate import Deferred, cut, stack
from guideloom.filesystem._offsets import Pieces
from guideloom.filesystem._shards import FileSystemStream
from guideloom.io._plan import Plan, adjoined, together
from guideloom.storage._spans import span_columns
from guideloom.storage_format import StreamNumpyFormat, StreamSpanFormat
from guideloom.storage_format._rows import copy_fields, only_field, split_fields


def _groups(reads: Ints, count: int) -> list[slice]:
    """Return the slice of `reads`, which is sorted, that belongs to each read."""
    return [slice(*edges) for edges in pairwise(reads.searchsorted(np.arange(count + 1)).tolist())]


class Decoder(ABC):
    _built_in_unpack: ClassVar[Any] = None

    def __init__(self, shards: FileSystemStream, storage_format: Any) -> None:
        self.shards, self.format = shards, storage_format

    @property
    def is_built_in(self) -> bool:
        """Whether the format is a stream format of ours, which can be applied to a whole batch at once."""
        return type(self.format).unpack is type(self)._built_in_unpack

    def close(self) -> None:
        self.shards.close()

    @abstractmethod
    def decode(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[list[Any]]:
        """Read and decode `count` reads. If they are whole records, `records` numbers them, for errors."""

    def pending(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[Any]:
        """Read the same, as something whose slices are lists."""
        return self.decode(pieces, count, records)

    def records(self, indices: Ints) -> Plan[list[Any]]:
        return (yield from self.decode((yield from self.shards.locate(indices)), len(indices), indices))

    def read_records(self, indices: Iterable[int]) -> Plan[list[Any]]:
        return self.records(checked_indices(indices, self.shards.num_records).ravel())

    def read_rows(self, start: int, length: int) -> Plan[list[Any]]:
        starts = checked_indices([start], self.shards.num_rows)
        return self.decode(self.shards.split(starts, whole_number("global_length", length, 0, 2**48)), 1)

    def windows(self, starts: Ints, length: int) -> Plan[Any]:
        """Read runs of equal length as one batch."""
        if not len(starts) and self.shards.num_rows:
            return stack([], like=(yield from self.read_rows(0, length))[0])
        return stack((yield from self.decode(self.shards.split(starts, length), len(starts))))

    def draft(self, starts: Ints, length: int) -> Plan[Any]:
        """Read the same, as something whose slices are batches."""
        return self.windows(starts, length)

    def _unpacked(self, arguments: Iterable[tuple[Any, ...]], pieces: Pieces, records: Ints | None) -> list[Any]:
        """Call the format's `unpack` for each read. An error says which record, or which rows, it was."""
        unpack, samples = self.format.unpack, []
        try:
            for each in arguments:
                samples.append(unpack(*each))  # noqa: PERF401
        except Exception as error:
            piece = pieces.reads.searchsorted(len(samples))
            row = self.shards.first_row[pieces.shards[piece]] + pieces.starts[piece]
            what = f"from row {row}" if records is None else f"record {records[len(samples)]}"
            error.add_note(f"While decoding {what} of {os.path.dirname(self.shards.table.parts['rows'].path(0))}.")
            raise
        return samples

    def _rows(self, views: list[memoryview]) -> NDArray[Any]:
        return np.frombuffer(views[0] if len(views) == 1 else b"".join(views), self.shards.dtype)


class DocumentDecoder(Decoder):
    def decode(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[list[Any]]:
        views = yield from self.shards.fetch(pieces)
        return self._unpacked(zip(views, pieces.shards.tolist(), strict=True), pieces, records)


class StreamDecoder(Decoder):
    _built_in_unpack = StreamNumpyFormat.unpack

    def decode(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[list[Any]]:
        return list((yield from self.pending(pieces, count, records))[:])

    def pending(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[Any]:
        dtype = self.shards.dtype
        if self.is_built_in and len(pieces.reads) == count:
            name = only_field(dtype)
            arrays = yield from self.shards.fetch_arrays(pieces, dtype[0] if name else dtype)
            if name:
                return Deferred(count, lambda start, stop: [{name: rows} for rows in arrays[start:stop]])
            return Deferred(count, lambda start, stop: list(map(split_fields, arrays[start:stop])))
        views = yield from self.shards.fetch(pieces)
        groups = _groups(pieces.reads, count)
        arguments = ((self._rows(views[group]), pieces.lengths[group], pieces.shards[group]) for group in groups)
        return self._unpacked(arguments, pieces, records)

    def windows(self, starts: Ints, length: int) -> Plan[Any]:
        if not self.is_built_in:
            return (yield from super().windows(starts, length))
        return copy_fields((yield from self.shards.windows(self.shards.split(starts, length), length)))

    def draft(self, starts: Ints, length: int) -> Plan[Any]:
        if not self.is_built_in:
            return super().draft(starts, length)
        return self.shards.pending_windows(self.shards.split(starts, length), length)


class MetaDecoder(Decoder):
    _built_in_unpack = StreamSpanFormat.unpack

    def decode(self, pieces: Pieces, count: int, records: Ints | None = None) -> Plan[list[Any]]:
        views, (spans, request) = yield from together(self.shards.fetch(pieces), self.shards.spans_in(pieces))
        (payloads,) = yield [request]
        arguments = []
        for rows, own in zip(_groups(pieces.reads, count), _groups(spans.reads, count), strict=True):
            index = np.arange(own.stop - own.start, dtype=np.int32).repeat(spans.lengths[own])
            index.flags.writeable = False
            arguments.append((self._rows(views[rows]), spans.shards[own], index, payloads[own]))
        return self._unpacked(arguments, pieces, records)

    def windows(self, starts: Ints, length: int) -> Plan[Any]:
        if not self.is_built_in:
            return (yield from super().windows(starts, length))
        return cut((yield from self.draft(starts, length)), 0, len(starts))

    def draft(self, starts: Ints, length: int) -> Plan[Any]:
        if not self.is_built_in:
            return (yield from super().draft(starts, length))
        pieces = self.shards.split(starts, length)
        windows = self.shards.pending_windows(pieces, length)
        fields, (spans, request) = yield from together(windows, self.shards.spans_in(pieces))
        (payloads,) = yield [adjoined(request)]
        return {**fields, **span_columns(spans, b"".join(payloads), request.sizes, len(starts), length)}
