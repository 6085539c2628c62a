"""`EpochLoader`: epochs, loops that are left early, and states. A front end adds its arguments and fills in hooks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

from guideloom._core import flag, keep_freed_memory, whole_number
from guideloom.loader.engine._checkpoint import check_global_batch, check_restore, check_state, position_in
from guideloom.loader.engine._cursor import Cursor, CursorState, EpochIterator, ResumableBatches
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
from guideloom.views.states import STATE_VERSION, StateNotes, data_entries, position_of


class EpochLoader(ABC):
    """A loader over which one loop is one epoch."""

    def __init__(self, state_keys: tuple[str, ...]) -> None:
        """`state_keys` name the numbers that say how far an epoch is."""
        keep_freed_memory()
        self._state_keys = state_keys
        self._cursor = Cursor(len(state_keys))
        self._is_restored = False
        self._planned_stop: float = math.inf  # The position at which a trainer will end the run.
        self._epoch_was_set_at: tuple[int, CursorState] | None = None  # The position after the latest `set_epoch`.
        self._lightnings_position: tuple[int, CursorState] | None = None  # If Lightning has read a batch beyond it.

    # The hooks, which a front end overrides.

    @abstractmethod
    def _epoch_batches(self, epoch: int, start: CursorState) -> ResumableBatches:
        """Yield the rest of an epoch, from a state of the cursor on."""

    @abstractmethod
    def _global_batch(self) -> int:
        """Count the samples of a step over all ranks."""

    @abstractmethod
    def _saved_settings(self) -> dict[str, Any]:
        """Return the state's entries for all that a position depends on, apart from the data."""

    def _saved_notes(self) -> StateNotes:
        """Return what the state must hold, but has no key for."""
        return StateNotes()

    def _settings_to_compare(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that a saved state must share."""
        return self._saved_settings()

    def _restore_state(self, saved: dict[str, Any], strict: bool) -> None:
        """Take over a state that has been checked."""
        self._cursor.restore(saved["epoch"], tuple(saved[key] for key in self._state_keys))

    def _source_view(self) -> OpenView | None:
        """Return the source as an open view, or None if it has no random access."""
        return None

    def _source_info(self) -> Info | None:
        view = self._source_view()
        return view.info if view else None

    def _is_shuffled(self) -> bool:
        return False

    def _design_flaws(self) -> tuple[str, ...]:
        """Return why no new run may start with this data and these settings."""
        info = self._source_info()
        return info.flaws if info else ()

    def _release_resources(self) -> None:  # noqa: B027
        """Let go of the files and processes that outlast an epoch."""

    # What all front ends share.

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. It turns as soon as an epoch's last batch is delivered."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int, *, restart: bool = False) -> None:
        """Go to the start of another epoch. For the current epoch, do nothing, so that a restored position stays.

        If a state from an epoch's last step was just restored, nothing is left of that epoch, so its pass is empty.
        With `restart`, go to the epoch's start in any case.
        """
        epoch = whole_number("epoch", epoch)
        cursor = self._cursor
        is_finished = not flag("restart", restart) and epoch == self._epoch_finished_before_restore()
        if is_finished:
            cursor.rewind()
        elif restart or epoch != self.epoch:
            cursor.jump_to(epoch)
        cursor.next_pass_is_empty = is_finished
        self._epoch_was_set_at = cursor.epoch, cursor.state

    def _epoch_finished_before_restore(self) -> int | None:
        """Return the epoch that a state which was just restored had finished, if it was saved between two epochs."""
        cursor = self._cursor
        if cursor.restored_at != cursor.pass_start or not cursor.has_only_peeked:
            return None
        is_between_epochs = not any(cursor.pass_start[1]) or self.epoch != cursor.epoch
        return self.epoch - 1 if is_between_epochs else None

    def __iter__(self) -> Iterator[Any]:
        """Give the rest of the epoch. Older iterators of this loader stop working.

        A shuffled loader or a mix goes on after the last batch delivered, unless that batch was its very first: a
        peek's batch comes again. Any other loader goes back to the epoch's start, or to the restored position.
        """
        if not self._is_restored and not self._cursor.delivered:
            catch_up_with_lightning(self, self.set_epoch)
        epoch_was_just_set = self._epoch_was_set_at == (self._cursor.epoch, self._cursor.state)
        self._epoch_was_set_at = None
        if epoch_was_just_set and self._continues_the_pass() and not lightning_is_calling():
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
        if not self._continues_the_pass():
            self._cursor.rewind()
        return self._cursor.iterate(self._start_epoch)

    def _continues_the_pass(self) -> bool:
        """Say whether a new loop continues a pass that is under way."""
        if not self._cursor.is_within_a_pass or self._cursor.has_only_peeked:
            return False
        if lightning_is_evaluating():  # Its sanity check takes two batches, and its next loop expects all batches.
            return False
        info = self._source_info()
        return self._is_shuffled() or (info is not None and (info.endless or info.staged))

    def _start_epoch(self, epoch: int, start: CursorState) -> ResumableBatches:
        if not self._is_restored:
            refuse_flaws(self._design_flaws())
        if view := self._source_view():
            view.check_passes(int(min((epoch + 1) * view.info.length, self._planned_stop)))
        return self._epoch_batches(epoch, start)

    def _note_lightnings_position(self) -> None:
        self._lightnings_position = self._cursor.epoch, self._cursor.state

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as a flat, JSON-safe dict."""
        epoch, numbers = self._cursor.epoch, self._cursor.state
        info = self._source_info()
        notes = self._saved_notes()
        if lightning_is_calling():
            epoch, numbers = self._lightnings_position or (epoch, numbers)
            notes = notes._replace(global_batch=self._global_batch() if info else None)
        data = data_entries(info.description, notes) if info else {}
        position = dict(zip(self._state_keys, numbers, strict=True))
        return {"version": STATE_VERSION, "epoch": epoch, **position, **self._saved_settings(), **data}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go to a saved position, under any batch size.

        If the data, the view or the order's settings differ from the saved ones, the position means other samples.
        That is an error or, if `strict` is False, a warning.
        """
        saved = check_state(state, self.state_dict())
        info = self._source_info()
        position = position_of("state", saved, in_any_order=True) if info and info.endless else None
        check_restore(saved, self._settings_to_compare(saved), info, position, flag("strict", strict))
        if info:
            if saved["observation_offset"] and lightning_resumes_within_an_epoch():
                check_global_batch(saved, self._global_batch())
            saved["epoch"], saved["observation_offset"] = position_in(saved, info)
        self._restore_state(saved, strict)
        self._is_restored = True

    def close(self) -> None:
        """Stop the workers and let go of the files. The position stays, and the loader can be used again.

        Any thread may call this. A loop that is waiting for a batch then gets a `ClosedError`, once its read ends.
        """
        self._cursor.retire(then=self._release_resources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
