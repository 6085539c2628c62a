"""Which sample stands at each position of an epoch, and which positions a rank takes at each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key

Permutation: TypeAlias = Callable[[Ints], Ints]

_CHUNK = 8192  # Positions planned at once: enough to hide NumPy's call overhead, few enough to stay in cache.


class Order(ABC):
    """A rule for the order of an epoch. Its `repr` is saved in checkpoints, so it must hold every setting."""

    @abstractmethod
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        """Return the map from positions to sample indices."""


class InOrder(Order):
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        return lambda positions: positions

    def __repr__(self) -> str:
        return "sequential"


class FullShuffle(Order):
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        return FeistelShuffler.from_seed(length, derive_key("epoch", seed, epoch)).shuffle

    def __repr__(self) -> str:
        return "full shuffle"


class Steps(NamedTuple):
    """One rank's share of an epoch of `length` samples, from global position `offset` on."""

    length: int
    offset: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    @property
    def total(self) -> int:
        """The number of steps, which is the same on every rank."""
        whole, rest = divmod(max(0, self.length - self.offset), self.batch_size * self.world_size)
        return whole + (rest > 0 and not self.drop_last)

    @property
    def is_spent(self) -> bool:
        """Whether the offset lies within the epoch, but leaves no step of it."""
        return self.offset <= self.length and not self.total

    def offset_after(self, steps: int) -> int:
        return self.offset + steps * self.batch_size * self.world_size

    def positions(self, first: int, last: int) -> Ints:
        """Return this rank's positions in steps [first, last). Only the epoch's last step can be short."""
        start, stop = self.offset_after(first) + self.rank, min(self.offset_after(last), self.length)
        return start + self.world_size * np.arange(len(range(start, stop, self.world_size)), dtype=np.int64)

    def groups(self, permutation: Permutation, most: int, *, grow: bool = True) -> Iterator[tuple[Ints, range]]:
        """Yield the indices of several steps at a time, with this rank's first position in each of those steps.

        Groups that `grow` start at one step, so that the first batch comes at once. They gain a share of `most` each:
        the next one's reads go to the disk while this one is in use, so doubling would hold up a young pass, while
        many small groups are costly for a view that asks for large ones.
        """
        step, size = 0, 1 if grow else most
        starts = range(
            self.offset + self.rank, self.offset_after(self.total) + self.rank, self.batch_size * self.world_size
        )
        first = last = 0  # The steps whose indices are at hand. Those of several groups cost little more than one's.
        while step < self.total:
            stop = min(step + size, self.total)
            if stop > last:
                groups = max(1, min(step, _CHUNK // (size * self.batch_size)))
                first, last = step, min(step + groups * size, self.total)
                indices = permutation(self.positions(first, last))
            yield indices[(step - first) * self.batch_size : (stop - first) * self.batch_size], starts[step:stop]
            step, size = stop, min(size + 1 + most // 16, most)
