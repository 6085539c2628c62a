"""`ShardTable`: where the rows and records of a dataset lie, whichever tool wrote it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._core.kernels import BLOCK
from guideloom._io import UNCHECKED, Files
from guideloom.storage.shards._catalog import Catalog, ShardEntry
from guideloom.storage.shards._schema import BOUNDARIES, Schema
from guideloom.storage.shards._shard_files import PARTS, parts_in
from guideloom.storage.shards.directory import Directory
from guideloom.storage.shards.read._offsets import Offsets, StoredOffsets
from guideloom.storage.shards.read._rows import FileRows, RowReader


class FileSet(NamedTuple):
    """The files of one part: a path and a size for each shard."""

    path: Callable[[int], str]
    sizes: Ints
    checksum_starts: Ints | None = None  # Where each file's block checksums begin in the part "checksums".


def _plain_rows(table: "ShardTable", files: Mapping[str, Files]) -> RowReader:
    """Make the usual row reader, for rows that lie end to end in one file for each shard."""
    return FileRows(files["rows"], table.schema.dtype.itemsize, table.header_sizes)


class ShardTable(NamedTuple):
    """All that reading needs to know of a dataset. The arrays have one entry for each shard."""

    schema: Schema
    rows: Ints
    records: Ints
    parts: Mapping[str, FileSet]  # By the name of the part. "rows" is always there.
    offsets: Callable[[str, Mapping[str, Files]], Offsets]  # Makes a part's `Offsets` from the open files.
    fingerprint: str  # Equal for copies of the data, wherever they lie. Checkpoints store it.
    uniform: bool = False  # Whether all records are known to be equally long.
    header_sizes: Ints | None = None  # Bytes before each shard's first row.
    has_boundaries: bool = True  # False if the layout does not say where documents end: each shard is then one record.
    layout: str = "guideloom"
    row_reader: Callable[["ShardTable", Mapping[str, Files]], RowReader] = _plain_rows
    listed: Sequence[ShardEntry] = ()  # The catalog's entries. Other tools' files have none.

    def identities(self) -> list[str]:
        """Return a hash of each shard's content. Other tools' files have no checksums, so they use the fingerprint."""
        if self.listed:
            return [shard.identity() for shard in self.listed]
        return [f"{self.fingerprint}.{shard}" for shard in range(len(self.rows))]


def _fingerprint(catalog: Catalog) -> str:
    """Hash what samples are made of. Origins and attributes only describe them, so they are left out."""
    schema, parts = catalog.schema, catalog.schema.parts
    checksums = [shard.files[part].xxh3 for shard in catalog.shards for part in parts]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([schema.kind, schema.row, checksums]))


def _with_checksums(parts: Mapping[str, FileSet]) -> dict[str, FileSet]:
    """Fill in each part's `checksum_starts`. A shard's checksums follow each other in the order of its parts."""
    found = dict(parts)
    has_checksums = parts["checksums"].sizes > 0
    starts = np.zeros(len(has_checksums), np.int64)
    for name in parts_in("core", "metadata", "origins"):
        if name in parts:
            found[name] = parts[name]._replace(checksum_starts=np.where(has_checksums, starts, UNCHECKED))
            starts += 4 * -(-parts[name].sizes // BLOCK)
    return found


def shard_table(directory: Directory, catalog: Catalog, *, check: bool = True) -> ShardTable:
    """Describe a dataset in our own format. Without `check`, its block checksums are not used."""
    shards, schema = catalog.shards, catalog.schema
    listed_counts = np.array([(shard.rows, shard.records, shard.spans, shard.longest) for shard in shards], np.int64)
    rows, records, spans, longest = listed_counts.T.copy()

    def file_set(name: str) -> FileSet:
        sizes = [shard.files[name].size if name in shard.files else 0 for shard in shards]
        return FileSet(lambda shard: directory.file(shards[shard].name(name)), np.array(sizes, np.int64))

    def offsets(name: str, files: Mapping[str, Files]) -> Offsets:
        part = PARTS[name]
        counts = records if part.items == "records" else spans
        totals = rows if part.points_into == "rows" else files[part.points_into].sizes
        starts = parts[name].checksum_starts
        unchecked = True if starts is None else starts == UNCHECKED
        return StoredOffsets(files[name], counts, totals, unchecked, lambda shard: shards[shard].files[name].xxh3)

    present = {name for shard in shards for name in shard.files}
    parts = {name: file_set(name) for name in PARTS if name in present}
    if check and "checksums" in parts:
        parts = _with_checksums(parts)
    uniform = int(longest.max()) * int(records.sum()) == int(rows.sum())
    has_boundaries = schema.attributes.get(BOUNDARIES) is not False
    fingerprint = _fingerprint(catalog)
    return ShardTable(
        schema, rows, records, parts, offsets, fingerprint, uniform, has_boundaries=has_boundaries, listed=shards
    )
