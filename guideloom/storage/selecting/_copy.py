"""Writing a selection's records as a dataset of their own."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, Progress, cut_evenly
from guideloom._io import run
from guideloom.storage import columns as _columns
from guideloom.storage._tokenizer import BUILD_FOLDER, TOKENIZER_FILE, tokenizer_copy
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import Chunk, ChunkSource, Location, RecordSource, write_guideloom

_JOB = "copy"
_SHARD_BYTES, _CHUNK_BYTES = 2**28, 2**24
_PER_RECORD = 64  # What a record counts for beyond its rows, so that a chunk of tiny ones is bounded too.


def copy_records(
    source: RecordSource, store: ColumnStore, target: Location, overwrite: bool, progress: Progress | None
) -> None:
    shards, dataset, columns = source.shards, store.location, store.columns()
    for column in columns:
        store.refuse_stale(column)
    row_bytes = run(source.record_starts()) * shards.dtype.itemsize
    costs = row_bytes + _PER_RECORD * np.arange(len(row_bytes))
    edges = cut_evenly(costs, _SHARD_BYTES)

    def chunks(shard: int) -> Iterator[Chunk]:
        first, last = edges[shard : shard + 2]
        for start, stop in pairwise(first + cut_evenly(costs[first : last + 1], _CHUNK_BYTES)):
            yield _chunk(source, np.arange(start, stop))

    def finish() -> None:
        if definition := tokenizer_copy(dataset):
            target.child(BUILD_FOLDER).directory().publish(TOKENIZER_FILE, definition, replace=True)
        if columns:
            copied = ColumnStore.of(target, target.claimed_table())
            for column in columns:
                if dedup := store.dedup_run_for(column, target):  # Copies of two selections may share records.
                    dedup = replace(dedup, name=f"{dedup.name} {source.fingerprint}")
                how = _columns.Write(overwrite, _JOB, {column.name: dedup})
                _write_column(
                    copied, column.name, _columns.RecordColumns(source, store).column(column.name), edges, how
                )

    sizes, name = np.diff(row_bytes[edges]).tolist(), source.fingerprint
    schema = shards.table.schema
    data = ChunkSource(dataset.path, schema, name, sizes, chunks, options=name, verb="copy", finish=finish)
    write_guideloom(data, target, progress)


def _write_column(store: ColumnStore, name: str, values: Any, edges: Ints, how: "_columns.Write") -> None:
    table = _columns.table_of({name: values})
    _columns.write_columns(
        store, table.schema, lambda: (table[start:stop] for start, stop in pairwise(edges.tolist())), how
    )


def _chunk(source: RecordSource, positions: Ints) -> Chunk:
    shards, extents = source.shards, run(source.records(positions))
    rows = run(shards.rows.read_runs(extents)).joined(shards.dtype)
    origins = run(shards.stored_origins(run(source.numbers(positions))))
    chunk = Chunk(rows, extents.lengths.tolist(), origins=origins if any(origins) else None)
    if shards.table.schema.kind != "stream_with_meta":
        return chunk
    spans, payloads = run(shards.spans_in(extents))
    return chunk._replace(spans=spans.lengths.tolist(), payloads=run(payloads.read()).views())
