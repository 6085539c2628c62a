"""Comparing a saved tree with the current one.

Invariants:
- A state restores if and only if no change is found, so every difference that matters yields a `Change`.
- A difference that another one may have caused, such as a length or a hash, is marked `may_follow`. It is left out
  only where the same view has a change that is not so marked.
- Each pair of nodes is compared once, however many paths lead to it.

A new kind of view needs nothing here: its settings, its data and its sources are compared by name.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile, zip_longest

from guideloom.views.states._tree import Node, Tree
from guideloom.views.states._weight_changes import stage_changes
from guideloom.views.states._wording import MOST_CHANGES, OTHER_ROWS, Change, setting_changes, unmatched_amendment
from guideloom.views.states._wrapper_changes import unwrapped, wrapper_changes

_TO_EXTEND = "to extend a mix, use amend"
_TO_REWEIGH = "to change weights or stages from here on, use amend"
_IF_GONE = "to stop drawing from it, amend its weight to 0"
_IF_NEW = "add it in an amendment"
_IF_MOVED = "in a config, the order of `shards` counts"


def tree_changes(then: Tree, now: Tree, position: int | None) -> list[Change]:
    """List what differs. Given the state's `position` in a mix, amendments from there on make no difference."""
    return _Comparison(then.has_probed_rows).changes(then.root, now.root, position, is_outermost=True)


def amendments_of(node: Node) -> tuple[Node, list[Node]]:
    """Return the view under a node's wrappers, as it was before any amendment, and its amendments."""
    view = unwrapped(node)[1]
    if view.kind != "Amended":
        return view, []
    mix, *amendments = view.sources.values()
    return mix, amendments


