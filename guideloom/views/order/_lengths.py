"""The order that groups by length. Stored checkpoints depend on every bit of this.

A shuffled epoch is cut into pools. Each pool is sorted by length and cut into groups, and those are shuffled. What does
not fill a group ends the epoch, and is chosen before sorting, so `drop_last` drops no length more often than another.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from guideloom._core import Ints, distinct, whole_number
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key
from guideloom.views.order._order import FullShuffle, Permutation

_GROUPS_IN_A_POOL = 128
_MAX_GROUP = 2**18


class LengthGrouped(FullShuffle):
    """A random order in which the samples of a step have like lengths, so that padded batches have little padding.

    Pass it to a loader as `shuffle`. It resumes exactly under any batch size and world size.

    Args:
        group_size: How many samples of like length follow each other. By default it is the samples in one step over
            all ranks, or whatever it was in the run whose state is restored.
    """

    def __init__(self, group_size: int | None = None) -> None:
        self._group_size = None if group_size is None else whole_number("group_size", group_size, 1, _MAX_GROUP)

    def _for_steps_of(self, size: int) -> LengthGrouped:
        return self if self._group_size else LengthGrouped(min(size, _MAX_GROUP))

    def _as_saved(self, text: str) -> LengthGrouped:
        """Take the group size from a state's `repr` of its order, if it has one and this order has none."""
        saved = re.fullmatch(r"LengthGrouped\(group_size=([1-9][0-9]{0,5})\)", text)
        return self._for_steps_of(int(saved[1])) if saved else self

    def _regrouped(
        self, shuffled: Permutation, lengths: Callable[[Ints], Ints], length: int, seed: int, epoch: int
    ) -> Permutation:
        """Group the samples of another order. `lengths` measures samples by their indices."""
        size = self._group_size
        assert size is not None
        pool_size = size * _GROUPS_IN_A_POOL

        @lru_cache(1)
        def pool(number: int) -> Ints:
            samples = shuffled(np.arange(number * pool_size, min(length, (number + 1) * pool_size)))
            count = len(samples) // size
            whole = samples[: count * size]
            groups = whole[lengths(whole).argsort(kind="stable")].reshape(count, size)
            turns = FeistelShuffler.from_seed(count, derive_key("length groups", seed, epoch, number))
            return np.concatenate([groups[turns.shuffle(np.arange(count))].ravel(), samples[count * size :]])

        def permutation(positions: Ints) -> Ints:
            (pools, within), samples = np.divmod(positions, pool_size), np.empty_like(positions)
            for number in distinct(pools).tolist():
                samples[pools == number] = pool(number)[within[pools == number]]
            return samples

        return permutation

    def __repr__(self) -> str:
        return f"LengthGrouped(group_size={self._group_size})"
