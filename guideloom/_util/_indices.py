"""Arithmetic on arrays of indices."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]


def running_total(counts: Any) -> Ints:
    """Return the n + 1 offsets at which items of these n sizes start and end."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    return offsets.cumsum(out=offsets)


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Join `arange(start, start + count)` for all pairs."""
    joined: Ints = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
    return joined
