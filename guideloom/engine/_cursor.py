"""A loader's place in its epochs, and the iterator that moves it.

The position moves only when a batch is handed to the caller. Whatever was read ahead is therefore disposable: after an
error, a restore or `set_epoch`, the pipeline is dropped, and the next `next()` builds one from the position.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias, TypeVar

from guideloom.engine._stages import State
from guideloom.errors import ClosedError

T = TypeVar("T")

# The rest of an epoch. Each batch comes with the state that resumes after it, or with None if it is the last.
Batches: TypeAlias = Generator[tuple[Any, State | None], None, None]
Starter: TypeAlias = Callable[[int, State], Batches]  # Runs an epoch from a state.


class Cursor:
    """An epoch, and a state within it: `width` numbers, which are all 0 at its start."""

    def __init__(self, width: int) -> None:
        self.beginning: State = (0,) * width
        self.epoch, self.state = self._pass_start = 0, self.beginning
        self._current: weakref.ref[EpochIterator] | None = None  # Weak, so that `break` stops the workers.

    def move_to(self, epoch: int, state: State | None = None) -> None:
        """Go somewhere else, by default to an epoch's start. An iterator that is under way goes on from there."""
        if iterator := self._iterator():
            iterator._stop()
        self.epoch, self.state = self._pass_start = epoch, state or self.beginning

    def iterate(self, starter: Starter) -> EpochIterator:
        """Retire the old iterator, and go back to where its pass began."""
        self.retire()
        self.move_to(*self._pass_start)
        iterator = EpochIterator(self, starter)
        self._current = weakref.ref(iterator)
        return iterator

    def retire(self, then: Callable[[], None] = lambda: None) -> None:
        """End the iterator that is under way, and call `then` once nothing of it runs any more."""
        if iterator := self._iterator():
            iterator._retired = True
            iterator._stop(then)
        else:
            then()

    def _iterator(self) -> EpochIterator | None:
        return None if self._current is None else self._current()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None}


class EpochIterator(Iterator[Any]):
    """Delivers batches up to the end of the epoch. Nothing is read or started before the first `next()`."""

    def __init__(self, cursor: Cursor, starter: Starter) -> None:
        self._cursor, self._starter = cursor, starter
        self._batches: Closable[tuple[Any, State | None]] | None = None
        self._finished = self._retired = False

    def __next__(self) -> Any:
        cursor = self._cursor
        batches = self._batches or self._start()
        try:
            batch, state = next(batches)
        except StopIteration:
            self._stop()
            if not any(cursor.state):
                self._finished = True
                raise
            # Restored under a larger batch, the rest of an epoch may not fill one step. Then that epoch is over.
            cursor.move_to(cursor.epoch + 1)
            return next(self)
        except BaseException:
            self._stop()
            raise
        if state is None:  # Trainers stop after len(loader) batches and never ask for more, so the epoch must turn now.
            cursor.move_to(cursor.epoch + 1)
            self._finished = True
        else:
            cursor.state = state
        return batch

    def close(self) -> None:
        """Stop the workers, and retire this iterator."""
        self._retired = True
        self._stop()

    def _start(self) -> Closable[tuple[Any, State | None]]:
        if self._finished:
            raise StopIteration
        if self._retired:
            raise ClosedError("This iterator was retired by close() or by a newer iter(loader). Use a new one.")
        self._batches = Closable(self._starter(self._cursor.epoch, self._cursor.state))
        return self._batches

    def _stop(self, then: Callable[[], None] = lambda: None) -> None:
        batches, self._batches = self._batches, None
        if batches is None:
            then()
        else:
            batches.close(then)


class Closable(Iterator[T]):
    """A generator that may be closed while it runs, by another thread or a signal handler.

    Python cannot do that, so the closing is then left to the call that is running, which raises `ClosedError`.
    """

    def __init__(self, items: Generator[T, None, None]) -> None:
        self._items, self._running = items, threading.Lock()
        self._closed = False
        self._callbacks: list[Callable[[], None]] = []

    def __next__(self) -> T:
        try:
            with self._running:
                return next(self._items)
        finally:
            if self._closed:
                self.close()
                raise ClosedError("The loader was closed while this loop waited for a batch.")

    def close(self, then: Callable[[], None] = lambda: None) -> None:
        """Close the generator, and then call `then`."""
        self._callbacks.append(then)
        self._closed = True
        if self._running.acquire(blocking=False):
            try:
                self._items.close()
                while self._callbacks:
                    self._callbacks.pop()()
            finally:
                self._running.release()
