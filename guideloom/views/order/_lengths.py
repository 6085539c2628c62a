"""The order that groups by length. Stored checkpoints depend on every bit of this.

A shuffled epoch is cut into pools. Each pool is sorted by length and cut into groups, and the groups are shuffled. The
samples that fill no group end the epoch. They are chosen before sorting, so `drop_last` favours no length.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from guideloom._core import Ints, distinct, whole_number
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key
from guideloom.views.order._order import FullShuffle, SampleLengths
from guideloom.views.order._steps import Permutation

_GROUPS_IN_A_POOL = 128
_MAX_GROUP = 2**18


@dataclass(frozen=True, repr=False)
class LengthGrouped(FullShuffle):
    """A random order in which the samples of a step have like lengths, so that padded batches have little padding.

    Pass it to a loader as `shuffle`. It resumes exactly under any batch size and world size.

    Args:
        group_size: How many samples of like length follow each other. By default it is the samples in one step over
            all ranks, or whatever it was in the run whose state is restored.
    """

    group_size: int | None = None

    _regroups = True

    def __post_init__(self) -> None:
        if self.group_size is not None:
            object.__setattr__(self, "group_size", whole_number("group_size", self.group_size, 1, _MAX_GROUP))

    def __repr__(self) -> str:
        return f"LengthGrouped(group_size={self.group_size})"

    def _for_batch(self, global_batch: Callable[[], int]) -> Self:
        return self if self.group_size else replace(self, group_size=min(global_batch(), _MAX_GROUP))

    def _size_of_groups(self) -> int | None:
        return self.group_size

    def _for_state(self, group_size: int | None) -> Self:
        return self if self.group_size else replace(self, group_size=group_size)

    def _regrouped(
        self, permutation: Permutation, lengths: SampleLengths, length: int, seed: int, epoch: int
    ) -> Permutation:
        size = self.group_size
        assert size is not None
        pool_size = size * _GROUPS_IN_A_POOL

        @lru_cache(1)
        def pool(number: int) -> Ints:
            samples = permutation(np.arange(number * pool_size, min(length, (number + 1) * pool_size)))
            count = len(samples) // size
            whole = samples[: count * size]
            groups = whole[lengths(whole).argsort(kind="stable")].reshape(count, size)
            shuffler = FeistelShuffler.from_seed(count, derive_key("length groups", seed, epoch, number))
            return np.concatenate([groups[shuffler.shuffle(np.arange(count))].ravel(), samples[count * size :]])

        def regrouped(positions: Ints) -> Ints:
            pools, within = np.divmod(positions, pool_size)
            samples = np.empty_like(positions)
            for number in distinct(pools).tolist():
                samples[pools == number] = pool(number)[within[pools == number]]
            return samples

        return regrouped
