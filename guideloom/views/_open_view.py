"""`OpenView`: what a view becomes when it is opened. Implement it, and both readers and every loader work.

Open views form a tree, like the views that they come from. An open view is not changed after its constructor, so
threads can share it. Reading returns a *plan* (see `_io`), which the caller runs either sync or async.
"""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from guideloom._core import Ints, distinct
from guideloom._io import Plan, ready
from guideloom.storage import StorageSpec
from guideloom.storage.reading import Collate, Decoder, LazyBatch
from guideloom.views._descriptions import Description
from guideloom.views.order import BlockRounds

_CHUNK = 2**20


@dataclass(frozen=True)
class Trace:
    """The part of one stored record that a sample holds.

    Rows `start` to `start + length` of record number `record` (as `DocumentDataset` counts), which lies in `shard` of
    the dataset at `path`. `file`, `line` and `id` say where the record came from, if that was stored.
    `fingerprint` is the dataset's, so that the trace is refused once the dataset has changed.
    """

    path: str
    shard: int
    record: int
    start: int
    length: int
    file: str | None = None
    line: int | None = None
    id: Any = None
    fingerprint: str | None = field(default=None, repr=False, compare=False)


class Sought(NamedTuple):
    """What `find` looks for: a record of the dataset at `path`, or any of some `spans` (start, stop) of its rows."""

    path: str
    record: int
    spans: Ints | None = None
    source: str | None = None  # If given, only in the samples that the outermost mix draws from this source.

    def rows_in(self, traces: Sequence[Trace]) -> Ints:
        """For each span, return the largest number of its rows that any one of a sample's traces holds."""
        assert self.spans is not None
        rows = np.zeros(len(self.spans), np.int64)
        for part in traces:
            if (part.path, part.record) == (self.path, self.record):
                inside = self.spans.clip(part.start, part.start + part.length)
                rows = np.maximum(rows, inside[:, 1] - inside[:, 0])
        return rows


class Milestone(NamedTuple):
    """What each source of a mix has given before a position."""

    position: int
    samples: dict[str, int]
    passes: dict[str, float]


class SampleType(Struct, frozen=True, kw_only=True):
    """What a view's samples are like."""

    form: str | None  # In words. Only views of one form can be joined. None if a user's code makes the samples.
    collate: Collate | None  # Makes a batch of them. None if the view makes whole batches of arrays.
    pad: Collate | None = None  # Makes a batch of samples that need padding, also after a map or among others.
    rows: int | None = None  # The length of every sample, if that is known to be the same.
    tokenizer: dict[str, Any] | None = None  # As the data describes it, if it does.
    chat_template: str | dict[str, str] | None = None  # As transformers holds it, if the data was built with one.
    shifted: bool | None = None  # Whether their labels are already shifted, if the view makes labels.
    size: int = 1  # About how many bytes a sample takes.
    stored_size: int = 1  # About how many bytes are read for a sample.


class Info(Struct, frozen=True, kw_only=True):
    """All that a loader needs to know of a view."""

    description: Description
    samples: SampleType
    group_size: int  # Samples to read with one plan: enough to hide its cost, few enough to stay in cache.
    lazy_group_size: int  # The same, for a loader that makes only one step's samples at a time.
    is_remote: bool = False
    reads_in_place: bool = False  # Whether reading only finds the rows, and making a batch does the rest.
    endless: bool = False  # Whether the view is its own order: epoch e is then the indices from e * length on.
    staged: bool = False  # Whether the order of the samples is a schedule, which a shuffle would undo.
    resized_at: tuple[int, ...] = ()  # The positions at which samples change their length. No step may cross one.
    flaws: tuple[str, ...] = ()  # Why no new run may start on the view, with the way out. A restored run may go on.
    amendment_flaws: tuple[tuple[int, str], ...] = ()  # The flaws that amendments brought, by the amendment's number.

    @property
    def length(self) -> int:
        return self.description.length

    @property
    def runs_user_code(self) -> bool:
        return self.samples.form is None


