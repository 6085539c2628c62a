"""Views that only choose and reorder another view's samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, checked_indices, whole_number
from guideloom._io import Plan
from guideloom.storage import Storage
from guideloom.storage.reading import LazyBatch
from guideloom.views._open_view import OpenView, Sought
from guideloom.views._recipe_hooks import RecipeReader, RecipeWriter
from guideloom.views._settings import Mark
from guideloom.views._view import WrapperView, description_of
from guideloom.views.order import MAX_LENGTH, FeistelShuffler, derive_key

T = TypeVar("T")


def _checked_choice(name: str, indices: range | slice | Iterable[int]) -> range | slice | Ints:
    """Return a range, a slice or an array. Opening checks the values, since it knows the length."""
    if isinstance(indices, range | slice):
        return indices
    array = np.asarray([*indices] if isinstance(indices, Iterator | Set) else indices)
    if array.ndim != 1:
        raise TypeError(f"{name} must be a range, a slice or a flat list. For the first n, use range(n).")
    are_integers = array.dtype.kind in "iu" and int(array.max(initial=0)) <= np.iinfo(np.int64).max
    return array.astype(np.int64, copy=False) if are_integers or not array.size else array


@dataclass(frozen=True)
class Subset(WrapperView[T], tag="subset"):
    """Some samples of a view, in the order given. A range or a slice takes no memory, however long it is."""

    indices: Annotated[range | slice | Ints | Any, _checked_choice]  # Any other iterable becomes an array.

    def _open_on(self, source: OpenView) -> OpenView:
        length = source.info.length
        chosen = range(length)[self.indices] if isinstance(self.indices, slice) else self.indices
        if isinstance(chosen, range):
            checked_indices([*chosen[:1], *chosen[-1:]], length)
            return _OpenRange(self, source, chosen)
        chosen = checked_indices(chosen, length, negative=True)
        opened = OpenSubset(self, source, len(chosen), chosen.__getitem__, found={"indices": chosen})
        opened.may_repeat = bool((np.diff(np.sort(chosen)) == 0).any())
        return opened

    def _records_storage(self) -> Storage[Any, T] | None:
        return self.view._records_storage()

    @classmethod
    def _from_recipe(cls, written: dict[str, Any], reader: RecipeReader) -> Self:
        """A recipe has a list of indices, or the bounds of a slice."""
        indices = reader.value(written["indices"])
        if isinstance(indices, dict):
            indices = _checked_slice(**reader.checked(indices, ("start", "stop", "step")))
        return cls(written["view"], indices)

    def _to_recipe(self, writer: RecipeWriter) -> dict[str, Any]:
        chosen = range(len(self.view))[self.indices] if isinstance(self.indices, slice) else self.indices
        if not isinstance(chosen, range):
            return writer.arguments(self)
        stop = chosen.stop if chosen else chosen.start
        runs_down_to_zero = bool(chosen) and stop < 0  # As a slice's bound, -1 would be the last sample.
        bounds = {"start": chosen.start, "stop": None if runs_down_to_zero else stop, "step": chosen.step}
        return writer.arguments(self) | {"indices": bounds}


def _checked_slice(start: Any = None, stop: Any = None, step: Any = None) -> slice:
    for name, bound in {"start": start, "stop": stop, "step": step}.items():
        if bound is not None:  # A slice may stop anywhere beyond the end.
            whole_number(name, bound, -MAX_LENGTH, None if name == "stop" else MAX_LENGTH)
    if step == 0:
        raise ValueError("step must not be 0.")
    return slice(start, stop, step)


def _checked_seed(_: str, seed: int) -> int:
    return whole_number("shuffled", seed)  # Only a recipe can give a wrong seed, and it does so under that key.


@dataclass(frozen=True)
class Shuffled(WrapperView[T], tag="shuffled"):
    """A view's samples in a fixed random order. The parts of a split by sample are ranges of this."""

    seed: Annotated[int, _checked_seed]
    length: Annotated[int | None, Mark.INTERNAL] = None  # The view's length when it was shuffled. It must keep that.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.length is None:
            object.__setattr__(self, "length", len(self.view))

    def _open_on(self, source: OpenView) -> OpenView:
        length = source.info.length
        if length != self.length:
            raise ValueError(f"{self.view!r} had {self.length:,} samples when split, and now has {length:,}.")
        shuffler = FeistelShuffler.from_seed(length, derive_key("split", self.seed))
        opened = OpenSubset(self, source, length, shuffler.shuffle)
        opened.may_repeat = False
        opened.is_permutation = True
        return opened

    def _records_storage(self) -> Storage[Any, T] | None:
        return self.view._records_storage()


class OpenSubset(OpenView):
    """`length` samples of a source. `pick` turns their indices into the source's. `found` is as in `description_of`."""

    is_permutation = False  # Whether every sample is known to be picked exactly once.
    is_one_run = False  # Whether the picked samples are known to be neighbours.

    def __init__(
        self,
        view: WrapperView[Any],
        source: OpenView,
        length: int,
        pick: Callable[[Ints], Ints],
        *,
        found: Mapping[str, Any] | None = None,
    ) -> None:
        self._source = source
        self._pick = pick
        self.children = {"": source}
        description = description_of(view, length, sources=self.children, found=found)
        self.info = replace(source.info, description=description, endless=False)

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return np.zeros_like(indices), self._pick(indices)

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        return self._source.read(self._pick(indices), draws)


class _OpenRange(OpenSubset):
    may_repeat = False

    def __init__(self, view: Subset[Any], source: OpenView, chosen: range) -> None:
        pick: Callable[[Ints], Ints] = partial(_in_range, chosen.start, chosen.step)
        if len(chosen) < 2:  # Then the step, and for no samples the start too, may be beyond 64 bits.
            pick = np.array(chosen, np.int64).__getitem__
        super().__init__(view, source, len(chosen), pick, found={"indices": chosen})
        self._chosen = chosen
        self.is_one_run = abs(chosen.step) == 1

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        if self._chosen.step != 1:
            return super().find(sought, within, most)
        first = self._chosen.start
        return self._source.find(sought, range(first + within.start, first + within.stop), most) - first

    def _around(self, child: OpenView, indices: range) -> range:
        if not indices:
            return super()._around(child, indices)
        ends = self._pick(np.array([indices[0], indices[-1]])).tolist()
        return range(min(ends), max(ends) + 1)


def _in_range(start: int, step: int, indices: Ints) -> Ints:
    return start + step * indices
