"""Open shards as a source: with the boundaries that they have, with those that a delimiter marks, or with spans."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._io import Plan, ReadAhead, run
from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.storage.foreign._probe import RECOPY, damaged
from guideloom.storage.shards import BOUNDARIES, AllRecords, Chunk, ChunkSource, Schema, Shards, describe_dtype

_CHUNK_BYTES = 8 * 2**20
_CHUNK_RECORDS = 2**16


class Delimiter(NamedTuple):
    token: int
    ends: bool  # Whether it is the last token of its document, rather than the first.


def rows_between(shards: Shards, start: int, end: int) -> Iterator[NDArray[Any]]:
    """Read a run of rows, a chunk at a time."""
    step = max(1, _CHUNK_BYTES // shards.dtype.itemsize)

    def read(first: int) -> Plan[NDArray[Any]]:
        extents = yield from AllRecords(shards).extents(np.array([first]), min(step, end - first))
        return (yield from shards.rows.read(extents)).arrays(shards.dtype, 0, 1)[0]

    return ReadAhead(map(read, range(start, end, step)))


def stored_source(path: str, shards: Shards) -> ChunkSource:
    table, schema = shards.table, shards.table.schema

    def chunks(shard: int) -> Iterator[Chunk]:
        records = int(table.records[shard])
        for first in range(0, records, _CHUNK_RECORDS):
            offsets = run(shards.record_offsets(shard, first, min(_CHUNK_RECORDS, records - first)))
            yield Chunk(np.empty(0, shards.dtype), np.diff(offsets).tolist())
        yield from map(Chunk, rows_between(shards, *shards.first_row[shard : shard + 2].tolist()))

    if not table.has_boundaries:
        schema = msgspec.structs.replace(schema, attributes={BOUNDARIES: False})
    return ChunkSource(path, schema, table.fingerprint, (table.rows * shards.dtype.itemsize).tolist(), chunks)


def delimited_source(path: str, shards: Shards, delimiter: Delimiter) -> ChunkSource:
    """The files count as one run, since tools cut them in mid-document. A document goes to the shard it begins in."""
    if shards.table.has_boundaries:
        raise SchemaError(f"{path} has document boundaries of its own. Leave eos_id and bos_id out.")
    if shards.dtype.names and "tokens" not in shards.dtype.names:
        raise SchemaError(f"{path} has rows of {shards.dtype}, with no field 'tokens' to find documents in.")

    def boundaries(rows: NDArray[Any]) -> Ints:
        return np.flatnonzero((rows["tokens"] if rows.dtype.names else rows) == delimiter.token) + delimiter.ends

    @cache
    def next_boundary(row: int) -> int | None:
        position = max(0, row - delimiter.ends)
        for rows in rows_between(shards, position, shards.num_rows):
            if len(found := boundaries(rows)):
                return position + int(found[0])
            position += len(rows)
        return None

    def edge(shard: int) -> int:
        row = int(shards.first_row[shard])
        return (next_boundary(row) or shards.num_rows) if row else 0

    def chunks(shard: int) -> Iterator[Chunk]:
        begun = position = edge(shard)
        for rows in rows_between(shards, position, edge(shard + 1)):
            lengths = np.diff(position + boundaries(rows), prepend=begun)
            yield Chunk(rows, lengths[lengths > 0].tolist())
            begun, position = begun + int(lengths.sum()), position + len(rows)
        if position > begun:
            yield Chunk(np.empty(0, shards.dtype), [position - begun])

    if shards.num_rows and next_boundary(0) is None:
        raise SchemaError(f"The token {delimiter.token} occurs nowhere in {path}. Check it, and the dtype.")
    sizes = (shards.table.rows * shards.dtype.itemsize).tolist()
    schema = msgspec.structs.replace(shards.table.schema, attributes={})
    return ChunkSource(path, schema, f"{shards.table.fingerprint} {tuple(delimiter)}", sizes, chunks)


def spans_source(path: str, stream: Shards, payloads: Shards) -> ChunkSource:
    """Read a GuideLoom 1.x stream with metadata, whose rows have the fields "index" (of a payload) and "user".

    Each run of rows with one index becomes a span. Payloads are copied as they are, for the user's format to decode.
    """
    user = stream.dtype["user"]

    def misfit(shard: int) -> ShardCorruptError:
        reason = f"does not number its {payloads.table.records[shard]:,} payloads in order, if its rows are of {user}"
        return damaged(stream.table.parts["rows"].path(shard), reason, f"Check the dtype, or else: {RECOPY}")

    def spans(shard: int, first: int, lengths: Ints) -> Iterator[Chunk]:
        for start in range(0, len(lengths), 4096):
            some = lengths[start : start + 4096]
            records = payloads.first_record[shard] + first + start + np.arange(len(some))
            stored = run(payloads.rows.read(run(AllRecords(payloads).records(records))))
            yield Chunk(np.empty(0, user), (), some.tolist(), stored.views())

    def chunks(shard: int) -> Iterator[Chunk]:
        count, current, open_rows = int(payloads.table.records[shard]), 0, 0  # The last span seen may go on.
        for rows in rows_between(stream, *stream.first_row[shard : shard + 2].tolist()):
            steps = np.diff(rows["index"].astype(np.int64), prepend=current)
            if steps.min() < 0 or steps.max() > 1 or rows["index"][-1] >= count or (steps[0] and not open_rows):
                raise misfit(shard)
            lengths = np.bincount(rows["index"] - current)
            lengths[0] += open_rows
            yield Chunk(np.ascontiguousarray(rows["user"]))
            yield from spans(shard, current, lengths[:-1])
            current, open_rows = int(rows["index"][-1]), int(lengths[-1])
        if current + bool(open_rows) != count:
            raise misfit(shard)
        if open_rows:
            yield from spans(shard, current, np.array([open_rows]))
            yield Chunk(np.empty(0, user), [int(stream.table.rows[shard])])

    schema = Schema("stream_with_meta", describe_dtype(user), "custom", {BOUNDARIES: False})
    identity = stream.table.fingerprint + payloads.table.fingerprint
    return ChunkSource(path, schema, identity, (stream.table.rows * user.itemsize).tolist(), chunks)
