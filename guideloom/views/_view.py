"""What all views share: their two readers, their maps, and use as a map-style dataset."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Generic, SupportsIndex, TypeVar, overload

import numpy as np

from guideloom._core import Ints, PerProcess, calling_frames, checked_indices, whole_number
from guideloom._io import Plan, ReadAhead, run, run_async
from guideloom.storage import AsyncResource, Resource, Storage, SyncResource
from guideloom.views._mapped import OpenMap, has_random_map
from guideloom.views._open_view import OpenView, Trace, read_pass, refuse_flaws
from guideloom.views.order import MAX_LENGTH

T = TypeVar("T")
U = TypeVar("U")

_IF_UNDER_WAY = (
    "To go on with a run that is under way in another library's loader, or in a class of your own, give that "
    "view.sync_reader().open() in the place of the view."
)


class _Indexed(Resource[OpenView]):
    def __len__(self) -> int:
        return self._opened.info.length

    def _indices(self, indices: Iterable[int], *, any_epoch: bool = False) -> Ints:
        """Check indices. With `any_epoch`, those of a mix may go on past its length, as a loader's sample ids do."""
        limit = len(self)
        if any_epoch and self._opened.info.endless:
            indices = np.asarray(indices if hasattr(indices, "__len__") else [*indices])
            limit = MAX_LENGTH if indices.dtype.kind in "iu" and (indices >= 0).all() else limit
        checked = checked_indices(indices, limit, negative=True)
        if checked.ndim != 1:
            raise TypeError(f"Give one index, or a flat list of them, not an array of shape {checked.shape}.")
        return checked

    def _items(self, indices: Ints) -> Plan[list[Any]]:
        return list((yield from read_pass(self._opened, indices)).items(0, len(indices)))

    def _item(self, key: Any) -> Plan[Any]:
        if isinstance(key, slice):
            return (yield from self._items(np.arange(*key.indices(len(self)), dtype=np.int64)))
        if np.ndim(key):
            raise TypeError("Index with an integer or a slice. For several samples, use read_batch(indices).")
        return (yield from self._items(self._indices([key])))[0]

    def _batch(self, indices: Iterable[int]) -> Plan[Any]:
        checked = self._indices(indices, any_epoch=True)
        return (yield from read_pass(self._opened, checked)).batch(0, len(checked))

    def _trace(self, index: int) -> Plan[list[Trace]]:
        return self._opened.trace(int(self._indices([index], any_epoch=True)[0]))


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
        view, length = self._opened, len(self)
        size = view.info.group_size
        groups = (np.arange(start, min(start + size, length)) for start in range(0, length, size))
        for samples in ReadAhead(read_pass(view, indices) for indices in groups):
            yield from samples.items(0, samples.count)

    @cached_property
    def _has_random_map(self) -> bool:
        return has_random_map(self._opened)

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
        return await (asyncio.to_thread(run, plan) if self._opened.info.runs_user_code else run_async(plan))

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


class View(ABC, Generic[T]):
    """The base of all views. Subclassing it is not supported: use `map`, `random_map` or `SequenceDataset`.

    A view can also be indexed itself, as torch's `DataLoader` does. It then keeps one reader open in each process.
    """

    @abstractmethod
    def _open(self) -> OpenView: ...

    def _of_records(self) -> Storage[Any, T] | None:
        """Return the storage, if this view's samples are nothing but some of its records."""
        return None

    def map(self, function: Callable[[T], U], *, name: str | None = None) -> View[U]:
        """Return a view of `function(sample)`, with this one's order, stages and `trace`.

        The function runs in a loader's workers. A checkpoint cannot tell that it has changed, but does know `name`.
        """
        return _MappedView(self, function, name, None)

    def random_map(
        self, function: Callable[[T, np.random.Generator], U], *, seed: int = 0, name: str | None = None
    ) -> View[U]:
        """Return a view of `function(sample, rng)`, as `map` does.

        The NumPy generator follows from `seed`, the sample and the pass over it. So it is new in each epoch of a loader
        and each pass of a mix, and the same under any workers, batch size and world size, and after a restore.
        """
        return _MappedView(self, function, name, whole_number("seed", seed))

    def sync_reader(self) -> ViewReader[T]:
        """Make a reader, to use in a `with` block."""
        return ViewReader(self._open)

    def async_reader(self) -> AsyncViewReader[T]:
        """Make a reader, to use in an `async with` block."""
        return AsyncViewReader(self._open)

    def _reader(self) -> ViewReader[T]:
        own: PerProcess[ViewReader[T]] = vars(self).setdefault("_own", PerProcess())
        # Of a copy: a reader that referred back to this view would hold its files until the next collection.
        return own.get(lambda: copy(self).sync_reader().open())

    def _reader_for_a_run(self) -> ViewReader[T]:
        """Return the reader for indexing the view itself, which is how other libraries' loaders start a run on it."""
        reader = self._reader()
        if flaws := reader._opened.info.flaws:
            refuse_flaws([*flaws, _IF_UNDER_WAY])
        if reader._has_random_map and _torchs_loader_is_calling():
            raise ValueError(
                "torch's DataLoader does not tell a dataset the epoch, so random_map would draw the same numbers in "
                "every epoch. Use StatefulDataLoader. If every epoch should be the same, as in validation, give "
                "torch's loader view.sync_reader().open()."
            )
        return reader

    def __len__(self) -> int:
        return len(self._reader())

    @overload
    def __getitem__(self, key: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, key: slice) -> list[T]: ...
    def __getitem__(self, key: Any) -> Any:
        return self._reader_for_a_run()[key]

    def __getitems__(self, indices: Iterable[int]) -> list[T]:
        reader = self._reader_for_a_run()
        if reader._opened.info.staged and _torchs_loader_is_calling():
            indices = list(indices)
            if np.count_nonzero(np.diff(indices) < 0) > 1:  # A distributed sampler may wrap around once, at its end.
                raise ValueError(
                    "A shuffling sampler would undo the stages of the mix in this view. Give torch's DataLoader "
                    "shuffle=False, since a mix is shuffled already, or use StatefulDataLoader."
                )
        return reader.__getitems__(indices)

    def __iter__(self) -> Iterator[T]:
        return iter(self._reader_for_a_run())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own"}


class _MappedView(View[T]):
    def __init__(self, view: View[Any], function: Callable[..., T], name: str | None, seed: int | None) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, not {function!r}.")
        self.view, self.function, self.name, self.seed = view, function, checked_name(name), seed

    def _open(self) -> OpenView:
        return OpenMap(self.view._open(), self.function, self.name, self.seed)

    def __repr__(self) -> str:
        function = getattr(self.function, "__qualname__", type(self.function).__name__)
        return f"{self.view!r}.{'map' if self.seed is None else 'random_map'}({function})"


def _torchs_loader_is_calling() -> bool:
    return any(calling_frames("torch.utils.data._utils.fetch"))


def checked_name(name: str | None) -> str | None:
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string or None, not {name!r}.")
    return name
