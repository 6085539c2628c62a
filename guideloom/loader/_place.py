"""What `BatchLoader.locate` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchPlace:
    """Where a position of a run is delivered. All numbers count from 0.

    Attributes:
        epoch: The epoch that has the position.
        step: The step, counted over all epochs. None if `drop_last` passes the position over.
        step_in_epoch: The same step, counted from the epoch's start, as `sample_ids` takes it.
        rank: The rank whose batch has the sample, or would have it without `drop_last`.
        row: The sample's row in that batch.
    """

    epoch: int
    step: int | None
    step_in_epoch: int | None
    rank: int
    row: int
