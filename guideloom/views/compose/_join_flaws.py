"""Why no new run may start on some views together. Each flaw comes with the number of the view that brings it."""

import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from guideloom.views._mapped import OpenMap
from guideloom.views._open_view import OpenView
from guideloom.views._stored import OpenStorageView
from guideloom.views.compose._portions import Portion, overlapping_portions


def join_flaws(views: Mapping[str, OpenView]) -> Iterator[tuple[int, str]]:
    """Yield the views' own flaws, and the flaws of joining them. The keys of `views` name them in messages."""
    for number, view in enumerate(views.values()):
        yield from ((number, flaw) for flaw in view.info.flaws)
    yield from _other_shifts(views)
    yield from _other_classes(list(views.values()))


def _other_shifts(views: Mapping[str, OpenView]) -> Iterator[tuple[int, str]]:
    first_with: dict[bool, str] = {}
    for number, (label, view) in enumerate(views.items()):
        shifted = view.info.samples.shifted
        if shifted is None:
            continue
        first_with.setdefault(shifted, label)
        if other := first_with.get(not shifted):
            flaw = (
                f"The views under {other} and {label} differ in shift_labels, so one of them would teach the wrong "
                "tokens. Give all the views the same shift_labels."
            )
            yield number, flaw


class _Classes(NamedTuple):
    """The names of the classes that a field numbers, as `convert` stores them."""

    field: str
    names: tuple[str, ...] | str  # Very many are stored as one hash.
    maps: tuple[int, ...]  # The `id` of each function that the samples go through.


def _classes_under(view: OpenView, maps: tuple[int, ...] = ()) -> Iterator[tuple[_Classes, str]]:
    if isinstance(view, OpenStorageView) and isinstance(classes := view.table.schema.attributes.get("classes"), dict):
        for field, names in classes.items():
            yield _Classes(field, names if isinstance(names, str) else tuple(names), maps), view.path
    for child in view.children.values():
        yield from _classes_under(child, (*maps, id(view.function)) if isinstance(view, OpenMap) else maps)


def _difference(one: _Classes, other: _Classes) -> str | None:
    """Say what one number means in each, if that differs. A list that only goes on where another ends agrees."""
    if one.field != other.field or one.names == other.names:
        return None
    if isinstance(one.names, str) or isinstance(other.names, str):
        return "different things in them"
    pairs = zip(one.names, other.names, strict=False)
    return next(
        (f"{first!r} in the first and {second!r} in the second" for first, second in pairs if first != second), None
    )


def _other_classes(views: list[OpenView]) -> Iterator[tuple[int, str]]:
    """Yield a flaw where one class number means different things in two views.

    If only one view has a map of its own, that map is taken to renumber the classes. If both have, the maps may as
    well only decode, so that gives a warning.
    """
    earlier: dict[_Classes, str] = {}
    for number, view in enumerate(views):
        own = dict(_classes_under(view))
        for classes, path in own.items():
            for other, other_path in earlier.items():
                if not (difference := _difference(other, classes)):
                    continue
                fact = f"{other_path} and {path} have other classes: one {classes.field!r} means {difference}."
                if other.maps == classes.maps:
                    yield number, f"{fact} Renumber one of them with a view.map(...) of its own, before you join them."
                elif set(other.maps) - set(classes.maps) and set(classes.maps) - set(other.maps):
                    warnings.warn(f"{fact} Their maps must renumber them.", stacklevel=1)
        earlier = own | earlier


def shared_by_mixes(views: Mapping[str, OpenView], *, in_a_mix: bool) -> Iterator[tuple[int, int, str]]:
    """Find the pairs of views in which two mixes draw from one source. With `in_a_mix`, the join is itself a mix.

    Views of the same data with other settings count as other sources, since even one mix would draw them separately.
    """
    if not any(each.info.endless for view in views.values() for each in view.walk()):
        return
    labels = list(views)
    portions = overlapping_portions(list(views.values()))

    def are_alike_in_two_mixes(one: Portion, other: Portion) -> bool:
        if one.leaf.info.description.text != other.leaf.info.description.text:
            return False
        return (one.is_mixed or other.is_mixed) if in_a_mix else (one.is_mixed and other.is_mixed)

    for number, portion in enumerate(portions):
        for other in portions[:number]:
            if other.owner != portion.owner and are_alike_in_two_mixes(other, portion) and other.meets(portion):
                flaw = (
                    f"Two mixes share a source: {labels[other.owner]} and {labels[portion.owner]} both draw from "
                    f"{portion.label}. Neither knows what the other has drawn, so samples would come twice while "
                    "others never come. Make one mix of all the sources, with stages if you need them, or give each "
                    "mix its own part of that data."
                )
                yield other.owner, portion.owner, flaw
