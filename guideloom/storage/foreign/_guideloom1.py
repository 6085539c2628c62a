"""The directories of GuideLoom 1.x, which say nothing of themselves.

Shard N has bare rows in `N.in_band.bin` if it is a stream, and payloads in `N.out_of_band.bin` with their byte offsets
in `N.out_of_band.index` if it holds documents. A stream with metadata has all three, and each of its rows begins with
the number of its payload (int32).
"""

import os
import re
from collections.abc import Sequence

import msgspec
import numpy as np

from guideloom._core import Ints
from guideloom._io import Plan
from guideloom.errors import SchemaError
from guideloom.storage.foreign._assemble import DType, even_table, indexed_table, required_dtype, stream_schema
from guideloom.storage.foreign._boundaries import IndexOffsets
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes, whole_rows
from guideloom.storage.shards import Schema, ShardTable

FILE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<suffix>in_band\.bin|out_of_band\.(bin|index))")
ROWS, PAYLOADS, INDEX = "in_band.bin", "out_of_band.bin", "out_of_band.index"


def stems(paths: Sequence[str]) -> list[str]:
    """Return the path of each shard's files, up to the suffix. `paths` are all such files of one directory."""
    numbers = sorted({int(os.path.basename(path)[:7]) for path in paths})
    folder = paths[0].removesuffix(os.path.basename(paths[0]))
    for expected, number in enumerate(numbers):
        if number != expected:
            suffix = os.path.basename(paths[0])[7:]
            raise damaged(f"{folder}{expected:07d}{suffix}", "is missing, though later shards exist")
    return [f"{folder}{number:07d}." for number in numbers]


def has_metadata(paths: Sequence[str]) -> bool:
    return len({path.endswith(ROWS) for path in paths}) == 2


def row_type(paths: Sequence[str], dtype: DType | None) -> DType:
    hint = "GuideLoom 1.x wrote it, so it is your format's stream_dtype."
    return required_dtype(dtype, os.path.dirname(paths[0]), hint)


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    folder = os.path.dirname(paths[0])
    if has_metadata(paths):
        raise SchemaError(
            f"{folder} is a stream with metadata from GuideLoom 1.x, which is not read in place. "
            "Run `guideloom convert` on it with --dtype, and open the result with your format."
        )
    if paths[0].endswith(ROWS):
        return stream(probe, stems(paths), row_type(paths, dtype))
    if dtype is not None:
        raise SchemaError(f"{folder} holds documents, which have no dtype. Leave dtype out, or use DocumentStorage.")
    return documents(probe, stems(paths))


def stream(probe: Probe, shards: Sequence[str], dtype: DType) -> ShardTable:
    data = probe.stat([shard + ROWS for shard in shards])
    schema = msgspec.structs.replace(stream_schema(dtype), format="custom")
    return even_table(probe, schema, {"rows": data}, whole_rows(data, dtype))


def documents(probe: Probe, shards: Sequence[str]) -> ShardTable:
    data, index = (probe.stat([shard + suffix for shard in shards]) for suffix in (PAYLOADS, INDEX))
    records = whole_rows(index, np.dtype("<i8")) - 1
    names = [shard + INDEX for shard in shards]
    heads = probe.heads(names)
    for name, head in zip(names, heads, strict=True):
        if head[:8] != bytes(8):
            raise damaged(name, "does not begin with the offset 0")
    ends = probe.read([(name, 8 * count, 8) for name, count in zip(names, records.tolist(), strict=True)])
    expect_sizes(data, [int.from_bytes(end, "little") for end in ends], names.__getitem__)
    pickled = False
    if data.sizes.any():
        file = int(data.sizes.nonzero()[0][0])
        start, end = probe.read([(data.path(file), 0, 2), (data.path(file), int(data.sizes[file]) - 1, 1)])
        pickled = b"\x80\x02" <= start <= b"\x80\x05" and end == b"."
    schema, rows = Schema("documents", "|u1", "pickle" if pickled else "custom"), data.sizes
    parts = {"rows": data, "offsets": index}
    return indexed_table(probe, schema, parts, rows, records, lambda files: _Starts(files["offsets"], records, rows))


class _Starts(IndexOffsets):
    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        return self.integers(shards, 8 * first, count)
