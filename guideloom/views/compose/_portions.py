"""Finding the views that have data in common.

Two subsets of one view are compared by their samples. All other views are compared by the records that their storages
hold, and a record is known by its shard's content. So a copy, a merge or a grown dataset has its original's records.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, distinct
from guideloom._io import run
from guideloom.views._mapped import OpenMap
from guideloom.views._open_view import OpenView
from guideloom.views._sequences import OpenSequence
from guideloom.views._stored import OpenStorageView
from guideloom.views.compose._repeats import samples_identity
from guideloom.views.compose._subset import OpenSubset


class _Runs(NamedTuple):
    """Ranges of numbers, none of them empty."""

    starts: Ints
    stops: Ints

    @staticmethod
    def of(numbers: Ints) -> "_Runs":
        numbers = distinct(numbers)
        return _Runs(numbers, numbers + 1)

    def meet(self, other: "_Runs") -> bool:
        """Say whether two sets of ranges overlap. Each set must be sorted, and must not overlap itself."""
        if len(other.starts) < len(self.starts):
            return other.meet(self)
        return bool((other.stops.searchsorted(self.starts, "right") < other.starts.searchsorted(self.stops)).any())


def _overlapping(runs: Sequence[_Runs]) -> list[int]:
    """Return the places of the sets of ranges that overlap another set."""
    if len(runs) < 2:
        return []
    owners = np.arange(len(runs)).repeat([len(each.starts) for each in runs])
    starts, stops = np.concatenate([each.starts for each in runs]), np.concatenate([each.stops for each in runs])
    order = starts.argsort()
    owners, starts, stops = owners[order], starts[order], stops[order]
    meets_earlier = starts[1:] < np.maximum.accumulate(stops)[:-1]
    meets_later = stops[:-1] > starts[1:]
    return list(distinct(np.concatenate([owners[1:][meets_earlier], owners[:-1][meets_later]])).tolist())


class _Numbering:
    """Numbers the records of many datasets, so that equal shards have equal numbers. A sequence is one record."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, int] = {}
        self._datasets: dict[Hashable, Ints] = {}
        self._total = 0

    def firsts(self, leaf: OpenView) -> Ints:
        """Return the number of each shard's first record."""
        dataset = _dataset(leaf)
        if dataset not in self._datasets:
            shards = _shards(leaf)
            for shard in shards:
                if shard not in self._firsts:
                    self._firsts[shard] = self._total
                    self._total += shard[1] + 1  # An empty shard too has a number of its own.
            self._datasets[dataset] = np.array([self._firsts[shard] for shard in shards], np.int64)
        return self._datasets[dataset]

    def runs(self, leaf: OpenView, records: Ints | None) -> _Runs:
        """Number some records of a view's dataset, or all of them."""
        firsts = self.firsts(leaf)
        if not isinstance(leaf, OpenStorageView):
            return _Runs.of(firsts)
        if records is not None:
            shards, within = leaf.source.shards.find_records(records)
            return _Runs.of(firsts[shards] + within)
        filled = leaf.table.records > 0
        return _Runs(distinct(firsts[filled]), distinct((firsts + leaf.table.records)[filled]))


def _dataset(leaf: OpenView) -> Hashable:
    if isinstance(leaf, OpenStorageView):
        return leaf.table.fingerprint
    return id(leaf.sequence if isinstance(leaf, OpenSequence) else leaf)


def _shards(leaf: OpenView) -> list[tuple[Hashable, int]]:
    """Name the content of each shard, and count its records."""
    if not isinstance(leaf, OpenStorageView):
        return [(_dataset(leaf), 1)]
    contents = [shard.files["rows"].xxh3 for shard in leaf.table.listed] or leaf.table.identities()
    return list(zip(contents, leaf.table.records.tolist(), strict=True))


