"""Comparing the maps, subsets and shuffles that lie on top of a view."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from guideloom.views.states._tree import Node
from guideloom.views.states._wording import Change, setting_changes

_NOUNS = {"Shuffled": "shuffle"}


def unwrapped(node: Node) -> tuple[list[Node], Node]:
    """Return the wrappers on top of a view, from the inside out, and that view."""
    wrappers = []
    while node.sources.keys() == {""} and node.kind != "MixedDataset":  # A mix's only source may be named "".
        wrappers.append(node)
        node = node.sources[""]
    return wrappers[::-1], node


def wrapper_changes(then: Sequence[Node], now: Sequence[Node]) -> Iterator[Change]:
    old_keys, new_keys = ([(node.kind, repr(node.settings), node.data) for node in chain] for chain in (then, now))
    if old_keys != new_keys and sorted(old_keys) == sorted(new_keys):
        yield Change("the maps and subsets are applied in another order")
        return
    for _, old_start, old_stop, new_start, new_stop in SequenceMatcher(None, old_keys, new_keys).get_opcodes():
        old, new = then[old_start:old_stop], now[new_start:new_stop]
        if [node.kind for node in old] == [node.kind for node in new]:
            for before, after in zip(old, new, strict=True):
                yield from _changed_wrapper(before, after)
        else:
            yield from (_added_or_removed(node, was_added=False) for node in old)
            yield from (_added_or_removed(node, was_added=True) for node in new)


def _changed_wrapper(then: Node, now: Node) -> Iterator[Change]:
    noun = _NOUNS.get(now.kind, now.kind)
    if then.data != now.data:
        yield Change(f"the {noun} has other data")
    if now.kind != "Subset":
        for change in setting_changes(then.settings, now.settings):
            yield change._replace(what=f"the {noun}'s {change.what}")
        if now.kind not in ("map", "random_map") and then.length != now.length:
            yield Change(f"the {noun} had {then.length:,} samples and now has {now.length:,}", may_follow=True)
    elif then.settings != now.settings:
        old, new = (_indices(**node.settings["indices"]) for node in (then, now))
        what = f"indices were {old} and are now {new}" if old != new else "indices are others, or in another order"
        # A slice, and a split by a fraction, take their bounds from the length of the view below.
        yield Change(f"the Subset's {what}", may_follow=then.sources[""].length != now.sources[""].length)


def _indices(start: int = 0, stop: int = 0, step: int = 1, count: int | None = None, **_: Any) -> str:
    return repr(range(start, stop, step)) if count is None else f"a list of {count:,}"


def _added_or_removed(node: Node, *, was_added: bool) -> Change:
    verb = "added" if was_added else "removed"
    if node.kind == "map":
        return Change(f"a map named {node.settings.get('name')!r} was {verb}")
    if node.kind == "random_map":  # With the seed 0, a random map leaves no trace in the tree.
        seed = "had the seed 0" if was_added else "now has the seed 0"
        return Change(f"a random_map with seed {node.settings['seed']} was {verb}, or {seed}")
    return Change(f"a {_NOUNS.get(node.kind, node.kind)} was {verb}", loses_subset=not was_added)
