"""Why no new run may start on a mix.

Each flaw comes with the number of the era that brings it. A restored run is refused only for the flaws of amendments
that its state does not know.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from guideloom.views._open_view import OpenView
from guideloom.views.compose import (
    Portion,
    join_flaws,
    leaf_indices,
    overlapping_portions,
    portions_of,
    shared_by_mixes,
)
from guideloom.views.mix._children import MixChildren
from guideloom.views.mix._eras import Era
from guideloom.views.mix._rebuilt import rebuilt_pairs
from guideloom.views.mix._sources import is_mapped
from guideloom.views.mix._weights import counts_of

_CHUNK = 2**16


class MixFlaws:
    def __init__(self, mix: OpenView, eras: Sequence[Era], children: MixChildren) -> None:
        self._mix = mix
        self._eras = eras
        self._children = children
        self._parts = children.parts

    def __iter__(self) -> Iterator[tuple[int, str]]:
        labels = list(self._children.views)
        views = {f"source {labels[part.child]!r}": part.view for part in self._parts}
        yield from ((self._parts[number].era, flaw) for number, flaw in join_flaws(views))
        first_views = dict(list(views.items())[: len(self._eras[0].sources)])
        for one, other, flaw in shared_by_mixes(first_views, in_a_mix=True):
            eras = [self._next_drawn(self._parts[number].name, 0) for number in (one, other)]
            if max(eras) < len(self._eras):
                yield max(eras), flaw
        yield from self._idle_sources()
        yield from self._lost_maps()
        if any(self._is_checked(part.era) for part in self._parts):
            yield from self._repeats()
            yield from self._rebuilt()
        yield from self._doubtful_numbers()

    def _doubtful_numbers(self) -> Iterator[tuple[int, str]]:
        """Find excluded record numbers that may not mean the records that the user had in mind."""
        for era, name, record in self._children.needless_exclusions:
            flaw = (
                f"exclude[{name!r}] has record {record:,}, which that source's selection leaves out anyway. Numbers "
                "must be those in the whole dataset, as traces give them, and not places in the selection. To exclude "
                "records whether or not the source reads them, give a selection, such as storage.take(numbers)."
            )
            yield era, flaw
        for name, (first, *later) in self._children.parts_of.items():
            exclusions = [era.amendment.exclusion_from(name) for era in self._eras] if later else []
            numbered = [era for era, exclusion in enumerate(exclusions) if exclusion and exclusion.is_by_number]
            if not numbered:
                continue
            dataset = first.stored[0].table.fingerprint
            other = next((part for part in later if part.stored[0].table.fingerprint != dataset), None)
            if other is not None:
                flaw = (
                    f"exclude[{name!r}] has record numbers, but that source reads both {first.stored[0].path} and "
                    f"{other.stored[0].path}. Say which you mean with a selection, such as storage.take(numbers)."
                )
                yield from ((number, flaw) for number in numbered if number >= other.era)

    @cached_property
    def _weighted(self) -> list[set[str]]:
        return [set(era.weighted()) for era in self._eras]

    def _next_drawn(self, name: str, first: int) -> int:
        """Return the next era that may draw from a source, or else the number of eras."""
        count = len(self._eras)
        return next((number for number in range(first, count) if name in self._weighted[number]), count)

    def _idle_sources(self) -> Iterator[tuple[int, str]]:
        """Find weights that are above 0, but too small for one sample."""
        for number, era in enumerate(self._eras):
            if not number:
                stages, end = era.stages, era.num_samples
            elif era.amendment.reschedules:
                stages = era.stages[-1:] if era.amendment.weights is None else era.stages
                end = stages[-1][0] + era.num_samples  # The last stage holds for whole epochs too.
            else:
                continue
            for (slot, weights), counts in zip(stages, counts_of(stages, end), strict=True):
                shares = zip(era.sources, weights, counts, strict=True)
                if idle := [f"source {name!r}" for name, weight, count in shares if weight and not count]:
                    flaw = (
                        f"The weight of {', '.join(idle[:20])} from position {era.start + slot:,} on is worth less "
                        f"than one of {sum(counts):,} samples, so it would never be drawn there, in any epoch. Raise "
                        "the weight or num_samples, or give it the weight 0."
                    )
                    yield number, flaw

    def _lost_maps(self) -> Iterator[tuple[int, str]]:
        """Find views without a map that are appended to a mapped source."""
        for part in self._parts:
            given = self._eras[-1].sources[part.name].parts
            if is_mapped(given[0]) and not is_mapped(given[part.number]):
                flaw = (
                    f"Source {part.name!r} is mapped, but what is appended to it is not, and it does not inherit the "
                    "map. Map it too: with a function that returns its sample, if it is to stay as it is."
                )
                yield part.era, flaw

    def _repeats(self) -> Iterator[tuple[int, str]]:
        """Find data that an amendment brings, and that the mix has given or will give through another view."""
        portions = overlapping_portions([part.view for part in self._parts])
        for number, new in enumerate(portions):
            part = self._parts[new.owner]
            for old in portions[:number] if self._is_checked(part.era) else ():
                era = self._era_of_repeat(old, new) if old.owner != new.owner and old.meets(new) else None
                if era is None:
                    continue
                flaw = (
                    f"The amendment at position {self._eras[part.era].start:,} gives source {part.name!r} data of "
                    f"{new.label} that the mix had already in source {self._parts[old.owner].name!r}, so it would come "
                    "twice in a pass. Give only data that is new, or that a source at the weight 0 has left unread. If "
                    f"you mean to repeat it, give the amendment at {self._eras[era].start:,} allow_repeats=True."
                )
                yield era, flaw
                if era == part.era:
                    break

    def _rebuilt(self) -> Iterator[tuple[int, str]]:
        """Find datasets that amendments bring, and that hold the mix's documents in other shards."""
        for old, new in rebuilt_pairs(portions_of([part.view for part in self._parts])):
            part = self._parts[new.owner]
            if self._is_checked(part.era):
                flaw = (
                    f"The amendment at position {self._eras[part.era].start:,} gives source {part.name!r} documents of "
                    f"{new.label} that the mix had already from {old.label}, so they would come twice. Build only the "
                    "new files, or select them with a condition on the column `file`. If you mean to repeat "
                    "documents, give the amendment allow_repeats=True."
                )
                yield part.era, flaw

    def _is_checked(self, era: int) -> bool:
        """Say whether an era must not bring data that the mix has already."""
        return era > 0 and not self._eras[era].amendment.allow_repeats

    def _era_of_repeat(self, old: Portion, new: Portion) -> int | None:
        """Return the era that makes the data of two portions come twice, if any does."""
        old_part, new_part = self._parts[old.owner], self._parts[new.owner]
        drawn_again = self._next_drawn(old_part.name, new_part.era)
        if old_part.name == new_part.name or drawn_again == new_part.era or self._was_read(old, new):
            return new_part.era
        return drawn_again if drawn_again < len(self._eras) and self._is_checked(drawn_again) else None

    def _was_read(self, old: Portion, new: Portion) -> bool:
        """Say whether the old portion's source gave any of the new portion's data before the new portion came."""
        old_part = self._parts[old.owner]
        children = list(self._mix.children.values())
        is_own = np.array(self._children.source_names) == old_part.name
        first, last = self._eras[old_part.era].start, self._eras[self._parts[new.owner].era].start
        for stop in range(last, first, -_CHUNK):  # From the latest positions back.
            numbers, inner = self._mix.locate(np.arange(max(first, stop - _CHUNK), stop))
            for number in np.unique(numbers[is_own[numbers]]).tolist():
                if any(new.has_any(*read) for read in leaf_indices(children[number], inner[numbers == number])):
                    return True
        return False
