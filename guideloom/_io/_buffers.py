"""The reply to a request: the bytes of each range, wherever they lie in memory.

Nothing is copied or checked until it is asked for. So the rows of a batch go from a mapped file into its arrays in one
pass, just before they are used.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, pick_groups, running_total
from guideloom._core.kernels import Memory, Pieces, check, gather, objects

Buffer: TypeAlias = bytes | bytearray | memoryview | NDArray[Any]


class Buffers:
    """Read-only buffers. Buffer i is the pieces from `edges[i]` to `edges[i + 1]`: by default, just piece i."""

    def __init__(self, pieces: Pieces, edges: Ints | None = None) -> None:
        self.pieces = pieces
        self.edges = np.arange(len(pieces.starts) + 1) if edges is None else edges

    @staticmethod
    def of(views: Sequence[memoryview]) -> Buffers:
        """Make one buffer of each view."""
        return Buffers(Pieces.of(views))

    @staticmethod
    def interleave(parts: Sequence[Buffers], order: Ints) -> Buffers:
        """Combine several `Buffers` without copying. Result i is buffer `order[i]` of their concatenation."""
        pieces = Pieces(*map(np.concatenate, zip(*(part.pieces for part in parts), strict=True)))
        picked, edges = pick_groups([part.edges for part in parts], order)
        return Buffers(pieces.at(picked), edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def pieces_of(self, start: int, stop: int | None) -> Pieces:
        """Return the pieces of a slice of the buffers. Their bytes are unchecked, so give them only to the kernels."""
        return self.pieces.at(slice(self.edges[start], self.edges[-1 if stop is None else stop]))

    def parts(self, numbers: Ints, offsets: Ints, sizes: Ints | int) -> Buffers:
        """Cut one range out of each of the pieces `numbers`, and return those ranges as buffers."""
        starts = self.pieces.starts[numbers] + offsets
        return Buffers(Pieces(self.pieces.memories[numbers], starts, np.full_like(starts, sizes)))

    def grouped(self, edges: Ints) -> Buffers:
        """Join neighbouring buffers without copying: result i is the buffers from `edges[i]` to `edges[i + 1]`."""
        return Buffers(self.pieces, self.edges[edges])

    def stable(self) -> Buffers:
        """Return buffers that are safe to use later. They are copied now if their file could change meanwhile."""
        return self

    def views(self, start: int = 0, stop: int | None = None) -> list[memoryview]:
        """Return a slice of the buffers as checked views.

        A part of a larger reply is copied, so that a small record that the user keeps does not keep the reply alive.
        """
        pieces = self.pieces_of(start, stop)
        edges = self.edges[start : None if stop is None else stop + 1]
        check(pieces)
        views = pieces.views()
        if len(views) > len(edges) - 1:
            return [memoryview(b"".join(views[first:last])) for first, last in pairwise((edges - edges[0]).tolist())]
        owned = zip(views, pieces.memories.tolist(), strict=True)
        return [view if len(view) == len(memory.data) else memoryview(view.tobytes()) for view, memory in owned]

    def arrays(self, dtype: np.dtype[Any], start: int, stop: int) -> list[NDArray[Any]]:
        """Return a slice of the buffers as read-only arrays."""
        return [np.frombuffer(view, dtype) for view in self.views(start, stop)]

    def joined(self, dtype: Any = np.uint8, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """Return a slice of the buffers, end to end, as one writable array."""
        return np.frombuffer(gather(self.pieces_of(start, stop)), dtype)


class JoinedBuffers(Buffers):
    """Buffers that lie end to end in an array of their own, and so need no copy to be joined."""

    def __init__(self, array: NDArray[np.uint8], sizes: Ints) -> None:
        self._array = array
        self._offsets = running_total(sizes)
        memories = objects([Memory(array.data.toreadonly())]).repeat(len(sizes))
        super().__init__(Pieces(memories, self._offsets[:-1], sizes))

    def joined(self, dtype: Any = np.uint8, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        return np.frombuffer(self._array[self._offsets[start] : self._offsets[-1 if stop is None else stop]], dtype)
