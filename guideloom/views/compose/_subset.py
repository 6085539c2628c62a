"""Subsets and concatenations of views. Both only renumber samples."""

import sys
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import ExitStack, closing
from typing import Any, TypeVar

import numpy as np
import xxhash
from msgspec.structs import replace

from guideloom._core import Ints, checked_indices, running_total
from guideloom._io import Plan
from guideloom.storage import LazyBatch, Storage
from guideloom.views._descriptions import Concatenation, Description, ListSubset, RangeSubset
from guideloom.views._open_view import OpenView, Sought
from guideloom.views._view import View
from guideloom.views.compose._join_flaws import join_flaws, shared_by_mixes
from guideloom.views.compose._joined import JoinedView, check_forms, check_tokens, checked_view

T = TypeVar("T")

_CHUNK = 2**20


class Subset(View[T]):
    """Some samples of a view, in the order given. A range or a slice takes no memory, however long it is."""

    def __init__(self, view: View[T], indices: range | slice | Iterable[int]) -> None:
        self.view = checked_view("view", view)
        if isinstance(indices, range | slice):
            self.indices: range | slice | Ints = indices
        else:
            self.indices = np.array([*indices] if isinstance(indices, Iterator | Set) else indices)
            if self.indices.ndim != 1:
                raise TypeError("indices must be a range, a slice or a flat list. For the first n, use range(n).")

    def _open(self) -> OpenView:
        source = self.view._open()
        try:
            return OpenSubset(source, *self._chosen(source.info.description))
        except BaseException:
            source.close()
            raise

    def _of_records(self) -> Storage[Any, T] | None:
        return self.view._of_records()

    def _chosen(self, source: Description) -> tuple[Description, Callable[[Ints], Ints]]:
        chosen = range(source.length)[self.indices] if isinstance(self.indices, slice) else self.indices
        if isinstance(chosen, range):
            checked_indices([*chosen[:1], *chosen[-1:]], source.length)
            start, step = chosen.start, chosen.step
            description = RangeSubset(source=source, length=len(chosen), start=start, step=step)
            if len(chosen) < 2:  # Then the step, and for no samples the start too, may be beyond 64 bits.
                return description, np.array(chosen, np.int64).__getitem__
            return description, lambda at: start + step * at
        chosen = checked_indices(chosen, source.length, negative=True)
        checksum = xxhash.xxh3_64_hexdigest(chosen.astype("<i8").tobytes())
        repeats = bool((np.diff(np.sort(chosen)) == 0).any())
        return ListSubset(source=source, length=len(chosen), checksum=checksum, has_repeats=repeats), chosen.__getitem__

    def __repr__(self) -> str:
        return f"Subset({self.view!r}, {self.indices!r})"


class OpenSubset(OpenView):
    """The samples of a source that `pick` finds."""

    def __init__(self, source: OpenView, description: Description, pick: Callable[[Ints], Ints]) -> None:
        self._source, self._pick, self.children = source, pick, {"": source}
        self.info = replace(source.info, description=description, endless=False)

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), self._pick(indices)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        return self._source.read(self._pick(indices), draws)

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        around = self._around(indices)  # The samples are taken to be spread evenly over these.
        self._source.check_reading(around, times * len(indices) / len(around), cap)

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        description = self.info.description
        if isinstance(description, RangeSubset) and description.step == 1:
            first = description.start
            return self._source.find(sought, range(first + within.start, first + within.stop), most) - first
        wanted = self._source.find(sought, self._around(within), sys.maxsize)
        found = [wanted[:0]]
        for first in within[::_CHUNK] if len(wanted) else ():
            chunk = np.arange(first, min(first + _CHUNK, within.stop))
            found.append(chunk[np.isin(self._pick(chunk), wanted)])
        return np.concatenate(found)[:most]

    def _around(self, indices: range) -> range:
        """Return consecutive samples of the source, among which these lie."""
        if not indices or not isinstance(self.info.description, RangeSubset):
            return range(self._source.info.length)
        ends = self._pick(np.array([indices[0], indices[-1]])).tolist()
        return range(min(ends), max(ends) + 1)


class ConcatDataset(View[T]):
    """Views one after another. They must have the same tokenizer and the same shape of sample."""

    def __init__(self, views: Iterable[View[T]]) -> None:
        if isinstance(views, View):
            raise TypeError("views must be a list of views, not one view.")
        self.views = [checked_view(f"views[{number}]", view) for number, view in enumerate(views)]
        if not self.views:
            raise ValueError("views is empty. Give at least one.")

    def _open(self) -> OpenView:
        return _OpenConcatenation(self.views)

    def __repr__(self) -> str:
        return f"ConcatDataset({self.views!r})"


class _OpenConcatenation(JoinedView):
    def __init__(self, views: list[View[Any]]) -> None:
        with ExitStack() as opened:
            children = {f"views[{n}]": opened.enter_context(closing(view._open())) for n, view in enumerate(views)}
            super().__init__(children)
            infos = {name: child.info for name, child in children.items()}
            check_forms(infos)
            check_tokens(infos)
            self._edges = running_total([info.length for info in infos.values()])
            self.describe(Concatenation(sources=self.descriptions, length=int(self._edges[-1])))
            flaws = [flaw for *_, flaw in (*join_flaws(children), *shared_by_mixes(children, in_a_mix=False))]
            self.info = replace(self.info, flaws=tuple(flaws))
            opened.pop_all()

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        sources = self._edges[1:].searchsorted(indices, "right")
        return sources, indices - self._edges[sources]

    def _shares(self, indices: range) -> Iterator[tuple[OpenView, int, range]]:
        """Yield each source that has some of these samples, its first index here, and the samples' indices there."""
        for source, first in zip(self._sources, self._edges.tolist(), strict=False):
            if own := range(max(0, indices.start - first), min(source.info.length, indices.stop - first)):
                yield source, first, own

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        for source, _, own in self._shares(indices):
            source.check_reading(own, times, cap)

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        found = [first + source.find(sought, own, most) for source, first, own in self._shares(within)]
        return np.concatenate([np.empty(0, np.int64), *found])[:most]
