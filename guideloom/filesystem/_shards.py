"""Open shards, and the plans that read rows, records and spans from them, a batch at a time."""

from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, running_total
from guideloom.errors import ShardCorruptError
from guideloom.filesystem._offsets import Overlaps, Pieces
from guideloom.filesystem._table import ShardTable
from guideloom.io._files import REPAIR, open_files
from guideloom.io._plan import Blocks, Plan, Ranges, together
from guideloom.storage_format._rows import copy_fields, only_field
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


class FileSystemDocument:
    """Shards as numbered records. Indices are global, and the caller has checked them."""

    def __init__(self, table: ShardTable, backend: Backend, pin: object = None) -> None:
        self.table, self.dtype, self._pin = table, table.schema.dtype, pin
        self.first_row, self.first_record = running_total(table.rows), running_total(table.records)
        self.num_rows, self.num_records = int(self.first_row[-1]), int(self.first_record[-1])
        self._find_rows, self._find_records = _ShardFinder(self.first_row), _ShardFinder(self.first_record)
        self._files = {name: open_files(backend, *part) for name, part in table.parts.items()}
        tables = ["offsets", *self._files.keys() & {"spans", "payload_offsets", "origin_offsets"}]
        self._offsets = {name: table.offsets(name, self._files) for name in tables}

    def close(self) -> None:
        self._pin = None
        for files in self._files.values():
            files.close()

    def locate(self, records: Ints) -> Plan[Pieces]:
        """Find whole records: one piece each."""
        shards, numbers = self._find_records(records)
        starts, lengths = yield from self._offsets["offsets"].bounds(shards, numbers)
        return Pieces(np.arange(len(records)), shards, starts, lengths)

    def fetch(self, pieces: Pieces) -> Plan[list[memoryview]]:
        """Read the bytes of each piece."""
        views: list[memoryview] = (yield [self._ranges(pieces)])[0]
        return views

    def fetch_arrays(self, pieces: Pieces, dtype: np.dtype[Any]) -> Plan[Any]:
        """Read each piece as a read-only array, of any dtype as large as a row. Slice the result to get a list."""
        (reply,) = yield [self._ranges(pieces)._replace(dtype=dtype)]
        return [np.frombuffer(view, dtype) for view in reply] if isinstance(reply, list) else reply

    def record_offsets(self, shard: int, first: int, count: int) -> Plan[Ints]:
        """Read the `count + 1` row offsets, within their shard, of a run of its records."""
        offsets = self._offsets["offsets"]
        entries = yield from offsets.entries(np.array([shard]), np.array([first]), np.array([count + 1]))
        offsets.checked_bounds(np.broadcast_to(shard, count), entries[:-1], entries[1:])
        return entries

    def origins(self, records: Ints) -> Plan[list[dict[str, Any]]]:
        """Read where each record came from: an empty dict where that was not stored."""
        found: list[dict[str, Any]] = [{} for _ in records]
        if "origins" in self._files:
            files, (shards, numbers) = self._files["origins"], self._find_records(records)
            places = files.sizes[shards].nonzero()[0]
            starts, sizes = yield from self._offsets["origin_offsets"].bounds(shards[places], numbers[places])
            (views,) = yield [Ranges(files, shards[places], starts, sizes)]
            for place, view in zip(places.tolist(), views, strict=True):
                try:
                    found[place] = msgspec.json.decode(view or b"{}", type=dict[str, Any])
                except (msgspec.DecodeError, UnicodeError, RecursionError):
                    raise ShardCorruptError(f"{files.path(int(shards[place]))} is damaged. {REPAIR}") from None
        return found

    def _byte_offsets(self, shards: Ints, rows: Ints) -> Ints:
        offsets, headers = rows * self.dtype.itemsize, self.table.header_sizes
        return offsets if headers is None else offsets + headers[shards]

    def _ranges(self, pieces: Pieces) -> Ranges:
        starts = self._byte_offsets(pieces.shards, pieces.starts)
        return Ranges(self._files["rows"], pieces.shards, starts, pieces.lengths * self.dtype.itemsize)


