"""Where a request is slow, many steps share their requests. Such a run of steps is a read group."""

import math
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, count
from typing import TypeVar

from guideloom._io import Plan, ReadAhead, jointly
from guideloom.views import Info, OpenView
from guideloom.views.mix import mix_under
from guideloom.views.order import BlockShuffle, Order, Steps

T = TypeVar("T")

_SCATTERED_SAMPLES, _SCATTERED_BYTES = 2048, 16 * 2**20
_ROUND_SAMPLES, _ROUND_BYTES = 2**22, 2**30  # A larger share of a block shuffle's round is read in parts.


def scattered_groups(steps: Steps, data: Info) -> Iterator[Steps]:
    """Begin with one step, so that the first batch comes at once, and grow."""
    samples = min(_SCATTERED_SAMPLES, _SCATTERED_BYTES // max(1, data.samples.stored_size))
    most = max(1, samples // steps.batch_size)
    ramp = [4**power for power in range(6) if 4**power < most]
    return _cut(steps, chain(ramp, count(most, most)))


def block_groups(steps: Steps, view: OpenView, order: Order, epoch: int) -> Iterator[Steps] | None:
    """Make a group of each round, if the samples come by blocks: in the loader's order or, for a mix, in its own."""
    if not view.info.endless:
        if not isinstance(order, BlockShuffle):
            return None
        return _by_rounds(steps, view.info, order, order._round_ends(steps.length, steps.offset))
    mix, first = mix_under(view), epoch * steps.length
    if mix is None or mix.shuffle is None:
        return None
    round_ends = (min(end - first, steps.length) for end in mix.round_ends(first + steps.offset))
    return _by_rounds(steps, view.info, mix.shuffle, round_ends)


def _by_rounds(steps: Steps, data: Info, order: BlockShuffle, round_ends: Iterator[int]) -> Iterator[Steps]:
    """Cut the steps where rounds end, to the nearest step, so that each block is one request."""
    if (readers := steps.world_size // math.gcd(steps.world_size, order._lanes)) > 1:
        warnings.warn(
            f"With {order} on {steps.world_size} ranks, {readers} ranks read each block. For new runs, make lanes a "
            "multiple of the world size.",
            stacklevel=1,
        )
    most = max(1, min(_ROUND_SAMPLES, _ROUND_BYTES // max(1, data.samples.stored_size)))
    if min(order._lanes * order._block_size, steps.length) // steps.world_size > most:
        warnings.warn(
            f"{order} mixes more than a rank can hold, so blocks are read piecemeal. For new runs, lower block_size.",
            stacklevel=1,
        )

    def ends() -> Iterator[int]:
        last, per_step = 0, steps.batch_size * steps.world_size
        for position in round_ends:
            end = steps.total if position == steps.length else (position - steps.offset + per_step // 2) // per_step
            yield from range(last, end, most // steps.batch_size + 1)
            yield end
            last = end

    return _cut(steps, ends())


def _cut(steps: Steps, ends: Iterable[int]) -> Iterator[Steps]:
    first = 0
    for end in ends:
        end = min(end, steps.total)
        if first < end:
            yield steps._replace(offset=steps.offset_after(first), length=min(steps.offset_after(end), steps.length))
            first = end
        if first == steps.total:
            return


def read_in_groups(groups: Iterable[Iterable[Plan[T]]], depth: int) -> Iterator[T]:
    """Yield each plan's result, in order, with `depth` more groups under way."""
    ahead = ReadAhead(map(jointly, groups), depth)
    for finishers in map(deque, ahead):
        while finishers:
            yield finishers.popleft()()
            ahead.poll()
