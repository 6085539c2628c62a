"""Writing a selection's records as a dataset of their own."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from guideloom import _columns
from guideloom._columns import ColumnStore
from guideloom._shards import Chunk, ChunkSource, Location, Progress, RecordSource, write_guideloom
from guideloom._util import Ints, cut_evenly
from guideloom.io import run
from guideloom.storage._metadata import BUILD_FOLDER, TOKENIZER_FILE, tokenizer_copy

_SHARD_BYTES, _CHUNK_BYTES = 2**28, 2**24
_PER_RECORD = 64  # What a record counts for beyond its rows, so that a chunk of tiny ones is bounded too.


def copy_records(
    source: RecordSource, store: ColumnStore, dataset: Location, target: Location, progress: Progress
) -> None:
    shards, columns = source.shards, store.columns()
    documents = _columns.Documents(source, store) if columns else None
    fields = [documents.field(column.name) for column in columns] if documents else []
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
        if documents:
            copied = ColumnStore.of(target, target.claimed_table())
            for field in fields:
                values, writer = documents.column(field.name), _columns.ColumnWriter(copied, field)
                for start, stop in pairwise(edges.tolist()):
                    writer.add(values[start:stop])
                writer.commit()

    sizes, name = np.diff(row_bytes[edges]).tolist(), source.fingerprint
    schema = shards.table.schema
    data = ChunkSource(dataset.path, schema, name, sizes, chunks, options=name, verb="copy", finish=finish)
    write_guideloom(data, target, progress)


def _chunk(source: RecordSource, positions: Ints) -> Chunk:
    shards, extents = source.shards, run(source.records(positions))
    rows = run(shards.rows.read_runs(extents)).joined(shards.dtype)
    origins = run(shards.stored_origins(run(source.numbers(positions))))
    chunk = Chunk(rows, extents.lengths.tolist(), origins=origins if any(origins) else None)
    if shards.table.schema.kind != "stream_with_meta":
        return chunk
    spans, payloads = run(shards.spans_in(extents))
    return chunk._replace(spans=spans.lengths.tolist(), payloads=run(payloads.read()).views())
