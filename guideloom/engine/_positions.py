"""Epochs as one long sequence of positions: which record stands at each, and which random numbers it gets."""

from collections.abc import Iterator

import numpy as np

from guideloom.engine._stages import Origin
from guideloom.shuffle._keys import derive_key
from guideloom.shuffle._order import Order

_MOST = 4096  # Positions planned at once: enough to hide NumPy's call overhead.


def runs(positions: range, unit: int, most: int) -> Iterator[range]:
    """Cut positions into runs of whole units. The first has one, so that results come at once; then they double."""
    first, units = 0, 1
    while run := positions[first : first + units * unit]:
        yield run
        first, units = first + units * unit, min(2 * units, max(1, most // unit))


def indices_at(positions: range, length: int, order: Order, seed: int) -> Iterator[int]:
    """Yield the index of the record at each position. Every epoch has the order that `BatchLoader` gives it."""
    while positions:
        epoch, offset = divmod(positions.start, length)
        within = range(offset, length, positions.step)[: len(positions)]
        permutation = order._permutation(length, seed, epoch)
        for run in runs(within, 128, _MOST):
            yield from permutation(np.arange(run.start, run.stop, run.step, dtype=np.int64)).tolist()
        positions = positions[len(within) :]


def generator_at(seed: int, stage: int, origin: Origin) -> np.random.Generator:
    """Make the random numbers of one item at one stage, which nothing else shares."""
    return np.random.Generator(np.random.PCG64(derive_key("record", seed, stage, *origin)))
