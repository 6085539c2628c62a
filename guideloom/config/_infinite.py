"""Cycling through a loader."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def infinite_batches(loader: Iterable[T]) -> Iterator[T]:
    """Yield any loader's batches, pass after pass, without keeping them. A pass with none is a `RuntimeError`."""
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            error = RuntimeError("data loader produced no batches")
            error.add_note(
                "If the data is smaller than one batch, lower the batch or block size, or turn drop_last off."
            )
            raise error
