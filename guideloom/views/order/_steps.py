"""Which positions of an epoch each rank takes at each step.

Rank r takes the positions r, r + world_size, and so on, `batch_size` of them in a step. Only the epoch's last step can
be short. All arithmetic between positions and steps is here.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints

Permutation: TypeAlias = Callable[[Ints], Ints]  # From positions in an epoch to sample indices.

_CHUNK = 8192  # Positions permuted at once: enough to hide NumPy's call overhead, few enough to stay in cache.


class EpochSteps(NamedTuple):
    """One rank's steps through an epoch of `length` samples, from the position `offset` on. Step 0 begins there."""

    length: int
    offset: int
    batch_size: int
    rank: int
    world_size: int
    drop_last: bool

    @property
    def global_batch(self) -> int:
        """The samples in a step over all ranks."""
        return self.batch_size * self.world_size

    @property
    def total(self) -> int:
        """The number of steps, which is the same on every rank."""
        whole, rest = divmod(max(0, self.length - self.offset), self.global_batch)
        return whole + (rest > 0 and not self.drop_last)

    @property
    def is_spent(self) -> bool:
        """Whether the offset lies within the epoch, but leaves no step of it."""
        return self.offset <= self.length and not self.total

    def offset_after(self, steps: int) -> int:
        """Return the position at which the step with this number begins."""
        return self.offset + steps * self.batch_size * self.world_size

    def positions(self, first: int, last: int) -> Ints:
        """Return this rank's positions in the steps from `first` up to, but not including, `last`."""
        start = self.offset_after(first) + self.rank
        stop = min(self.offset_after(last), self.length)
        return start + self.world_size * np.arange(len(range(start, stop, self.world_size)), dtype=np.int64)

    def place_of(self, position: int) -> tuple[int, int, int]:
        """Undo `positions`: return the step, the rank and the row. A dropped position is in the step `total`."""
        step, within = divmod(position - self.offset, self.global_batch)
        row, rank = divmod(within, self.world_size)
        return step, rank, row

    def cut_at(self, ends: Iterable[int]) -> Iterator["EpochSteps"]:
        """Cut the steps into runs, which end before the steps with these numbers. Empty runs are left out."""
        total = self.total
        first = 0
        for end in ends:
            end = min(end, total)
            if first < end:
                yield self._replace(offset=self.offset_after(first), length=min(self.offset_after(end), self.length))
                first = end
            if first == total:
                return

    def tasks(self, permutation: Permutation, most: int, *, grow: bool = True) -> Iterator[tuple[Ints, range]]:
        """Yield the sample indices of up to `most` steps at a time, with this rank's first position in each step.

        Tasks that `grow` start at one step, so that the first batch comes at once. Each then gains a share of `most`.
        Doubling would hold up a young pass, since the next task's reads go to the disk while this task is in use. And
        growing by one step is costly for a view that asks for large tasks.
        """
        total = self.total
        starts = range(self.offset + self.rank, self.offset_after(total) + self.rank, self.global_batch)
        step = 0
        size = 1 if grow else most
        first = last = 0  # The steps whose indices are at hand. Permuting for several tasks costs little more.
        while step < total:
            stop = min(step + size, total)
            if stop > last:
                tasks = max(1, min(step, _CHUNK // (size * self.batch_size)))
                first, last = step, min(step + tasks * size, total)
                indices = permutation(self.positions(first, last))
            yield indices[(step - first) * self.batch_size : (stop - first) * self.batch_size], starts[step:stop]
            step = stop
            size = min(size + 1 + most // 16, most)
