"""The loops behind the operations. An *item* is a value, its key, and the state that resumes just after it.

A state is a tuple of integers: the source's position, and one more for each stage that holds records. Such a stage
hands on the upstream state *before* its oldest unfinished input, and how much of that input it has emitted. Restoring
rewinds to that input and skips, so a state never holds a record. Such a stage's `start` is the state to resume
from, up to and including its own number.

An item's key tells it from all others, wherever the run began and however it was divided between workers: the
position of the last source record in it, and one more number for each stage that split something on the way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from guideloom._core import groups
from guideloom.errors import CheckpointError
from guideloom.loader.engine import CursorState

ItemKey: TypeAlias = tuple[int, ...]
Item: TypeAlias = tuple[Any, ItemKey, CursorState]
Items: TypeAlias = Iterator[Item]
PackPart: TypeAlias = tuple[Any, int, int]  # A value, and the range of its steps that goes into a pack.


def position_of_item(item: Item) -> int:
    """Return the position of the last source record in an item."""
    _, item_key, _ = item
    return item_key[0]


def batched(items: Items, size: int, drop_last: bool, collate: Callable[[list[Any]], Any]) -> Items:
    """Turn groups into single items. Nothing is held between two groups, so the state gains no number."""
    for group in groups(items, size, drop_last):
        _, item_key, state = group[-1]
        yield collate([item[0] for item in group]), item_key, state


def expanded(items: Items, start: CursorState, expand: Callable[[Any], Sequence[Any]]) -> Items:
    """Turn each item into any number of items."""
    before, skip = start[:-1], start[-1]
    for value, item_key, state in items:
        parts = expand(value)
        yield from _handed_out([(part, (*item_key, n)) for n, part in enumerate(parts)], skip, before, state)
        before, skip = state, 0


def mapped_in_groups(
    items: Items, start: CursorState, size: int, drop_last: bool, function: Callable[[list[Any]], Sequence[Any]]
) -> Items:
    """Map items one to one, with a function that takes a group of them."""
    before, skip = start[:-1], start[-1]
    for group in groups(items, size, drop_last):
        values, item_keys, states = zip(*group, strict=True)
        yield from _handed_out(list(zip(function(list(values)), item_keys, strict=True)), skip, before, states[-1])
        before, skip = states[-1], 0


def _handed_out(results: list[tuple[Any, ItemKey]], skip: int, before: CursorState, after: CursorState) -> Items:
    """Yield the results of one input, less the first `skip`. `before` and `after` are the states around that input."""
    _check_skip(skip, len(results))
    for done, (value, item_key) in enumerate(results[skip:], skip + 1):
        yield value, item_key, (*before, done) if done < len(results) else (*after, 0)


def packed(
    items: Items,
    start: CursorState,
    length: int,
    measure: Callable[[Any], tuple[Any, int]],
    join: Callable[[list[PackPart], int], Any],
    *,
    truncate: bool,
    drop_last: bool,
) -> Items:
    """Fill packs of `length` steps, in order.

    `measure` gives what to pack of an item, and its number of steps. `join` gets a pack's parts and its unfilled room.
    """
    before, skip = start[:-1], start[-1]
    parts: list[PackPart] = []
    room = length
    for value, item_key, state in items:
        value, size = measure(value)
        if skip:
            _check_skip(skip, size)
        while size - skip >= room:
            stop = skip + room
            parts.append((value, skip, stop))
            skip = size if truncate else stop
            resume_from = (*before, skip) if skip < size else (*state, 0)
            yield join(parts, 0), (*item_key, stop), resume_from
            parts, room = [], length
        if skip < size:
            parts.append((value, skip, size))
            room -= size - skip
            last_key = (*item_key, size)
        before, skip = state, 0
    if parts and not drop_last:
        yield join(parts, room), last_key, (*before, 0)


def _check_skip(skip: int, size: int) -> None:
    if skip and skip >= size:
        raise CheckpointError(
            f"The state lies {skip:,} steps into a record or buffer that now has only {size:,}. To resume, the source "
            "and the functions must give what they gave before."
        )
