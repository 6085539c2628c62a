"""`Shards`: the open files of the dataset that a `ShardTable` describes."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, keep_freed_memory, running_total
from guideloom._io import REPAIR, Backend, Checksums, Plan, Ranges, both, checked, open_files, together
from guideloom.errors import ShardCorruptError
from guideloom.storage.shards._shard_files import PARTS
from guideloom.storage.shards.read._offsets import Segments
from guideloom.storage.shards.read._rows import Extents
from guideloom.storage.shards.read._table import ShardTable


class _ShardFinder:
    """Finds the shard that holds each row, or each record, given the number of each shard's first one.

    A binary search for many shuffled indices is slow, so they are first looked up in a table of guesses.
    """

    def __init__(self, firsts: Ints) -> None:
        self._firsts, self._ends = firsts, firsts[1:]
        total = int(firsts[-1])
        self._shift = (total // min(64 * len(firsts), 2**17)).bit_length()

    @cached_property
    def _guesses(self) -> Ints:
        return self._ends.searchsorted(np.arange(0, self._firsts[-1], 2**self._shift), "right")

    def __call__(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the shard of each index, and the index within that shard."""
        if len(indices) < 256:
            shards = self._ends.searchsorted(indices, "right")
        else:
            shards = self._guesses[indices >> self._shift]
            wrong = (indices >= self._ends[shards]).nonzero()[0]
            shards[wrong] = self._ends.searchsorted(indices[wrong], "right")
        return shards, indices - self._firsts[shards]


class Shards:
    """A dataset's files, open for reading. Rows and records are numbered through all shards.

    `pin` is from `Directory.pin`. It is held until `close`, so that no writer deletes the files meanwhile.
    """

    def __init__(self, table: ShardTable, backend: Backend, pin: object = None) -> None:
        keep_freed_memory()
        self.table = table
        self.dtype = table.schema.dtype
        self._pin = pin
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
        # Every layout has record offsets, even a layout that has no file for them.
        tables = {"offsets", *(name for name, part in PARTS.items() if part.items and name in self._files)}
        self.offsets = {name: table.offsets(name, self._files) for name in tables}

    def unpin(self) -> None:
        """Let replaced files be deleted while this stays open. A later read may then find its file missing."""
        self._pin = None

    def close(self) -> None:
        self.unpin()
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
        all_stored = yield from self.stored_origins(records)
        for record, stored in zip(records.tolist(), all_stored, strict=True):
            try:
                found.append(msgspec.json.decode(stored or b"{}", type=dict[str, Any]))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                shards, _ = self.find_records(np.array([record]))
                raise self.damaged_origins(int(shards[0])) from None
        return found

    def stored_origins(self, records: Ints) -> Plan[list[bytes]]:
        """Read each record's origin as the stored JSON: empty bytes where there is none."""
        found = [b""] * len(records)
        if "origins" in self._files:
            files = self._files["origins"]
            shards, numbers = self.find_records(records)
            places = files.sizes[shards].nonzero()[0]
            starts, sizes = yield from self.offsets["origin_offsets"].bounds(shards[places], numbers[places])
            views = (yield from Ranges(files, shards[places], starts, sizes).read()).views()
            for place, view in zip(places.tolist(), views, strict=True):
                found[place] = view.tobytes()
        return found

    def shard_origins(self, shard: int) -> Plan[tuple[NDArray[np.uint8], Ints]]:
        """Read all of a shard's origins: their JSON end to end, and where each begins and the last one ends."""
        count = int(self.table.records[shard])
        files = self._files.get("origins")
        if files is None or not files.sizes[shard]:
            return np.empty(0, np.uint8), np.zeros(count + 1, np.int64)
        offsets = self.offsets["origin_offsets"]
        shards = np.array([shard])
        whole_file = Ranges(files, shards, np.zeros_like(shards), files.sizes[shards]).read()
        data, edges = yield from both(whole_file, offsets.entries(shards, np.zeros_like(shards), count + 1))
        offsets.check_run(shard, edges)
        return data.joined(), edges

    def damaged_origins(self, shard: int) -> ShardCorruptError:
        """Return the error for a shard whose origins are not valid JSON."""
        return ShardCorruptError(f"{self._files['origins'].path(shard)} is damaged. {REPAIR}")

    def spans_in(self, extents: Extents) -> Plan[tuple[Segments, Ranges]]:
        """Find the spans that the extents run through, and where their payloads lie."""
        spans, payloads = self.offsets["spans"], self.offsets["payload_offsets"]
        first, count = yield from spans.bracket(extents)
        rows, edges = yield from together([table.entries(extents.shards, first, count) for table in (spans, payloads)])
        found = spans.segments(extents, first, count, rows)
        starts, sizes = payloads.checked_bounds(found.shards, edges[found.entries], edges[found.entries + 1])
        return found, Ranges(self._files["payloads"], found.shards, starts, sizes)
