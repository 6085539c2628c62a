"""Epochs over a stream of unknown length, under the rules of `BatchLoader`.

The position moves only when a batch is handed to the caller, and whatever was read ahead is disposable.
"""

from __future__ import annotations

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any, Self, TypeAlias

from guideloom._support import flag, whole_number
from guideloom.engine._checkpoint import check_state, differences
from guideloom.engine._stages import State
from guideloom.errors import CheckpointError, ClosedError

STATE_VERSION = 1

# Each batch comes with the state that resumes after it, or with None if it ends the epoch.
Batches: TypeAlias = Generator[tuple[Any, State | None], None, None]


def count_batches(source: Any, batch_size: int, drop_last: bool) -> int:
    if not isinstance(source, Sized):
        raise TypeError("The source is a stream, so its batches cannot be counted. Give the trainer a number of steps.")
    whole, rest = divmod(len(source), batch_size)
    return whole + (rest > 0 and not drop_last)


class StreamLoader(ABC):
    """One loop over it is one epoch. A subclass says how to run an epoch from a state."""

    def __init__(self, state_keys: tuple[str, ...], *, one_shot: bool = False) -> None:
        self._state_keys, self._one_shot = state_keys, one_shot
        self._position = self._pass_start = self._start_of(0)
        self._current: weakref.ref[_Pass] | None = None  # Weak, so that `break` stops the workers.
        self._only: _Pass | None = None

    @abstractmethod
    def _batches(self, epoch: int, start: State) -> Batches: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return all that a saved position depends on."""

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        return self._position[0]

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. For the current one, do nothing, so that a restored position stays."""
        if whole_number("epoch", epoch) != self.epoch:
            self._move_to(self._start_of(int(epoch)))

    def __iter__(self) -> Iterator[Any]:
        """Start from where this epoch's pass began: its start, or the restored position. Older iterators retire.

        A one-shot source cannot go back, so there every loop goes on where the last one stopped.
        """
        if self._one_shot:
            if self._only and self._only.finished:
                warnings.warn("The source is a one-shot iterator that is used up. Give a list instead.", stacklevel=2)
            self._only = self._only or self._new_pass()
            return self._only
        return self._new_pass()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict."""
        position = dict(zip(("epoch", *self._state_keys), self._position, strict=True))
        return {"version": STATE_VERSION, **position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position, under any batch size.

        If the data or the settings differ from the saved ones, or the source cannot be read again, the batches that
        follow may be others. That is an error, unless `strict` is False.
        """
        saved = check_state(state, self.state_dict())
        if not flag("strict", strict):
            saved["checksum"] = 0
        elif changes := differences(saved, self._settings()):
            raise CheckpointError(
                f"The state belongs to other data or settings: {'; '.join(changes)}. Change them back to resume "
                "exactly, or pass strict=False to go on from the same position with other samples."
            )
        elif self._one_shot and any(saved[key] for key in self._state_keys):
            raise CheckpointError(
                "The source is a one-shot iterator, such as a generator, so it cannot be rewound to resume exactly. "
                "Give an object whose __iter__ starts afresh, or pass strict=False to skip as many records of this one."
            )
        self._move_to(tuple(saved[key] for key in ("epoch", *self._state_keys)))

    def close(self) -> None:
        """Stop reading. The position stays, and the loader can be used again."""
        if self._current and (iterator := self._current()):
            iterator.close()
        self._only = None

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_current": None, "_only": None}

    def _start_of(self, epoch: int) -> State:
        return (epoch, *[0] * len(self._state_keys))

    def _move_to(self, position: State) -> None:
        """Go somewhere else. An iterator that is under way goes on from there."""
        if self._current and (iterator := self._current()):
            iterator.stop()
        self._position = self._pass_start = position

    def _new_pass(self) -> _Pass:
        self.close()
        self._position = self._pass_start
        iterator = _Pass(self)
        self._current = weakref.ref(iterator)
        return iterator


class _Pass(Iterator[Any]):
    """Delivers batches up to the end of the epoch. Nothing is read before the first `next()`."""

    def __init__(self, loader: StreamLoader) -> None:
        self._loader = loader
        self._batches: Batches | None = None
        self.finished = self._retired = False

    def __next__(self) -> Any:
        loader = self._loader
        if self.finished:
            raise StopIteration
        if self._retired:
            raise ClosedError("This iterator was retired by close() or by a newer iter(loader). Use a new one.")
        epoch, start = loader.epoch, loader._position[1:]
        self._batches = self._batches or loader._batches(epoch, start)
        try:
            batch, state = next(self._batches)
        except StopIteration:
            if not any(start):
                self.finished = True
                raise
            # Restored under a larger batch, the rest of an epoch may not fill one step. Then that epoch is over.
            loader._move_to(loader._start_of(epoch + 1))
            return next(self)
        except BaseException:
            self.stop()
            raise
        if state is None:
            loader._move_to(loader._start_of(epoch + 1))
            self.finished = True
        else:
            loader._position = (epoch, *state)
        return batch

    def stop(self) -> None:
        batches, self._batches = self._batches, None
        if batches is not None:
            batches.close()

    def close(self) -> None:
        self._retired = True
        self.stop()
