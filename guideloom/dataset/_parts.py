"""Subsets and concatenations of views. Both only renumber samples."""

from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, TypeVar

import numpy as np
import xxhash

from guideloom._support import Ints, checked_indices, running_total
from guideloom.dataset._joined import JoinedSamples, checked_view
from guideloom.dataset._overlap import warn_of_twin_draws
from guideloom.dataset._samples import Samples, Trace
from guideloom.dataset._view import View
from guideloom.io._plan import Plan

T = TypeVar("T")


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

    def _open(self) -> Samples:
        source = self.view._open()
        try:
            chosen = range(source.length)[self.indices] if isinstance(self.indices, slice) else self.indices
            if isinstance(chosen, range):
                checked_indices([*chosen[:1], *chosen[-1:]], source.length)
                start, step = chosen.start, chosen.step
                name = f"{len(chosen)} from {start} by {step}"
                return Selection(source, name, len(chosen), lambda indices: start + step * indices)
            chosen = checked_indices(chosen, source.length, negative=True)
            name = f"{len(chosen)} indices {xxhash.xxh3_64_hexdigest(chosen.astype('<i8').tobytes())}"
            selection = Selection(source, name, len(chosen), chosen.__getitem__)
            selection.lists_twice = bool((np.diff(np.sort(chosen)) == 0).any())
            return selection
        except BaseException:
            source.close()
            raise

    def __repr__(self) -> str:
        return f"Subset({self.view!r}, {self.indices!r})"


class Selection(Samples):
    """`length` samples of a source, found by `pick`. The name says which, for checkpoints."""

    def __init__(self, source: Samples, name: str, length: int, pick: Callable[[Ints], Ints]) -> None:
        self._source, self.length, self._pick = source, length, pick
        self.children, self.is_subset = {"": source}, True
        self.description, self.fingerprint = f"Subset({source.description}, {name})", source.fingerprint
        self.form, self.rows, self.tokenizer = source.form, source.rows, source.tokenizer
        self.shifted, self.staged, self.divisible = source.shifted, source.staged, source.divisible
        self.sample_bytes, self.draft_bytes = source.sample_bytes, source.draft_bytes

    @property
    def group_size(self) -> int:
        return self._source.group_size

    @property
    def draft_size(self) -> int:
        return self._source.draft_size

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), self._pick(indices)

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return self._source.items(self._pick(indices))

    def pending_items(self, indices: Ints) -> Plan[Any]:
        return self._source.pending_items(self._pick(indices))

    def batch(self, indices: Ints) -> Plan[Any]:
        return self._source.batch(self._pick(indices))

    def draft(self, indices: Ints) -> Plan[Any]:
        return self._source.draft(self._pick(indices))

    def collate(self, samples: list[Any], like: Any) -> Any:
        return self._source.collate(samples, like)

    def trace(self, index: int) -> Plan[list[Trace]]:
        return self._source.trace(int(self._pick(np.array([index]))[0]))

    def close(self) -> None:
        self._source.close()


class ConcatDataset(View[T]):
    """Views one after another. They must have the same tokenizer and the same shape of sample."""

    def __init__(self, views: Iterable[View[T]]) -> None:
        if isinstance(views, View):
            raise TypeError("views must be a list of views, not one view.")
        self.views = [checked_view(f"views[{number}]", view) for number, view in enumerate(views)]
        if not self.views:
            raise ValueError("views is empty. Give at least one.")

    def _open(self) -> Samples:
        return _Concatenation(self.views)

    def __repr__(self) -> str:
        return f"ConcatDataset({self.views!r})"


class _Concatenation(JoinedSamples):
    def __init__(self, views: list[View[Any]]) -> None:
        super().__init__({f"views[{number}]": view for number, view in enumerate(views)}, "{}")
        self._edges = running_total([source.length for source in self.sources])
        self.length, self.description = int(self._edges[-1]), f"ConcatDataset({len(views)} views)"
        warn_of_twin_draws(self)

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        sources = self._edges[1:].searchsorted(indices, "right")
        return sources, indices - self._edges[sources]
