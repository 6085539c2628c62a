"""The files of Dolma and OLMo: bare tokens in `X.npy`, and in `X.csv.gz` a line for each document (start, end, ...).

A compressed list cannot be searched, so the boundaries are read on opening, and take 16 bytes a document.
"""

import csv
import gzip
import io
import os
import zlib
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom.errors import ShardCorruptError
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, whole_rows
from guideloom.storage.foreign._tables import listed_table
from guideloom.storage.foreign.layouts._raw import RAW, bare_token_type, unwritten_files
from guideloom.storage.shards.read import ShardTable

_QUICK_BYTES = 32 * 2**20  # Sidecars that are larger than this in all are read only if the user names the layout.
_FILES_AT_ONCE = 16


def _sidecars(paths: Sequence[str]) -> list[str]:
    return [f"{os.path.splitext(path)[0]}.csv.gz" for path in paths]


def has_dolma_sidecar(probe: Probe, path: str) -> bool:
    return probe.exist(_sidecars([path]))[0]


def raw_or_dolma(probe: Probe, paths: Sequence[str], *, thorough: bool) -> ForeignLayout:
    """Choose the layout for files of bare tokens. Large sidecars are slow to read, and count only if `thorough`."""
    if not paths[0].endswith(".npy"):
        return RAW
    sidecars = _sidecars(paths)
    found = probe.exist(sidecars)
    if all(found) and not thorough and probe.stat(sidecars).sizes.sum() > _QUICK_BYTES:
        return RAW
    return DOLMA if any(found) else RAW


def _offsets_in(path: str, data: bytes) -> Ints:
    """Parse a sidecar. Return 0, followed by the end of each document."""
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


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    names = _sidecars(paths)
    if not probe.all_or_none(names):
        return RAW.table(probe, paths, dtype)
    token = bare_token_type(paths, dtype)
    data = probe.stat(paths)
    rows = whole_rows(data, token)
    unwritten = unwritten_files(probe, paths)
    whole_files = [(name, 0, size) for name, size in zip(names, probe.stat(names).sizes.tolist(), strict=True)]
    lists: list[Ints] = []
    for first in range(0, len(names), _FILES_AT_ONCE):
        group = slice(first, first + _FILES_AT_ONCE)
        lists += map(_offsets_in, names[group], probe.read(whole_files[group]))
    for file, (path, entries) in enumerate(zip(paths, lists, strict=True)):
        if len(entries) == 1 and path in unwritten:
            rows[file] = 0
    return listed_table(probe, token, data, rows, names, lists)


def _table_of_any_width(probe: Probe, paths: Sequence[str]) -> ShardTable:
    """The sidecars say how many tokens there are, so at most one width of a token fits the files."""
    for dtype in ("u1", "<u2"):
        with suppress(ShardCorruptError):
            return _table(probe, paths, np.dtype(dtype))
    return _table(probe, paths, np.dtype("<u4"))


DOLMA = ForeignLayout("dolma", _table, ".npy", ignored=r"\.csv\.gz", is_bare=True, table_to_verify=_table_of_any_width)
