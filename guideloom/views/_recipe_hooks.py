"""What a view may ask of the recipe that is being read or written, if its keys are not simply its fields.

recipes/ implements these, and lies above the views that use them.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from guideloom.storage import Storage


class RecipeReader(Protocol):
    """A *node* is a part of the file as it is written. Its scalars have no type until `value` or `text` gives one."""

    def arguments(self, kind: type, written: Mapping[str, Any]) -> dict[str, Any]:
        """Read nodes, which are given by field name, as the fields of a dataclass say."""

    def value(self, node: Any) -> Any:
        """Return plain values, in which what looks like a number or a boolean is one."""

    def text(self, node: Any) -> Any:
        """Return plain values, in which what looks like a number or a boolean is text."""

    def view(self, node: Any) -> Any:
        """Make the view that a node describes, with the settings that it inherits."""

    def storage(self, node: Any) -> Storage[Any, Any]:
        """Open the stored data that a node names."""

    def inherit(self, name: str, node: Any) -> None:
        """Pass a setting down to the views that are read from here on, within the present view."""

    def each(self, node: Mapping[str, Any], key: str, kind: type, make: Callable[[Any], Any]) -> dict[Any, Any]:
        """Call `make` on each entry of the `list` or the `dict` under a key. Return the results by place or name."""

    def checked(self, node: Any, allowed: Iterable[str], required: Iterable[str] = ()) -> dict[str, Any]:
        """Return a node that must be a mapping with these keys."""

    def at(self, *keys: object) -> AbstractContextManager[None]:
        """Have errors in a `with` block say that they lie under these keys."""


class RecipeWriter(Protocol):
    def arguments(self, value: Any) -> dict[str, Any]:
        """Return the fields of a dataclass that a recipe must hold, by name."""