class _Comparison:
    def __init__(self, compares_rows: bool) -> None:
        self._compares_rows = compares_rows
        self._known: dict[tuple[str, str], list[Change]] = {}

    def changes(self, then: Node, now: Node, position: int | None = None, is_outermost: bool = False) -> list[Change]:
        """Compare two views, each with its wrappers and amendments."""
        if then.digest == now.digest:
            return []
        if (then.digest, now.digest) in self._known:
            return self._known[then.digest, now.digest]
        old_wrappers, new_wrappers = unwrapped(then)[0], unwrapped(now)[0]
        (old, old_amendments), (new, new_amendments) = amendments_of(then), amendments_of(now)
        found: list[Change] = []
        if old.kind != new.kind:
            found.append(Change(f"was a {old.kind} and is now a {new.kind}", subject="the view"))
        elif new.kind == "MixedDataset":
            found += self._mix_changes(old, new, _deals_by_first_shares(old, old_amendments))
            if old.sources.keys() == new.sources.keys():  # Amendments name sources, so they would differ too.
                is_resized = any(change.setting == "sequence_length" for change in found)
                found += self._amendments(old_amendments, new_amendments, position, is_resized, is_outermost)
        else:
            found += self._own_changes(old, new, is_outermost)
            found += self._source_changes(*_without_common_ends(old.sources, new.sources), "")
            # A subset keeps its samples when the sequence under it grows.
            if old.length != new.length and not any(wrapper.kind == "Subset" for wrapper in new_wrappers):
                found.append(_length_change(old, new, is_outermost))
        found += wrapper_changes(old_wrappers, new_wrappers)
        causes = [change for change in found if not change.may_follow]
        causes = causes or [change._replace(may_follow=False) for change in found[:1]]
        self._known[then.digest, now.digest] = causes[: MOST_CHANGES + 1]
        return self._known[then.digest, now.digest]

    def _own_changes(self, then: Node, now: Node, is_outermost: bool) -> Iterator[Change]:
        """Compare the settings and the data of two views of one kind."""
        for change in setting_changes(then.settings, now.settings):
            # Under truncation, `overflow` also counts the records left out, which depends on the length and the data.
            overflows = [str(node.settings.get("overflow")) for node in (then, now)]
            may_follow = change.setting == "overflow" and all(each.startswith("truncate") for each in overflows)
            yield change._replace(may_follow=may_follow)
        if then.data != now.data:
            has_other_columns = then.settings.get("columns") != now.settings.get("columns")  # `data` covers them.
            yield _data_change(then, now, is_outermost)._replace(may_follow=has_other_columns)
        elif self._compares_rows and then.probed_rows != now.probed_rows:
            yield Change(OTHER_ROWS, subject="the data")

    def _source_changes(self, then: Mapping[str, Node], now: Mapping[str, Node], noun: str) -> list[Change]:
        """Compare views by name. With a `noun`, the names are the user's own, and are quoted."""

        def label(name: str) -> str:
            return f"{noun} {name!r}" if noun else name

        differing = {}
        for name in then:
            if name in now and (changes := self.changes(then[name], now[name])):
                differing[name] = changes
        old = {name: node for name, node in then.items() if name in differing or name not in now}
        new = {name: node for name, node in now.items() if name in differing or name not in then}
        found: list[Change] = []
        moves = _moves(old, new)
        gone, came = old.keys() - moves.keys(), new.keys() - moves.values()
        for name in old | new:
            if name in moves:
                found += _move(name, moves, then, now, label(name), label(moves[name]))
            if name in gone and name in came:
                found += [change.under(label(name)) for change in differing[name]]
            elif name in gone:
                found.append(Change(f"{label(name)} is gone", way_out=_IF_GONE if noun else ""))
            elif name in came:
                found.append(Change(f"{label(name)} is new", way_out=_IF_NEW if noun else ""))
        return found

    def _mix_changes(self, then: Node, now: Node, shares_count: bool) -> list[Change]:
        found = self._source_changes(then.sources, now.sources, "source")
        has_moves = any(change.is_move and not change.path for change in found)
        for change in setting_changes(then.settings, now.settings, ("weights", "stages")):
            if change.setting == "num_samples":
                may_follow = _is_as_long_as_its_sources(then) and _is_as_long_as_its_sources(now)
                change = change._replace(way_out=_TO_EXTEND, may_follow=may_follow)
            found.append(change)
        has_other_counts = then.settings["weights"] != now.settings["weights"]  # A hash of the names and whole counts.
        if has_other_counts or shares_count:
            of_one_mix = then.sources.keys() ^ now.sources.keys()
            for change in stage_changes(then.settings["stages"], now.settings["stages"], of_one_mix):
                found.append(change._replace(way_out=_TO_REWEIGH, may_follow=has_moves))
        if has_other_counts:
            found.append(Change("the mix has other weights", way_out=_TO_REWEIGH, may_follow=True))
        return found

    def _amendments(
        self, then: Sequence[Node], now: Sequence[Node], position: int | None, is_resized: bool, is_outermost: bool
    ) -> Iterator[Change]:
        """Compare amendments up to the first that clearly differs, since each builds on the one before."""
        for old, new in zip_longest(then, now):
            old_at, new_at = (each.settings["at"] if each else None for each in (old, new))
            if position is not None and all(at is None or at >= position for at in (old_at, new_at)):
                return
            if old_at != new_at:
                yield Change(unmatched_amendment(old_at, new_at, is_outermost=is_outermost))
                return
            found = self._amendment_changes(old, new, is_resized)
            yield from (change.under(f"the amendment at position {new_at:,}") for change in found)
            if not all(change.may_follow for change in found):
                return

    def _amendment_changes(self, then: Node, now: Node, is_resized: bool) -> list[Change]:
        found = [
            change._replace(what=f"has other settings: {change.what}", subject="it")
            for change in setting_changes(then.settings, now.settings, ("stages", "exclude"))
        ]
        is_resized |= any(change.setting == "sequence_length" for change in found)
        for group, noun in ("add", "added source"), ("append", "appended to source"):
            changes = self._source_changes(_group(then, group), _group(now, group), noun)
            # What an amendment brings is cut to the length that the mix then has.
            found += [each._replace(may_follow=is_resized and each.setting == "sequence_length") for each in changes]
        added_by_one = _group(then, "add").keys() ^ _group(now, "add").keys()
        old_stages, new_stages = then.settings.get("stages"), now.settings.get("stages")
        if old_stages and new_stages:
            found += stage_changes(old_stages, new_stages, added_by_one)
        elif old_stages or new_stages:
            verb = "no longer sets" if old_stages else "now also sets"
            found.append(Change(f"has other settings: it {verb} weights", subject="it"))
        found += _exclusion_changes(then.settings.get("exclude", {}), now.settings.get("exclude", {}))
        if then.data != now.data:
            found.append(Change("has other settings or data", subject="it", may_follow=True))
        return found


