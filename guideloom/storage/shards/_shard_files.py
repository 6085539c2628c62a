"""The files that a shard can have, called its parts, and the two tables that are computed from its data."""

from typing import Any, Literal, NamedTuple

import numpy as np

from guideloom._core import Ints
from guideloom._core.kernels import BLOCK, block_checksums

INDEX_STRIDE = 2048  # Rows for each entry of the row index, which ends a file of offsets.


class ShardPart(NamedTuple):
    """One kind of file that a shard can have. The last three fields describe files of offsets."""

    group: Literal["core", "metadata", "origins", "checksums"]  # A shard has all the parts of a group, or none.
    items: Literal["records", "spans", ""] = ""  # What the offsets delimit. `ShardEntry` has a count of this name.
    points_into: str = ""  # The part that holds the items. Offsets into "rows" count rows, and all others bytes.
    indexed: bool = False  # Whether a row index follows the offsets.


# Checking, staging, opening and verifying a shard all follow this table. Fingerprints depend on its order.
PARTS = {
    "rows": ShardPart("core"),
    "offsets": ShardPart("core", "records", "rows", indexed=True),
    "spans": ShardPart("metadata", "spans", "rows", indexed=True),
    "payloads": ShardPart("metadata"),
    "payload_offsets": ShardPart("metadata", "spans", "payloads"),
    "origins": ShardPart("origins"),
    "origin_offsets": ShardPart("origins", "records", "origins"),
    "checksums": ShardPart("checksums"),  # Of each block of the parts above, in this order. Version 1 has none.
}


def parts_in(*groups: str) -> tuple[str, ...]:
    """Name the parts that belong to these groups, in the order of `PARTS`."""
    return tuple(name for name, part in PARTS.items() if part.group in groups)


class BlockChecksums:
    """Computes the CRC32C of each block of a file, from the file's bytes in pieces of any size."""

    def __init__(self) -> None:
        self._finished = bytearray()  # The checksums of the blocks that are complete.
        self._open_block = b""  # The bytes after the last complete block.

    def add(self, data: Any) -> None:
        view = memoryview(data)
        missing = -len(self._open_block) % BLOCK
        self._open_block += view[:missing]
        if view := view[missing:]:
            end = len(view) - len(view) % BLOCK
            self._finished += block_checksums(self._open_block) + block_checksums(view[:end])
            self._open_block = bytes(view[end:])

    def stored(self) -> bytes:
        """Return the checksums as the part "checksums" holds them."""
        return bytes(self._finished) + block_checksums(self._open_block)


class RowIndex:
    """Computes which item holds every `INDEX_STRIDE`th row, from the items' offsets in pieces of any size."""

    def __init__(self) -> None:
        self.count = 0  # Items so far.
        self.total = 0  # Their rows.
        self.longest = 0  # The rows of the longest item.
        self._entries: list[Ints] = []

    def add(self, ends: Ints) -> None:
        """Take the rows at which the next items end."""
        if len(ends):
            indexed_rows = np.arange(self.total + -self.total % INDEX_STRIDE, ends[-1], INDEX_STRIDE)
            self._entries.append(self.count + np.searchsorted(ends, indexed_rows, "right"))
            self.longest = max(self.longest, int(np.diff(ends, prepend=self.total).max()))
            self.count += len(ends)
            self.total = int(ends[-1])

    def entries(self) -> Ints:
        """Return the index as it is stored."""
        return np.concatenate([*self._entries, [self.count]]).astype("<i8")
