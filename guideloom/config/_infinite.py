"""Cycling through a loader."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def infinite_batches(loader: Iterable[T]) -> Iterator[T]:
    """Yield any loader's batches, pass after pass, without keeping them. An empty pass is a `RuntimeError`.

    After an error it can be asked again. Our loaders then try the same batch once more.
    """
    return _Cycle(loader)


class _Cycle(Iterator[T]):
    """Not a generator, because an error would end a generator for good."""

    def __init__(self, loader: Iterable[T]) -> None:
        self._loader: Iterable[T] | None = loader
        self._pass: Iterator[T] = iter(())

    def __next__(self) -> T:
        if self._loader is None:
            raise StopIteration
        try:
            return next(self._pass)
        except StopIteration:
            pass
        self._pass = iter(self._loader)
        with suppress(StopIteration):
            return next(self._pass)
        error = RuntimeError("data loader produced no batches")
        error.add_note("If the data is smaller than one batch, lower the batch or block size, or turn drop_last off.")
        raise error

    def close(self) -> None:
        """End the cycle, and let go of the pass that is under way."""
        self._loader, self._pass = None, iter(())
