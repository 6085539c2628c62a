"""Open shards. A `ShardTable` describes a dataset, whichever tool laid it out, and `Shards` reads what it describes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import Ints, running_total
from guideloom._core.kernels import BLOCK
from guideloom._io import (
    REPAIR,
    UNCHECKED,
    Backend,
    Checksums,
    Files,
    Plan,
    Ranges,
    both,
    checked,
    open_files,
    together,
)
from guideloom.errors import ShardCorruptError
from guideloom.storage.shards._catalog import PARTS, Catalog, Schema, Shard, parts_in
from guideloom.storage.shards._directory import Directory
from guideloom.storage.shards._offsets import Offsets, Segments, StoredOffsets
from guideloom.storage.shards._rows import Extents, FileRows, RowReader

BOUNDARIES = "document_boundaries"  # An attribute, False for data that was converted from files that have none.


class FileSet(NamedTuple):
    """The files of one part: a path and a size for each shard."""

    path: Callable[[int], str]
    sizes: Ints
    checksum_starts: Ints | None = None  # Where each file's block checksums begin in the part "checksums".


def plain_rows(table: "ShardTable", files: Mapping[str, Files]) -> RowReader:
    return FileRows(files["rows"], table.schema.dtype.itemsize, table.header_sizes)


class ShardTable(NamedTuple):
    """All that reading needs to know of a dataset. The arrays have one entry for each shard."""

    schema: Schema
    rows: Ints
    records: Ints
    parts: Mapping[str, FileSet]  # "rows" at least.
    offsets: Callable[[str, Mapping[str, Files]], Offsets]  # Makes the named table from the opened parts.
    fingerprint: str  # Equal for copies of the data, wherever they lie. Checkpoints store it.
    uniform: bool = False  # Whether all records are known to be equally long.
    header_sizes: Ints | None = None  # Bytes before each shard's first row.
    has_boundaries: bool = True  # False if the layout does not say where documents end: each shard is then one record.
    layout: str = "guideloom"
    row_reader: Callable[["ShardTable", Mapping[str, Files]], RowReader] = plain_rows  # Makes it from the opened parts.
    listed: Sequence[Shard] = ()  # The catalog's entries, in our own format.

    def identities(self) -> list[str]:
        """Name each shard's content. Another tool's files have no checksums, so the fingerprint stands in."""
        if self.listed:
            return [shard.identity() for shard in self.listed]
        return [f"{self.fingerprint}.{shard}" for shard in range(len(self.rows))]


def _fingerprint(catalog: Catalog) -> str:
    """Hash what samples are made of. Origins and attributes only describe them, so they are left out."""
    schema, parts = catalog.schema, catalog.schema.parts
    checksums = [shard.files[part].xxh3 for shard in catalog.shards for part in parts]
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([schema.kind, schema.row, checksums]))


def _with_checksums(parts: Mapping[str, FileSet]) -> dict[str, FileSet]:
    """Say where each part's checksums lie: those of a shard follow each other, in the order of its parts."""
    found, has_checksums = dict(parts), parts["checksums"].sizes > 0
    starts = np.zeros(len(has_checksums), np.int64)
    for name in parts_in("core", "metadata", "origins"):
        if name in parts:
            found[name] = parts[name]._replace(checksum_starts=np.where(has_checksums, starts, UNCHECKED))
            starts += 4 * -(-parts[name].sizes // BLOCK)
    return found


def table_of(directory: Directory, catalog: Catalog, *, check: bool = True) -> ShardTable:
    """Describe a dataset in our own format. Without `check`, its block checksums are not used."""
    shards, schema = catalog.shards, catalog.schema
    columns = np.array([(shard.rows, shard.records, shard.spans, shard.longest) for shard in shards], np.int64)
    rows, records, spans, longest = columns.T.copy()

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
    bounded = schema.attributes.get(BOUNDARIES) is not False
    table = ShardTable(schema, rows, records, parts, offsets, _fingerprint(catalog), uniform, has_boundaries=bounded)
    return table._replace(listed=shards)


class _ShardFinder:
    """Finds the shards of rows or records. A binary search of shuffled ones is slow, so a table guesses first."""

    def __init__(self, firsts: Ints) -> None:
        self._firsts, self._ends, total = firsts, firsts[1:], int(firsts[-1])
        self._shift = (total // min(64 * len(firsts), 2**17)).bit_length()

    @cached_property
    def _guesses(self) -> Ints:
        return self._ends.searchsorted(np.arange(0, self._firsts[-1], 2**self._shift), "right")

    def __call__(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return each one's shard, and its number there."""
        if len(indices) < 256:
            shards = self._ends.searchsorted(indices, "right")
        else:
            shards = self._guesses[indices >> self._shift]
            wrong = (indices >= self._ends[shards]).nonzero()[0]
            shards[wrong] = self._ends.searchsorted(indices[wrong], "right")
        return shards, indices - self._firsts[shards]


class Shards:
    """A dataset's files, open for reading. Rows and records are numbered through all shards."""

    def __init__(self, table: ShardTable, backend: Backend, pin: object = None) -> None:
        self.table, self.dtype, self._pin = table, table.schema.dtype, pin
        self.first_row, self.first_record = running_total(table.rows), running_total(table.records)
        self.num_rows, self.num_records = int(self.first_row[-1]), int(self.first_record[-1])
        self.find_rows, self.find_records = _ShardFinder(self.first_row), _ShardFinder(self.first_record)
        self._files = {name: open_files(backend, part.path, part.sizes) for name, part in table.parts.items()}
        for name, part in table.parts.items():
            if part.checksum_starts is not None:
                stored = Checksums(self._files["checksums"], part.checksum_starts)
                self._files[name] = checked(self._files[name], stored)
        self.is_remote = self._files["rows"].is_remote
        # Other tools' rows are mapped too, but are copied as they are read.
        self.reads_in_place = self._files["rows"].is_mapped and table.layout == "guideloom"
        self.rows = table.row_reader(table, self._files)
        # Every layout has record offsets, even one that has no file for them.
        tables = {"offsets", *(name for name, part in PARTS.items() if part.items and name in self._files)}
        self.offsets = {name: table.offsets(name, self._files) for name in tables}

    def close(self) -> None:
        self._pin = None
        for files in self._files.values():
            files.close()

    def record_offsets(self, shard: int, first: int, count: int) -> Plan[Ints]:
        """Read the `count + 1` row offsets, within their shard, of a run of its records."""
        offsets = self.offsets["offsets"]
        entries = yield from offsets.entries(np.array([shard]), np.array([first]), np.array([count + 1]))
        offsets.check_run(shard, entries)
        return entries

    def origins(self, records: Ints) -> Plan[list[dict[str, Any]]]:
        """Read where each record came from: an empty dict where that was not stored."""
        found = []
        for record, stored in zip(records.tolist(), (yield from self.stored_origins(records)), strict=True):
            try:
                found.append(msgspec.json.decode(stored or b"{}", type=dict[str, Any]))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                raise self.damaged_origins(int(self.find_records(np.array([record]))[0][0])) from None
        return found

    def stored_origins(self, records: Ints) -> Plan[list[bytes]]:
        """Read each record's origin as JSON, which has no bytes where there is none."""
        found = [b""] * len(records)
        if "origins" in self._files:
            files, (shards, numbers) = self._files["origins"], self.find_records(records)
            places = files.sizes[shards].nonzero()[0]
            starts, sizes = yield from self.offsets["origin_offsets"].bounds(shards[places], numbers[places])
            views = (yield from Ranges(files, shards[places], starts, sizes).read()).views()
            for place, view in zip(places.tolist(), views, strict=True):
                found[place] = view.tobytes()
        return found

    def shard_origins(self, shard: int) -> Plan[tuple[NDArray[np.uint8], Ints]]:
        """Read all of a shard's origins: their JSON end to end, and where each begins and the last one ends."""
        count, files = int(self.table.records[shard]), self._files.get("origins")
        if files is None or not files.sizes[shard]:
            return np.empty(0, np.uint8), np.zeros(count + 1, np.int64)
        offsets, one = self.offsets["origin_offsets"], np.array([shard])
        whole = Ranges(files, one, np.zeros_like(one), files.sizes[one]).read()
        data, edges = yield from both(whole, offsets.entries(one, np.zeros_like(one), count + 1))
        offsets.check_run(shard, edges)
        return data.joined(), edges

    def damaged_origins(self, shard: int) -> ShardCorruptError:
        return ShardCorruptError(f"{self._files['origins'].path(shard)} is damaged. {REPAIR}")

    def spans_in(self, extents: Extents) -> Plan[tuple[Segments, Ranges]]:
        """Find the spans that the extents run through, and where their payloads lie."""
        spans, payloads = self.offsets["spans"], self.offsets["payload_offsets"]
        first, count = yield from spans.bracket(extents)
        rows, edges = yield from together([table.entries(extents.shards, first, count) for table in (spans, payloads)])
        found = spans.segments(extents, first, count, rows)
        starts, sizes = payloads.checked_bounds(found.shards, edges[found.entries], edges[found.entries + 1])
        return found, Ranges(self._files["payloads"], found.shards, starts, sizes)
