"""A mix, open: from positions to the samples of its sources, and back."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from guideloom._util import Ints, running_total
from guideloom.dataset._descriptions import Amended, Description, Mix, hash_of, joint_fingerprint
from guideloom.dataset._eras import Era, Source
from guideloom.dataset._joined import JoinedView
from guideloom.dataset._mix_order import MixOrder
from guideloom.dataset._open_view import Info, OpenView
from guideloom.dataset._overlap import share_records, warn_of_twin_draws
from guideloom.dataset._stored import StoredView
from guideloom.dataset._view import View
from guideloom.dataset._weights import counts_of
from guideloom.shuffle import BlockShuffle

# A subset of a mix is read again in each epoch. Its sources' passes then lie this far apart, modulo 2**64.
_PASS_STRIDE = 0x5851F42D4C957F2D
_ROUNDING = 1e-12  # Three epochs of two thirds of a pass are not more than two passes.


class OpenMix(JoinedView):
    """It has a child for each form in which some era reads a part of a source. `source_of` gives their sources."""

    def __init__(
        self, eras: Sequence[Era], seed: int, longest: int | None, shuffle: BlockShuffle | None, lists_sources: bool
    ) -> None:
        self.shuffle = shuffle
        self._eras, self._starts, self.names = eras, np.array([era.start for era in eras]), list(eras[-1].sources)
        self._views: dict[str, View[Any]] = {}
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._children = list(map(self._children_of, eras))
        self.source_of = np.array([self.names.index(key[0]) for key in self._numbers])
        super().__init__(self._views, "source {!r}")
        self._endless = np.array([self._part(number, 0).info.endless for number in range(len(self.names))])
        try:
            self._edges = list(map(self._unit_edges, range(len(self.names))))
            self._order = MixOrder(eras, self._edges, seed, shuffle)
        except ValueError:
            self.close()
            raise
        self._describe(seed, longest, lists_sources)
        warn_of_twin_draws(self)
        self._warn_of_data_that_comes_again()

    def _warn_of_data_that_comes_again(self) -> None:
        """Look at each dataset that an amendment brings, for records that the mix already had."""
        parts = [(source, part) for source, edges in enumerate(self._edges) for part in range(len(edges) - 1)]
        known: dict[str, list[StoredView]] = {}
        for source, part in sorted(parts, key=lambda each: self._first_era(*each)) if self._eras[1:] else ():
            stored = [view for view in self._part(source, part).walk() if isinstance(view, StoredView)]
            for view in stored if self._first_era(source, part) else ():
                if any(share_records(view.source, other.source) for other in known.get(view.table.fingerprint, ())):
                    warnings.warn(
                        f"An amendment gives source {self.names[source]!r} records of {view.path} that the mix had "
                        "already, so they may come twice in a pass. Give it a selection of the new ones.",
                        stacklevel=1,
                    )
            for view in stored:
                known.setdefault(view.table.fingerprint, []).append(view)

    def _children_of(self, era: Era) -> Ints:
        """Return the child for each part of each source: for the era's first draw from it, and for all others."""
        sources = list(era.sources.items())
        children = np.zeros((len(sources), max(len(source.parts) for _, source in sources), 2), np.int64)
        for number, (name, source) in enumerate(sources):
            for part in range(len(source.parts)):
                for column, head in enumerate((source.cursor % source.step, 0)):
                    key = name, part, source.step, len(source.exclusions), head
                    if key not in self._numbers:
                        label = name
                        while label in self._views or (label != name and label in self.names):
                            label += f" (as amended, {len(self._views)})"
                        self._numbers[key], self._views[label] = len(self._views), source.view(part, head)
                    children[number, part, column] = self._numbers[key]
        return children

    def _first_era(self, source: int, part: int) -> int:
        name = self.names[source]
        return next(
            at for at, era in enumerate(self._eras) if name in era.sources and len(era.sources[name].parts) > part
        )

    def _part(self, source: int, part: int) -> OpenView:
        return self._sources[int(self._children[self._first_era(source, part)][source, part, 1])]

    def _unit_edges(self, source: int) -> Ints:
        """Return where the units of each part of a source begin."""
        name, units = self.names[source], []
        if self.shuffle and self._endless[source]:
            raise ValueError(f"Source {name!r} is a mix, which a block shuffle cannot reorder. Mix its sources.")
        for part in range(len(self._eras[-1].sources[name].parts)):
            era, info = self._eras[self._first_era(source, part)].sources[name], self._part(source, part).info
            units.append(info.length // (era.unit // era.step))
            if not units[-1] or (part and (info.endless or self._endless[source])):
                reason = "has fewer tokens than max_sequence_length" if not units[-1] else "is a mix, and cannot grow"
                raise ValueError(f"The mix's source {name!r}, or what is appended to it, {reason}.")
        return running_total(units)

    def _alike(self) -> Iterator[set[int]]:
        """Yield the children that may share a batch, for each era."""
        for era, children in zip(self._eras, self._children, strict=True):
            used = set(era.weighted() if era.change else era.sources)
            sources = [(number, source) for number, (name, source) in enumerate(era.sources.items()) if name in used]
            yield {int(child) for number, source in sources for child in children[number, : len(source.parts), 1]}

    def check(self, sources: Mapping[str, Info]) -> None:
        named = list(sources.items())
        for children in {frozenset(children) for children in self._alike()}:
            super().check(dict(named[child] for child in sorted(children)))
        if len(self._eras) > 1:  # The tokenizer must stay the same through all of them.
            super().check({name: replace(info, samples=replace(info.samples, form=None)) for name, info in named})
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
            description = Amended(source=description, length=later[-1].num_samples, amendments=amendments)
        self.describe(description, endless=True, staged=len(counts) > 1 or bool(later))
        self.info = replace(self.info, resized_at=tuple(era.start for era in later if "sequence_length" in era.change))
        samples, types = self.info.samples, [source.info.samples for source in self._sources]
        if len({each.form for each in types} - {None}) > 1 and all(each.rows or not each.form for each in types):
            collate = next((each.collate for each in types if each.collate), None)  # Each step has one length.
            self.info = replace(self.info, samples=replace(samples, collate=collate, rows=None))

    def _change(self, number: int) -> str:
        """Hash an amendment. Checkpoints store this."""
        era, children = self._eras[number], self._children[number]
        change = {name: era.change.get(name) for name in ("skip", "num_samples", "sequence_length")}
        weights = [(at, list(map(str, each))) for at, each in era.change.get("weights", ())]
        data, excluded = [], []
        for source, (name, now) in enumerate(era.sources.items()):
            before = self._eras[number - 1].sources.get(name)
            new = children[source, len(before.parts) if before else 0 : len(now.parts), 1]
            data += [(name, joint_fingerprint([self._sources[child].info.description])) for child in new]
            for dataset, records in now.exclusions[len(before.exclusions) if before else 0 :]:
                excluded.append((name, dataset, xxhash.xxh3_64_hexdigest(records.astype("<i8").tobytes())))
        return hash_of(list(change.values()), weights, data, excluded)[:16]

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
        children = self._children[era][drawn.sources, drawn.parts, (~drawn.is_first).astype(np.int64)]
        is_mix = self._endless[drawn.sources]  # A mix within a mix keeps its own order, and counts its own passes.
        inner = np.where(is_mix, drawn.samples, drawn.indices)
        return children, inner, np.where(is_mix, draws, drawn.passes + draws * _PASS_STRIDE)

    def round_ends(self, position: int) -> Iterator[int]:
        """Yield the later positions at which a round of the block shuffle ends."""
        while True:
            era = int(self._starts.searchsorted(position, "right")) - 1
            position = min([self._order.round_end(era, position), *self._starts[era + 1 : era + 2].tolist()])
            yield position

    def spans(self, stop: int) -> Iterator[tuple[Era, int]]:
        """Yield each era that has positions before `stop`, and where those end."""
        for era, end in zip(self._eras, [*self._starts[1:].tolist(), stop], strict=True):
            if era.start < min(end, stop):
                yield era, min(end, stop)

    def passes(self, name: str, cursor: int, unit: int) -> float:
        """Say how many passes a source has made when its cursor stands here."""
        source = self.names.index(name)
        number, unread, length = self._order.passes[source].progress(cursor // unit)
        return int(((number + 1) * length - unread) * unit + cursor % unit) / int(length * unit)

    def check_reading(self, indices: range, times: float, cap: float) -> None:
        cap, before = min(cap, self.max_passes), self._sources_before(indices.start)
        for source, (name, last) in enumerate(self._sources_before(indices.stop).items()):
            first = before[name].cursor if name in before else 0
            if first == last.cursor:
                continue
            if self._endless[source]:  # A nested mix goes on without repeating, so only its own sources count.
                self._part(source, 0).check_reading(range(first, last.cursor), times, cap)
                continue
            passes = times * (self.passes(name, last.cursor, last.unit) - self.passes(name, first, last.unit))
            if passes > cap * (1 + _ROUNDING):
                raise ValueError(
                    f"The run would make {passes:,.3f} passes over source {name!r}, and max_passes is {cap}. Lower "
                    "its weight, num_samples or the number of epochs, append data to it, or raise max_passes."
                )
            for part in range(len(last.parts)):
                view = self._part(source, part)
                view.check_reading(range(view.info.length), passes, cap)

    def _sources_before(self, position: int) -> dict[str, Source]:
        """Return the sources as the positions before this one leave them."""
        era = self._eras[max(0, int(self._starts.searchsorted(position)) - 1)]
        return era.sources_at(position)

    def datasets(self, name: str) -> list[str]:
        """List the paths of the datasets that a source reads."""
        source = self.names.index(name)
        parts = (self._part(source, part) for part in range(len(self._edges[source]) - 1))
        return list(dict.fromkeys(view.path for part in parts for view in part.walk() if isinstance(view, StoredView)))

    def holding(self, path: str, record: int, stop: int) -> Ints:
        return np.sort(np.concatenate([self.holding_in(name, path, record, stop) for name in self.names]))

    def holding_in(self, name: str, path: str, record: int, stop: int) -> Ints:
        """Do the same as `holding`, for one source."""
        source, found = self.names.index(name), [np.empty(0, np.int64)]
        numbers = {id(era): number for number, era in enumerate(self._eras)}
        for era, end in self.spans(stop):
            if name not in era.sources or not era.drawn(end)[source]:
                continue
            number = numbers[id(era)]
            reach = self._order.reach(number, source, end)
            for part in range(len(era.sources[name].parts)):
                indices = self._sources[int(self._children[number][source, part, 1])].holding(path, record, reach)
                if not self._endless[source]:
                    indices = self._order.samples_of(number, source, part, indices, reach)
                found.append(self._order.positions_of(number, source, indices, end))
        return np.sort(np.concatenate(found))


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
