"""One source of a mix: its views, how far it has been drawn, and the length that it is cut to.

A source has *parts*: its first view, and each view that was appended to it. It is shuffled in *units*, and its *cursor*
says how far it has been drawn. A unit is one sample, except that next-token windows under a `max_sequence_length` come
in units of that many tokens, and their cursor counts tokens. So the cursor keeps its meaning when the windows change
their length. If it then points into a window, the tokens before it are left blank.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from guideloom.views._view import Mapped, View, WrapperView
from guideloom.views.tokens import Blanked, CausalLMDataset, ExcludedRecords


class Blanks(NamedTuple):
    """What becomes padding: the records that are excluded by an `era`, and each sample's first `head` rows."""

    excluded: ExcludedRecords
    era: int
    head: int


class Recut(NamedTuple):
    """Changed settings, which pass down through maps and subsets to the view that reads a storage."""

    sequence_length: int | None
    blanks: Blanks | None

    def applied_to(self, view: View[Any]) -> View[Any]:
        if isinstance(view, WrapperView):
            return replace(view, view=self.applied_to(view.view))
        if self.sequence_length:
            assert isinstance(view, CausalLMDataset)
            view = replace(view, sequence_length=self.sequence_length)
        return Blanked(view, *self.blanks) if self.blanks else view


@dataclass(frozen=True)
class MixSource:
    """One source, as it stands at the start of an era."""

    parts: tuple[View[Any], ...]
    unit: int = 1  # How far the cursor moves for a unit.
    step: int = 1  # How far the cursor moves for a sample.
    is_resizable: bool = False
    cursor: int = 0
    has_exclusions: bool = False

    def after(self, draws: int) -> "MixSource":
        return replace(self, cursor=(self.cursor // self.step + draws) * self.step) if draws else self

    @property
    def head(self) -> int:
        """The rows of its next sample that it has given already, at another length."""
        return self.cursor % self.step

    def view(self, part: int, blanks: Blanks | None = None) -> View[Any]:
        """Return a part as this era reads it."""
        view = self.parts[part]
        is_resized = self.is_resizable and window_length(view) != self.step
        return Recut(self.step if is_resized else None, blanks).applied_to(view) if is_resized or blanks else view


def new_source(name: str, view: View[Any], max_sequence_length: int | None) -> MixSource:
    length = window_length(view)
    if max_sequence_length is None or length is None:
        return MixSource((view,))
    if max_sequence_length % length:
        raise ValueError(
            f"The sequence_length of source {name!r} is {length:,}, which must divide {max_sequence_length:,}."
        )
    return MixSource((view,), max_sequence_length, length, is_resizable=True)


def innermost(view: View[Any]) -> View[Any]:
    """Return the view under all maps and subsets."""
    while isinstance(view, WrapperView):
        view = view.view
    return view


def is_mapped(view: View[Any]) -> bool:
    """Say whether any of the wrappers on top of a view is a map."""
    while isinstance(view, WrapperView) and not isinstance(view, Mapped):
        view = view.view
    return isinstance(view, Mapped)


def window_length(view: View[Any]) -> int | None:
    """Return the `sequence_length` of next-token windows, which may be mapped. Other views have none to change."""
    while isinstance(view, Mapped):
        view = view.view
    if isinstance(view, CausalLMDataset) and view.recipe_tag == CausalLMDataset.recipe_tag:
        return view.sequence_length
    return None  # Also for a subclass with a tag of its own, whose windows need not lie end to end.
