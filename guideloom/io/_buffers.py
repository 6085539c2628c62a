"""The reply to a request: the bytes of each range, wherever they lie in memory.

Nothing is copied until it is asked for, so a batch can be copied from a mapped file just before it is widened, while it
is in the processor's cache. Raw addresses go no further than `Blocks`, which keeps the memory behind them alive.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from guideloom._util import Ints
from guideloom.io._memory import Copier, address_of, copier


class Buffers:
    """One read-only buffer for each range."""

    def __init__(self, views: list[memoryview]) -> None:
        self._views = views

    def views(self, start: int = 0, stop: int | None = None) -> list[memoryview]:
        return self._views[start:stop]

    def arrays(self, dtype: np.dtype[Any], start: int, stop: int) -> list[NDArray[Any]]:
        """Return some of the buffers as read-only arrays."""
        return [np.frombuffer(view, dtype) for view in self.views(start, stop)]

    def joined(self, dtype: Any = np.uint8) -> NDArray[Any]:
        """Return all the buffers, end to end, as one writable array."""
        return np.frombuffer(bytearray().join(self.views()), dtype)

    def blocks(self, size: int) -> "Blocks":
        """Return the buffers, all of which have this size, in the form that can be stacked."""
        return Blocks.of(self.joined().reshape(len(self.views()), size))


class Blocks(Buffers):
    """Buffers of one size, known by their addresses, so that any number of them are copied in one call.

    The caller has checked that each lies within memory that `owner` keeps alive. `cached` says that no page of it is
    expected to come from the disk.
    """

    def __init__(self, addresses: Ints, size: int, owner: object, *, cached: bool = False) -> None:
        self._addresses, self.size, self._owner, self._cached = addresses, size, owner, cached

    @staticmethod
    def of(array: NDArray[Any]) -> "Blocks":
        """Take over the rows of a contiguous 2-D array."""
        return _ArrayBlocks(array.view(np.uint8))

    @classmethod
    def interleave(cls, parts: Sequence[Self], order: Ints) -> Self:
        """Join blocks of one size without copying them. Block i of the result is number `order[i]` of them all."""
        addresses = np.concatenate([part._addresses for part in parts])[order]
        return cls(addresses, parts[0].size, parts, cached=all(part._cached for part in parts))

    def __len__(self) -> int:
        return len(self._addresses)

    def stacked(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """Return some blocks as the rows of a writable array."""
        return self._copy(self._addresses[start:stop])

    def replaced(self, numbers: Ints, others: "Blocks") -> "Blocks":
        """Return these blocks with others in the place of some. Only the result may be used afterwards."""
        addresses = self._addresses.copy()
        addresses[numbers] = others._addresses
        return Blocks(addresses, self.size, (self, others), cached=self._cached)

    def views(self, start: int = 0, stop: int | None = None) -> list[memoryview]:
        return [row.data.toreadonly() for row in self.stacked(start, stop)]

    def joined(self, dtype: Any = np.uint8) -> NDArray[Any]:
        return np.frombuffer(self.stacked(), dtype)

    def blocks(self, size: int) -> "Blocks":
        return self

    @cached_property
    def _copy(self) -> Copier:
        return copier(int(self._addresses.max(initial=0)), self.size, prefetch=self._cached and len(self) > 1)


class _ArrayBlocks(Blocks):
    """Blocks that are the rows of an array already, and so need no copy."""

    def __init__(self, array: NDArray[np.uint8]) -> None:
        count, size = array.shape
        super().__init__(address_of(array) + size * np.arange(count), size, array, cached=True)
        self._array = array

    def stacked(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        return self._array[start:stop]

    def replaced(self, numbers: Ints, others: Blocks) -> Blocks:
        self._array[numbers] = others.stacked()
        return self
