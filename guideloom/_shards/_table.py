"""A shard table: all that reading needs to know of a dataset, whichever tool laid it out."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from guideloom._shards._catalog import ORIGIN_PARTS, Catalog, Schema
from guideloom._shards._directory import Directory
from guideloom._shards._offsets import Offsets, StoredOffsets
from guideloom._shards._rows import FileRows, RowReader
from guideloom._util import Ints
from guideloom.io import Files

BOUNDARIES = "document_boundaries"  # An attribute, False for data that was converted from files that have none.


class Part(NamedTuple):
    """One file of each shard."""

    path: Callable[[int], str]
    sizes: Ints


def plain_rows(table: "ShardTable", files: Mapping[str, Files]) -> RowReader:
    return FileRows(files["rows"], table.schema.dtype.itemsize, table.header_sizes)


class ShardTable(NamedTuple):
    schema: Schema
    rows: Ints
    records: Ints
    parts: Mapping[str, Part]  # "rows" at least.
    offsets: Callable[[str, Mapping[str, Files]], Offsets]  # Makes the named table from the opened parts.
    fingerprint: str  # Equal for copies of the data, wherever they lie. Checkpoints store it.
    uniform: bool = False  # Whether all records are known to be equally long.
    header_sizes: Ints | None = None  # Bytes before each shard's first row.
    has_boundaries: bool = True  # False if the layout does not say where documents end: each shard is then one record.
    layout: str = "guideloom"
    row_reader: Callable[["ShardTable", Mapping[str, Files]], RowReader] = plain_rows  # Makes it from the opened parts.


def _fingerprint(catalog: Catalog) -> str:
    """Hash what samples are made of. Origins and attributes only describe them, so they are left out."""
    schema = catalog.schema
    checksums = [shard.files[part].xxh3 for shard in catalog.shards for part in schema.parts]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([schema.kind, schema.row, checksums]))


def table_of(directory: Directory, catalog: Catalog) -> ShardTable:
    """Describe a dataset in our own format."""
    shards = catalog.shards
    rows, records, spans, longest = np.array(
        [(s.rows, s.records, s.spans, s.longest) for s in shards], np.int64
    ).T.copy()

    def part(name: str) -> Part:
        sizes = [shard.files[name].size if name in shard.files else 0 for shard in shards]
        return Part(lambda shard: directory.file(shards[shard].name(name)), np.array(sizes, np.int64))

    def offsets(name: str, files: Mapping[str, Files]) -> Offsets:
        counts = records if name in ("offsets", "origin_offsets") else spans
        totals = rows if name in ("offsets", "spans") else files[name.replace("_offsets", "s")].sizes
        return StoredOffsets(files[name], counts, totals, lambda shard: shards[shard].files[name].xxh3)

    has_origins = any("origins" in shard.files for shard in shards)
    parts = {name: part(name) for name in (*catalog.schema.parts, *(ORIGIN_PARTS if has_origins else ()))}
    uniform = int(longest.max()) * int(records.sum()) == int(rows.sum())
    bounded = catalog.schema.attributes.get(BOUNDARIES) is not False
    return ShardTable(
        catalog.schema, rows, records, parts, offsets, _fingerprint(catalog), uniform, has_boundaries=bounded
    )
