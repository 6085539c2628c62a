"""What a loader needs if its source may be a stream."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator, Sized
from contextlib import closing
from typing import Any

from guideloom.errors import CheckpointError
from guideloom.loader.engine._cursor import CursorState, EpochIterator, ResumableBatches
from guideloom.loader.engine._epoch_loader import EpochLoader

_USED_UP = (
    "The data loader produced no batches, because its source is a one-shot iterator, such as a generator, that is used "
    "up. For more than one pass, give a list, or an object whose __iter__ starts afresh."
)


class StreamLoader(EpochLoader):
    """A loader whose source may be a stream of unknown length, and even an iterator that cannot go back."""

    def __init__(self, state_keys: tuple[str, ...], source: Any, batch_size: int) -> None:
        super().__init__(state_keys)
        self._stream_source = source
        self.batch_size = batch_size
        self._kept_pass: EpochIterator | None = None  # A stream's pass, for the next loop to go on with.
        self._has_begun = False  # Whether rows have been taken from a one-shot source.
        self._has_ended = False  # Whether the pass over a one-shot source came to its end.

    @abstractmethod
    def _drops_last(self) -> bool:
        """Say whether the samples that do not fill the last step are dropped."""

    def __len__(self) -> int:
        """Count the batches of an epoch. A stream has no length."""
        if not isinstance(self._stream_source, Sized):
            raise TypeError(
                "The source is a stream, so its batches cannot be counted. Give the trainer a number of steps."
            )
        whole, rest = divmod(len(self._stream_source), self._global_batch())
        return whole + (rest > 0 and not self._drops_last())

    def _global_batch(self) -> int:
        return self.batch_size

    def __bool__(self) -> bool:
        return True  # Otherwise `if loader:` would ask a stream for its length.

    def _epoch_iterator(self) -> EpochIterator:
        """Keep a stream's pass for the next loop, if that loop goes on. A new pass would read the stream again."""
        kept = self._kept_pass
        is_under_way = kept is not None and not kept.finished and not kept.retired
        if isinstance(self._stream_source, Iterator):  # It cannot go back, so even a peek uses its batch up.
            if not is_under_way:
                self._has_ended |= self._has_begun and kept is not None and kept.finished
                kept = self._cursor.iterate(self._start_one_shot)
        elif not self._is_shuffled() or self._source_info():
            return super()._epoch_iterator()
        elif not (is_under_way and self._continues_the_pass()):
            kept = super()._epoch_iterator()
        assert kept is not None
        self._kept_pass = kept
        return kept

    def _start_epoch(self, epoch: int, start: CursorState) -> ResumableBatches:
        batches = super()._start_epoch(epoch, start)
        is_further_pass = self._cursor.delivered > 0 and not any(start)
        return _unless_used_up(batches) if is_further_pass and not isinstance(self._stream_source, Sized) else batches

    def _start_one_shot(self, epoch: int, start: CursorState) -> ResumableBatches:
        """Read a one-shot source, which can be done only once."""
        source = self._stream_source
        if self._has_ended or (inspect.isgenerator(source) and source.gi_frame is None):
            raise RuntimeError(_USED_UP)
        if self._has_begun:
            raise RuntimeError(
                "The source is a one-shot iterator, and the rows read ahead were lost when its pass was interrupted. "
                "Give a list, or an object whose __iter__ starts afresh. To go on without them, make a new loader."
            )
        batches = self._start_epoch(epoch, start)
        self._has_begun = True
        return batches

    def _restore_state(self, saved: dict[str, Any], strict: bool) -> None:
        if not strict:
            saved["checksum"] = 0
            self._has_begun = self._has_ended = False
        elif isinstance(self._stream_source, Iterator) and any(saved[key] for key in self._state_keys):
            raise CheckpointError(
                "The source is a one-shot iterator, such as a generator, so it cannot be rewound to resume exactly. "
                "Give an object whose __iter__ starts afresh, or pass strict=False to skip as many records of this one."
            )
        super()._restore_state(saved, strict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept_pass": None}


def _unless_used_up(batches: ResumableBatches) -> ResumableBatches:
    """Refuse an empty pass over a source that has given batches before: its `__iter__` returns a used-up iterator."""
    with closing(batches):
        first = next(batches, None)
        if first is None:
            raise RuntimeError(_USED_UP)
        yield first
        yield from batches
