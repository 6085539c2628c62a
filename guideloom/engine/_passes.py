"""Epochs over a stream of unknown length, under the rules of `BatchLoader`."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from typing import Any, Self

from guideloom._support import flag, whole_number
from guideloom.engine._checkpoint import check_settings, check_state
from guideloom.engine._cursor import Batches, Cursor, EpochIterator
from guideloom.engine._identity import Identity
from guideloom.engine._stages import State
from guideloom.errors import CheckpointError

STATE_VERSION = 1


def count_batches(source: Any, batch_size: int, drop_last: bool) -> int:
    if not isinstance(source, Sized):
        raise TypeError("The source is a stream, so its batches cannot be counted. Give the trainer a number of steps.")
    whole, rest = divmod(len(source), batch_size)
    return whole + (rest > 0 and not drop_last)


class StreamLoader(ABC):
    """One loop over it is one epoch. A subclass says how to run an epoch from a state."""

    def __init__(self, state_keys: tuple[str, ...], *, one_shot: bool = False) -> None:
        self._state_keys, self._one_shot = state_keys, one_shot
        self._cursor = Cursor(len(state_keys))
        self._only: EpochIterator | None = None  # The one pass over a one-shot source,
        self._begun = False  # and whether rows have been taken from that source.

    @abstractmethod
    def _batches(self, epoch: int, start: State) -> Batches: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return all that a saved position depends on, besides `_identity`."""

    def _identity(self) -> Identity | None:
        return None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. For the current one, do nothing, so that a restored position stays."""
        if whole_number("epoch", epoch) != self.epoch:
            self._cursor.move_to(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        """Start from where this epoch's pass began: its start, or the restored position. Older iterators retire.

        A one-shot source cannot go back, so there every loop goes on where the last one stopped.
        """
        if not self._one_shot:
            return self._cursor.iterate(self._batches)
        if self._only and self._only._finished:
            warnings.warn("The source is a one-shot iterator that is used up. Give a list instead.", stacklevel=2)
        elif self._only is None or self._only._retired:
            self._only = self._cursor.iterate(self._onward)
        return self._only

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict."""
        state = dict(zip(self._state_keys, self._cursor.state, strict=True))
        data = identity.stored() if (identity := self._identity()) else {}
        return {"version": STATE_VERSION, "epoch": self.epoch, **state, **self._settings(), **data}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position, under any batch size.

        If the data or the settings differ from the saved ones, or the source cannot be read again, the batches that
        follow may be others. That is an error or, if `strict` is False, a warning.
        """
        saved = check_state(state, self.state_dict())
        check_settings(saved, self._settings(), self._identity(), flag("strict", strict))
        if not strict:
            saved["checksum"], self._begun = 0, False
        elif self._one_shot and any(saved[key] for key in self._state_keys):
            raise CheckpointError(
                "The source is a one-shot iterator, such as a generator, so it cannot be rewound to resume "
                "exactly. Give an object whose __iter__ starts afresh, or pass strict=False to skip as many "
                "records of this one."
            )
        self._cursor.move_to(*self._position_in(saved))

    def _position_in(self, saved: Mapping[str, Any]) -> tuple[int, State]:
        return saved["epoch"], tuple(saved[key] for key in self._state_keys)

    def close(self) -> None:
        """Stop reading. The position stays, and the loader can be used again."""
        self._cursor.retire()

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_only": None}

    def _onward(self, epoch: int, start: State) -> Batches:
        """Read a one-shot source from where it stands. Only the first run may have a restored position to skip to."""
        if self._begun:
            message = "The source is a one-shot iterator that was interrupted, so the rows read ahead are lost."
            warnings.warn(message, stacklevel=4)
            start = self._cursor.beginning
        self._begun = True
        return self._batches(epoch, start)
