"""An open mix: from positions to the samples of its sources, and back.

Eras, sources and children are given by their numbers. A *nested* source is itself a mix: it keeps its own order and
counts its own passes, so the outer mix only takes its next sample.
"""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, checked_indices, running_total, whole_number
from guideloom._io import run
from guideloom.storage import refuse_outdated
from guideloom.views._open_view import Milestone, OpenView, Sought, Trace
from guideloom.views.compose import SPLIT_SOURCES_FIRST, OpenJoin, check_forms, check_tokens
from guideloom.views.mix._children import MixChildren
from guideloom.views.mix._eras import Era, MixSettings
from guideloom.views.mix._flaws import MixFlaws
from guideloom.views.mix._mix_description import describe_mix
from guideloom.views.mix._mix_order import MixOrder
from guideloom.views.mix._sources import MixSource
from guideloom.views.order import BlockRounds

# A subset of a mix is read again in each epoch. Its sources' passes then lie this far apart, modulo 2**64.
_PASS_STRIDE = 0x5851F42D4C957F2D
_ROUNDING = 1e-12  # Three epochs of two thirds of a pass are not more than two passes.


class OpenMix(OpenJoin):
    """`listed_names` are the sources in the user's order. Whatever is opened goes on the stack `on_error`."""

    may_repeat = False  # Not within a pass, and `check_can_be_split` refuses a second one.

    def __init__(
        self, eras: Sequence[Era], settings: MixSettings, listed_names: Sequence[str], on_error: ExitStack
    ) -> None:
        self._shuffle = settings.shuffle
        self.max_passes = settings.max_passes or math.inf
        self.amendments = [(era.start, era.amendment.given) for era in eras[1:]]
        self._eras = eras
        self._starts = np.array([era.start for era in eras])
        self._listed_names = listed_names
        self._numbers = {name: number for number, name in enumerate(eras[-1].sources)}

        self._children = MixChildren(eras, on_error)
        super().__init__(self._children.views)
        self._parts = self._children.parts_of
        self.child_sources = self._children.source_names
        self.child_source_ids = np.array([self._numbers[name] for name in self.child_sources])
        self._check_children()
        self._is_nested = np.array([parts[0].view.info.endless for parts in self._parts.values()])
        self._order = MixOrder(eras, list(map(self._unit_edges, self._numbers)), settings)
        self._set_info(settings)

    def _check_children(self) -> None:
        named = [(f"source {label!r}", child.info) for label, child in self.children.items()]
        for children in dict.fromkeys(self._children.batch_mates()):
            check_forms(dict(named[child] for child in sorted(children)))
        check_tokens(dict(named))
        for name, source in named:
            if not source.length:
                raise ValueError(f"The mix's {name} has no samples. Leave it out, or lower its sequence_length.")
            if source.staged and not source.endless:
                raise ValueError(f"The mix would shuffle its {name}, and so undo the stages in that. Mix its sources.")

    def _unit_edges(self, name: str) -> Ints:
        """Return where the units of each part of a source begin."""
        is_nested = self._is_nested[self._numbers[name]]
        if self._shuffle and is_nested:
            raise ValueError(f"Source {name!r} is a mix, which a block shuffle cannot reorder. Mix its sources.")
        units = []
        for part in self._parts[name]:
            source = self._eras[part.era].sources[name]
            units.append(part.view.info.length // (source.unit // source.step))
            if not units[-1] or (part.number and (part.view.info.endless or is_nested)):
                reason = "has fewer tokens than max_sequence_length" if not units[-1] else "is a mix, and cannot grow"
                raise ValueError(f"The mix's source {name!r}, or what is appended to it, {reason}.")
        return running_total(units)

    def _set_info(self, settings: MixSettings) -> None:
        is_staged = len(self._eras) > 1 or len(self._eras[0].stages) > 1
        description = describe_mix(self._eras, self._children.parts, settings)
        self.info = self.joint_info(description, endless=True, staged=is_staged)
        samples = self.info.samples
        types = [child.info.samples for child in self._sources]
        if len({each.form for each in types} - {None}) > 1 and all(each.rows or not each.form for each in types):
            # The length changes from era to era, but the samples of one step have one length.
            samples = replace(samples, collate=next((each.collate for each in types if each.collate), None), rows=None)
        resized_at = tuple(era.start for era in self._eras if era.amendment.sequence_length)
        self.info = replace(self.info, samples=samples, resized_at=resized_at)
        flaws = list(MixFlaws(self, self._eras, self._children))
        amendment_flaws = tuple((era - 1, flaw) for era, flaw in flaws if era)
        self.info = replace(self.info, flaws=tuple(flaw for _, flaw in flaws), amendment_flaws=amendment_flaws)

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return self.route(indices, np.zeros_like(indices))[:2]

    def route(self, indices: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        eras = self._starts.searchsorted(indices, "right") - 1
        found = np.empty((3, len(indices)), np.int64)
        for era in np.bincount(eras).nonzero()[0].tolist():
            own = eras == era
            found[:, own] = self._route_in(era, indices[own], draws[own])
        return found[0], found[1], found[2]

    def _route_in(self, era: int, positions: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        drawn = self._order.draw(era, positions)
        children = self._children.table(era)[drawn.sources, drawn.parts, (~drawn.is_first).astype(np.int64)]
        is_nested = self._is_nested[drawn.sources]
        inner = np.where(is_nested, drawn.samples, drawn.indices)
        return children, inner, np.where(is_nested, draws, drawn.passes + draws * _PASS_STRIDE)

    def block_rounds(self, position: int) -> BlockRounds | None:
        return None if self._shuffle is None else BlockRounds(self._shuffle, self._round_ends(position))

    def _round_ends(self, position: int) -> Iterator[int]:
        """Yield the later positions at which a round of the block shuffle ends."""
        while True:
            era = int(self._starts.searchsorted(position, "right")) - 1
            position = min([self._order.round_end(era, position), *self._starts[era + 1 : era + 2].tolist()])
            yield position

    def milestones(self, until: int) -> list[Milestone]:
        """Epochs that only repeat the stages stay in one piece, however many they are."""
        edges = set()
        for era, end in zip(self._eras, [*self._starts[1:].tolist(), math.inf], strict=True):
            starts = [*(start for start, _ in era.stages_from(era.start)), era.first_repeat()]
            edges |= {start for start in starts if start is not None and start < min(end, until)}
        return [self.milestone(position) for position in [*sorted(edges), until]]

    def milestone(self, position: int) -> Milestone:
        """Return what each source gives before a position."""
        number = self._era_before(position)
        drawn = (self._drawn_before_eras[number] + self._drawn_in(number, position)).tolist()
        passes = {name: self._passes(name, source) for name, source in self._sources_before(position).items()}
        return Milestone(
            position,
            {name: drawn[self._numbers[name]] for name in self._listed_names},
            {name: passes.get(name, 0.0) for name in self._listed_names},
        )

    def _passes(self, name: str, source: MixSource) -> float:
        """Say how many passes a source has made when its cursor stands as in `source`."""
        units, rest = divmod(source.cursor, source.unit)
        number, unread, length = self._order.passes[self._numbers[name]].progress(units)
        return int(((number + 1) * length - unread) * source.unit + rest) / int(length * source.unit)

    def _era_before(self, position: int) -> int:
        """Return the era of the last sample before a position."""
        return max(0, int(self._starts.searchsorted(position)) - 1)

    def _sources_before(self, position: int) -> dict[str, MixSource]:
        """Return the sources as the samples before a position leave them."""
        return self._eras[self._era_before(position)].sources_at(position)

    def _drawn_in(self, era: int, stop: int) -> Ints:
        drawn = self._eras[era].drawn(stop)
        return np.pad(drawn, (0, len(self._numbers) - len(drawn)))

    @cached_property
    def _drawn_before_eras(self) -> Ints:
        drawn = [self._drawn_in(number, later.start) for number, later in enumerate(self._eras[1:])]
        return np.cumsum([np.zeros(len(self._numbers), np.int64), *drawn], axis=0)

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        cap = min(cap, self.max_passes)
        before = self._sources_before(indices.start)
        for name, last in self._sources_before(indices.stop).items():
            first = before.get(name)
            first_cursor = first.cursor if first else 0
            if first_cursor == last.cursor:
                continue
            if self._is_nested[self._numbers[name]]:  # It goes on without repeating, so only its own sources count.
                self._parts[name][0].view.check_reading(range(first_cursor, last.cursor), times, cap)
                continue
            passes = times * (self._passes(name, last) - (self._passes(name, first) if first else 0))
            if passes > cap * (1 + _ROUNDING):
                raise ValueError(
                    f"The run would make {passes:,.3f} passes over source {name!r}, and max_passes is {cap}. Lower "
                    "its weight, num_samples or the number of epochs, append data to it, or raise max_passes."
                )
            for part in self._parts[name][: len(last.parts)]:
                part.view.check_reading(range(part.view.info.length), passes, cap)

    def used_children(self) -> Mapping[str, OpenView]:
        if self.amendments:
            return self.children
        return {name: self.children[name] for name, total in self._drawn_in_an_epoch().items() if total}

    def check_can_be_split(self) -> None:
        if self.amendments:
            raise ValueError(f"An amended mix is a run, and cannot be split. {SPLIT_SOURCES_FIRST}")
        for name, total in self._drawn_in_an_epoch().items():
            if total > self.children[name].info.length:
                raise ValueError(
                    f"The mix repeats source {name!r}, so both parts would have the same samples. {SPLIT_SOURCES_FIRST}"
                )

    def _drawn_in_an_epoch(self) -> dict[str, int]:
        first = self._eras[0]
        return dict(zip(first.sources, first.drawn(first.num_samples).tolist(), strict=True))

    def positions_of(self, name: str, record: int | Trace, until: int) -> list[int]:
        """List the positions before `until` at which a source gives some of a record."""
        datasets = {view.path: view for part in self._parts[name] for view in part.stored}
        if not datasets:
            raise ValueError(f"Source {name!r} reads no stored records.")
        path, number = (record.path, record.record) if isinstance(record, Trace) else (next(iter(datasets)), record)
        if path not in datasets:
            return []
        if isinstance(record, Trace):
            refuse_outdated(record, datasets[path].source)
        number = int(checked_indices(whole_number("record", number), datasets[path].source.shards.num_records))
        found = self._find_in(name, Sought(path, number), range(until), sys.maxsize).tolist()
        return [at for at in found if any((part.path, part.record) == (path, number) for part in run(self.trace(at)))]

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        names = self._numbers if sought.source is None else [sought.source]
        found = [self._find_in(name, sought._replace(source=None), within, most) for name in names]
        return np.sort(np.concatenate(found))[:most]

    def _find_in(self, name: str, sought: Sought, within: range, most: int) -> Ints:
        """Do the same as `find`, for one source."""
        source = self._numbers[name]
        parts = [part for part in self._parts[name] if any(view.path == sought.path for view in part.stored)]
        found = np.empty(0, np.int64)
        indices_by_child: dict[int, Ints] = {}
        for era in range(parts[0].era, len(self._eras)) if parts else ():
            stop = self._eras[era + 1].start if era + 1 < len(self._eras) else within.stop
            positions = range(max(within.start, self._eras[era].start), min(within.stop, stop))
            if not positions or len(found) >= most:
                continue
            taken = self._order.taken(era, source, positions)
            samples = [found[:0]]
            for part in (part for part in parts if part.era <= era and taken):
                child = part.children_in(era)[1]
                view = self._sources[child]
                if self._is_nested[source]:
                    samples.append(view.find(sought, taken, most))
                    continue
                if child not in indices_by_child:
                    indices_by_child[child] = view.find(sought, range(view.info.length), sys.maxsize)
                samples.append(self._order.samples_of(era, source, part.number, indices_by_child[child], taken, most))
            own = self._order.positions_of(era, source, np.concatenate(samples), positions)
            found = np.concatenate([found, np.sort(own)])
        return found[:most]
