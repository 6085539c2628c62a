"""What the kernels take. The C code reads these tuples by position."""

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
    """Make an array of objects, without looking into those that are tuples."""
    return np.fromiter(values, object)


class Memory(NamedTuple):
    """Read-only bytes. If they come with the CRC32C of each block, every use of them is checked.

    `mismatch` makes the error for the block at an offset.
    """

    data: memoryview
    checksums: memoryview | None = None
    mismatch: Callable[[int], Exception] = ValueError


class Pieces(NamedTuple):
    """Byte ranges, each of a `Memory`."""

    memories: Objects
    starts: Ints
    sizes: Ints

    @staticmethod
    def of(views: Sequence[memoryview]) -> Pieces:
        """Make a piece of each whole buffer."""
        sizes = np.fromiter(map(len, views), np.int64, len(views))
        return Pieces(objects(map(Memory, views)), np.zeros_like(sizes), sizes)

    def at(self, index: Any) -> Pieces:
        """Pick some, by anything that indexes an array."""
        return Pieces(self.memories[index], self.starts[index], self.sizes[index])

    def views(self) -> list[memoryview]:
        """Return their bytes, with no copy and no check."""
        places = zip(self.memories.tolist(), self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return [memory[0][start:end] for memory, start, end in places]


class Field(NamedTuple):
    """A number in each row. `stride` is the size of a row, and `kind` is NumPy's letter."""

    stride: int
    offset: int
    size: int
    kind: str


class Layout(NamedTuple):
    """How stored rows hold their tokens, and the input that fills a sample whose rows end early."""

    tokens: Field
    loss_mask: Field | None
    pad_id: int


@cache  # Samples that share one object are quicker to make.
def layout_of(dtype: np.dtype[Any], tokens: str | None, pad_id: int, mask: str = "loss_mask") -> Layout:
    """Describe rows whose tokens are the named field, or else the rows themselves."""
    fields: Any = dtype.fields or {}

    def field(name: str | None) -> Field:
        own, offset = (dtype, 0) if name is None else fields[name][:2]
        return Field(dtype.itemsize, offset, own.itemsize, own.kind)

    return Layout(field(tokens), field(mask) if mask in fields else None, pad_id)


class TokenRows(NamedTuple):
    """What some next-token samples are made of. Each is the next `counts` pieces, end to end, and then padding.

    `segments` are the lengths of the parts of documents that fill the samples, padding included. None is empty.
    """

    pieces: Pieces
    counts: Ints
    layouts: Objects
    segments: Ints | None
