"""GuideLoom 1.x streams with metadata. Each row there names its payload; here, each run of such rows is a span."""

from collections.abc import Iterator

import numpy as np

from guideloom._layouts import RECOPY, DType, damaged
from guideloom._shards import BOUNDARIES, AllRecords, Schema, Shards, describe_dtype
from guideloom._util import Ints
from guideloom.errors import ShardCorruptError
from guideloom.filesystem._conversion._chunks import Chunk, Source
from guideloom.filesystem._conversion._streams import rows_between
from guideloom.io import run


def numbered(dtype: DType) -> DType:
    """Return the rows as they lie in the files."""
    return np.dtype([("index", "<i4"), ("user", dtype)])


def spans_source(path: str, stream: Shards, payloads: Shards) -> Source:
    """Payloads are copied as they are, for the user's format to decode."""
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
    return Source(path, schema, identity, (stream.table.rows * user.itemsize).tolist(), chunks)
