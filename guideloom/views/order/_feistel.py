"""A keyed permutation in bounded memory. Stored checkpoints depend on every bit of this.

An index is a cell of a grid that just covers the length. Each round shifts one coordinate by a hash of the other,
which can be undone whatever the hash. A result beyond the length is sent through again until it falls inside (cycle
walking), which keeps the map a bijection. One side of the grid is even, since shifts along odd sides alone would
reach only the even permutations. A small grid takes little from each hash, so it gets more rounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from guideloom._core import Ints, checked_indices, whole_number
from guideloom.views.order._keys import derive_key

MAX_LENGTH = 2**62
_MASK = 2**64 - 1
_SMALL = 4096  # Up to this length, a permutation gets more rounds.
_FEW = 12  # Up to this many values, Python's integers beat NumPy's call overhead.
_MANY = 1024  # From this many values on, a round's shifts are looked up in tables.
_WIDEST_TABLE = 2**16  # A wider grid gets no tables, so they take 2 MiB at most.


def mix_bits(value: Any, key: Any) -> Any:
    """Mix with SplitMix64's multipliers, into 63 bits. Works alike on ints and uint64 arrays."""
    value = ((value ^ key) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 32)) * 0x94D049BB133111EB) & _MASK
    return (value ^ (value >> 29)) >> 1


def _modulo(value: Any, modulus: Any) -> Any:
    return value - value // modulus * modulus  # NumPy vectorises // but not %.


def _rounds(value: Any, width: Any, height: Any, keys: Iterable[tuple[Any, Any]]) -> Any:
    """Permute the cells of a grid. Like `mix_bits`, this works on ints and on arrays."""
    row, column = value // width, _modulo(value, width)
    for row_key, column_key in keys:
        row = _modulo(row + mix_bits(column, row_key), height)
        column = _modulo(column + mix_bits(row, column_key), width)
    return row * width + column


def _rounds_back(value: Any, width: Any, height: Any, keys: Iterable[tuple[Any, Any]]) -> Any:
    row, column = value // width, _modulo(value, width)
    for row_key, column_key in reversed(list(keys)):
        column = _modulo(column + width - _modulo(mix_bits(row, column_key), width), width)
        row = _modulo(row + height - _modulo(mix_bits(column, row_key), height), height)
    return row * width + column


def shuffle_each(indices: Ints, lengths: Ints, keys: NDArray[np.uint64], *, undo: bool = False) -> Ints:
    """Send each index through the permutation that belongs to its own length and key, or back through it.

    These are not the permutations of `FeistelShuffler`, whose keys are too slow to derive for every element.
    """
    values = indices.astype(np.uint64)
    step = _rounds_back if undo else _rounds
    widths = 2 * (np.sqrt(lengths).astype(np.int64) // 2 + 1)
    grids = np.stack([lengths, widths, np.maximum(2, -(-lengths // widths))]).view(np.uint64)
    for rounds, chosen in ((8, lengths > _SMALL), (32, (lengths > 1) & (lengths <= _SMALL))):
        salts = [derive_key("feistel round", number) for number in range(rounds)]
        pairs = list(zip(salts[::2], salts[1::2], strict=True))
        walking = chosen.nonzero()[0]
        while walking.size > _FEW:
            length, width, height = grids[:, walking]
            key = keys[walking]
            moved = step(values[walking], width, height, ((key ^ a, key ^ b) for a, b in pairs))
            values[walking] = moved
            walking = walking[moved >= length]
        for place in walking.tolist():
            length, width, height = grids[:, place].tolist()
            seed = int(keys[place])
            own = [(seed ^ a, seed ^ b) for a, b in pairs]
            value = step(int(values[place]), width, height, own)
            while value >= length:
                value = step(value, width, height, own)
            values[place] = value
    return values.view(np.int64)


class FeistelShuffler:
    """A random permutation of `range(length)`, for any length up to 2**62, in constant memory.

    Its key is drawn from `rng`. Use `from_seed` for an order that is the same under every NumPy release.
    """

    def __init__(self, length: int, rng: np.random.Generator) -> None:
        self._set_up(length, int.from_bytes(rng.bytes(16), "little"))

    @classmethod
    def from_seed(cls, length: int, seed: int) -> FeistelShuffler:
        """Make the permutation that belongs to an integer seed."""
        shuffler = cls.__new__(cls)
        shuffler._set_up(length, whole_number("seed", seed, -(2**63)))
        return shuffler

    def _set_up(self, length: int, seed: int) -> None:
        self.length = whole_number("length", length, 0, MAX_LENGTH)
        self._width = 2 * (math.isqrt(self.length) // 2 + 1)
        self._height = max(2, -(-self.length // self._width))
        keys = [derive_key("feistel", seed, self.length, n) for n in range(8 if self.length > _SMALL else 32)]
        self._keys = list(zip(keys[::2], keys[1::2], strict=True))

    @overload
    def shuffle(self, index: int | np.integer[Any]) -> int: ...
    @overload
    def shuffle(self, index: ArrayLike) -> Ints: ...
    def shuffle(self, index: Any) -> Any:
        """Return where an index goes, or an int64 array for an array of indices."""
        return self._cycle_walk(self._forward, index)

    @overload
    def unshuffle(self, index: int | np.integer[Any]) -> int: ...
    @overload
    def unshuffle(self, index: ArrayLike) -> Ints: ...
    def unshuffle(self, index: Any) -> Any:
        """Undo `shuffle`."""
        return self._cycle_walk(self._backward, index)

    def _forward(self, value: Any) -> Any:
        width, height = self._width, self._height
        if isinstance(value, int) or len(value) < _MANY or width > _WIDEST_TABLE:
            return _rounds(value, width, height, self._keys)
        row, column = (value // width).astype(np.uint32), _modulo(value, width).astype(np.uint32)
        for row_shifts, column_shifts in self._shifts:
            row += row_shifts.take(column)
            np.minimum(row, row - height, out=row)  # Where the row is within the grid, the difference wraps around.
            column += column_shifts.take(row)
            np.minimum(column, column - width, out=column)
        return row.astype(np.uint64) * width + column

    @cached_property
    def _shifts(self) -> list[tuple[NDArray[np.uint32], NDArray[np.uint32]]]:
        """For each pair of rounds, the shift of the row by column, and the shift of the column by row."""

        def table(size: int, key: int, modulus: int) -> NDArray[np.uint32]:
            return np.asarray(_modulo(mix_bits(np.arange(size, dtype=np.uint64), key), modulus), np.uint32)

        return [(table(self._width, a, self._height), table(self._height, b, self._width)) for a, b in self._keys]

    def _backward(self, value: Any) -> Any:
        return _rounds_back(value, self._width, self._height, self._keys)

    def _cycle_walk(self, step: Callable[[Any], Any], index: Any) -> Any:
        """Repeat a step on each index until it falls within the length."""
        indices = checked_indices(index, self.length)
        values = indices.astype(np.uint64).ravel()
        walking = np.arange(values.size)
        while walking.size > _FEW:
            values[walking] = moved = step(values[walking])
            walking = walking[moved >= self.length]
        for place in walking.tolist():
            value = step(int(values[place]))
            while value >= self.length:
                value = step(value)
            values[place] = value
        return values.view(np.int64).reshape(indices.shape) if indices.ndim else int(values[0])
