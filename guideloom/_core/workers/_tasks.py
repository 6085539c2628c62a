"""What thread workers and process workers share: how a task is run, and how its outcome is kept."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

TaskFunction: TypeAlias = Callable[[Any], Iterable[Any]]  # Turns one task into any number of items.
Outcome: TypeAlias = tuple[list[Any], BaseException | None]  # A task's items, and the error that ended it early.


def outcome_of(function: TaskFunction, task: Any) -> Outcome:
    """Run a task. The items that came before a failure are kept, since without workers they would be delivered too."""
    items: list[Any] = []
    try:
        for item in function(task):
            items.append(item)  # noqa: PERF402
    except BaseException as error:
        return items, error
    return items, None
