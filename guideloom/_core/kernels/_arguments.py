"""The types of the kernels' arguments. The C code reads these tuples by position, so keep their fields in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core._indices import Ints

BLOCK = 1024  # The bytes that one checksum covers.
IGNORED = -100  # The label that torch's cross entropy, and so every trainer, leaves out of the loss.

Objects: TypeAlias = NDArray[np.object_]


def objects(values: Iterable[Any]) -> Objects:
    """Make a one-dimensional array of objects. `np.array` would unpack values that are tuples."""
    return np.fromiter(values, object)


class Memory(NamedTuple):
    """Read-only bytes. If they come with the CRC32C of each block, the kernels check every block that they use.

    `mismatch` makes the error for a damaged block, given the block's offset.
    """

    data: memoryview
    checksums: memoryview | None = None
    mismatch: Callable[[int], Exception] = ValueError


class Pieces(NamedTuple):
    """Byte ranges. Piece i is `sizes[i]` bytes of the `Memory` `memories[i]`, from `starts[i]` on."""

    memories: Objects
    starts: Ints
    sizes: Ints

    @staticmethod
    def of(views: Sequence[memoryview]) -> Pieces:
        """Make a piece of each whole buffer."""
        sizes = np.fromiter(map(len, views), np.int64, len(views))
        return Pieces(objects(map(Memory, views)), np.zeros_like(sizes), sizes)

    def at(self, index: Any) -> Pieces:
        """Select pieces by anything that indexes an array."""
        return Pieces(self.memories[index], self.starts[index], self.sizes[index])

    def views(self) -> list[memoryview]:
        """Return each piece's bytes, with no copy and no check."""
        places = zip(self.memories.tolist(), self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return [memory[0][start:end] for memory, start, end in places]


class FieldPosition(NamedTuple):
    """Where a number lies in each row. `stride` is the size of a row, and `kind` is NumPy's letter for the type."""

    stride: int
    offset: int
    size: int
    kind: str


class RowLayout(NamedTuple):
    """Where stored rows hold their token and their loss mask, and the id that pads a sample whose rows end early."""

    tokens: FieldPosition
    loss_mask: FieldPosition | None
    pad_id: int


@cache  # Samples that share one object are quicker to make.
def layout_of(dtype: np.dtype[Any], tokens: str | None, pad_id: int, mask: str = "loss_mask") -> RowLayout:
    """Describe rows whose token is the field `tokens`. If that is None, each row is just a token."""
    fields: Any = dtype.fields or {}

    def field(name: str | None) -> FieldPosition:
        field_type, offset = (dtype, 0) if name is None else fields[name][:2]
        return FieldPosition(dtype.itemsize, offset, field_type.itemsize, field_type.kind)

    return RowLayout(field(tokens), field(mask) if mask in fields else None, pad_id)


class TokenRows(NamedTuple):
    """The stored rows of some next-token samples. Sample i is the next `counts[i]` pieces, end to end, then padding.

    `layouts` has each sample's `RowLayout`. `segments` has the lengths of the parts of documents that fill the samples,
    padding included, and no length is 0. Without `segments`, documents are not told apart.
    """

    pieces: Pieces
    counts: Ints
    layouts: Objects
    segments: Ints | None
