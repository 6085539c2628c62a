"""The base of what `describe`, `explain` and `find` return."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from guideloom.storage.looking._text import printable


class Result(ABC):
    """A value that shows itself: as lines of text in a terminal, and as HTML in a notebook.

    A subclass is a `@dataclass(frozen=True, repr=False)`, so that it keeps this `repr`.
    """

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that the command prints with --json."""

    @abstractmethod
    def _lines(self) -> Iterable[str]:
        """Yield the lines that the command prints. They may hold users' text as it is."""

    @abstractmethod
    def _repr_html_(self) -> str: ...

    def __repr__(self) -> str:
        # A line break in a path or a name could otherwise pass for a line of ours.
        return printable("\n".join(line.replace("\n", "\\n") for line in self._lines()))
