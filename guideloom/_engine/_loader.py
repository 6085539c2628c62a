"""What loaders with epochs share. A front end adds its arguments, and says how to run an epoch from a state."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from typing import Any, Self

from guideloom._engine._checkpoint import (
    STATE_VERSION,
    check_state,
    differences,
    identity,
    position_in,
    report_differences,
)
from guideloom._engine._cursor import Batches, Cursor, EpochIterator, State
from guideloom._util import flag, whole_number
from guideloom.dataset import Info, position_of, refuse_flaws
from guideloom.errors import CheckpointError


class Loader(ABC):
    """One loop over it is one epoch. `state_keys` name the numbers that say how far an epoch is."""

    def __init__(self, state_keys: tuple[str, ...]) -> None:
        self._state_keys, self._cursor = state_keys, Cursor(len(state_keys))
        self._is_restored = False

    @abstractmethod
    def _batches(self, epoch: int, start: State) -> Batches: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return all that a saved position depends on, besides `_data`."""

    def _data(self) -> Info | None:
        """Describe the source, if it has random access."""
        return None

    def _flaws(self) -> tuple[str, ...]:
        """Return why no new run may start with this data and these settings."""
        data = self._data()
        return data.flaws if data else ()

    def _run(self, epoch: int, start: State) -> Batches:
        if not self._is_restored:
            refuse_flaws(self._flaws())
        return self._batches(epoch, start)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another epoch. For the current one, do nothing, so that a restored position stays."""
        if whole_number("epoch", epoch) != self.epoch:
            self._cursor.move_to(int(epoch))

    def __iter__(self) -> Iterator[Any]:
        """Start from where this epoch's pass began: its start, or the restored position. Older iterators retire."""
        return self._cursor.iterate(self._run)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict."""
        position = dict(zip(self._state_keys, self._cursor.state, strict=True))
        data = identity(info.description) if (info := self._data()) else {}
        return {"version": STATE_VERSION, "epoch": self._cursor.epoch, **position, **self._settings(), **data}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position, under any batch size.

        If the data, the view or the order's settings differ from the saved ones, the position means other samples.
        That is an error or, if `strict` is False, a warning.
        """
        saved, data = check_state(state, self.state_dict()), self._data()
        position = position_of("state", saved, in_any_order=True) if data and data.endless else None
        changes = differences(saved, self._checked_settings(saved), data.description if data else None, position)
        report_differences(changes, flag("strict", strict))
        if data:
            saved["epoch"], saved["observation_offset"] = position_in(saved, data)
        self._restore(saved, strict)
        self._is_restored = True

    def _checked_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that a saved state must share."""
        return self._settings()

    def _restore(self, saved: dict[str, Any], strict: bool) -> None:
        self._cursor.move_to(saved["epoch"], tuple(saved[key] for key in self._state_keys))

    def close(self) -> None:
        """Stop the workers and let go of the files. The position stays, and the loader can be used again.

        Any thread may call this. A loop that is waiting for a batch then gets a `ClosedError`, once its read ends.
        """
        self._cursor.retire(then=self._release)

    def _release(self) -> None:  # noqa: B027
        """Let go of what outlasts an epoch."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class StreamLoader(Loader):
    """A loader whose source may be a stream of unknown length, and even an iterator that cannot go back."""

    def __init__(self, state_keys: tuple[str, ...], source: Any, batch_size: int, drop_last: bool) -> None:
        super().__init__(state_keys)
        self._source, self.batch_size, self._drop_last = source, batch_size, drop_last
        self._only: EpochIterator | None = None  # The one pass over a one-shot source,
        self._begun = False  # and whether rows have been taken from that source.

    def __len__(self) -> int:
        """Count the batches of an epoch. A stream has no length."""
        if not isinstance(self._source, Sized):
            raise TypeError(
                "The source is a stream, so its batches cannot be counted. Give the trainer a number of steps."
            )
        whole, rest = divmod(len(self._source), self.batch_size)
        return whole + (rest > 0 and not self._drop_last)

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def __iter__(self) -> Iterator[Any]:
        """Start from where this epoch's pass began: its start, or the restored position. Older iterators retire.

        A one-shot source cannot go back, so there every loop goes on where the last one stopped.
        """
        if not isinstance(self._source, Iterator):
            return super().__iter__()
        if self._only and self._only.finished:
            warnings.warn("The source is a one-shot iterator that is used up. Give a list instead.", stacklevel=2)
        elif self._only is None or self._only.retired:
            self._only = self._cursor.iterate(self._onward)
        return self._only

    def _onward(self, epoch: int, start: State) -> Batches:
        """Read a one-shot source from where it stands. Only the first run may have a restored position to skip to."""
        if self._begun:
            message = "The source is a one-shot iterator that was interrupted, so the rows read ahead are lost."
            warnings.warn(message, stacklevel=5)
            start = self._cursor.beginning
        self._begun = True
        return self._run(epoch, start)

    def _restore(self, saved: dict[str, Any], strict: bool) -> None:
        if not strict:
            saved["checksum"], self._begun = 0, False
        elif isinstance(self._source, Iterator) and any(saved[key] for key in self._state_keys):
            raise CheckpointError(
                "The source is a one-shot iterator, such as a generator, so it cannot be rewound to resume exactly. "
                "Give an object whose __iter__ starts afresh, or pass strict=False to skip as many records of this one."
            )
        super()._restore(saved, strict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_only": None}
