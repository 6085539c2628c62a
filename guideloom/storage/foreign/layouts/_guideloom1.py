"""The directories of GuideLoom 1.x, which say nothing of themselves.

Shard N has bare rows in `N.in_band.bin` if it is a stream, and payloads in `N.out_of_band.bin` with their byte offsets
in `N.out_of_band.index` if it holds documents. A stream with metadata has all three, and each of its rows begins with
the number of its payload (int32).
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from guideloom._core import Ints
from guideloom._io import Plan, run
from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.storage.foreign._boundaries import IndexOffsets
from guideloom.storage.foreign._chunked_rows import rows_between
from guideloom.storage.foreign._layout import NOTHING_TO_CHECK, Converter, ForeignLayout
from guideloom.storage.foreign._probe import RECOPY, Probe, damaged, expect_sizes, whole_rows
from guideloom.storage.foreign._tables import checked_dtype, even_table, indexed_table, required_dtype, stream_schema
from guideloom.storage.shards import BOUNDARIES, Location, Schema, describe_dtype
from guideloom.storage.shards.directory import Directory
from guideloom.storage.shards.read import AllRecords, Shards, ShardTable
from guideloom.storage.shards.write import Chunk, ChunkSource

_FILE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<suffix>in_band\.bin|out_of_band\.(bin|index))")
_ROWS, _PAYLOADS, _INDEX = "in_band.bin", "out_of_band.bin", "out_of_band.index"


def is_guideloom1_file(path: str) -> bool:
    return bool(_FILE.fullmatch(os.path.basename(path)))


def _find_files(probe: Probe, directory: Directory, names: Sequence[str] | None) -> list[str]:
    """Return all files of the dataset. Where nothing can be listed, as over HTTP, the shards' numbers are tried."""
    if names is not None:
        return sorted(map(directory.file, filter(_FILE.fullmatch, names)))
    suffixes = (_ROWS, _PAYLOADS, _INDEX)
    if not any(probe.exist([directory.file(f"0000000.{suffix}") for suffix in suffixes])):
        return []
    paths: list[str] = []
    for first in itertools.count(0, 32):
        tried = [directory.file(f"{shard:07d}.{suffix}") for shard in range(first, first + 32) for suffix in suffixes]
        found = probe.exist(tried)
        if not any(found):
            break
        paths += itertools.compress(tried, found)
    return paths


def _stems(paths: Sequence[str]) -> list[str]:
    """Return the path of each shard's files, up to the suffix. `paths` are all such files of one directory."""
    numbers = sorted({int(os.path.basename(path)[:7]) for path in paths})
    folder = paths[0].removesuffix(os.path.basename(paths[0]))
    for expected, number in enumerate(numbers):
        if number != expected:
            suffix = os.path.basename(paths[0])[7:]
            raise damaged(f"{folder}{expected:07d}{suffix}", "is missing, though later shards exist")
    return [f"{folder}{number:07d}." for number in numbers]


def _has_metadata(paths: Sequence[str]) -> bool:
    """Say whether there are both rows and payloads."""
    return len({path.endswith(_ROWS) for path in paths}) == 2


def _row_type(paths: Sequence[str], dtype: np.dtype[Any] | None) -> np.dtype[Any]:
    hint = "GuideLoom 1.x wrote it, so it is your format's stream_dtype."
    return required_dtype(dtype, os.path.dirname(paths[0]), hint)


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    folder = os.path.dirname(paths[0])
    if _has_metadata(paths):
        raise SchemaError(
            f"{folder} is a stream with metadata from GuideLoom 1.x, which is not read in place. "
            "Run `guideloom convert` on it with --dtype, and open the result with your format."
        )
    if paths[0].endswith(_ROWS):
        return _stream_table(probe, _stems(paths), _row_type(paths, dtype))
    if dtype is not None:
        raise SchemaError(f"{folder} holds documents, which have no dtype. Leave dtype out, or use DocumentStorage.")
    return _documents_table(probe, _stems(paths))


def guideloom1_table(probe: Probe, location: Location, format_dtype: DTypeLike) -> ShardTable | None:
    """Describe a 1.x directory for a storage whose format has this dtype. Return None if it is no such directory."""
    paths = _find_files(probe, location.directory(probe.backend), probe.entries(location))
    if not paths:
        return None
    if not paths[0].endswith(_ROWS):
        return _table(probe, paths, None)._replace(layout=GUIDELOOM1.name)
    table = _table(probe, paths, checked_dtype(format_dtype))
    schema = Schema("stream", describe_dtype(np.dtype(format_dtype)), "custom")
    return table._replace(schema=schema, layout=GUIDELOOM1.name)


def _stream_table(probe: Probe, shards: Sequence[str], dtype: np.dtype[Any]) -> ShardTable:
    data = probe.stat([shard + _ROWS for shard in shards])
    schema = msgspec.structs.replace(stream_schema(dtype), format="custom")
    return even_table(probe, schema, {"rows": data}, whole_rows(data, dtype))


def _documents_table(probe: Probe, shards: Sequence[str]) -> ShardTable:
    data, index = (probe.stat([shard + suffix for shard in shards]) for suffix in (_PAYLOADS, _INDEX))
    records = whole_rows(index, np.dtype("<i8")) - 1
    names = [shard + _INDEX for shard in shards]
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
    schema = Schema("documents", "|u1", "pickle" if pickled else "custom")
    rows = data.sizes
    parts = {"rows": data, "offsets": index}
    return indexed_table(
        probe, schema, parts, rows, records, lambda files: _PayloadStarts(files["offsets"], records, rows)
    )


class _PayloadStarts(IndexOffsets):
    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        return self.integers(shards, 8 * first, count)


@contextmanager
def _open_with_metadata(
    path: str, probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None, column: str | None
) -> Iterator[ChunkSource]:
    stems = _stems(paths)
    row = np.dtype([("index", "<i4"), ("user", _row_type(paths, dtype))])
    with (
        closing(Shards(_stream_table(probe, stems, row), probe.backend)) as stream,
        closing(Shards(_documents_table(probe, stems), probe.backend)) as payloads,
    ):
        yield replace(_spans_source(path, stream, payloads), column=column)


def _spans_source(path: str, stream: Shards, payloads: Shards) -> ChunkSource:
    """Make the source for a stream with metadata, whose rows have the fields "index" (of a payload) and "user".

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
        count = int(payloads.table.records[shard])
        current = 0  # The last span seen, which may go on in the next chunk.
        open_rows = 0  # Its rows so far.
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


GUIDELOOM1 = ForeignLayout(
    "guideloom1",
    _table,
    ".bin",
    find_in_directory=_find_files,
    why_unverifiable=lambda probe, paths: NOTHING_TO_CHECK if any(path.endswith(_ROWS) for path in paths) else None,
    converter=Converter(_open_with_metadata, is_needed=_has_metadata),
)
