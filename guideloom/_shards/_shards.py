"""Open shards: their rows, and the plans that read their offsets, origins and spans."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from guideloom._shards._offsets import Segments
from guideloom._shards._rows import Extents
from guideloom._shards._table import ShardTable
from guideloom._util import Ints, running_total
from guideloom.errors import ShardCorruptError
from guideloom.io import REPAIR, Plan, Ranges, open_files, together
from guideloom.types import Backend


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
        self._files = {name: open_files(backend, *part) for name, part in table.parts.items()}
        self.is_remote = self._files["rows"].is_remote
        self.rows = table.row_reader(table, self._files)
        tables = ["offsets", *self._files.keys() & {"spans", "payload_offsets", "origin_offsets"}]
        self.offsets = {name: table.offsets(name, self._files) for name in tables}

    def close(self) -> None:
        self._pin = None
        for files in self._files.values():
            files.close()

    def record_offsets(self, shard: int, first: int, count: int) -> Plan[Ints]:
        """Read the `count + 1` row offsets, within their shard, of a run of its records."""
        offsets = self.offsets["offsets"]
        entries = yield from offsets.entries(np.array([shard]), np.array([first]), np.array([count + 1]))
        offsets.checked_bounds(np.broadcast_to(shard, count), entries[:-1], entries[1:])
        return entries

    def origins(self, records: Ints) -> Plan[list[dict[str, Any]]]:
        """Read where each record came from: an empty dict where that was not stored."""
        found: list[dict[str, Any]] = [{} for _ in records]
        if "origins" in self._files:
            files, (shards, numbers) = self._files["origins"], self.find_records(records)
            places = files.sizes[shards].nonzero()[0]
            starts, sizes = yield from self.offsets["origin_offsets"].bounds(shards[places], numbers[places])
            views = (yield from Ranges(files, shards[places], starts, sizes).read()).views()
            for place, view in zip(places.tolist(), views, strict=True):
                try:
                    found[place] = msgspec.json.decode(view or b"{}", type=dict[str, Any])
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    raise ShardCorruptError(f"{files.path(int(shards[place]))} is damaged. {REPAIR}") from None
        return found

    def spans_in(self, extents: Extents) -> Plan[tuple[Segments, Ranges]]:
        """Find the spans that the extents run through, and where their payloads lie."""
        spans, payloads = self.offsets["spans"], self.offsets["payload_offsets"]
        first, count = yield from spans.bracket(extents)
        rows, edges = yield from together([table.entries(extents.shards, first, count) for table in (spans, payloads)])
        found = spans.segments(extents, first, count, rows)
        starts, sizes = payloads.checked_bounds(found.shards, edges[found.entries], edges[found.entries + 1])
        return found, Ranges(self._files["payloads"], found.shards, starts, sizes)
