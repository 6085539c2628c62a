"""State that belongs to one process."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that each process makes for itself. Neither a forked child nor a pickle gets the parent's."""

    _made: tuple[int, T] | None = None  # The id of the process that made the value, and the value.

    def get(self, make: Callable[[], T]) -> T:
        """Return this process's value, and make it if there is none."""
        made = self._made
        if made is None or made[0] != os.getpid():
            made = self._made = os.getpid(), make()
        return made[1]

    def take(self) -> T | None:
        """Forget the value, and return it if it is this process's."""
        made, self._made = self._made, None
        return made[1] if made is not None and made[0] == os.getpid() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()