@dataclass
class Portion:
    """What one of the compared views takes from one `leaf`: the samples of `base` that `top` keeps."""

    owner: int  # Its place among the compared views.
    top: OpenView
    base: OpenView
    leaf: OpenView
    is_mixed: bool  # Whether a mix within the owner draws it.
    numbering: _Numbering

    @property
    def label(self) -> str:
        return self.leaf.path if isinstance(self.leaf, OpenStorageView) else f"a {self.leaf.info.description.text}"

    @property
    def shards(self) -> Ints:
        """Its dataset's shards, as numbers that equal shards have in common."""
        return self.numbering.firsts(self.leaf)

    def has_record(self, record: int) -> bool:
        """Say whether its storage holds this record of the dataset."""
        return self.records.meet(self.numbering.runs(self.leaf, np.array([record])))

    @cached_property
    def base_identity(self) -> Hashable:
        return samples_identity(self.base)

    @cached_property
    def records(self) -> _Runs:
        chosen = run(self.leaf.source.chosen()) if isinstance(self.leaf, OpenStorageView) else None
        return self.numbering.runs(self.leaf, chosen)

    @cached_property
    def samples(self) -> _Runs:
        chain = _chain(self.top)[:-1]
        is_one_run = all(view.is_one_run for view in chain if isinstance(view, OpenSubset))
        indices = np.array([0, self.top.info.length - 1]) if is_one_run else np.arange(self.top.info.length)
        for view in chain:
            indices = view.locate(indices)[1]
        return _Runs(indices.min(keepdims=True), indices.max(keepdims=True) + 1) if is_one_run else _Runs.of(indices)

    def meets(self, other: "Portion") -> bool:
        """Say whether two portions share data."""
        if self.base_identity == other.base_identity:
            return self.samples.meet(other.samples)
        return self.records.meet(other.records)

    def has_any(self, leaf: OpenView, indices: Ints) -> bool:
        """Say whether this portion shares data with some samples of a view that has no children."""
        if self.base_identity == samples_identity(leaf):
            return self.samples.meet(_Runs.of(indices))
        records = leaf.records_in(indices) if isinstance(leaf, OpenStorageView) else None
        return self.records.meet(self.numbering.runs(leaf, records))


def _chain(view: OpenView) -> list[OpenView]:
    """Return a view and the views under it, down to the first that is neither a map nor a subset.

    A permutation ends the chain too, so that the parts of a split by sample are compared as two ranges.
    """
    chain = [view]
    while isinstance(view, OpenMap) or (isinstance(view, OpenSubset) and not view.is_permutation):
        view = view.children[""]
        chain.append(view)
    return chain


def _portions(owner: int, top: OpenView, is_mixed: bool, numbering: _Numbering) -> Iterator[Portion]:
    if not top.info.length:
        return
    *above, base = _chain(top)
    is_whole = all(isinstance(view, OpenMap) for view in above)
    if is_whole and base.children and list(base.children) != [""]:
        for child in base.used_children().values():
            yield from _portions(owner, child, is_mixed or base.info.endless, numbering)
    else:
        for leaf, is_leaf_mixed in _leaves(base, is_mixed):
            yield Portion(owner, top, base, leaf, is_leaf_mixed, numbering)


def _leaves(view: OpenView, is_mixed: bool) -> Iterator[tuple[OpenView, bool]]:
    if not view.children:
        yield view, is_mixed
    for child in view.used_children().values():
        yield from _leaves(child, is_mixed or view.info.endless)


def portions_of(views: Sequence[OpenView]) -> list[Portion]:
    """Return what each view takes from each of its leaves."""
    numbering = _Numbering()
    return [portion for owner, view in enumerate(views) for portion in _portions(owner, view, False, numbering)]


def overlapping_portions(views: Sequence[OpenView]) -> list[Portion]:
    """Return, in order, the portions of some views that may meet another portion. `meets` tells which pairs do."""
    portions = portions_of(views)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for number, portion in enumerate(portions):
        groups[portion.base_identity, samples_identity(portion.leaf)].append(number)
    found = set()
    for group in groups.values():
        if len(group) > 1:
            found |= {group[place] for place in _overlapping([portions[number].samples for number in group])}
    suspects = _sharing_a_shard(list(groups.values()), portions)
    for place in _overlapping([portions[group[0]].records for group in suspects]):
        found.update(suspects[place])
    return [portions[number] for number in sorted(found)]


def _sharing_a_shard(groups: list[list[int]], portions: list[Portion]) -> list[list[int]]:
    """Leave out the groups that have their shards to themselves, so that their selections need not be read."""
    leaves = [portions[group[0]].leaf for group in groups]
    uses = Counter(map(_dataset, leaves))
    shards = {_dataset(portions[first].leaf): portions[first].shards for first, *_ in groups}
    datasets = list(shards)
    shared = {datasets[place] for place in _overlapping([_Runs.of(firsts) for firsts in shards.values()])}
    shared |= {dataset for dataset, count in uses.items() if count > 1}
    return [group for group, leaf in zip(groups, leaves, strict=True) if _dataset(leaf) in shared]
