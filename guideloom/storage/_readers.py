"""Readers of storages. They are safe to share between threads, and what they return is read-only."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Generic, TypeVar

from guideloom._support import Ints, checked_indices
from guideloom.io._plan import run, run_async
from guideloom.storage._decoders import Decoder
from guideloom.storage._resource import AsyncResource, Resource, SyncResource

Out = TypeVar("Out")


class _Sizes(Resource[Decoder]):
    @property
    def num_shards(self) -> int:
        """The number of shards, empty ones included."""
        return len(self._lengths)

    @property
    def total_length(self) -> int:
        """The number of rows in a stream, or of documents."""
        return int(self._lengths.sum())

    @property
    def num_records(self) -> int:
        """The number of records that were appended."""
        return self._opened.shards.num_records

    @property
    def attributes(self) -> dict[str, Any]:
        """What the dataset says of its content, such as the tokenizer that made it."""
        return deepcopy(self._opened.shards.table.schema.attributes)

    def length(self, shard: int) -> int:
        """Return one shard's share of `total_length`."""
        return int(self._lengths[checked_indices(shard, self.num_shards)])

    @property
    def _lengths(self) -> Ints:
        table = self._opened.shards.table
        return table.records if table.schema.kind == "documents" else table.rows


class StreamReader(_Sizes, SyncResource[Decoder], Generic[Out]):
    """Reads any run of a stream's rows."""

    def read(self, global_index: int, global_length: int) -> Out:
        """Decode rows from `global_index` on, across shards and, past the last row, from the first again."""
        sample: Out = run(self._opened.read_rows(global_index, global_length))[0]
        return sample


class AsyncStreamReader(_Sizes, AsyncResource[Decoder], Generic[Out]):
    """A `StreamReader` whose reads are awaited."""

    async def read(self, global_index: int, global_length: int) -> Out:
        """Decode rows from `global_index` on, across shards and, past the last row, from the first again."""
        sample: Out = (await run_async(self._opened.read_rows(global_index, global_length)))[0]
        return sample


class DocumentReader(_Sizes, SyncResource[Decoder], Generic[Out]):
    """Reads documents by their number."""

    def read(self, global_index: int) -> Out:
        """Decode one document."""
        return self.read_many([global_index])[0]

    def read_many(self, global_indexes: Iterable[int]) -> list[Out]:
        """Decode documents in the order given, in two rounds of reads however many they are."""
        return run(self._opened.read_records(global_indexes))


class AsyncDocumentReader(_Sizes, AsyncResource[Decoder], Generic[Out]):
    """A `DocumentReader` whose reads are awaited."""

    async def read(self, global_index: int) -> Out:
        """Decode one document."""
        return (await self.read_many([global_index]))[0]

    async def read_many(self, global_indexes: Iterable[int]) -> list[Out]:
        """Decode documents in the order given, in two rounds of reads however many they are."""
        return await run_async(self._opened.read_records(global_indexes))
