"""Writing a selection's records as a dataset of their own."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, Progress, cut_evenly
from guideloom._io import run
from guideloom.storage._tokenizer import BUILD_FOLDER, TOKENIZER_FILE, tokenizer_copy
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import Location
from guideloom.storage.shards.read import RecordSource
from guideloom.storage.shards.write import Chunk, ChunkSource, write_dataset

_JOB = "copy"
_SHARD_BYTES = 2**28
_CHUNK_BYTES = 2**24
_PER_RECORD = 64  # Bytes that a record counts for beyond its rows, so that a chunk of tiny records is bounded too.


def copy_records(
    source: RecordSource, store: ColumnStore, target: Location, overwrite: bool, progress: Progress
) -> None:
    """Write a source's records to `target`, with their origins, their columns and the dataset's tokenizer."""
    shards = source.shards
    columns = store.columns()
    for column in columns:
        store.refuse_stale(column)
    byte_offsets = run(source.record_starts()) * shards.dtype.itemsize
    costs = byte_offsets + _PER_RECORD * np.arange(len(byte_offsets))
    edges = cut_evenly(costs, _SHARD_BYTES)

    def chunks(shard: int) -> Iterator[Chunk]:
        first, last = edges[shard : shard + 2]
        for start, stop in pairwise(first + cut_evenly(costs[first : last + 1], _CHUNK_BYTES)):
            yield _chunk(source, np.arange(start, stop))

    def finish() -> None:
        if definition := tokenizer_copy(store.location):
            target.child(BUILD_FOLDER).directory().publish(TOKENIZER_FILE, definition, replace=True)
        if columns:
            _copy_columns(source, store, columns, target, edges, overwrite)

    sizes = np.diff(byte_offsets[edges]).tolist()
    name = source.fingerprint
    data = ChunkSource(store.path, shards.table.schema, name, sizes, chunks, options=name, verb="copy", finish=finish)
    write_dataset(data, target, progress)


def _copy_columns(
    source: RecordSource, store: ColumnStore, columns: list[Any], target: Location, edges: Ints, overwrite: bool
) -> None:
    """Write the columns for the copy, whose shards begin at the records in `edges`."""
    from guideloom.storage.columns import RecordColumns, Write, table_of, write_columns

    copied = ColumnStore.of(target, target.claimed_table())
    for column in columns:
        if dedup := store.dedup_run_for(column, target):  # Copies of two selections may share records.
            dedup = replace(dedup, name=f"{dedup.name} {source.fingerprint}")
        table = table_of({column.name: RecordColumns(source, store).column(column.name)})
        by_shard = [table[start:stop] for start, stop in pairwise(edges.tolist())]
        write_columns(copied, table.schema, by_shard.copy, Write(overwrite, _JOB, {column.name: dedup}))


def _chunk(source: RecordSource, positions: Ints) -> Chunk:
    shards = source.shards
    extents = run(source.records(positions))
    rows = run(shards.rows.read_runs(extents)).joined(shards.dtype)
    origins = run(shards.stored_origins(run(source.numbers(positions))))
    chunk = Chunk(rows, extents.lengths.tolist(), origins=origins if any(origins) else None)
    if shards.table.schema.kind != "stream_with_meta":
        return chunk
    spans, payloads = run(shards.spans_in(extents))
    return chunk._replace(spans=spans.lengths.tolist(), payloads=run(payloads.read()).views())
