"""`Order`, the base of all rules for the order of an epoch, and the two plain orders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeAlias

from guideloom._core import Ints, flag
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key
from guideloom.views.order._steps import EpochSteps, Permutation

SampleLengths: TypeAlias = Callable[[Ints], Ints]  # From sample indices to numbers that rise with their lengths.


@dataclass(frozen=True, repr=False)
class Order(ABC):
    """A rule for the order of an epoch. It is a frozen value. Subclassing it is not supported."""

    # An order defines `_permutation` and `__repr__`, and overrides the other methods where it needs to. Checkpoints
    # store the repr, so it must hold every setting and never change. Loaders call all this through `BoundOrder`.

    _shuffles: ClassVar[bool] = True
    _regroups: ClassVar[bool] = False  # Whether it overrides `_regrouped`, and so changes even the order of a mix.

    @abstractmethod
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        """Return the map from an epoch's positions to sample indices. A mix is not asked: it keeps its own order."""

    def _inverse(self, length: int, seed: int, epoch: int) -> Permutation | None:
        """Return the map that undoes `_permutation`, if there is a quicker way than to go through the whole epoch."""
        return None

    def _regrouped(
        self, permutation: Permutation, lengths: SampleLengths, length: int, seed: int, epoch: int
    ) -> Permutation:
        """Rearrange the result of `_permutation`, or the order of a mix, by the lengths of the samples."""
        return permutation

    def _for_batch(self, global_batch: Callable[[], int]) -> Self:
        """Fill in the settings that follow the number of samples in a step over all ranks."""
        return self

    def _size_of_groups(self) -> int | None:
        """Return the size of the groups that `_regrouped` forms. A state stores it."""
        return None

    def _for_state(self, group_size: int | None) -> Self:
        """Fill in the size of the groups that a restored run had, if this order leaves it open."""
        return self

    def _read_groups(self, steps: EpochSteps, sample_bytes: int) -> Iterator[EpochSteps] | None:
        """Cut the steps into runs whose samples lie side by side in storage. None means that there are no such runs."""
        return None


@dataclass(frozen=True, repr=False)
class InOrder(Order):
    """What `shuffle=False` means."""

    _shuffles = False

    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        return lambda positions: positions

    _inverse = _permutation

    def __repr__(self) -> str:
        return "sequential"


@dataclass(frozen=True, repr=False)
class FullShuffle(Order):
    """What `shuffle=True` means."""

    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        return _epoch_shuffler(length, seed, epoch).shuffle

    def _inverse(self, length: int, seed: int, epoch: int) -> Permutation:
        return _epoch_shuffler(length, seed, epoch).unshuffle

    def __repr__(self) -> str:
        return "full shuffle"


def _epoch_shuffler(length: int, seed: int, epoch: int) -> FeistelShuffler:
    return FeistelShuffler.from_seed(length, derive_key("epoch", seed, epoch))


def order_from(shuffle: bool | Order) -> Order:
    """Return the order that a loader's argument `shuffle` asks for."""
    if isinstance(shuffle, Order):
        return shuffle
    return FullShuffle() if flag("shuffle", shuffle) else InOrder()
