"""Lazy batches from several views, as one."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from guideloom._core import Ints, cut
from guideloom.storage.reading import Collate, LazyBatch


def grouping_order(owners: Ints) -> Ints:
    """Return the places of the samples of owner 0, then of owner 1, and so on, each in order."""
    return owners.astype(np.min_scalar_type(owners.max(initial=0))).argsort(kind="stable")  # Narrow keys sort fastest.


def interleave(parts: Sequence[LazyBatch], owners: Ints, collate: Collate) -> LazyBatch:
    """Join lazy batches, none of them empty. Sample i of the result is the next one of `parts[owners[i]]`.

    Parts of one kind are merged first, so that the cost of a step does not grow with the number of sources. If
    several kinds remain, `collate` makes the batches.
    """
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for number, part in enumerate(parts):
        kinds[number if part.kind is None else part.kind].append(number)
    new_numbers = np.zeros(len(parts), np.int64)
    for new_number, numbers in enumerate(kinds.values()):
        new_numbers[numbers] = new_number
    new_owners = new_numbers[owners]
    merged = []
    for new_number, numbers in enumerate(kinds.values()):
        places = grouping_order(owners[new_owners == new_number])
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        alike = [parts[number] for number in numbers]
        merged.append(alike[0].merge(alike, order) if len(alike) > 1 else alike[0])
    return merged[0] if len(merged) == 1 else _Interleaved(merged, new_owners, collate)


class _Interleaved(LazyBatch):
    """Lazy batches of different kinds. A step asks each part for its share of the samples."""

    kind = None

    def __init__(self, parts: Sequence[LazyBatch], owners: Ints, collate: Collate) -> None:
        self.count = len(owners)
        self._parts, self._owners, self._collate = parts, owners, collate
        self._places = [np.flatnonzero(owners == number) for number in range(len(parts))]

    def _shares(self, start: int, stop: int) -> list[list[int]]:
        """Return the range of each part that lies within a range of the whole."""
        return [places.searchsorted((start, stop)).tolist() for places in self._places]

    def batch(self, start: int, stop: int) -> Any:
        if start == stop:  # An empty batch has the fields of a full one.
            return cut(self.batch(0, 1), 0, 0)
        return self._collate(list(self.items(start, stop)))

    def items(self, start: int, stop: int) -> Iterator[Any]:
        shares = zip(self._parts, self._shares(start, stop), strict=True)
        samples = {number: iter(part.items(*share)) for number, (part, share) in enumerate(shares)}
        return (next(samples[owner]) for owner in self._owners[start:stop].tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        return _Interleaved, (self._parts, self._owners, self._collate)
