"""The two readers of a view, sync and async."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar, overload

import numpy as np

from guideloom._core import Ints, checked_indices
from guideloom._io import Plan, ReadAhead, run, run_async
from guideloom.storage.reading import AsyncResource, Resource, SyncResource, held_by
from guideloom.views._open_view import Info, OpenView, Trace, read_pass
from guideloom.views.order import MAX_LENGTH

T = TypeVar("T")
U = TypeVar("U")


def checked_sample_indices(info: Info, indices: Iterable[int], *, any_epoch: bool = False) -> Ints:
    """Check a user's indices. With `any_epoch`, a mix's may go on past its length, as a loader's sample ids do."""
    limit = info.length
    if any_epoch and info.endless:
        indices = np.asarray(indices if hasattr(indices, "__len__") else [*indices])
        if indices.dtype.kind in "iu" and (indices >= 0).all():
            limit = MAX_LENGTH
    checked = checked_indices(indices, limit, negative=True)
    if checked.ndim != 1:
        raise TypeError(f"Give one index, or a flat list of them, not an array of shape {checked.shape}.")
    return checked


class _Indexed(Resource[OpenView]):
    """The plans that both readers run."""

    def __len__(self) -> int:
        return held_by(self).info.length

    def _indices(self, indices: Iterable[int], *, any_epoch: bool = False) -> Ints:
        return checked_sample_indices(held_by(self).info, indices, any_epoch=any_epoch)

    def _items(self, indices: Ints) -> Plan[list[Any]]:
        return list((yield from read_pass(held_by(self), indices)).items(0, len(indices)))

    def _item(self, key: Any) -> Plan[Any]:
        if isinstance(key, slice):
            return (yield from self._items(np.arange(*key.indices(len(self)), dtype=np.int64)))
        if np.ndim(key):
            raise TypeError("Index with an integer or a slice. For several samples, use read_batch(indices).")
        return (yield from self._items(self._indices([key])))[0]

    def _batch(self, indices: Iterable[int]) -> Plan[Any]:
        checked = self._indices(indices, any_epoch=True)
        return (yield from read_pass(held_by(self), checked)).batch(0, len(checked))

    def _trace(self, index: int) -> Plan[list[Trace]]:
        return held_by(self).trace(int(self._indices([index], any_epoch=True)[0]))


class ViewReader(_Indexed, SyncResource[OpenView], Sequence[T]):
    """A view's samples as a sequence. A slice gives a list. Safe to share between threads."""

    @overload
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: Any) -> Any:
        return run(self._item(key))

    def __getitems__(self, indices: Iterable[int]) -> list[T]:
        """Read a list of samples in one go."""
        return run(self._items(self._indices(indices)))

    def __iter__(self) -> Iterator[T]:
        view = held_by(self)
        length, size = view.info.length, view.info.group_size
        groups = (np.arange(start, min(start + size, length)) for start in range(0, length, size))
        for samples in ReadAhead(read_pass(view, indices) for indices in groups):
            yield from samples.items(0, samples.count)

    def read_batch(self, indices: Iterable[int]) -> Any:
        """Read samples stacked into writable `(batch, ...)` arrays, or as a list if they are ragged."""
        return run(self._batch(indices))

    def trace(self, index: int) -> list[Trace]:
        """Return the records that a sample is made of, in order."""
        return run(self._trace(index))


class AsyncViewReader(_Indexed, AsyncResource[OpenView], Generic[T]):
    """A `ViewReader` whose reads are awaited: `await reader[i]`, `await reader[a:b]`. `len` is not."""

    __iter__ = None  # Python would otherwise iterate by index, and get coroutines without end.

    async def _run(self, plan: Plan[U]) -> U:
        import asyncio

        # A user's function would block the event loop.
        return await (asyncio.to_thread(run, plan) if held_by(self).info.runs_user_code else run_async(plan))

    async def __getitem__(self, key: SupportsIndex | slice) -> Any:
        return await self._run(self._item(key))

    async def __getitems__(self, indices: Iterable[int]) -> list[T]:
        """Read a list of samples in one go."""
        return await self._run(self._items(self._indices(indices)))

    async def read_batch(self, indices: Iterable[int]) -> Any:
        """Read samples stacked into writable `(batch, ...)` arrays, or as a list if they are ragged."""
        return await self._run(self._batch(indices))

    async def trace(self, index: int) -> list[Trace]:
        """Return the records that a sample is made of, in order."""
        return await self._run(self._trace(index))