class FileSystemStream(FileSystemDocument):
    """The same shards as one run of rows too, which goes on at its first row after its last."""

    def split(self, starts: Ints, lengths: Ints | int) -> Pieces:
        """Cut reads at the edges of shards."""
        pieces = Pieces(np.arange(len(starts)), *self._find_rows(starts), lengths + 0 * starts)
        shards = pieces.shards
        crossing = (pieces.starts + lengths > self.table.rows[shards]).nonzero()[0]
        if not len(crossing):
            return pieces
        further = []
        for read in crossing.tolist():
            shard = int(shards[read])
            room = int(self.table.rows[shard] - pieces.starts[read])
            left, pieces.lengths[read] = int(pieces.lengths[read]) - room, room
            while left:
                shard = (shard + 1) % len(self.table.rows)
                if taken := min(left, int(self.table.rows[shard])):
                    further.append((read, shard, 0, taken))
                    left -= taken
        columns = np.array(further, np.int64).T
        return Pieces(*np.insert(np.array(pieces), columns[0] + 1, columns, axis=1))

    def windows(self, pieces: Pieces, length: int) -> Plan[NDArray[Any]]:
        """Read runs of equal length into one new array, with a row for each."""
        block = yield from self._blocks(pieces, length)
        return np.ndarray((len(block), length), self.dtype, block)

    def pending_windows(self, pieces: Pieces, length: int) -> Plan[Any]:
        """Read the same as a dict of fields, if rows have fields. Each may put off its copy until it is sliced."""
        name = only_field(self.dtype)
        if self.dtype.names and name is None:
            return copy_fields((yield from self.windows(pieces, length)))
        dtype = self.dtype if name is None else self.dtype[name]
        block = yield from self._blocks(pieces, length, dtype)
        values = block.view(dtype) if isinstance(block, np.ndarray) else block
        return values if name is None else {name: values}

    def _blocks(self, pieces: Pieces, length: int, dtype: np.dtype[Any] | None = None) -> Plan[Any]:
        count, size = int(pieces.reads[-1]) + 1 if len(pieces.reads) else 0, length * self.dtype.itemsize
        files, shards, starts = self._files["rows"], pieces.shards, self._byte_offsets(pieces.shards, pieces.starts)
        if count == len(shards):
            return (yield [Blocks(files, shards, starts, size, dtype)])[0]
        cut = pieces.lengths < length
        if cut.all():
            return np.ndarray((count, size), np.uint8, bytearray().join((yield from self.fetch(pieces))))
        # The few that cross a shard's edge are patched in, over copies of one that does not.
        chosen = np.full(count, cut.argmin())
        chosen[pieces.reads[~cut]] = (~cut).nonzero()[0]
        rest = Pieces(*(column[cut] for column in pieces))
        block, views = yield [Blocks(files, shards[chosen], starts[chosen], size, dtype), self._ranges(rest)]
        block[sorted(set(rest.reads.tolist()))] = np.frombuffer(b"".join(views), np.uint8).reshape(-1, size)
        return block

    def records_in(self, pieces: Pieces) -> Plan[Overlaps]:
        """Find the records that the pieces run through."""
        offsets = self._offsets["offsets"]
        first, count = yield from offsets.bracket(pieces)
        return offsets.overlaps(pieces, first, count, (yield from offsets.entries(pieces.shards, first, count)))

    def spans_in(self, pieces: Pieces) -> Plan[tuple[Overlaps, Ranges]]:
        """Find the spans that the pieces run through, and where their payloads lie."""
        spans, payloads = self._offsets["spans"], self._offsets["payload_offsets"]
        first, count = yield from spans.bracket(pieces)
        rows, edges = yield from together(*(table.entries(pieces.shards, first, count) for table in (spans, payloads)))
        found = spans.overlaps(pieces, first, count, rows)
        starts, sizes = payloads.checked_bounds(found.shards, edges[found.entries], edges[found.entries + 1])
        return found, Ranges(self._files["payloads"], found.shards, starts, sizes)
