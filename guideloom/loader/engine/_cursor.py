"""A loader's position, and the one loop that moves it.

The position moves only when a batch is handed to the caller. Whatever was read ahead is therefore disposable: after an
error, a restore or `set_epoch`, the running generator of batches is dropped, and the next `next()` starts a new one
from the position.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias

from guideloom.errors import ClosedError

CursorState: TypeAlias = tuple[int, ...]  # How far an epoch is. Each front end says what the numbers mean.
# The rest of an epoch. Each batch comes with the state that resumes after it, or with None if it is the last.
ResumableBatches: TypeAlias = Generator[tuple[Any, CursorState | None], None, None]
EpochStarter: TypeAlias = Callable[[int, CursorState], ResumableBatches]  # Runs an epoch from a state.


def _nothing() -> None:
    pass


class Cursor:
    """An epoch, and a state within the epoch: `width` numbers, which are all 0 at its start.

    A *pass* runs from where the cursor was last put (an epoch's start, or a restored position) to the epoch's end.
    """

    def __init__(self, width: int) -> None:
        self.beginning: CursorState = (0,) * width
        self.epoch = 0
        self.state = self.beginning
        self.pass_start = self.epoch, self.state
        self.delivered = 0  # The batches that were ever delivered.
        self._delivered_before_jump = 0  # Their number at the last restore or jump.
        self.restored_at: tuple[int, CursorState] | None = None
        self.next_pass_is_empty = False
        self._current: weakref.ref[EpochIterator] | None = None  # Weak, so that `break` stops the workers.

    def move_to(self, epoch: int, state: CursorState | None = None) -> None:
        """Go somewhere else, by default to an epoch's start. An iterator that is under way goes on from there."""
        if iterator := self._iterator():
            iterator._stop_workers()
        self.epoch, self.state = epoch, state or self.beginning
        self.pass_start = self.epoch, self.state
        self.next_pass_is_empty = False

    def jump_to(self, epoch: int, state: CursorState | None = None) -> None:
        """Move at the user's wish, after which the loader is as new: its next pass may be a peek."""
        self.move_to(epoch, state)
        self._delivered_before_jump = self.delivered
        self.restored_at = None

    def restore(self, epoch: int, state: CursorState) -> None:
        self.jump_to(epoch, state)
        self.restored_at = self.pass_start

    def rewind(self) -> None:
        """Go back to where this epoch's pass began: its start, or the restored position."""
        if self.is_within_a_pass:
            self.move_to(*self.pass_start)

    @property
    def is_within_a_pass(self) -> bool:
        return (self.epoch, self.state) != self.pass_start

    @property
    def has_only_peeked(self) -> bool:
        """Whether at most one batch has been delivered since the last restore or jump."""
        return self.delivered - self._delivered_before_jump <= 1

    def iterate(self, starter: EpochStarter) -> EpochIterator:
        """Retire the old iterator, and return a new iterator that starts from here."""
        self.retire()
        iterator = EpochIterator(self, starter)
        self._current = weakref.ref(iterator)
        return iterator

    def retire(self, then: Callable[[], None] = _nothing) -> None:
        """End the iterator that is under way, and call `then` once nothing of it runs any more."""
        if iterator := self._iterator():
            iterator.retired = True
            iterator._stop_workers(then)
        else:
            then()

    def _iterator(self) -> EpochIterator | None:
        return None if self._current is None else self._current()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None}


class RunLoop(Iterator[Any]):
    """Delivers batches from a cursor on, and moves it. Nothing is read or started before the first `next()`."""

    def __init__(self, cursor: Cursor, starter: EpochStarter) -> None:
        self._cursor, self._starter = cursor, starter
        self._running_batches: _ClosableBatches | None = None

    def __next__(self) -> Any:
        batches = self._running_batches or self._start_batches()
        try:
            step = batches.next()
        except BaseException:
            self._stop_workers()
            raise
        if step is None:
            return self._at_end()
        batch, state = step
        self._cursor.delivered += 1
        if state is None:
            self._after_last_batch()
        else:
            self._cursor.state = state
        return batch

    def _start_batches(self) -> _ClosableBatches:
        self._running_batches = _ClosableBatches(self._starter(self._cursor.epoch, self._cursor.state))
        return self._running_batches

    def _at_end(self) -> Any:
        """Answer `next()` when the batches have run out."""
        raise StopIteration

    def _after_last_batch(self) -> None:
        self._cursor.move_to(self._cursor.epoch + 1)

    def _stop_workers(self, then: Callable[[], None] = _nothing) -> None:
        batches, self._running_batches = self._running_batches, None
        if batches is None:
            then()
        else:
            batches.close(then)


class EpochIterator(RunLoop):
    """Runs to the end of one epoch, unless it is retired before."""

    finished = retired = False

    def close(self) -> None:
        """Stop the workers, and retire this iterator."""
        self.retired = True
        self._stop_workers()

    def _start_batches(self) -> _ClosableBatches:
        if self.finished:
            raise StopIteration
        if self.retired:
            raise ClosedError("This iterator was retired by close() or by a newer iter(loader). Use a new one.")
        if self._cursor.next_pass_is_empty:
            self._cursor.next_pass_is_empty = False
            self._cursor.restored_at = None
            self.finished = True
            raise StopIteration
        return super()._start_batches()

    def _at_end(self) -> Any:
        self._stop_workers()
        if not any(self._cursor.state):
            self.finished = True
            raise StopIteration
        # Restored under a larger batch, the rest of an epoch may not fill one step. Then that epoch is over.
        self._cursor.move_to(self._cursor.epoch + 1)
        return next(self)

    def _after_last_batch(self) -> None:
        """Turn the epoch now: trainers stop after len(loader) batches, and never ask for more."""
        super()._after_last_batch()
        self.finished = True


class _ClosableBatches:
    """A generator of batches that may be closed while it runs, by another thread or a signal handler.

    Python cannot close a running generator. So the call that is running closes it, and raises `ClosedError`.
    """

    def __init__(self, batches: ResumableBatches) -> None:
        self._batches = batches
        self._running = threading.Lock()
        self._closed = False
        self._callbacks: list[Callable[[], None]] = []

    def next(self) -> tuple[Any, CursorState | None] | None:
        try:
            with self._running:
                return next(self._batches, None)
        finally:
            if self._closed:
                self.close(_nothing)
                raise ClosedError("The loader was closed while this loop waited for a batch.")

    def close(self, then: Callable[[], None]) -> None:
        """Close the generator, and then call `then`."""
        self._callbacks.append(then)
        self._closed = True
        if self._running.acquire(blocking=False):
            try:
                self._batches.close()
                while self._callbacks:
                    self._callbacks.pop()()
            finally:
                self._running.release()
