"""An order together with the view that it orders. This is all that a loader knows of orders."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from guideloom._core import Ints, whole_number
from guideloom.views.order._blocks import BlockRounds
from guideloom.views.order._feistel import MAX_LENGTH
from guideloom.views.order._order import FullShuffle, InOrder, Order, SampleLengths
from guideloom.views.order._steps import EpochSteps, Permutation

_SCANNED_AT_ONCE = 2**18


class _OrderedInfo(Protocol):
    """The part of a view's `Info` that its order depends on."""

    @property
    def length(self) -> int: ...
    @property
    def endless(self) -> bool: ...
    @property
    def staged(self) -> bool: ...


@dataclass(frozen=True)
class BoundOrder:
    """The order in which a loader reads one view.

    A view that is `endless`, as a mix is, keeps its own order, in which each epoch goes on where the last one stopped.
    """

    order: Order
    length: int
    endless: bool
    staged: bool

    @classmethod
    def of(cls, order: Order, info: _OrderedInfo) -> Self:
        return cls(order, info.length, info.endless, info.staged)

    def for_state(self, group_size: int | None) -> Self:
        """Take the `group_size` that a restored run must keep, from its state. Call it before `for_batch`."""
        return replace(self, order=self.order._for_state(group_size))

    def for_batch(self, global_batch: Callable[[], int]) -> Self:
        """Fill in the settings that follow the batch.

        `global_batch` is a function since the ranks may not be known yet. Only an order that needs the batch calls it.
        """
        return replace(self, order=self.order._for_batch(global_batch))

    @property
    def text(self) -> str:
        """What a state stores for the order."""
        return repr(self.order)

    @property
    def group_size(self) -> int | None:
        """The size of the groups that the order forms, which a state stores beside `text`. None if it forms none."""
        return self.order._size_of_groups()

    @property
    def changes_a_mix(self) -> bool:
        """Whether this order, and so the loader's seed, has an effect even on a view that keeps its own order."""
        return self.order._regroups

    def is_same_as(self, saved_order: str) -> bool:
        """Say whether the order in a state gives the same samples. A mix does so with `shuffle` on and off."""
        if self.endless and {saved_order, self.text} <= {repr(InOrder()), repr(FullShuffle())}:
            return True
        return saved_order == self.text

    def check_stages(self) -> None:
        """Refuse an order that would move samples from one stage of a mix to another."""
        if self.staged and not self.endless and self.order._shuffles:
            raise ValueError("Shuffling would undo the stages of the mix in this view. Pass shuffle=False.")
        if self.staged and self.order._regroups:
            raise ValueError(
                f"{type(self.order).__name__} would move samples across the stages or amendments of this mix. Pass "
                "shuffle=True, or mix PackedDatasets, which need no grouping."
            )

    def permutation(self, seed: int, epoch: int, lengths: SampleLengths) -> Permutation:
        """Return the map from an epoch's positions to sample indices. `lengths` is that method of the open view."""
        self.check_stages()
        if self.endless:
            permutation = _continuing(self.length, epoch)
        else:
            permutation = self.order._permutation(self.length, seed, epoch)
        return self.order._regrouped(permutation, lengths, self.length, seed, epoch)

    def positions_of(self, samples: Ints, seed: int, epoch: int, lengths: SampleLengths) -> Ints:
        """Undo `permutation`: return the positions of some of an epoch's samples."""
        permutation = self.permutation(seed, epoch, lengths)
        if not self.order._regroups:
            if self.endless:
                return samples - epoch * self.length
            if inverse := self.order._inverse(self.length, seed, epoch):
                return inverse(samples)
        return _scanned_positions(permutation, self.length, samples)

    def read_groups(
        self, steps: EpochSteps, epoch: int, sample_bytes: int, block_rounds: Callable[[int], BlockRounds | None]
    ) -> Iterator[EpochSteps] | None:
        """Cut the steps into runs whose samples lie side by side in storage, or return None if they are scattered.

        `block_rounds` is that method of the open view, which answers for a view that keeps its own order.
        """
        if not self.endless:
            return self.order._read_groups(steps, sample_bytes)
        first = epoch * self.length
        rounds = block_rounds(first + steps.offset)
        if rounds is None:
            return None
        ends_in_the_epoch = (min(end - first, self.length) for end in rounds.ends)
        return BlockRounds(rounds.shuffle, ends_in_the_epoch).read_groups(steps, sample_bytes)


def _continuing(length: int, epoch: int) -> Permutation:
    """Return the order of an endless view: epoch e is the indices from e * length on."""
    first = whole_number("epoch", epoch, 0, MAX_LENGTH // length - 1) * length
    return lambda positions: first + positions


def _scanned_positions(permutation: Permutation, length: int, samples: Ints) -> Ints:
    """Find the positions of some samples by going through the whole epoch, in bounded memory."""
    wanted, places = np.unique(samples, return_inverse=True)
    positions = np.empty_like(wanted)
    for first in range(0, length, _SCANNED_AT_ONCE):
        found = permutation(np.arange(first, min(first + _SCANNED_AT_ONCE, length)))
        is_wanted = np.isin(found, wanted)
        positions[wanted.searchsorted(found[is_wanted])] = first + np.flatnonzero(is_wanted)
    return positions[places]
