"""What views do with a record that is too long for them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom.storage.shards.read import RecordSource
from guideloom.views._scanning import rows_of_records
from guideloom.views._settings import Check

CONVERSATION_CHOICES = (
    "pass overflow='drop' to leave them out, or overflow='truncate' to keep their beginnings where those have "
    "something to learn"
)


def overflow_among(*choices: str) -> Check:
    """Return the check of a view's `overflow`. None stands for the default, which depends on the data."""

    def check(name: str, overflow: Any) -> Any:
        if overflow is not None and overflow not in choices:
            raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {overflow!r}.")
        return overflow

    return check


def described_overflow(overflow: str | None, default: str, left_out: int) -> str:
    """Return the name that checkpoints and random maps know an `overflow` by.

    Settings that give the same samples share a name. "truncate" equals "truncate_all" if it has `left_out` no record.
    No `overflow` equals the `default` of data without a loss mask, since an open view has then refused no record.
    """
    if overflow == "truncate" and left_out:
        return f"truncate, less {left_out} records that truncate_all keeps"
    return "truncate" if overflow == "truncate_all" else overflow or default


def losing_all_targets(source: RecordSource, long: NDArray[np.bool_], limit: int) -> NDArray[np.bool_]:
    """Mark the `long` records that have no target in their first `limit` tokens. The first token is never a target."""
    lost = np.zeros_like(long)
    lost[long] = [not rows["loss_mask"][1:].any() for rows in rows_of_records(source, long.nonzero()[0], limit)]
    return lost
