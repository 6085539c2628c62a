"""Checking other tools' files. They have no checksums, so a broken structure can be found, but not a changed token."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import compress

from guideloom._io import run, scan_file
from guideloom.errors import SchemaError
from guideloom.storage.foreign._find import FoundFiles, find_token_files
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._open import foreign_table
from guideloom.storage.foreign._probe import Probe
from guideloom.storage.shards import Location
from guideloom.storage.shards.check import FileCheck, Verification
from guideloom.storage.shards.read import Shards, ShardTable

_OFFSETS_AT_ONCE = 2**18


def check_foreign_files(location: Location, verification: Verification) -> bool:
    """Check the token files at a location, and return whether there are any.

    Headers, sizes and every entry of the indexes are checked against each other, and every byte is read.
    """
    probe = Probe(location.backend(scan=True))
    found = find_token_files(location, probe, None, thorough=True)
    if found is None:
        return False
    layout, paths = found.layout, found.paths
    if reason := layout.why_unverifiable(probe, paths):
        remedy = "`guideloom convert` makes a dataset that can be."
        raise SchemaError(f"{location.path} cannot be verified: it {reason}. {remedy}")
    if layout.find_in_directory:  # Its files make sense only together.
        size = _size(probe, [path for path in paths if path.endswith(layout.suffix)])
        checks = [FileCheck(paths[0] if len(paths) == 1 else location.path, size, _read_all(probe, layout, paths))]
    else:
        checks = [FileCheck(path, _size(probe, [path]), _read_all(probe, layout, [path])) for path in paths]
    verification.scan(checks)
    if not verification.problems:
        with verification.checking(location.path):  # Files that are each sound may still not fit each other.
            _table(probe, layout, paths)
    return True


def _size(probe: Probe, paths: Sequence[str]) -> int:
    """Add up the sizes of those files that exist."""
    return int(probe.stat(list(compress(paths, probe.exist(paths)))).sizes.sum())


def _read_all(probe: Probe, layout: ForeignLayout, paths: list[str]) -> Iterator[int]:
    """Raise at the first problem of these files, and yield the size of each chunk of tokens on the way."""
    with closing(Shards(_table(probe, layout, paths), probe.backend)) as shards:
        layout.audit(probe, paths)
        for shard, records in enumerate(shards.table.records.tolist()):
            for first in range(0, records, _OFFSETS_AT_ONCE):
                run(shards.record_offsets(shard, first, min(_OFFSETS_AT_ONCE, records - first)))
            for name, part in shards.table.parts.items():
                for chunk in scan_file(probe.backend, part.path(shard), int(part.sizes[shard])):
                    yield len(chunk) if name == "rows" else 0


def _table(probe: Probe, layout: ForeignLayout, paths: list[str]) -> ShardTable:
    if layout.table_to_verify:
        return layout.table_to_verify(probe, paths)
    return foreign_table(probe, FoundFiles(layout, paths), None)
