"""What sources without random access need: a shuffle buffer, a checked replay, and knowing the last item in time."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from guideloom._core import is_tensor, map_leaves
from guideloom.errors import CheckpointError
from guideloom.loader.engine._cursor import CursorState
from guideloom.views import fingerprint_of
from guideloom.views.order import derive_key

T = TypeVar("T")
_CHECK_EVERY = 32
_NOTHING: Any = object()


def _slot(key: int, position: int, size: int) -> int:
    """Say where a value enters the shuffle buffer. Stored checkpoints depend on this."""
    return position if position < size else derive_key(key, position) % size


def shuffled(values: Iterable[T], size: int, key: int, first: int = 0, done: int = 0) -> Iterator[T]:
    """Shuffle through a buffer: each value takes a random slot, and pushes out the value that was there.

    The slots depend on positions alone, so the buffer has no state to save. To resume after `done` results, give the
    values from position `first` on, which is no later than the oldest value still in the buffer.
    """
    buffer: dict[int, tuple[int, T]] = {}
    position = first - 1
    for position, value in enumerate(values, first):
        slot = _slot(key, position, size)
        if position - size >= done:
            yield buffer[slot][1]
        buffer[slot] = position, value
    rest = sorted(buffer.values(), key=lambda entry: derive_key(key, "rest", entry[0]))
    for _, value in rest[max(0, done - (position + 1 - len(rest))) :]:
        yield value


def shuffled_indices(length: int, size: int, key: int, done: int) -> Iterator[int]:
    """Give the order of `shuffled` for a known length, resumed in a time that does not grow with `done`."""
    first = min(length, done + size)
    seen: set[int] = set()
    while first and len(seen) < size:
        first -= 1
        seen.add(_slot(key, first, size))
    return shuffled(range(first, length), size, key, first, done)


def replayed(values: Iterable[Any], done: int, saved_checksum: int) -> Iterator[tuple[Any, CursorState]]:
    """Give each of a stream's values with the state after it, and resume by reading past the first `done`.

    The state is the count and a checksum of some values so far, which shows a stream that has changed or is random.
    A saved checksum of 0 is not compared.
    """
    count = checksum = 0
    for count, value in enumerate(values, 1):
        if count % _CHECK_EVERY == 1:
            checksum = derive_key(checksum, fingerprint_of([map_leaves(_plain, value)])) >> 16 | 1
        if count > done:
            yield value, (count, checksum)
        elif count == done and saved_checksum not in (0, checksum):
            raise CheckpointError(
                f"The stream's first {done:,} records are not those that it gave before, so it cannot resume exactly. "
                "Make it repeatable (fix its seed), or pass strict=False to load_state_dict to skip that many anyway."
            )
    if count < done:
        raise CheckpointError(f"The position is after {done:,} records, but the stream now ends after {count:,}.")


def _plain(value: Any) -> Any:
    return value.flatten()[:256].tolist() if is_tensor(value) else value


def marking_last(values: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Say with each value whether it is the last, by reading one ahead. An error is raised after the earlier values."""
    waiting: T = _NOTHING
    try:
        for value in values:
            previous, waiting = waiting, value
            if previous is not _NOTHING:
                yield previous, False
    except Exception:
        if waiting is not _NOTHING:
            yield waiting, False
        raise
    if waiting is not _NOTHING:
        yield waiting, True
