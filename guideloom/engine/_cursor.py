"""A loader's place in its epochs, and the iterator that moves it.

The position moves only when a batch is handed to the caller. Whatever was read ahead is therefore disposable: after an
error, a restore or `set_epoch`, the pipeline is dropped, and the next `next()` builds one from the position.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

from guideloom.errors import ClosedError


class Position(NamedTuple):
    epoch: int
    offset: int  # Samples of this epoch that were delivered, over all ranks.


class Pass(NamedTuple):
    """The rest of an epoch: `steps` batches from `start` on, each of which moves the offset by `stride`."""

    start: Position
    steps: int
    stride: int
    batches: Generator[Any, None, None]


Starter: TypeAlias = Callable[[Position], Pass]


class Cursor:
    def __init__(self) -> None:
        self.epoch = self.offset = 0
        self.pass_start = Position(0, 0)
        self._current: weakref.ref[EpochIterator] | None = None  # Weak, so that `break` stops the workers.

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset)

    def move_to(self, position: Position) -> None:
        """Go somewhere else. An iterator that is under way goes on from there."""
        if iterator := self._iterator():
            iterator.stop()
        self.pass_start = position
        self.epoch, self.offset = position

    def iterate(self, starter: Starter) -> EpochIterator:
        """Retire the old iterator, and go back to where its pass began."""
        self.retire()
        self.move_to(self.pass_start)
        iterator = EpochIterator(self, starter)
        self._current = weakref.ref(iterator)
        return iterator

    def retire(self) -> None:
        if iterator := self._iterator():
            iterator.close()

    def _iterator(self) -> EpochIterator | None:
        return None if self._current is None else self._current()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None}


class EpochIterator(Iterator[Any]):
    """Delivers batches up to the end of the epoch. Nothing is read or started before the first `next()`."""

    def __init__(self, cursor: Cursor, starter: Starter) -> None:
        self._cursor, self._starter = cursor, starter
        self._batches: Generator[Any, None, None] | None = None
        self._left = self._stride = 0
        self._finished = self._retired = False

    def __next__(self) -> Any:
        cursor = self._cursor
        batches = self._batches or self._start()
        try:
            batch = next(batches)
        except BaseException:
            self.stop()
            raise
        self._left -= 1
        if self._left:
            cursor.offset += self._stride
        else:  # Trainers stop after len(loader) batches and never ask for more, so the epoch must turn now.
            cursor.move_to(Position(cursor.epoch + 1, 0))
            self._finished = True
        return batch

    def _start(self) -> Generator[Any, None, None]:
        if self._finished:
            raise StopIteration
        if self._retired:
            raise ClosedError("This iterator was retired by close() or by a newer iter(loader). Use a new one.")
        start, self._left, self._stride, self._batches = self._starter(self._cursor.position)
        if start != self._cursor.position:
            self._cursor.pass_start = start
            self._cursor.epoch, self._cursor.offset = start
        return self._batches

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def close(self) -> None:
        self._retired = True
        self.stop()
