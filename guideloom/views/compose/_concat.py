"""Views one after another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np

from guideloom._core import Ints, running_total
from guideloom.storage import Storage
from guideloom.views._open_view import OpenView, Sought
from guideloom.views._view import View, checked_view, description_of, open_view
from guideloom.views.compose._joined import OpenJoin

T = TypeVar("T")


def _checked_views(name: str, views: Iterable[View[T]]) -> list[View[T]]:
    if isinstance(views, View):
        raise TypeError(f"{name} must be a list of views, not one view.")
    if isinstance(views, Storage):
        raise TypeError(f"{name} must be a list of views, not a storage.")
    checked = [checked_view(f"{name}[{number}]", view) for number, view in enumerate(views)]
    if not checked:
        raise ValueError(f"{name} is empty. Give at least one.")
    return checked


@dataclass(frozen=True)
class ConcatDataset(View[T], tag="concat"):
    """Views one after another. They must have the same tokenizer and the same shape of sample."""

    views: Annotated[Sequence[View[T]] | Any, _checked_views]  # Any iterable becomes a tuple.

    _splits_through_children = True

    def _open(self) -> OpenView:
        return _OpenConcat(self)


class _OpenConcat(OpenJoin):
    may_repeat = False

    def __init__(self, view: ConcatDataset[Any]) -> None:
        with ExitStack() as on_error:
            children = {name: on_error.enter_context(closing(open_view(each))) for name, each in view.children.items()}
            super().__init__(children)
            self._edges = running_total([child.info.length for child in children.values()])
            self.set_info(description_of(view, int(self._edges[-1]), sources=children))
            on_error.pop_all()

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        sources = self._edges[1:].searchsorted(indices, "right")
        return sources, indices - self._edges[sources]

    def _shares(self, indices: range) -> Iterator[tuple[OpenView, int, range]]:
        """Yield each source that has some of these samples, where it begins, and the samples' indices in it."""
        for source, first in zip(self._sources, self._edges.tolist(), strict=False):
            if own := range(max(0, indices.start - first), min(source.info.length, indices.stop - first)):
                yield source, first, own

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        for source, _, own in self._shares(indices):
            source.check_reading(own, times, cap)

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        found = [first + source.find(sought, own, most) for source, first, own in self._shares(within)]
        return np.concatenate([np.empty(0, np.int64), *found])[:most]
