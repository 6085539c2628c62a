"""A mix, open: from positions to the samples of its sources, and back."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from msgspec.structs import replace

from guideloom._util import Ints, running_total
from guideloom.dataset._descriptions import Amended, Description, Mix, hash_of, joint_fingerprint
from guideloom.dataset._eras import Era
from guideloom.dataset._joined import JoinedView
from guideloom.dataset._open_view import Info, OpenView
from guideloom.dataset._overlap import share_records, warn_of_twin_draws
from guideloom.dataset._stored import StoredView
from guideloom.dataset._view import View
from guideloom.dataset._weights import counts_of
from guideloom.shuffle import Passes, in_pass, source_key

# A subset of a mix is read again in each epoch. Its sources' passes then lie this far apart, modulo 2**64.
_PASS_STRIDE = 0x5851F42D4C957F2D


class _Reading(NamedTuple):
    """How one era reads its sources. Each array has an entry for each source."""

    offsets: Ints  # From the schedule's count of a source's draws, to the number of the sample in its endless order.
    per_unit: Ints
    firsts: Ints  # That number for the era's first draw.
    children: Ints  # The child for each part of each source, for that first draw and for all others.


class OpenMix(JoinedView):
    """It has a child for each form in which some era reads a part of a source. `source_of` gives their sources."""

    def __init__(self, eras: Sequence[Era], seed: int, longest: int | None) -> None:
        self._eras, self._starts, self.names = eras, np.array([era.start for era in eras]), list(eras[-1].sources)
        self._views: dict[str, View[Any]] = {}
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._readings = list(map(self._reading, eras))
        self.source_of = np.array([self.names.index(key[0]) for key in self._numbers])
        super().__init__(self._views, "source {!r}")
        self._keys = np.array([source_key(seed, name) for name in self.names], np.uint64)
        self._orders, self._edges = zip(*map(self._order, range(len(self.names))), strict=True)
        self._units = np.array([edges[1] for edges in self._edges])
        self._has_grown = np.array([len(edges) > 2 for edges in self._edges])
        self._endless = np.array([self._part(number, 0).info.endless for number in range(len(self.names))])
        self._describe(seed, longest)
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

    def _reading(self, era: Era) -> _Reading:
        sources, numbers = list(era.sources.items()), np.arange(len(era.sources))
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
        firsts, per_unit = np.array([(each.cursor // each.step, each.unit // each.step) for _, each in sources]).T
        offsets = firsts - era.schedule.count(numbers, np.full_like(numbers, era.first_slot))
        return _Reading(offsets, per_unit, firsts, children)

    def _first_era(self, source: int, part: int) -> int:
        name = self.names[source]
        return next(
            at for at, era in enumerate(self._eras) if name in era.sources and len(era.sources[name].parts) > part
        )

    def _part(self, source: int, part: int) -> OpenView:
        return self._sources[int(self._readings[self._first_era(source, part)].children[source, part, 1])]

    def _order(self, source: int) -> tuple[Passes, Ints]:
        """Return a source's order of units, and where each part's units begin."""
        name, units, order = self.names[source], [], None
        for part in range(len(self._eras[-1].sources[name].parts)):
            era, info = self._eras[self._first_era(source, part)].sources[name], self._part(source, part).info
            units.append(info.length // (era.unit // era.step))
            if not units[-1] or (part and (info.endless or self._part(source, 0).info.endless)):
                self.close()
                reason = "has fewer tokens than max_sequence_length" if not units[-1] else "is a mix, and cannot grow"
                raise ValueError(f"The mix's source {name!r}, or what is appended to it, {reason}.")
            if order is None:
                order = Passes(int(self._keys[source]), units[0])
            else:
                order.grow(-(-era.cursor // era.unit), units[-1])  # A unit that was begun is finished first.
        assert order is not None
        return order, running_total(units)

    def _alike(self) -> Iterator[set[int]]:
        """Yield the children that may share a batch, for each era."""
        for era, reading in zip(self._eras, self._readings, strict=True):
            used = set(era.weighted() if era.change else era.sources)
            sources = [(number, source) for number, (name, source) in enumerate(era.sources.items()) if name in used]
            yield {
                int(child) for number, source in sources for child in reading.children[number, : len(source.parts), 1]
            }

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

    def _describe(self, seed: int, longest: int | None) -> None:
        first, *later = self._eras
        sources, counts = (
            {name: self.descriptions[name] for name in first.sources},
            counts_of(first.stages, first.num_samples),
        )
        description: Description = Mix(
            sources=sources, length=first.num_samples, seed=seed, counts=counts, max_sequence_length=longest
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
        era, reading = self._eras[number], self._readings[number]
        change = {name: era.change.get(name) for name in ("skip", "num_samples", "sequence_length")}
        weights = [(at, list(map(str, each))) for at, each in era.change.get("weights", ())]
        data, excluded = [], []
        for source, (name, now) in enumerate(era.sources.items()):
            before = self._eras[number - 1].sources.get(name)
            new = reading.children[source, len(before.parts) if before else 0 : len(now.parts), 1]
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
            found[:, own] = self._route(self._eras[era], self._readings[era], indices[own], draws[own])
        return found[0], found[1], found[2]

    def _route(self, era: Era, reading: _Reading, positions: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        sources, taken = era.schedule.draws(era.slots(positions))
        taken += reading.offsets[sources]
        per_unit, lengths, parts = reading.per_unit[sources], self._units[sources], np.zeros_like(sources)
        drawn, within = np.divmod(taken, per_unit)
        passes, places = np.divmod(drawn, lengths)
        units, plain = np.empty_like(places), ~self._has_grown[sources]
        units[plain] = in_pass(places[plain], passes[plain], lengths[plain], self._keys[sources[plain]])
        for source in self._has_grown.nonzero()[0].tolist():
            own, edges = sources == source, self._edges[source]
            found, passes[own] = self._orders[source].samples(drawn[own])
            parts[own] = edges.searchsorted(found, "right") - 1
            units[own] = found - edges[parts[own]]
        children = reading.children[sources, parts, (taken != reading.firsts[sources]).astype(np.int64)]
        is_mix = self._endless[sources]  # A mix within a mix keeps its own order, and counts its own passes.
        inner = np.where(is_mix, taken, units * per_unit + within)
        return children, inner, np.where(is_mix, draws, passes + draws * _PASS_STRIDE)

    def spans(self, stop: int) -> Iterator[tuple[Era, int]]:
        """Yield each era that has positions before `stop`, and where those end."""
        for era, end in zip(self._eras, [*self._starts[1:].tolist(), stop], strict=True):
            if era.start < min(end, stop):
                yield era, min(end, stop)

    def passes(self, name: str, cursor: int, unit: int) -> float:
        """Say how many passes a source has made when its cursor stands here."""
        source = self.names.index(name)
        number, unread, length = self._orders[source].progress(cursor // unit)
        return int(((number + 1) * length - unread) * unit + cursor % unit) / int(length * unit)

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
        readings = {id(era): reading for era, reading in zip(self._eras, self._readings, strict=True)}
        for era, end in self.spans(stop):
            if name in era.sources and (count := int(era.drawn(end)[source])):
                reading = readings[id(era)]
                first = int(reading.firsts[source])
                taken = self._taking(era, reading, source, path, record, first + count)
                wanted = taken[(taken >= first) & (taken < first + count)] - reading.offsets[source]
                found.append(_positions(era, source, wanted, end))
        return np.sort(np.concatenate(found))

    def _taking(self, era: Era, reading: _Reading, source: int, path: str, record: int, stop: int) -> Ints:
        """Find the samples that hold a record in a source's endless order, up to `stop` at least."""
        found, edges, per_unit = [np.empty(0, np.int64)], self._edges[source], int(reading.per_unit[source])
        for part in range(len(era.sources[self.names[source]].parts)):
            indices = self._sources[int(reading.children[source, part, 1])].holding(path, record, stop)
            if self._endless[source]:
                return indices
            for unit, within in (divmod(index, per_unit) for index in indices.tolist()):
                if edges[part] + unit < edges[part + 1]:
                    found.append(
                        self._orders[source].draws_of(int(edges[part]) + unit, stop // per_unit + 1) * per_unit + within
                    )
        return np.concatenate(found)


def _positions(era: Era, source: int, draws: Ints, end: int) -> Ints:
    """Search an era, up to `end`, for the positions at which its schedule makes these draws from a source."""
    low, high = np.full_like(draws, era.start), np.full_like(draws, end)
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_later = era.schedule.count(np.full_like(draws, source), era.slots(middle)) <= draws
        low, high = np.where(is_later, middle, low), np.where(is_later, high, middle)
    return low


def source_ids(view: OpenView, indices: Ints) -> Ints | None:
    """Return the number of each sample's source if the view is a mix, or a map or a subset of one."""
    while not isinstance(view, OpenMix) and list(view.children) == [""]:
        view, indices = view.children[""], view.locate(indices)[1]
    return view.source_of[view.locate(indices)[0]] if isinstance(view, OpenMix) else None
