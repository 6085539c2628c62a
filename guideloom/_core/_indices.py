"""Arithmetic on arrays of indices, and cutting values into groups."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Ints: TypeAlias = NDArray[np.int64]


def running_total(counts: Any) -> Ints:
    """Return the n + 1 offsets at which items of these n sizes start and end."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = counts
    return offsets.cumsum(out=offsets)


def distinct(values: Ints) -> Ints:
    """Return the values sorted, without repeats. `np.unique` is many times slower, and imports `numpy.ma`."""
    ordered = np.sort(values)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def cut_evenly(offsets: Ints, size: int) -> Ints:
    """Group neighbouring items into runs of about `size` in all. Return the item numbers at the runs' edges.

    `offsets` is the running total of the items' sizes.
    """
    cuts = offsets.searchsorted(np.arange(offsets[0] + size, offsets[-1], size))
    return distinct(np.concatenate([[0], cuts, [len(offsets) - 1]]))


def ranges(starts: Ints, counts: Ints) -> Ints:
    """Concatenate `arange(start, start + count)` for each start and its count."""
    joined: Ints = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
    return joined


def pick_groups(edges: Sequence[Ints], order: Ints) -> tuple[Ints, Ints]:
    """Reorder groups of items that lie in several arrays, as if the arrays were concatenated.

    `edges` has, for each array, the item numbers at which its groups start and end. `order` lists the wanted groups.
    Return the numbers of the items in their new order, and the new edges.
    """
    counts = np.concatenate([array[1:] - array[:-1] for array in edges])
    return ranges(running_total(counts)[order], counts[order]), running_total(counts[order])


def groups(values: Iterable[T], size: int, drop_last: bool = False) -> Iterator[list[T]]:
    """Yield lists of `size` values. The last may be shorter, unless `drop_last` is set."""
    remaining = iter(values)
    while len(group := list(islice(remaining, size))) == size:
        yield group
    if group and not drop_last:
        yield group
