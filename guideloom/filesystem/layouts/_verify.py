"""Checking other tools' files. With no checksums, a changed token cannot be found, but a broken structure can."""

from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from guideloom.errors import SchemaError, ShardCorruptError
from guideloom.filesystem._location import Location
from guideloom.filesystem._table import ShardTable
from guideloom.filesystem.layouts import _megatron
from guideloom.filesystem.layouts._find import Found
from guideloom.filesystem.layouts._open import describe, opened, search
from guideloom.filesystem.layouts._probe import Probe
from guideloom.io._files import scan_file
from guideloom.io._plan import run

_STEP = 2**18


def foreign_problems(
    location: Location, progress: Callable[[int, int], None] | None = None
) -> list[tuple[str, str]] | None:
    """Return the file and the message of each problem, or None if these are not another tool's files.

    Headers, sizes and every entry of the indexes are checked against each other, and every byte is read.
    """
    probe, found = search(location, None)
    if found is None:
        return None
    if found.layout in ("raw", "mds") or any(path.endswith("in_band.bin") for path in found.paths):
        way_out = "`guideloom convert` makes a dataset that can be verified."
        reason = "is checked as it is converted" if found.layout == "mds" else "has no header, index or checksum"
        raise SchemaError(f"{location.path} cannot be verified: it {reason}. {way_out}")
    groups = [found.paths] if found.layout == "guideloom1" else [[path] for path in found.paths]
    sizes = [probe.part([path]).sizes.item() if probe.exist([path])[0] else 0 for path, *_ in groups]
    problems = []
    for number, paths in enumerate(groups):
        problems += _attempt(_check, probe, Found(found.layout, paths), location)
        if progress:
            progress(sum(sizes[: number + 1]), sum(sizes))
    return problems or _attempt(_describe, probe, found, location)  # What is wrong only between files.


def _attempt(
    check: Callable[[Probe, Found], object], probe: Probe, found: Found, location: Location
) -> list[tuple[str, str]]:
    try:
        check(probe, found)
    except (ShardCorruptError, SchemaError, OSError) as error:
        return [(found.paths[0] if len(found.paths) == 1 else location.path, str(error))]
    return []


def _check(probe: Probe, found: Found) -> None:
    with closing(opened(_describe(probe, found), probe.backend)) as shards:
        if found.layout == "megatron":
            _megatron.audit(probe, found.paths)
        for shard, records in enumerate(shards.table.records.tolist()):
            for first in range(0, records, _STEP):
                run(shards.record_offsets(shard, first, min(_STEP, records - first)))
            for path, sizes in shards.table.parts.values():
                for _ in scan_file(probe.backend, path(shard), int(sizes[shard])):
                    pass


def _describe(probe: Probe, found: Found) -> ShardTable:
    if found.layout == "dolma":  # The sidecar tells how many tokens there are, and so whether any width fits.
        for dtype in ("u1", "<u2"):
            with suppress(ShardCorruptError):
                return describe(probe, found, np.dtype(dtype))
    return describe(probe, found, np.dtype("<u4") if found.layout == "dolma" else None)
