"""The open views under a mix, which are its *children*.

Every part of a source is opened once as it is. It is opened once more for each other way in which an era reads it: at
another length, or with more of its records excluded. So an amendment costs only as much as it changes. Eras and
children are given by their numbers.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints, distinct
from guideloom._io import run
from guideloom.errors import SelectionError
from guideloom.views._open_view import OpenView
from guideloom.views._stored import OpenStorageView
from guideloom.views._view import View, open_view
from guideloom.views.mix._amendment import Exclusion
from guideloom.views.mix._eras import Era
from guideloom.views.mix._sources import Blanks
from guideloom.views.tokens import NEVER, ExcludedRecords


@dataclass
class SourcePart:
    """A source's first view, or one that was appended to it, and the children that read it."""

    name: str  # Of its source.
    number: int  # Within its source.
    era: int  # The era that brought it.
    child: int  # The child that is the part as it was given.
    view: OpenView  # That child.
    changes: list[int] = field(default_factory=list)  # The eras from which it is read in a new way.
    # For each of those eras: the child for the era's first draw, which may begin with blanks, and for its later draws.
    children: list[tuple[int, int]] = field(default_factory=list)

    def children_in(self, era: int) -> tuple[int, int]:
        return self.children[bisect_right(self.changes, era) - 1]

    @property
    def stored(self) -> list[OpenStorageView]:
        return [view for view in self.view.walk() if isinstance(view, OpenStorageView)]


class NeedlessExclusion(NamedTuple):
    """A record number that an era excludes from a source which never reads that record."""

    era: int
    source: str
    record: int


