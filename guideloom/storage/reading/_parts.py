"""Reading whole datasets in parts, which workers can share out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints, cut_evenly, running_total
from guideloom._io import run
from guideloom.storage.shards.read import Extents, RecordSource, ShardTable

_PART_BYTES = 2**28
_PART_RECORDS = 2**20
_CHUNK_BYTES = 2**20


class Part(NamedTuple):
    """A run of one shard's records: what a worker does at once."""

    number: int  # Among the parts of all the job's datasets.
    size: int  # Roughly, in bytes.
    dataset: int
    shard: int
    first: int  # The number of its first record within the dataset.
    stop: int


def parts_of(tables: Sequence[ShardTable]) -> list[Part]:
    """Cut some datasets into parts. Jobs store results by a part's number, so the cuts must never change."""
    parts: list[Part] = []
    for dataset, table in enumerate(tables):
        firsts = running_total(table.records).tolist()
        for shard, (first, stop) in enumerate(pairwise(firsts)):
            size = int(table.rows[shard]) * table.schema.dtype.itemsize
            count = min(stop - first, 1 + max(size // _PART_BYTES, (stop - first) // _PART_RECORDS))
            for at in range(count):
                edges = (first + (stop - first) * edge // count for edge in (at, at + 1))
                parts.append(Part(len(parts), size // count, dataset, shard, *edges))
    return parts


def read_part(source: RecordSource, part: Part, advance: Callable[[int], None]) -> Iterator[tuple[int, Any, Ints]]:
    """Yield a part in chunks: the first record's number, the rows, and where in them each record begins."""
    shards = source.shards
    one = np.array([part.shard])
    offsets = run(
        shards.record_offsets(part.shard, part.first - shards.first_record[part.shard], part.stop - part.first)
    )
    for start, stop in pairwise(cut_evenly(offsets, _CHUNK_BYTES // shards.dtype.itemsize).tolist()):
        edges = offsets[start : stop + 1]
        extents = Extents(np.zeros_like(one), one, edges[:1], edges[-1:] - edges[0])
        rows = run(shards.rows.read_runs(extents)).joined(shards.dtype)
        yield part.first + start, rows, edges - edges[0]
        advance(rows.nbytes)
