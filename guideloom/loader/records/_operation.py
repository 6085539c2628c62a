"""`Operation`: what the record loader needs to know of each step that records pass through."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from guideloom._core import whole_number
from guideloom.loader.engine import CursorState
from guideloom.loader.records._stages import ItemKey, Items


class OperationContext(NamedTuple):
    """What one run tells an operation."""

    start: CursorState  # The state to resume from, up to and including this operation's own number if it has one.
    shard_count: int
    generator: Callable[[ItemKey], np.random.Generator]


class Operation(ABC):
    """A step of a `DataLoader`. Subclassing it is not supported: wrap a function in a built-in operation."""

    _holds_records: ClassVar[bool] = False  # If so, it can be saved in mid-input, and adds a number to the state.
    _is_regular: ClassVar[bool] = True  # How many records it gives follows from how many it takes.
    _is_random: ClassVar[bool] = False  # It uses random numbers.

    @property
    def _group_size(self) -> int | None:
        """How many inputs it handles together, apart from all others. None means no fixed number."""
        return 1

    def _result_count(self, count: int) -> int:
        """Say how many records a regular operation gives for so many inputs."""
        return count

    @abstractmethod
    def _stage(self, items: Items, context: OperationContext) -> Items:
        """Transform a stream of items lazily."""

    def _saved_text(self) -> str:
        """Name the operation, with the settings that a saved position depends on. Checkpoints store this."""
        return "Map"


def checked_count(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return a count. Anything else, of whatever type, is a ValueError."""
    try:
        return whole_number(name, value, minimum, maximum)
    except TypeError as error:
        raise ValueError(str(error)) from None
