"""Lazy batches: the samples of several steps as they were read, made into a step's batch only when it is due.

A read must be large to hide what a plan costs, but finished samples can be a dozen times their stored size,
or thousands of objects for the garbage collector to walk. Made one step at a time, they stay in the processor's cache.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from guideloom._core import Ints, cut
from guideloom._core.kernels import gather_widened
from guideloom._io import Buffers
from guideloom.storage.formats import only_field

Collate: TypeAlias = Callable[[list[Any]], Any]

WIDENED = frozenset(map(np.dtype, ("i2", "u2", "i4", "u4")))  # The types that become int64 in tensors.
_COPIED_AT_ONCE = 2**19  # Bytes: enough to hide the cost of a call, few enough to stay in the processor's cache.


class LazyBatch(ABC):
    """`count` samples that were read. Each sample may be asked for once, as part of a batch or as an item."""

    count: int
    kind: Hashable = "samples"  # Lazy batches of equal kinds can be merged, unless the kind is None.

    @abstractmethod
    def batch(self, start: int, stop: int) -> Any:
        """Make some samples into a batch: writable arrays, or a list if they are ragged."""

    def widened_batch(self, start: int, stop: int) -> Any:
        """Make a batch in which the `WIDENED` types may be int64 already, for a caller that will widen the rest."""
        return self.batch(start, stop)

    @abstractmethod
    def items(self, start: int, stop: int) -> Iterable[Any]:
        """Make some samples one by one."""

    @staticmethod
    def merge(parts: Sequence[Any], order: Ints) -> LazyBatch:
        """Join lazy batches of this kind. Sample i of the result is sample `order[i]` of the parts end to end."""
        samples = list(chain.from_iterable(part.items(0, part.count) for part in parts))
        return listed([samples[number] for number in order.tolist()])

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle as a list of samples, since another process cannot reach the buffers that were read."""
        return listed, (list(self.items(0, self.count)),)


class SampleBatch(LazyBatch):
    """Samples that `make(start, stop)` makes one by one, and that `collate` makes into a batch."""

    def __init__(self, count: int, make: Callable[[int, int], Iterable[Any]], collate: Collate) -> None:
        self.count = count
        self._make = make
        self._collate = collate

    def batch(self, start: int, stop: int) -> Any:
        if start == stop and self.count:  # An empty batch has the fields and the shape of a full one.
            return cut(self.batch(0, 1), 0, 0)
        return self._collate(list(self._make(start, stop)))

    def items(self, start: int, stop: int) -> Iterable[Any]:
        return self._make(start, stop)


def listed(samples: list[Any]) -> LazyBatch:
    return SampleBatch(len(samples), partial(cut, samples), list)


def unstacked(batch: Any) -> list[Any]:
    """Take a batch of columns, or an array, apart into its samples."""
    if not isinstance(batch, dict):
        return list(batch)
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


class ArrayBatch(LazyBatch):
    """Samples that each have `width` rows of one dtype. Each buffer holds one sample."""

    def __init__(self, rows: Buffers, width: int, dtype: np.dtype[Any]) -> None:
        self.count = len(rows)
        self.kind = (width, dtype)
        self._rows = rows
        self._width = width
        self._dtype = dtype
        self._field = only_field(dtype)
        self._values = dtype if self._field is None else dtype[self._field]
        self._at_once = _COPIED_AT_ONCE // (width * dtype.itemsize)
        self._copied: tuple[int, int, Any] = (0, -1, None)  # The range and the arrays of the last samples copied.

    def batch(self, start: int, stop: int) -> Any:
        first, last, columns = self._copied
        if start < first or stop > last:
            first, last = start, max(stop, min(self.count, start + self._at_once))
            columns = self._columns(first, last)
            self._copied = first, last, columns
        own = slice(start - first, stop - first)
        return {name: column[own] for name, column in columns.items()} if type(columns) is dict else columns[own]

    def widened_batch(self, start: int, stop: int) -> Any:
        if self._values not in WIDENED:
            return self.batch(start, stop)
        shape = stop - start, self._width
        values = gather_widened(self._rows.pieces_of(start, stop), self._values, shape[0] * shape[1]).reshape(shape)
        return values if self._field is None else {self._field: values}

    def items(self, start: int, stop: int) -> list[Any]:
        return unstacked(read_only(self._columns(start, stop)))

    def _columns(self, start: int, stop: int) -> Any:
        rows = self._rows.joined(self._dtype, start, stop).reshape(stop - start, self._width)
        return {name: np.ascontiguousarray(rows[name]) for name in self._dtype.names} if self._dtype.names else rows

    @staticmethod
    def merge(parts: Sequence[ArrayBatch], order: Ints) -> LazyBatch:
        return ArrayBatch(Buffers.interleave([part._rows for part in parts], order), parts[0]._width, parts[0]._dtype)


def read_only(batch: Any) -> Any:
    """Make a batch's arrays read-only, as all stored samples are."""
    for column in batch.values() if isinstance(batch, dict) else [batch]:
        if isinstance(column, np.ndarray):
            column.flags.writeable = False
    return batch