def _data_change(then: Node, now: Node, is_outermost: bool) -> Change:
    if not is_outermost:
        lengths = f": {then.length:,} samples then, and {now.length:,} now" if then.length != now.length else ""
        return Change(f"has other data{lengths}", subject="the view")
    lengths = f", and num_samples was {then.length} and is now {now.length}" if then.length != now.length else ""
    return Change(
        f"has other data: data_fingerprint was {then.data!r} and is now {now.data!r}{lengths}", (), "the view"
    )


def _length_change(then: Node, now: Node, is_outermost: bool) -> Change:
    if is_outermost:
        return Change(f"num_samples was {then.length} and is now {now.length}", may_follow=True)
    return _data_change(then, now, is_outermost)._replace(may_follow=True)


def _deals_by_first_shares(mix: Node, amendments: Sequence[Node]) -> bool:
    """Say whether an amendment makes new counts from the mix's shares, so that equal first counts are not enough."""
    has_stages = len(mix.settings["stages"]) > 1
    before_new_weights = takewhile(lambda given: "stages" not in given, (each.settings for each in amendments))
    return any("num_samples" in given or (has_stages and "skip" in given) for given in before_new_weights)


def _is_as_long_as_its_sources(mix: Node) -> bool:
    """Say whether a mix's length is that of the sources that it draws from, as in a mix that a config makes."""
    drawn = {name for _, shares in mix.settings["stages"] for name in shares}
    return mix.length == sum(mix.sources[name].length for name in drawn)


def _without_common_ends(then: Mapping[str, Node], now: Mapping[str, Node]) -> tuple[dict[str, Node], dict[str, Node]]:
    """Leave out the equal views at the ends of two lists, so that one more view does not move all after it."""
    old, new = list(then.items()), list(now.items())
    while len(old) != len(new) and old and new and old[-1][1].digest == new[-1][1].digest:
        del old[-1], new[-1]
    return dict(old), dict(new)


def _moves(then: Mapping[str, Node], now: Mapping[str, Node]) -> dict[str, str]:
    """Return the new name of each view that stands unchanged under another name."""
    names_by_digest = defaultdict(list)
    for name in reversed(list(now)):
        names_by_digest[now[name].digest].append(name)
    return {name: names_by_digest[node.digest].pop() for name, node in then.items() if names_by_digest[node.digest]}


def _move(
    name: str, moves: Mapping[str, str], then: Mapping[str, Node], now: Mapping[str, Node], old: str, new: str
) -> Iterator[Change]:
    """Word the move of the view `name` from the label `old` to the label `new`."""
    if name not in now and moves[name] not in then:
        yield Change(f"{old} was renamed to {moves[name]!r}", is_move=True)
    elif moves.get(moves[name]) != name:
        yield Change(f"{old} has moved, and is now {new}", is_move=True, way_out=_IF_MOVED)
    elif name < moves[name]:
        yield Change(f"{old} and {new} have changed places", is_move=True, way_out=_IF_MOVED)


def _group(amendment: Node, name: str) -> Mapping[str, Node]:
    """Return the views that an amendment adds, or those that it appends."""
    return amendment.sources[name].sources if name in amendment.sources else {}


def _exclusion_changes(then: Mapping[str, Sequence[int]], now: Mapping[str, Sequence[int]]) -> Iterator[Change]:
    """Each source has the number of its excluded records, and their hash."""
    for name in sorted({*then, *now}):
        if then.get(name) != now.get(name):
            old, new = (counts.get(name, [0])[0] for counts in (then, now))
            what = f"exclude had {old:,} records and now has {new:,}" if old != new else "exclude has other records"
            yield Change(what, (f"source {name!r}",))
