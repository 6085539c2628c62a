"""Checking other tools' files. With no checksums, a changed token cannot be found, but a broken structure can."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import compress

import numpy as np

from guideloom._core import Progress
from guideloom._io import run, scan_file
from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.storage.foreign import _guideloom1, _megatron
from guideloom.storage.foreign._find import Found
from guideloom.storage.foreign._open import describe, search
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards import Location, Problem, Shards, ShardTable, Verification

_STEP = 2**18


def verify_foreign(location: Location, progress: Progress | None) -> list[Problem] | None:
    """Return the problems of another tool's files, or None if there are no such files.

    Headers, sizes and every entry of the indexes are checked against each other, and every byte is read.
    """
    probe, found = search(location, None, thorough=True)
    if found is None:
        return None
    if reason := _unverifiable(probe, found):
        remedy = "`guideloom convert` makes a dataset that can be."
        raise SchemaError(f"{location.path} cannot be verified: it {reason}. {remedy}")
    checks = []
    for paths in [found.paths] if found.layout == "guideloom1" else [[path] for path in found.paths]:
        data = [path for path in paths if not path.endswith(_guideloom1.INDEX)]
        size = int(probe.stat(list(compress(data, probe.exist(data)))).sizes.sum())
        checks.append((paths[0] if len(paths) == 1 else location.path, size, _check(probe, Found(found.layout, paths))))
    verification = Verification()
    verification.scan(checks, progress)
    if not verification.problems:
        with verification.checking(location.path):  # What is wrong only between files.
            _describe(probe, found)
    return verification.problems


def _unverifiable(probe: Probe, found: Found) -> str | None:
    layout, paths, _ = found
    if layout == "mds":
        return "is checked as it is converted"
    bare = layout == "raw" or any(path.endswith(_guideloom1.ROWS) for path in paths)
    if layout == "datatrove":
        bare = not any(probe.exist([path + suffix for path in paths for suffix in (".index", ".metadata")]))
    return "has no header, index or checksum" if bare else None


def _check(probe: Probe, found: Found) -> Iterator[int]:
    """Raise at the first problem, and yield the size of each chunk of data on the way."""
    with closing(Shards(_describe(probe, found), probe.backend)) as shards:
        if found.layout == "megatron":
            _megatron.audit(probe, found.paths)
        for shard, records in enumerate(shards.table.records.tolist()):
            for first in range(0, records, _STEP):
                run(shards.record_offsets(shard, first, min(_STEP, records - first)))
            for name, (path, sizes, _) in shards.table.parts.items():
                for chunk in scan_file(probe.backend, path(shard), int(sizes[shard])):
                    yield len(chunk) if name == "rows" else 0


def _describe(probe: Probe, found: Found) -> ShardTable:
    if found.layout == "dolma":  # The sidecar tells how many tokens there are, and so whether any width fits.
        for dtype in ("u1", "<u2"):
            with suppress(ShardCorruptError):
                return describe(probe, found, np.dtype(dtype))
    if found.layout == "npy":  # One of raw values needs a dtype, and any of their size will do.
        for dtype in ("u1", "<u2"):
            with suppress(SchemaError):
                return describe(probe, found, np.dtype(dtype))
    return describe(probe, found, np.dtype("<u4") if found.layout == "dolma" else None)
