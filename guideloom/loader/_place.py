"""`BatchLoader.locate`: from samples to the batches that deliver them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from guideloom._core import Ints, distinct, whole_number
from guideloom.views.order import BoundOrder, EpochSteps


@dataclass(frozen=True)
class BatchPlace:
    """Where a sample is delivered. All numbers count from 0.

    Attributes:
        epoch: The epoch that has the sample.
        step: The step, counted over all epochs. None if `drop_last` passes the sample over.
        step_in_epoch: The same step, counted from the epoch's start, as `sample_ids` takes it.
        rank: The rank whose batch has the sample, or would have it without `drop_last`.
        row: The sample's row in that batch.
    """

    epoch: int
    step: int | None
    step_in_epoch: int | None
    rank: int
    row: int


def places_of(
    samples: Ints, epoch: int | None, order: BoundOrder, seed: int, steps: EpochSteps, lengths: Callable[[Ints], Ints]
) -> list[BatchPlace]:
    """Return where each sample is delivered. `steps` are those of a whole epoch, and `lengths` is the open view's."""
    if not order.endless:
        epochs = np.full_like(samples, whole_number("epoch", epoch))
    elif epoch is None:
        epochs = samples // order.length
    else:
        raise ValueError("A mix's positions go on through all epochs, and so tell the epoch. Leave epoch out.")
    positions = np.empty_like(samples)
    for each in distinct(epochs).tolist():
        positions[epochs == each] = order.positions_of(samples[epochs == each], seed, each, lengths)
    return [_place(steps, *pair) for pair in zip(epochs.tolist(), positions.tolist(), strict=True)]


def _place(steps: EpochSteps, epoch: int, position: int) -> BatchPlace:
    step, rank, row = steps.place_of(position)
    if step == steps.total:
        return BatchPlace(epoch, None, None, rank, row)
    return BatchPlace(epoch, epoch * steps.total + step, step, rank, row)
