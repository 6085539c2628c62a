"""What all views share: their two readers, and use as a map-style dataset."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain
from typing import Any, Generic, SupportsIndex, TypeVar, overload

import numpy as np

from guideloom._support import Ints, checked_indices
from guideloom.dataset._samples import Samples, Trace
from guideloom.io._plan import Plan, run, run_ahead, run_async
from guideloom.shuffle._feistel import MAX_LENGTH
from guideloom.storage._resource import AsyncResource, Resource, SyncResource

T = TypeVar("T")


class _Indexed(Resource[Samples]):
    def __len__(self) -> int:
        return self._opened.length

    def _indices(self, indices: Iterable[int], *, any_epoch: bool = False) -> Ints:
        """Check indices. With `any_epoch`, those of a mix may go on past its length, as a loader's sample ids do."""
        limit = len(self)
        if any_epoch and self._opened.endless:
            indices = np.asarray(indices if hasattr(indices, "__len__") else [*indices])
            limit = MAX_LENGTH if indices.dtype.kind in "iu" and (indices >= 0).all() else limit
        checked = checked_indices(indices, limit, negative=True)
        if checked.ndim != 1:
            raise TypeError(f"Give one index, or a flat list of them, not an array of shape {checked.shape}.")
        return checked

    def _item(self, key: Any) -> Plan[Any]:
        if isinstance(key, slice):
            return (yield from self._opened.items(np.arange(*key.indices(len(self)), dtype=np.int64)))
        if np.ndim(key):
            raise TypeError("Index with an integer or a slice. For several samples, use read_batch(indices).")
        return (yield from self._opened.items(self._indices([key])))[0]

    def _trace(self, index: int) -> Plan[list[Trace]]:
        return self._opened.trace(int(self._indices([index], any_epoch=True)[0]))


class ViewReader(_Indexed, SyncResource[Samples], Sequence[T]):
    """A view's samples as a sequence. A slice gives a list. Safe to share between threads."""

    @overload
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: Any) -> Any:
        return run(self._item(key))

    def __getitems__(self, indices: Iterable[int]) -> list[T]:
        """Read a list of samples in one go."""
        return run(self._opened.items(self._indices(indices)))

    def __iter__(self) -> Iterator[T]:
        samples = self._opened
        step = samples.group_size
        runs = (np.arange(start, min(start + step, samples.length)) for start in range(0, samples.length, step))
        return chain.from_iterable(run_ahead(map(samples.items, runs)))

    def read_batch(self, indices: Iterable[int]) -> Any:
        """Read samples stacked into writable `(batch, ...)` arrays, or as a list if they are ragged."""
        return run(self._opened.batch(self._indices(indices, any_epoch=True)))

    def trace(self, index: int) -> list[Trace]:
        """Return the records that a sample is made of, in order."""
        return run(self._trace(index))


class AsyncViewReader(_Indexed, AsyncResource[Samples], Generic[T]):
    """A `ViewReader` whose reads are awaited: `await reader[i]`, `await reader[a:b]`. `len` is not."""

    __iter__ = None  # Python would otherwise iterate by index, and get coroutines without end.

    async def __getitem__(self, key: SupportsIndex | slice) -> Any:
        return await run_async(self._item(key))

    async def __getitems__(self, indices: Iterable[int]) -> list[T]:
        """Read a list of samples in one go."""
        return await run_async(self._opened.items(self._indices(indices)))

    async def read_batch(self, indices: Iterable[int]) -> Any:
        """Read samples stacked into writable `(batch, ...)` arrays, or as a list if they are ragged."""
        return await run_async(self._opened.batch(self._indices(indices, any_epoch=True)))

    async def trace(self, index: int) -> list[Trace]:
        """Return the records that a sample is made of, in order."""
        return await run_async(self._trace(index))


class View(ABC, Generic[T]):
    """The base of all views. Subclassing it is not supported.

    A view can also be indexed itself, as torch's `DataLoader` does. It then keeps one reader open in each process.
    """

    _own: tuple[int, ViewReader[T]] | None = None

    @abstractmethod
    def _open(self) -> Samples: ...

    def sync_reader(self) -> ViewReader[T]:
        """Make a reader, to use in a `with` block."""
        return ViewReader(self._open)

    def async_reader(self) -> AsyncViewReader[T]:
        """Make a reader, to use in an `async with` block."""
        return AsyncViewReader(self._open)

    def _reader(self) -> ViewReader[T]:
        if self._own is None or self._own[0] != os.getpid():
            # Of a copy: a reader that referred back to this view would hold its files until the next collection.
            self._own = os.getpid(), copy(self).sync_reader().open()
        return self._own[1]

    def __len__(self) -> int:
        return len(self._reader())

    @overload
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: Any) -> Any:
        return self._reader()[key]

    def __getitems__(self, indices: Iterable[int]) -> list[T]:
        return self._reader().__getitems__(indices)

    def __iter__(self) -> Iterator[T]:
        return iter(self._reader())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own"}
