"""Readers of storages. They are safe to share between threads, and what they return is read-only."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Generic, TypeVar

from guideloom._core import Ints, checked_indices, whole_number
from guideloom._io import Plan, run, run_async
from guideloom.storage.reading._decoders import Decoder, Reads
from guideloom.storage.reading._resource import AsyncResource, Resource, SyncResource

Out = TypeVar("Out")


class _StorageReader(Resource[Decoder]):
    @property
    def num_shards(self) -> int:
        """The number of shards, empty ones included. A selection counts as one."""
        return len(self._lengths)

    @property
    def total_length(self) -> int:
        """The number of rows in a stream, or of documents."""
        return int(self._lengths.sum())

    @property
    def num_records(self) -> int:
        """The number of records that were appended."""
        return self._opened.source.num_records

    @property
    def attributes(self) -> dict[str, Any]:
        """What the dataset says of its content, such as the tokenizer that made it."""
        return deepcopy(self._opened.shards.table.schema.attributes)

    def length(self, shard: int) -> int:
        """Return one shard's share of `total_length`."""
        return int(self._lengths[checked_indices(shard, self.num_shards)])

    @property
    def _lengths(self) -> Ints:
        source = self._opened.source
        return source.records_by_shard if source.shards.table.schema.kind == "documents" else source.rows_by_shard

    def _rows(self, start: int, length: int) -> Plan[Any]:
        decoder = self._opened
        starts = checked_indices([start], decoder.source.num_rows)
        extents = yield from decoder.source.extents(starts, whole_number("global_length", length, 0, 2**48))
        (sample,) = (yield from decoder.read(Reads(extents))).items(0, 1)
        return sample

    def _records(self, indices: Iterable[int]) -> Plan[list[Any]]:
        decoder = self._opened
        records = checked_indices(indices, decoder.source.num_records).ravel()
        extents = yield from decoder.source.records(records)
        samples = yield from decoder.read(Reads(extents, records=records))
        return list(samples.items(0, len(records)))


class StreamReader(_StorageReader, SyncResource[Decoder], Generic[Out]):
    """Reads any run of a stream's rows."""

    def read(self, global_index: int, global_length: int) -> Out:
        """Decode rows from `global_index` on, across shards and, past the last row, from the first again."""
        sample: Out = run(self._rows(global_index, global_length))
        return sample


class AsyncStreamReader(_StorageReader, AsyncResource[Decoder], Generic[Out]):
    """A `StreamReader` whose reads are awaited."""

    async def read(self, global_index: int, global_length: int) -> Out:
        """Decode rows from `global_index` on, across shards and, past the last row, from the first again."""
        sample: Out = await run_async(self._rows(global_index, global_length))
        return sample


class DocumentReader(_StorageReader, SyncResource[Decoder], Generic[Out]):
    """Reads documents by their number."""

    def read(self, global_index: int) -> Out:
        """Decode one document."""
        return self.read_many([global_index])[0]

    def read_many(self, global_indexes: Iterable[int]) -> list[Out]:
        """Decode documents in the order given, in two rounds of reads however many they are."""
        return run(self._records(global_indexes))


class AsyncDocumentReader(_StorageReader, AsyncResource[Decoder], Generic[Out]):
    """A `DocumentReader` whose reads are awaited."""

    async def read(self, global_index: int) -> Out:
        """Decode one document."""
        return (await self.read_many([global_index]))[0]

    async def read_many(self, global_indexes: Iterable[int]) -> list[Out]:
        """Decode documents in the order given, in two rounds of reads however many they are."""
        return await run_async(self._records(global_indexes))
