"""Open shards as a source: with the boundaries that they have, or with those that a delimiter marks."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._shards import BOUNDARIES, AllRecords, Shards
from guideloom._util import Ints
from guideloom.errors import SchemaError
from guideloom.filesystem._conversion._chunks import Chunk, Source
from guideloom.io import Plan, ReadAhead, run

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


def stored_source(path: str, shards: Shards) -> Source:
    table, schema = shards.table, shards.table.schema

    def chunks(shard: int) -> Iterator[Chunk]:
        records = int(table.records[shard])
        for first in range(0, records, _CHUNK_RECORDS):
            offsets = run(shards.record_offsets(shard, first, min(_CHUNK_RECORDS, records - first)))
            yield Chunk(np.empty(0, shards.dtype), np.diff(offsets).tolist())
        yield from map(Chunk, rows_between(shards, *shards.first_row[shard : shard + 2].tolist()))

    if not table.has_boundaries:
        schema = msgspec.structs.replace(schema, attributes={BOUNDARIES: False})
    return Source(path, schema, table.fingerprint, (table.rows * shards.dtype.itemsize).tolist(), chunks)


def delimited_source(path: str, shards: Shards, delimiter: Delimiter) -> Source:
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
        return row and (next_boundary(row) or shards.num_rows)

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
    return Source(path, schema, f"{shards.table.fingerprint} {tuple(delimiter)}", sizes, chunks)