class OpenView(ABC):
    """Indices are int64 arrays that the caller has checked.

    A view that is made of others has `children`, and overrides `locate` unless it keeps its only child's indices.
    Tracing, finding and the checks of splits and passes follow from `locate`.
    """

    info: Info
    children: Mapping[str, OpenView] = MappingProxyType({})
    decoder: Decoder | None = None  # The open storage, if the view reads straight from one.
    spec: StorageSpec | None = None  # What opened that storage.
    masks: tuple[str, ...] = ("loss_mask",)  # The stored fields that mark targets, if the rows have them.
    calls_user_code = False  # Whether this view itself, and not one under it, runs a user's function or sequence.
    is_random = False  # Whether this view itself is a random map.
    # Only a mix has these:
    max_passes: float = math.inf  # Its own cap on the passes over each source.
    child_sources: Sequence[str] = ()  # The name of the source that each child belongs to.
    child_source_ids: Ints  # The number of that source.
    amendments: Sequence[tuple[int, tuple[str, ...]]] = ()  # Each amendment's position, and its arguments' names.

    @abstractmethod
    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        """Read what the samples at `indices` are made of. No user's function runs until they are asked for.

        `draws` says which pass over the view each index belongs to, so that a random transform is new in each.
        """

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the number of the child that each sample comes from, and its index there."""
        return np.zeros_like(indices), indices

    @property
    def _keeps_indices(self) -> bool:
        return type(self).locate is OpenView.locate

    @cached_property
    def may_repeat(self) -> bool:
        """Whether `locate` may give one sample for two indices. A split then checks them all."""
        return not self._keeps_indices

    def _located(self, indices: range) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yield the indices in chunks, each with the result of `locate`."""
        for first in indices[::_CHUNK]:
            chunk = np.arange(first, min(first + _CHUNK, indices.stop))
            yield chunk, *self.locate(chunk)

    def _around(self, child: OpenView, indices: range) -> range:
        """Return a range of a child's samples that includes all that these indices take from it."""
        return range(child.info.length)

    def lengths(self, indices: Ints) -> Ints:
        """Return numbers that rise with the samples' lengths as they are stored, without reading the samples."""
        if not self.children:
            if self.info.samples.rows is None:
                raise TypeError(
                    f"The lengths of the samples of a {self.info.description.text} are not stored, so they cannot be "
                    "grouped. Pass shuffle=True."
                )
            return np.full_like(indices, self.info.samples.rows)
        numbers, inner = self.locate(indices)
        lengths = np.empty_like(indices)
        children = list(self.children.values())
        for number in distinct(numbers).tolist():
            lengths[numbers == number] = children[number].lengths(inner[numbers == number])
        return lengths

    def trace(self, index: int) -> Plan[list[Trace]]:
        """Find the stored records in one sample."""
        if not self.children:
            return ready([])
        numbers, inner = self.locate(np.array([index]))
        return list(self.children.values())[int(numbers[0])].trace(int(inner[0]))

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        """Return, in order, the first `most` samples `within` a range that hold what is sought.

        `trace` has the last word: a mix also returns a window that it has blanked after a change of length. If the
        view renumbers samples, this default locates every index. Override it where arithmetic can tell.
        """
        found = [np.empty(0, np.int64)]
        if self._keeps_indices:
            return self.children[""].find(sought, within, most) if self.children else found[0]
        wanted = [child.find(sought, self._around(child, within), sys.maxsize) for child in self.children.values()]
        for chunk, numbers, inner in self._located(within) if any(map(len, wanted)) else ():
            found += [chunk[(numbers == number) & np.isin(inner, own)] for number, own in enumerate(wanted)]
        return np.sort(np.concatenate(found))[:most]

    def check_passes(self, stop: int) -> None:
        """Refuse a run that would exceed any mix's `max_passes` before `stop`, in samples over all ranks and epochs."""
        if not stop or not self.info.length or all(view.max_passes == math.inf for view in self.walk()):
            return
        if self.info.endless:
            self.check_reading(range(stop), 1, math.inf)
        else:
            self.check_reading(range(self.info.length), stop / self.info.length, math.inf)

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        """Refuse to read a range of samples so many `times`, if that exceeds a mix's `max_passes` or the `cap` above.

        If the view renumbers samples, those that it takes from a child count as spread evenly over the child.
        """
        counts = np.array([len(indices)] * len(self.children))
        if len(self.children) > 1:
            counts = np.sum([np.bincount(own, minlength=len(counts)) for _, own, _ in self._located(indices)], axis=0)
        for child, count in zip(self.children.values(), counts.tolist(), strict=True):
            around = indices if self._keeps_indices else self._around(child, indices)
            if count:
                child.check_reading(around, times * (count / len(around)), cap)

    def used_children(self) -> Mapping[str, OpenView]:
        """Return the children that any sample comes from. A mix leaves out the sources that it never draws."""
        return self.children

    def check_can_be_split(self) -> None:  # noqa: B027 - Most views have nothing to check.
        """Raise if the view itself gives some sample twice by design, as a mix does in a second pass."""

    def block_rounds(self, position: int) -> BlockRounds | None:
        """Return the rounds from a position on, if the view keeps its own order and that is a block shuffle."""
        is_wrapper = list(self.children) == [""]
        return self.children[""].block_rounds(position) if self.info.endless and is_wrapper else None

    def milestones(self, until: int) -> list[Milestone]:
        """For a mix, return position 0, each later start of a stage before `until`, and `until`."""
        return []

    @cached_property
    def has_random_map(self) -> bool:
        return any(view.is_random for view in self.walk())

    def close(self) -> None:
        for child in self.children.values():
            child.close()

    def walk(self) -> Iterator[OpenView]:
        """Yield this view and all the views under it."""
        yield self
        for child in self.children.values():
            yield from child.walk()


def refuse_flaws(flaws: Sequence[str]) -> None:
    """Refuse to start a run whose design is flawed. A run that is restored from a state is not checked."""
    if flaws:
        raise ValueError("\n".join(dict.fromkeys(flaws)))


def read_pass(view: OpenView, indices: Ints, epoch: Ints | int = 0) -> Plan[LazyBatch]:
    """Read samples as they are in an epoch. There may be none, and the empty batch then still has its shape."""
    info = view.info
    if not len(indices) and info.length and info.samples.collate is not None:
        indices = np.zeros(1, np.int64)
    return view.read(indices, np.full_like(indices, 0 if info.endless else epoch))


def source_ids(view: OpenView, indices: Ints) -> Ints | None:
    """Return the number of each sample's source if the view is a mix, or a map or a subset of a mix."""
    wrappers = []
    while not view.child_sources:
        if list(view.children) != [""]:
            return None
        wrappers.append(view)
        view = view.children[""]
    for wrapper in wrappers:
        indices = wrapper.locate(indices)[1]
    return view.child_source_ids[view.locate(indices)[0]]
