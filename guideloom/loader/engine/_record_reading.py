"""From positions in a run to the records that stand there, for loaders that take records one by one."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from guideloom._core import checked_indices, groups
from guideloom._io import Plan, ReadAhead
from guideloom.storage.reading import LazyBatch
from guideloom.views import OpenView, read_pass
from guideloom.views.order import MAX_LENGTH, BoundOrder, EpochSteps, Order

_GROUP = 256  # Records that are read with one plan, at most.


def indices_at(view: OpenView, order: Order, seed: int, positions: range) -> Iterator[int]:
    """Yield the index of the record at each position. Every epoch has the order that `BatchLoader` gives it."""
    bound, length = BoundOrder.of(order, view.info), view.info.length
    while positions:
        epoch, offset = divmod(positions.start, length)
        within = range(offset, length, positions.step)[: len(positions)]
        steps = EpochSteps(within[-1] + 1, offset, _GROUP, rank=0, world_size=positions.step, drop_last=False)
        for indices, _ in steps.tasks(bound.permutation(seed, epoch, view.lengths), 16):
            yield from indices.tolist()
        positions = positions[len(within) :]


def records_at(view: OpenView, indices: Iterable[int], positions: range) -> Iterator[Any]:
    """Yield records, each as it is in the epoch of its position. They are read in groups, and made as they are used."""
    info = view.info
    size = min(_GROUP, info.group_size)
    limit = MAX_LENGTH if info.endless else info.length

    def plan(group: list[int], first: int) -> Plan[LazyBatch]:
        epochs = (positions[first] + positions.step * np.arange(len(group))) // max(1, info.length)
        return (yield from read_pass(view, checked_indices(group, limit, negative=not info.endless), epochs))

    for samples in ReadAhead(map(plan, groups(indices, size), count(0, size))):
        yield from samples.items(0, samples.count)
