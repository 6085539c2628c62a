"""What views do with a record that is too long for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom.storage.shards import RecordSource
from guideloom.views._scanning import rows_of_records

CONVERSATION_CHOICES = (
    "pass overflow='drop' to leave them out, or overflow='truncate' to keep their beginnings where those have "
    "something to learn"
)


def checked_overflow(overflow: Any, choices: Sequence[str]) -> Any:
    """None stands for the default, which depends on the data."""
    if overflow is not None and overflow not in choices:
        raise ValueError(f"overflow must be {' or '.join(map(repr, choices))}, not {overflow!r}.")
    return overflow


def described_overflow(overflow: str | None, default: str, left_out: int) -> str:
    """Return the name that checkpoints and random maps know an `overflow` by.

    Where truncation leaves no record out, its two kinds give the same samples, and so share a name. So does a default
    that has refused nothing, and the `default` of data without a loss mask.
    """
    if overflow == "truncate" and left_out:
        return f"truncate, less {left_out} records that truncate_all keeps"
    return "truncate" if overflow == "truncate_all" else overflow or default


def losing_all_targets(source: RecordSource, long: NDArray[np.bool_], limit: int) -> NDArray[np.bool_]:
    """Mark those of the long records whose first `limit` tokens have no target. The very first is never one."""
    lost = np.zeros_like(long)
    lost[long] = [not rows["loss_mask"][1:].any() for rows in rows_of_records(source, long.nonzero()[0], limit)]
    return lost
