"""Following samples down a tree of open views, by the hooks that every open view has."""

from collections.abc import Iterator

import numpy as np

from guideloom._core import Ints, distinct
from guideloom.views._open_view import OpenView


def outermost_mix(view: OpenView) -> OpenView | None:
    """Return the mix that a view is, or that it wraps, as a map or a subset does."""
    while not view.child_sources and list(view.children) == [""]:
        view = view.children[""]
    return view if view.child_sources else None


def named_children(view: OpenView) -> Iterator[tuple[str, OpenView]]:
    """Yield a view's children. Those of a mix go by the name of their source, which several may share."""
    return zip(view.child_sources or view.children, view.children.values(), strict=True)


def leaves(view: OpenView) -> Iterator[OpenView]:
    return (each for each in view.walk() if not each.children)


def route(view: OpenView, index: int) -> list[tuple[OpenView, int]]:
    """List each view that a sample passes through, from this one down to a leaf, with the sample's index there."""
    steps = [(view, index)]
    while view.children:
        numbers, indices = view.locate(np.array([index]))
        view = list(view.children.values())[int(numbers[0])]
        index = int(indices[0])
        steps.append((view, index))
    return steps


def source_on(steps: list[tuple[OpenView, int]]) -> str | None:
    """Name the source of the outermost mix that a route passes through."""
    mix = outermost_mix(steps[0][0])
    if mix is None:
        return None
    position = next(index for view, index in steps if view is mix)
    numbers, _ = mix.locate(np.array([position]))
    return mix.child_sources[int(numbers[0])]


def first_equal(view: OpenView, indices: Ints) -> Ints:
    """For each index, return the place of the first of the indices that takes the same route to the same sample."""
    if len(indices) < 2 or not view.children:
        _, firsts, inverse = np.unique(indices, return_index=True, return_inverse=True)
        return firsts[inverse]
    numbers, inner = view.locate(indices)
    children = list(view.children.values())
    places = np.empty(len(indices), np.int64)
    for number in distinct(numbers).tolist():
        own = (numbers == number).nonzero()[0]
        places[own] = own[first_equal(children[number], inner[own])]
    return places