class MixChildren:
    """Opens all the children of a mix. Each is also put on the stack `on_error`, which closes it."""

    def __init__(self, eras: Sequence[Era], on_error: ExitStack) -> None:
        self._eras = eras
        self._on_error = on_error
        self.views: dict[str, OpenView] = {}
        self.source_names: list[str] = []  # For each child.
        self.parts: list[SourcePart] = []  # In the order in which they came.
        self.parts_of: dict[str, list[SourcePart]] = {name: [] for name in eras[-1].sources}
        self.needless_exclusions: list[NeedlessExclusion] = []
        # For each source and length: one part and its child for each form of sample.
        self._forms: dict[tuple[str, int], dict[str | None, tuple[SourcePart, int]]] = defaultdict(dict)
        self._tables: dict[int, Ints] = {}
        for number, era in enumerate(eras):
            for name, source in era.sources.items():
                for new in range(len(self.parts_of[name]), len(source.parts)):
                    part = SourcePart(name, new, number, *self._open_child(name, source.view(new)))
                    self.parts.append(part)
                    self.parts_of[name].append(part)
        for name in self.parts_of:
            self._open_changes(name)

    def table(self, era: int) -> Ints:
        """Return `children_in` for each part of each source, as an array."""
        if era not in self._tables:
            sources = self._eras[era].sources
            table = np.zeros((len(sources), max(len(source.parts) for source in sources.values()), 2), np.int64)
            for number, (name, source) in enumerate(sources.items()):
                for part in self.parts_of[name][: len(source.parts)]:
                    table[number, part.number] = part.children_in(era)
            self._tables[era] = table
        return self._tables[era]

    def batch_mates(self) -> Iterator[frozenset[int]]:
        """Yield, for each era, one child for each form of sample that the era's batches may hold."""
        for number, era in enumerate(self._eras):
            names = era.weighted() if number else era.sources
            forms = [self._forms[name, era.sources[name].step] for name in names]
            yield frozenset(child for own in forms for part, child in own.values() if part.era <= number)

    def _open_child(self, name: str, view: View[Any]) -> tuple[int, OpenView]:
        """Open a child of the source `name`, and return it with its number."""
        number = len(self.views)
        label = name
        while label in self.views or (label != name and label in self.parts_of):
            label += f" (as amended, {number})"
        child = self.views[label] = open_view(view)
        self._on_error.callback(child.close)
        self.source_names.append(name)
        return number, child

    def _open_changes(self, name: str) -> None:
        """Open the further children of one source."""
        resized_in: list[int] = []
        exclusions: dict[int, Exclusion] = {}
        last_cut = None
        for number in range(self.parts_of[name][0].era, len(self._eras)):
            era = self._eras[number]
            source = era.sources[name]
            if (source.step, source.head) != last_cut:
                resized_in.append(number)
                last_cut = source.step, source.head
            if exclusion := era.amendment.exclusion_from(name):
                exclusions[number] = exclusion
        for part, excluded, excluded_in in self._excluded(name, exclusions):
            changes = sorted(number for number in {*resized_in, *excluded_in} if number > part.era)
            self._open_part(part, [part.era, *changes], excluded, excluded_in)

    def _open_part(
        self, part: SourcePart, changes: list[int], excluded: ExcludedRecords, excluded_in: list[int]
    ) -> None:
        """Give a part its children for each of the eras `changes`."""
        first_step = self._eras[part.era].sources[part.name].step
        known = {(first_step, 0, 0): (part.child, part.view)}  # By length, number of exclusions and blank rows.
        for number in changes:
            source = self._eras[number].sources[part.name]
            count = bisect_right(excluded_in, number)
            for head in (source.head, 0):
                if (source.step, count, head) not in known:
                    blanks = Blanks(excluded, number, head) if count or head else None
                    known[source.step, count, head] = self._open_child(part.name, source.view(part.number, blanks))
            first_child, _ = known[source.step, count, source.head]
            child, view = known[source.step, count, 0]
            part.changes.append(number)
            part.children.append((first_child, child))
            self._forms[part.name, source.step].setdefault(view.info.samples.form, (part, child))

    def _excluded(
        self, name: str, exclusions: dict[int, Exclusion]
    ) -> Iterator[tuple[SourcePart, ExcludedRecords, list[int]]]:
        """Yield each part, the records excluded from its dataset, and the eras that exclude records of the part."""
        parts_by_dataset: dict[str | None, list[SourcePart]] = defaultdict(list)
        for part in self.parts_of[name]:
            parts_by_dataset[part.stored[0].table.fingerprint if exclusions else None].append(part)
        exclusions_by_dataset: dict[str | None, dict[int, Exclusion]] = defaultdict(dict)
        for number, exclusion in exclusions.items():
            if exclusion.dataset not in parts_by_dataset:
                raise SelectionError(
                    f"The data of source {name!r} has changed since records were excluded from it at position "
                    f"{self._eras[number].start:,}. Select those records again, and make that amendment anew."
                )
            exclusions_by_dataset[exclusion.dataset][number] = exclusion
        for dataset, parts in parts_by_dataset.items():
            own = exclusions_by_dataset[dataset]
            excluded = ExcludedRecords({number: exclusion.records for number, exclusion in own.items()})
            numbered = {number: exclusion.records for number, exclusion in own.items() if exclusion.is_by_number}
            # A selection's list may be long, so it is read only where that saves children or checks numbers.
            is_worth_reading = bool(numbered) or (bool(own) and len(parts) > 1)
            held = [_held(part, excluded) if is_worth_reading else excluded.records for part in parts]
            for part, records in zip(parts, held, strict=True):
                yield part, excluded, distinct(excluded.eras_of(records)).tolist()
            if numbered:
                self._note_needless(name, numbered, np.setdiff1d(excluded.records, np.concatenate(held)))

    def _note_needless(self, name: str, numbered: dict[int, Ints], unread: Ints) -> None:
        """Note, for each era, the first number that it excludes among the records that the source never reads."""
        for era, records in numbered.items() if len(unread) else ():
            for record in np.intersect1d(records, unread)[:1].tolist():
                self.needless_exclusions.append(NeedlessExclusion(era, name, record))


def _held(part: SourcePart, excluded: ExcludedRecords) -> Ints:
    """Return the excluded records that a part reads."""
    chosen = run(part.stored[0].source.chosen())
    return excluded.records if chosen is None else chosen[excluded.eras_of(chosen) != NEVER]
