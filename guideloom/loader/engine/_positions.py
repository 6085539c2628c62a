"""From positions in a run to the records that stand there, for loaders that take them one by one."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from guideloom._core import checked_indices, groups, whole_number
from guideloom._io import Plan, ReadAhead
from guideloom.storage import LazyBatch
from guideloom.views import Info, OpenView, read_pass
from guideloom.views.order import MAX_LENGTH, InOrder, Order, Permutation, Steps

_GROUP = 256  # Records that are read with one plan, at most.


class _OwnOrder(InOrder):
    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        first = whole_number("epoch", epoch, 0, MAX_LENGTH // length - 1) * length
        return lambda positions: first + positions


def order_for(data: Info, wanted: Order) -> Order:
    """Return the order to read in. A mix keeps its own, in which each epoch goes on where the last one stopped."""
    if data.endless:
        return _OwnOrder()
    if data.staged and not isinstance(wanted, InOrder):
        raise ValueError("Shuffling would undo the stages of the mix in this view. Pass shuffle=False.")
    return wanted


def indices_at(positions: range, length: int, order: Order, seed: int) -> Iterator[int]:
    """Yield the index of the record at each position. Every epoch has the order that `BatchLoader` gives it."""
    while positions:
        epoch, offset = divmod(positions.start, length)
        within = range(offset, length, positions.step)[: len(positions)]
        steps = Steps(within[-1] + 1, offset, _GROUP, 0, positions.step, drop_last=False)
        for indices, _ in steps.groups(order._permutation(length, seed, epoch), 16):
            yield from indices.tolist()
        positions = positions[len(within) :]


def read_records(view: OpenView, indices: Iterable[int], positions: range) -> Iterator[Any]:
    """Read records a group at a time, each as it is in the epoch of its position. They are made as they are used."""
    info = view.info
    size, limit = min(_GROUP, info.group_size), MAX_LENGTH if info.endless else info.length

    def plan(group: list[int], first: int) -> Plan[LazyBatch]:
        epochs = (positions[first] + positions.step * np.arange(len(group))) // max(1, info.length)
        return (yield from read_pass(view, checked_indices(group, limit, negative=not info.endless), epochs))

    for samples in ReadAhead(map(plan, groups(indices, size), count(0, size))):
        yield from samples.items(0, samples.count)
