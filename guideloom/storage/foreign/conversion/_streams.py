"""Open shards as a `ChunkSource`: with the document boundaries that they have, or with those that a token marks."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._io import run
from guideloom.errors import SchemaError
from guideloom.storage.foreign._chunked_rows import rows_between
from guideloom.storage.shards import BOUNDARIES
from guideloom.storage.shards.read import Shards
from guideloom.storage.shards.write import Chunk, ChunkSource

_CHUNK_RECORDS = 2**16


class Delimiter(NamedTuple):
    """The token that marks where documents begin or end."""

    token: int
    ends: bool  # Whether it is the last token of its document, rather than the first.


def stored_source(path: str, shards: Shards) -> ChunkSource:
    """Make a source that gives the shards' records as they are."""
    table = shards.table
    schema = table.schema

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
    """Make a source whose records end or begin at a token.

    The files count as one run of rows, since tools cut them in mid-document. A document goes to the shard that it
    begins in.
    """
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

    def first_row(shard: int) -> int:
        """Return the row at which the first document of a shard begins."""
        row = int(shards.first_row[shard])
        return (next_boundary(row) or shards.num_rows) if row else 0

    def chunks(shard: int) -> Iterator[Chunk]:
        begun = position = first_row(shard)
        for rows in rows_between(shards, position, first_row(shard + 1)):
            lengths = np.diff(position + boundaries(rows), prepend=begun)
            yield Chunk(rows, lengths[lengths > 0].tolist())
            begun += int(lengths.sum())
            position += len(rows)
        if position > begun:
            yield Chunk(np.empty(0, shards.dtype), [position - begun])

    if shards.num_rows and next_boundary(0) is None:
        raise SchemaError(f"The token {delimiter.token} occurs nowhere in {path}. Check it, and the dtype.")
    sizes = (shards.table.rows * shards.dtype.itemsize).tolist()
    schema = msgspec.structs.replace(shards.table.schema, attributes={})
    return ChunkSource(path, schema, f"{shards.table.fingerprint} {tuple(delimiter)}", sizes, chunks)
