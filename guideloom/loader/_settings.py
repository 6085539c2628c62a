"""The settings of a `BatchLoader`, as one frozen value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom._core.workers import Workers
from guideloom.loader.engine import BatchMaker, OpenedDataset
from guideloom.storage.reading import Collate
from guideloom.views.order import InOrder, Order, order_from


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """The constructor's arguments, checked. None means the same as there. A restored state changes nothing here."""

    collate_fn: Collate | None
    batch_size: int  # On each rank.
    order: Order
    seed: int | None
    seed_is_given: bool  # Whether the user chose the seed, so that it is a mistake if it has no effect.
    drop_last: bool | None
    ranks: tuple[int | None, int | None]  # The rank and the world size.
    workers: Workers
    with_ids: bool

    # Subclasses and trainers set these, through `LoaderControl`.
    convert_ids: Callable[[Ints], Any] = np.asarray
    widens: bool = False  # Whether 16- and 32-bit integers end up as int64.
    checked_collate_fn: Collate | None = None  # `collate_fn` with a trainer's checks, which is called in its place.

    @property
    def shuffles(self) -> bool:
        return self.order != InOrder()

    def check_seed(self, world_size: int) -> None:
        if self.seed is None and self.shuffles and world_size > 1:
            raise ValueError("With shuffle_seed=None each rank would draw its own order. Pass one seed to all ranks.")

    def batch_maker(self, dataset: OpenedDataset) -> BatchMaker:
        return BatchMaker(
            dataset,
            self.batch_size,
            self.collate_fn if self.checked_collate_fn is None else self.checked_collate_fn,
            self.convert_ids if self.with_ids else None,
            widens=self.widens and not self.workers.are_processes,  # Narrow arrays cross a pipe sooner.
        )

    def arguments(self) -> str:
        """Spell out, for a repr, the batch size and the other arguments that decide which samples a step has."""
        is_plain_order = self.order == order_from(self.shuffles)
        given = {
            "local_batch_size": self.batch_size,
            "shuffle": self.shuffles if is_plain_order else self.order,
            "shuffle_seed": self.seed if self.seed_is_given else None,
            "drop_last": self.drop_last,
            "rank": self.ranks[0],
            "world_size": self.ranks[1],
        }
        return ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
