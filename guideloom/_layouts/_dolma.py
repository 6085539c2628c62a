"""Dolma's and OLMo's files: bare tokens in `X.npy`, and in `X.csv.gz` a line for each document (start, end, ...).

A compressed list cannot be searched, so the boundaries are read on opening, and take 16 bytes a document.
"""

import csv
import gzip
import io
import os
import zlib
from array import array
from collections.abc import Sequence

import numpy as np
import xxhash

from guideloom._layouts import _raw
from guideloom._layouts._assemble import DType, all_or_none, indexed_table, stream_of, whole_rows
from guideloom._layouts._boundaries import HeldOffsets
from guideloom._layouts._probe import RECOPY, Probe, damaged
from guideloom._shards import ShardTable
from guideloom._util import Ints

_QUICK_BYTES = 32 * 2**20  # Sidecars that are larger, all told, are read only if the layout is asked for by name.


def sidecars(paths: Sequence[str]) -> list[str]:
    return [f"{os.path.splitext(path)[0]}.csv.gz" for path in paths]


def is_quick(probe: Probe, names: Sequence[str]) -> bool:
    return bool(probe.part(names).sizes.sum() <= _QUICK_BYTES)


def _entries(path: str, data: bytes) -> Ints:
    entries = array("q", [0])
    lines = csv.reader(io.TextIOWrapper(gzip.GzipFile(fileobj=io.BytesIO(data)), "utf-8-sig", "replace", newline=""))
    try:
        for start, end, *_ in filter(None, lines):
            if not entries[-1] == int(start) <= int(end):
                raise damaged(path, f"has a document on line {lines.line_num:,} that does not follow the one before")
            entries.append(int(end))
    except (ValueError, OverflowError, csv.Error):
        raise damaged(path, f"does not have a start and an end, as 0,1234, on line {lines.line_num:,}") from None
    except (OSError, EOFError, zlib.error):
        raise damaged(path, "is cut short, or is not compressed with gzip") from None
    return np.frombuffer(entries, np.int64)


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    names = sidecars(paths)
    if not all_or_none(probe, names):
        return _raw.table(probe, paths, dtype)
    token, data = _raw.token_type(probe, paths, dtype), probe.part(paths)
    rows, unused, sizes = whole_rows(data, token), _raw.unused(probe, paths), probe.part(names).sizes.tolist()
    lists: list[Ints] = []
    for first in range(0, len(names), 16):
        ranges = [(name, 0, size) for name, size in zip(names[first : first + 16], sizes[first:], strict=False)]
        lists += map(_entries, names[first : first + 16], probe.read(ranges))
    for file, (path, entries) in enumerate(zip(paths, lists, strict=True)):
        if len(entries) == 1 and path in unused:
            rows[file] = 0
        elif entries[-1] != rows[file]:
            reason = f"holds {rows[file]:,} of {token}, but {names[file]} lists {entries[-1]:,} tokens"
            raise damaged(path, reason, f"Check the dtype, or else: {RECOPY}")
    records, joined = np.array([len(entries) - 1 for entries in lists], np.int64), np.concatenate(lists, dtype="<i8")
    return indexed_table(
        probe,
        stream_of(token),
        {"rows": data},
        rows,
        records,
        lambda files: HeldOffsets(files["rows"], records, rows, joined),
        also=xxhash.xxh3_128_hexdigest(joined.data),
    )
