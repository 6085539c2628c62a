"""Refusing an epoch that a `BatchLoader` cannot divide into steps."""

from guideloom.loader.engine import check_offset
from guideloom.views import Info
from guideloom.views.order import EpochSteps


def check_steps(info: Info, epoch: int, steps: EpochSteps) -> None:
    """Refuse data that fills no step, an offset beyond the data, and a step whose samples would have two lengths."""
    if not steps.length:
        raise ValueError("The dataset has no samples. If it is a stream, is sequence_length longer than the data?")
    if not steps._replace(offset=0).total:
        raise ValueError(
            f"The dataset has {steps.length:,} samples, fewer than one global batch of {steps.batch_size:,} x "
            f"{steps.world_size:,} ranks. Lower local_batch_size, or pass drop_last=False."
        )
    check_offset(epoch, steps.offset, steps.length)
    if not (info.endless and steps.total):
        return
    for position in info.resized_at:
        offset = position - epoch * steps.length
        if steps.offset < offset < steps.length and (offset - steps.offset) % steps.global_batch:
            raise ValueError(
                f"The mix's sequence_length changes at position {position:,}, which lies within a step of "
                f"{steps.global_batch:,} samples. Amend it at a position where a step begins."
            )
