"""A mix, open: from positions to the samples of its sources, and back."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np
import xxhash
from msgspec.structs import replace

from guideloom._core import Ints, running_total
from guideloom.views._descriptions import Description, hash_of, joint_fingerprint
from guideloom.views._mix_descriptions import Amended, Mix
from guideloom.views._open_view import OpenView, Sought
from guideloom.views.compose import SPLIT_SOURCES_FIRST, JoinedView, check_forms, check_tokens
from guideloom.views.mix._children import MixChildren
from guideloom.views.mix._eras import Era, Source
from guideloom.views.mix._flaws import MixFlaws
from guideloom.views.mix._order import MixOrder
from guideloom.views.mix._weights import counts_of
from guideloom.views.order import BlockRounds, BlockShuffle

# A subset of a mix is read again in each epoch. Its sources' passes then lie this far apart, modulo 2**64.
_PASS_STRIDE = 0x5851F42D4C957F2D
_ROUNDING = 1e-12  # Three epochs of two thirds of a pass are not more than two passes.


class OpenMix(JoinedView):
    """`source_of` gives the number of each child's source."""

    def __init__(
        self, eras: Sequence[Era], seed: int, longest: int | None, shuffle: BlockShuffle | None, lists_sources: bool
    ) -> None:
        self.shuffle = shuffle
        self._eras, self._starts, self.names = eras, np.array([era.start for era in eras]), list(eras[-1].sources)
        self._numbers = {name: number for number, name in enumerate(self.names)}
        with ExitStack() as opened:
            self._children = MixChildren(eras, opened)
            super().__init__(self._children.views)
            self._parts = self._children.parts_of
            self.source_of = np.array([self._numbers[name] for name in self._children.source_names])
            self._check()
            self._endless = np.array([parts[0].view.info.endless for parts in self._parts.values()])
            self._order = MixOrder(eras, list(map(self._unit_edges, self.names)), seed, shuffle)
            self._describe(seed, longest, lists_sources)
            flaws = list(MixFlaws(self, eras, self._children))
            of_amendments = tuple((era - 1, flaw) for era, flaw in flaws if era)
            self.info = replace(self.info, flaws=tuple(flaw for _, flaw in flaws), amendment_flaws=of_amendments)
            opened.pop_all()

    def _unit_edges(self, name: str) -> Ints:
        """Return where the units of each part of a source begin."""
        is_mix, units = self._endless[self._numbers[name]], []
        if self.shuffle and is_mix:
            raise ValueError(f"Source {name!r} is a mix, which a block shuffle cannot reorder. Mix its sources.")
        for part in self._parts[name]:
            source, info = self._eras[part.era].sources[name], part.view.info
            units.append(info.length // (source.unit // source.step))
            if not units[-1] or (part.number and (info.endless or is_mix)):
                reason = "has fewer tokens than max_sequence_length" if not units[-1] else "is a mix, and cannot grow"
                raise ValueError(f"The mix's source {name!r}, or what is appended to it, {reason}.")
        return running_total(units)

    def _check(self) -> None:
        named = [(f"source {label!r}", child.info) for label, child in self.children.items()]
        for children in dict.fromkeys(self._children.batch_mates()):
            check_forms(dict(named[child] for child in sorted(children)))
        check_tokens(dict(named))
        for name, source in named:
            if not source.length:
                raise ValueError(f"The mix's {name} has no samples. Leave it out, or lower its sequence_length.")
            if source.staged and not source.endless:
                raise ValueError(f"The mix would shuffle its {name}, and so undo the stages in that. Mix its sources.")

    def _describe(self, seed: int, longest: int | None, lists_sources: bool) -> None:
        first, *later = self._eras
        sources, counts = (
            {name: self.descriptions[name] for name in first.sources},
            counts_of(first.stages, first.num_samples),
        )
        description: Description = Mix(
            kind="MixedDataset",
            settings={},
            sources=sources,
            length=first.num_samples,
            seed=seed,
            counts=counts,
            max_sequence_length=longest,
            shuffle=repr(self.shuffle) if self.shuffle else None,
            lists_sources=lists_sources,
        )
        if later:
            amendments = [(era.start, self._change(number)) for number, era in enumerate(later, 1)]
            description = Amended(
                "Amended", {}, later[-1].num_samples, sources={"": description}, amendments=amendments
            )
        self.describe(description, endless=True, staged=len(counts) > 1 or bool(later))
        self.info = replace(self.info, resized_at=tuple(era.start for era in later if "sequence_length" in era.change))
        samples, types = self.info.samples, [source.info.samples for source in self._sources]
        if len({each.form for each in types} - {None}) > 1 and all(each.rows or not each.form for each in types):
            collate = next((each.collate for each in types if each.collate), None)  # Each step has one length.
            self.info = replace(self.info, samples=replace(samples, collate=collate, rows=None))

    def _change(self, number: int) -> str:
        """Hash an amendment. Checkpoints store this."""
        era = self._eras[number]
        change = {name: era.change.get(name) for name in ("skip", "num_samples", "sequence_length")}
        weights = [(at, list(map(str, each))) for at, each in era.change.get("weights", ())]
        data, excluded = [], []
        for name, now in era.sources.items():
            before = self._eras[number - 1].sources.get(name)
            new = self._parts[name][len(before.parts) if before else 0 : len(now.parts)]
            data += [(name, joint_fingerprint([part.view.info.description])) for part in new]
            for dataset, records, _ in now.exclusions[len(before.exclusions) if before else 0 :]:
                excluded.append((name, dataset, xxhash.xxh3_64_hexdigest(records.astype("<i8").tobytes())))
        return hash_of(list(change.values()), weights, data, excluded)[:16]

    def used_children(self) -> Mapping[str, OpenView]:
        description = self.info.description
        if isinstance(description, Mix):
            return {name: self.children[name] for name, total in description.totals.items() if total}
        return self.children

    def check_can_be_split(self) -> None:
        mix = self.info.description
        if not isinstance(mix, Mix):
            raise ValueError(f"An amended mix is a run, and cannot be split. {SPLIT_SOURCES_FIRST}")
        for name, total in mix.totals.items():
            if total > self.children[name].info.length:
                raise ValueError(
                    f"The mix repeats source {name!r}, so both parts would have the same samples. {SPLIT_SOURCES_FIRST}"
                )

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return self.route(indices, np.zeros_like(indices))[:2]

    def route(self, indices: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        eras = self._starts.searchsorted(indices, "right") - 1
        found = np.empty((3, len(indices)), np.int64)
        for era in np.bincount(eras).nonzero()[0].tolist():
            own = eras == era
            found[:, own] = self._route(era, indices[own], draws[own])
        return found[0], found[1], found[2]

    def _route(self, era: int, positions: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        drawn = self._order.draw(era, positions)
        children = self._children.table(era)[drawn.sources, drawn.parts, (~drawn.is_first).astype(np.int64)]
        is_mix = self._endless[drawn.sources]  # A mix within a mix keeps its own order, and counts its own passes.
        inner = np.where(is_mix, drawn.samples, drawn.indices)
        return children, inner, np.where(is_mix, draws, drawn.passes + draws * _PASS_STRIDE)

    def round_ends(self, position: int) -> Iterator[int]:
        """Yield the later positions at which a round of the block shuffle ends."""
        while True:
            era = int(self._starts.searchsorted(position, "right")) - 1
            position = min([self._order.round_end(era, position), *self._starts[era + 1 : era + 2].tolist()])
            yield position

    def block_rounds(self, position: int) -> BlockRounds | None:
        return None if self.shuffle is None else BlockRounds(self.shuffle, self.round_ends(position))

    def passes(self, name: str, cursor: int, unit: int) -> float:
        """Say how many passes a source has made when its cursor stands here."""
        source = self._numbers[name]
        number, unread, length = self._order.passes[source].progress(cursor // unit)
        return int(((number + 1) * length - unread) * unit + cursor % unit) / int(length * unit)

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        cap, before = min(cap, self.max_passes), self.sources_before(indices.start)
        for source, (name, last) in enumerate(self.sources_before(indices.stop).items()):
            first = before[name].cursor if name in before else 0
            if first == last.cursor:
                continue
            if self._endless[source]:  # A nested mix goes on without repeating, so only its own sources count.
                self._parts[name][0].view.check_reading(range(first, last.cursor), times, cap)
                continue
            passes = times * (self.passes(name, last.cursor, last.unit) - self.passes(name, first, last.unit))
            if passes > cap * (1 + _ROUNDING):
                raise ValueError(
                    f"The run would make {passes:,.3f} passes over source {name!r}, and max_passes is {cap}. Lower "
                    "its weight, num_samples or the number of epochs, append data to it, or raise max_passes."
                )
            for part in self._parts[name][: len(last.parts)]:
                part.view.check_reading(range(part.view.info.length), passes, cap)

    def _era_before(self, position: int) -> int:
        """Return the era of the last sample before a position."""
        return max(0, int(self._starts.searchsorted(position)) - 1)

    def sources_before(self, position: int) -> dict[str, Source]:
        """Return the sources as the samples before a position leave them."""
        return self._eras[self._era_before(position)].sources_at(position)

    def drawn_before(self, position: int) -> Ints:
        """Count the samples that each source gives before a position."""
        number = self._era_before(position)
        drawn: Ints = self._drawn_before_eras[number] + self._drawn_in(number, position)
        return drawn

    def _drawn_in(self, number: int, stop: int) -> Ints:
        drawn = self._eras[number].drawn(stop)
        return np.pad(drawn, (0, len(self.names) - len(drawn)))

    @cached_property
    def _drawn_before_eras(self) -> Ints:
        drawn = [self._drawn_in(number, later.start) for number, later in enumerate(self._eras[1:])]
        return np.cumsum([np.zeros(len(self.names), np.int64), *drawn], axis=0)

    def datasets(self, name: str) -> list[str]:
        """List the paths of the datasets that a source reads."""
        return list(dict.fromkeys(view.path for part in self._parts[name] for view in part.stored))

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        return np.sort(np.concatenate([self.find_in(name, sought, within, most) for name in self.names]))[:most]

    def find_in(self, name: str, sought: Sought, within: range, most: int) -> Ints:
        """Do the same as `find`, for one source."""
        parts = [part for part in self._parts[name] if any(view.path == sought.path for view in part.stored)]
        source, found = self._numbers[name], np.empty(0, np.int64)
        indices: dict[int, Ints] = {}  # By child.
        for number in range(parts[0].era, len(self._eras)) if parts else ():
            stop = self._eras[number + 1].start if number + 1 < len(self._eras) else within.stop
            positions = range(max(within.start, self._eras[number].start), min(within.stop, stop))
            if not positions or len(found) >= most:
                continue
            taken, samples = self._order.taken(number, source, positions), [found[:0]]
            for part in (part for part in parts if part.era <= number and taken):
                child = part.children_in(number)[1]
                view = self._sources[child]
                if self._endless[source]:
                    samples.append(view.find(sought, taken, most))
                    continue
                if child not in indices:
                    indices[child] = view.find(sought, range(view.info.length), sys.maxsize)
                samples.append(self._order.samples_of(number, source, part.number, indices[child], taken, most))
            own = self._order.positions_of(number, source, np.concatenate(samples), positions)
            found = np.concatenate([found, np.sort(own)])
        return found[:most]


def mix_under(view: OpenView) -> OpenMix | None:
    """Return the mix that a view is, or is a map or a subset of."""
    while not isinstance(view, OpenMix) and list(view.children) == [""]:
        view = view.children[""]
    return view if isinstance(view, OpenMix) else None


def source_ids(view: OpenView, indices: Ints) -> Ints | None:
    """Return the number of each sample's source if the view is a mix, or a map or a subset of one."""
    if (mix := mix_under(view)) is None:
        return None
    while view is not mix:
        view, indices = view.children[""], view.locate(indices)[1]
    return mix.source_of[mix.locate(indices)[0]]
