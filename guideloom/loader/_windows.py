"""Reading for many steps at once, where a request is slow: the steps of a window share their requests."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, count, islice
from typing import NoReturn, TypeVar

import numpy as np

from guideloom.dataset._samples import Samples
from guideloom.io._plan import Plan, Running
from guideloom.io._spans import jointly
from guideloom.shuffle import BlockShuffle
from guideloom.shuffle._order import Steps

T = TypeVar("T")

_SCATTERED_SAMPLES, _SCATTERED_BYTES = 2048, 16 * 2**20
_ROUND_SAMPLES, _ROUND_BYTES = 2**22, 2**30  # A larger share of a block shuffle's round is read in parts.


def is_remote(samples: Samples) -> bool:
    """Ask for samples from all over the view, to see where they would be read from. Nothing is read."""
    with suppress(StopIteration), closing(samples.items(np.arange(16) * (samples.length // 16))) as plan:
        return any(getattr(request.files, "is_remote", False) for request in next(plan))
    return False


def _stored_bytes(samples: Samples) -> int:
    return max(1, samples.draft_bytes or samples.sample_bytes)


def _cut(steps: Steps, ends: Iterable[int]) -> Iterator[Steps]:
    first = 0
    for end in ends:
        if first < (end := min(end, steps.total)):
            yield steps._replace(offset=steps.offset_after(first), length=min(steps.offset_after(end), steps.length))
            first = end
        if first == steps.total:
            return


def scattered_windows(steps: Steps, samples: Samples) -> Iterator[Steps]:
    """Begin with one step, so that the first batch comes at once, and grow."""
    most = max(1, min(_SCATTERED_SAMPLES, _SCATTERED_BYTES // _stored_bytes(samples)) // steps.batch_size)
    ramp = [4**power for power in range(6) if 4**power < most]
    return _cut(steps, chain(ramp, count(most, most)))


def block_windows(steps: Steps, samples: Samples, order: BlockShuffle) -> Iterator[Steps]:
    """Make a window of each round, to the nearest step, so that each block is one request."""
    if (readers := steps.world_size // math.gcd(steps.world_size, order._lanes)) > 1:
        warnings.warn(
            f"With {order} on {steps.world_size} ranks, {readers} ranks read each block. For new runs, make lanes a "
            "multiple of the world size.",
            stacklevel=1,
        )
    most = max(1, min(_ROUND_SAMPLES, _ROUND_BYTES // _stored_bytes(samples)))
    if min(order._lanes * order._block_size, steps.length) // steps.world_size > most:
        warnings.warn(
            f"{order} mixes more than a rank can hold, so blocks are read piecemeal. For new runs, lower block_size.",
            stacklevel=1,
        )

    def ends() -> Iterator[int]:
        last, per_step = 0, steps.batch_size * steps.world_size
        for position in order._round_ends(steps.length, steps.offset):
            end = steps.total if position == steps.length else (position - steps.offset + per_step // 2) // per_step
            yield from range(last, end, most // steps.batch_size + 1)
            yield (last := end)

    return _cut(steps, ends())


def read_windows(windows: Iterable[Iterable[Plan[T]]], ahead: int) -> Iterator[Callable[[], T]]:
    """Yield the function that finishes each plan, in order, with `ahead` more windows under way.

    A failure is yielded too, as a function that raises it, so that it waits for its turn.
    """
    started = (Running(jointly(plans)) for plans in windows)
    running = deque(islice(started, ahead))
    while running:
        running.extend(islice(started, 1))
        try:
            finishers = deque(running.popleft().result())
        except Exception as error:
            yield partial(_raise, error)
            return
        while finishers:
            yield finishers.popleft()
            for window in running:
                window.poll()


def _raise(error: Exception) -> NoReturn:
    raise error
