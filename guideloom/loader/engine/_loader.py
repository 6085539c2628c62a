"""What loaders with epochs share. A front end adds its arguments, and says how to run an epoch from a state."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sized
from contextlib import closing
from typing import Any, Self

from guideloom._core import flag, whole_number
from guideloom.errors import CheckpointError
from guideloom.loader.engine._checkpoint import (
    STATE_VERSION,
    check_global_batch,
    check_planned_amendments,
    check_state,
    differences,
    identity,
    position_in,
    report_differences,
    with_note,
)
from guideloom.loader.engine._cursor import Batches, Cursor, EpochIterator, State
from guideloom.loader.engine._frameworks import (
    AccumulatedBatches,
    ReadAheadWatch,
    accelerate_is_accumulating,
    catch_up_with_lightning,
    lightning_is_calling,
    lightning_is_evaluating,
    lightning_resumes_within_an_epoch,
)
from guideloom.views import Info, OpenView, refuse_flaws
from guideloom.views.mix import position_of

_USED_UP = (
    "The data loader produced no batches, because its source is a one-shot iterator, such as a generator, that is used "
    "up. For more than one pass, give a list, or an object whose __iter__ starts afresh."
)


class Loader(ABC):
    """One loop over it is one epoch. `state_keys` name the numbers that say how far an epoch is."""

    _planned_stop: float = math.inf  # The position at which a trainer will end the run.

    def __init__(self, state_keys: tuple[str, ...]) -> None:
        self._state_keys, self._cursor = state_keys, Cursor(len(state_keys))
        self._is_restored = False
        self._epoch_was_set_at: tuple[int, State] | None = None  # The position after the latest `set_epoch`.
        self._lightnings_position: tuple[int, State] | None = None  # If Lightning has read a batch beyond it.

    @abstractmethod
    def _batches(self, epoch: int, start: State) -> Batches: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Return all that a saved position depends on, besides `_data`."""

    def _view(self) -> OpenView | None:
        """Open the source, if it has random access."""
        return None

    def _data(self) -> Info | None:
        view = self._view()
        return view.info if view else None

    def _is_shuffled(self) -> bool:
        return False

    @abstractmethod
    def _global_batch(self) -> int:
        """Count the samples of a step over all ranks."""

    def _flaws(self) -> tuple[str, ...]:
        """Return why no new run may start with this data and these settings."""
        data = self._data()
        return data.flaws if data else ()

    def _run(self, epoch: int, start: State) -> Batches:
        if not self._is_restored:
            refuse_flaws(self._flaws())
        if view := self._view():
            view.check_passes(int(min((epoch + 1) * view.info.length, self._planned_stop)))
        return self._batches(epoch, start)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int, *, restart: bool = False) -> None:
        """Go to the start of another epoch. For the current one, do nothing, so that a restored position stays.

        If a state from an epoch's last step was just restored, nothing is left of that epoch, so its pass is empty.
        With `restart`, go to the epoch's start in any case.
        """
        epoch, cursor = whole_number("epoch", epoch), self._cursor
        is_finished = not flag("restart", restart) and epoch == self._epoch_finished_before_restore()
        if is_finished:
            cursor.rewind()
        elif restart or epoch != self.epoch:
            cursor.jump_to(epoch)
        cursor.next_pass_is_empty = is_finished
        self._epoch_was_set_at = cursor.epoch, cursor.state

    def _epoch_finished_before_restore(self) -> int | None:
        cursor = self._cursor
        if cursor.restored_at != cursor.pass_start or not cursor.has_only_peeked:
            return None
        is_between_epochs = not any(cursor.pass_start[1]) or self.epoch != cursor.epoch
        return self.epoch - 1 if is_between_epochs else None

    def __iter__(self) -> Iterator[Any]:
        """Give the rest of the epoch. Older iterators retire.

        A shuffled loader or a mix goes on after the last batch delivered, unless that was its very first: a peek's
        batch comes again. Any other loader goes back to the epoch's start, or to the restored position.
        """
        if not self._is_restored and not self._cursor.delivered:
            catch_up_with_lightning(self, self.set_epoch)
        set_at, self._epoch_was_set_at = self._epoch_was_set_at, None
        if set_at == (self._cursor.epoch, self._cursor.state) and self._goes_on() and not lightning_is_calling():
            raise ValueError(
                f"set_epoch({self.epoch}) was called when that epoch was partly read, so this loop could go on or "
                f"begin again. To go on, leave out that call. To begin again, call loader.set_epoch({self.epoch}, "
                "restart=True)."
            )
        iterator = self._epoch_iterator()
        self._lightnings_position = None
        if lightning_is_calling():
            return ReadAheadWatch(iterator, self._note_lightnings_position)
        if accelerate_is_accumulating():
            return AccumulatedBatches(iterator, lambda: iterator.finished)
        return iterator

    def _epoch_iterator(self) -> EpochIterator:
        self._cursor.retire()
        if not self._goes_on():
            self._rewind()
        return self._cursor.iterate(self._run)

    def _goes_on(self) -> bool:
        """Say whether a new loop continues a pass that is under way."""
        if not self._cursor.is_within_a_pass or self._cursor.has_only_peeked:
            return False
        if lightning_is_evaluating():  # Its sanity check takes two batches, and then it expects all of them.
            return False
        data = self._data()
        return self._is_shuffled() or (data is not None and (data.endless or data.staged))

    def _rewind(self) -> None:
        self._cursor.rewind()

    def _note_lightnings_position(self) -> None:
        self._lightnings_position = self._cursor.epoch, self._cursor.state

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict."""
        epoch, numbers = self._cursor.epoch, self._cursor.state
        data = identity(info.description) if (info := self._data()) else {}
        if lightning_is_calling():
            epoch, numbers = self._lightnings_position or (epoch, numbers)
            if data:
                data["data_fingerprint"] = with_note(data["data_fingerprint"], "global_batch", self._global_batch())
        position = dict(zip(self._state_keys, numbers, strict=True))
        return {"version": STATE_VERSION, "epoch": epoch, **position, **self._settings(), **data}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position, under any batch size.

        If the data, the view or the order's settings differ from the saved ones, the position means other samples.
        That is an error or, if `strict` is False, a warning.
        """
        saved, data = check_state(state, self.state_dict()), self._data()
        position = position_of("state", saved, in_any_order=True) if data and data.endless else None
        changes = differences(saved, self._checked_settings(saved), data.description if data else None, position)
        report_differences(changes, flag("strict", strict))
        if data and not changes:
            check_planned_amendments(saved, data.description, strict)
        if data:
            if saved["observation_offset"] and lightning_resumes_within_an_epoch():
                check_global_batch(saved, self._global_batch())
            refuse_flaws(data.flaws_since(saved["view"]))
            saved["epoch"], saved["observation_offset"] = position_in(saved, data)
        self._restore(saved, strict)
        self._is_restored = True

    def _checked_settings(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that a saved state must share."""
        return self._settings()

    def _restore(self, saved: dict[str, Any], strict: bool) -> None:
        self._cursor.restore(saved["epoch"], tuple(saved[key] for key in self._state_keys))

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
        self._kept: EpochIterator | None = None  # A stream's pass, for the next loop to go on with.
        self._begun = False  # Whether rows have been taken from a one-shot source,
        self._ended = False  # and whether its pass came to its end.

    def __len__(self) -> int:
        """Count the batches of an epoch. A stream has no length."""
        if not isinstance(self._source, Sized):
            raise TypeError(
                "The source is a stream, so its batches cannot be counted. Give the trainer a number of steps."
            )
        whole, rest = divmod(len(self._source), self._global_batch())
        return whole + (rest > 0 and not self._drop_last)

    def _global_batch(self) -> int:
        return self.batch_size

    def __bool__(self) -> bool:
        return True  # Or `if loader:` would ask a stream for its length.

    def _epoch_iterator(self) -> EpochIterator:
        """Keep a stream's pass for the next loop, if that goes on: a new pass would read the stream from its start."""
        kept = self._kept
        is_under_way = kept is not None and not kept.finished and not kept.retired
        if isinstance(self._source, Iterator):  # It cannot go back, so even a peek uses its batch up.
            if not is_under_way:
                self._ended |= self._begun and kept is not None and kept.finished
                kept = self._cursor.iterate(self._onward)
        elif not self._is_shuffled() or self._data():
            return super()._epoch_iterator()
        elif not (is_under_way and self._goes_on()):
            kept = super()._epoch_iterator()
        assert kept is not None
        self._kept = kept
        return kept

    def _run(self, epoch: int, start: State) -> Batches:
        batches = super()._run(epoch, start)
        is_further_pass = self._cursor.delivered > 0 and not any(start)
        return _unless_used_up(batches) if is_further_pass and not isinstance(self._source, Sized) else batches

    def _onward(self, epoch: int, start: State) -> Batches:
        """Read a one-shot source, which can be done only once."""
        source = self._source
        if self._ended or (inspect.isgenerator(source) and source.gi_frame is None):
            raise RuntimeError(_USED_UP)
        if self._begun:
            raise RuntimeError(
                "The source is a one-shot iterator, and the rows read ahead were lost when its pass was interrupted. "
                "Give a list, or an object whose __iter__ starts afresh. To go on without them, make a new loader."
            )
        batches = self._run(epoch, start)
        self._begun = True
        return batches

    def _restore(self, saved: dict[str, Any], strict: bool) -> None:
        if not strict:
            saved["checksum"] = 0
            self._begun = self._ended = False
        elif isinstance(self._source, Iterator) and any(saved[key] for key in self._state_keys):
            raise CheckpointError(
                "The source is a one-shot iterator, such as a generator, so it cannot be rewound to resume exactly. "
                "Give an object whose __iter__ starts afresh, or pass strict=False to skip as many records of this one."
            )
        super()._restore(saved, strict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}


def _unless_used_up(batches: Batches) -> Batches:
    """Refuse an empty pass over a source that has given batches before. Its `__iter__` gives the same iterator."""
    with closing(batches):
        first = next(batches, None)
        if first is None:
            raise RuntimeError(_USED_UP)
        yield first
        yield from batches
