"""The order of a mix, as arithmetic: from positions to the samples of its sources, and back.

A source's *samples* are numbered without end, through all its passes. Its *indices* count within one of its parts.
Stored checkpoints depend on every result here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, distinct
from guideloom.views.mix._eras import Era, MixSettings
from guideloom.views.order import Passes, Rounds, derive_key, in_pass, source_key

_NONE = np.empty(0, np.int64)
_ROUNDS_TRIED = 1000


class Drawn(NamedTuple):
    """What stands at some positions. Each array has an entry for each position."""

    sources: Ints
    samples: Ints
    parts: Ints
    indices: Ints
    passes: Ints
    is_first: np.ndarray[tuple[int], np.dtype[np.bool]]  # Whether it is the era's first sample of its source.


class _Counts(NamedTuple):
    """How one era counts. Each array has an entry for each source."""

    firsts: Ints  # The number of samples that were taken before the era.
    offsets: Ints  # From the schedule's count of draws to that number.
    per_unit: Ints  # The samples in a unit.

    @staticmethod
    def of(era: Era) -> "_Counts":
        sources = era.sources.values()
        numbers = np.arange(len(sources))
        firsts, per_unit = np.array([(each.cursor // each.step, each.unit // each.step) for each in sources]).T
        return _Counts(firsts, firsts - era.schedule.count(numbers, np.full_like(numbers, era.first_slot)), per_unit)


class MixOrder:
    """Eras and sources are given by their numbers. `edges` say where the units of each source's parts begin."""

    def __init__(self, eras: Sequence[Era], edges: Sequence[Ints], settings: MixSettings) -> None:
        self._eras = eras
        self._edges = edges
        self._seed = settings.seed
        self._shuffle = settings.shuffle
        self._counts = list(map(_Counts.of, eras))
        self._keys = np.array([source_key(self._seed, name) for name in eras[-1].sources], np.uint64)
        self._units = np.array([each[1] for each in edges])  # Of each source's first part.
        self._has_grown = np.array([len(each) > 2 for each in edges])
        self._blocks = np.ones_like(self._units)  # The size of each source's blocks, in units.
        self._rounds: list[Rounds] = []  # For each era, under a block shuffle.
        self._stranded: dict[str, str] = {}  # For each source that was resized with samples unread: the error.
        self.passes: list[Passes] = []
        for number in range(len(eras)):
            self._begin(number)

    def _begin(self, number: int) -> None:
        """Bring the sources' orders up to an era, and give the era its rounds."""
        era, before = self._eras[number], self._eras[number - 1]
        counts = self._counts[number]
        unread = [_NONE] * len(era.sources)
        if self._shuffle and number:
            onward = before.going_on(era.start, era.amendment.skip, self._seed)
            rounds = replace(self._rounds[-1], schedule=onward.schedule)
            if set(era.amendment.given) <= {"skip", "exclude"}:  # These leave the order as it is.
                self._rounds.append(rounds)
                return
            unread[: len(before.sources)] = rounds.unread_at(onward.first_slot)
            self._check_lengths(before, era, rounds, onward.first_slot, unread)
        for source, (name, now) in enumerate(era.sources.items()):
            edges = self._edges[source]
            is_new = source == len(self.passes)
            if is_new:
                block = max(1, self._shuffle.block_size * now.step // now.unit) if self._shuffle else None
                self._blocks[source] = block or 1
                self.passes.append(Passes(int(self._keys[source]), int(edges[1]), block))
            if len(now.parts) > (1 if is_new else len(before.sources[name].parts)):
                horizon = now.cursor + len(unread[source]) * now.step
                draw = -(-horizon // now.unit)  # A begun unit is finished first.
                added = int(edges[len(now.parts)] - edges[len(now.parts) - 1])
                self.passes[source] = self.passes[source].grown(draw, added, is_begun=draw * now.unit > now.cursor)
        if self._shuffle:
            key = derive_key("mix rounds", self._seed, era.start)
            self._rounds.append(
                Rounds(self._shuffle, key, era.schedule, era.first_slot, *counts, [*self.passes], unread)
            )

    def _check_lengths(self, before: Era, era: Era, rounds: Rounds, slot: int, unread: Sequence[Ints]) -> None:
        """Refuse to draw from a source whose length changed while some of its windows were left unread."""
        names = list(before.sources)
        resized = [at for at, name in enumerate(names) if before.sources[name].step != era.sources[name].step]
        if stranded := [names[source] for source in resized if len(unread[source])]:
            drawn = [source for source in resized if names[source] in era.weighted()]
            advice = _way_to_resize(era, rounds, slot, drawn) if drawn else "Leave its weight at 0."
            for name in stranded:
                self._stranded[name] = (
                    f"Source {name!r} cannot change its sequence_length at position {era.start:,}, where the block "
                    f"shuffle has left scattered windows of it unread. {advice}"
                )
        for name in sorted(self._stranded.keys() & {*era.weighted(), *(era.amendment.append or ())}):
            raise ValueError(self._stranded[name])

    def round_end(self, number: int, position: int) -> int:
        """Return the position at which the block shuffle's round around a position of an era ends."""
        slot = self._eras[number].slots(position)
        return position + self._rounds[number].round_of(slot).stop - int(slot)

    def draw(self, number: int, positions: Ints) -> Drawn:
        """Return what stands at some positions of an era."""
        era, counts = self._eras[number], self._counts[number]
        sources, turns = era.schedule.draws(era.slots(positions))
        turns += counts.offsets[sources]
        samples = self._rounds[number].samples(era.slots(positions)) if self._shuffle else turns
        per_unit = counts.per_unit[sources]
        lengths = self._units[sources]
        draws, within = np.divmod(samples, per_unit)
        passes, places = np.divmod(draws, lengths)
        units = np.empty_like(places)
        parts = np.zeros_like(sources)
        plain = ~self._has_grown[sources]
        blocks = self._blocks[sources[plain]] if self._shuffle else None
        units[plain] = in_pass(places[plain], passes[plain], lengths[plain], self._keys[sources[plain]], blocks)
        for source in self._has_grown.nonzero()[0].tolist():
            own = sources == source
            edges = self._edges[source]
            found, passes[own] = self.passes[source].samples(draws[own])
            parts[own] = edges.searchsorted(found, "right") - 1
            units[own] = found - edges[parts[own]]
        return Drawn(sources, samples, parts, units * per_unit + within, passes, turns == counts.firsts[sources])

    def taken(self, number: int, source: int, positions: range) -> range:
        """Return bounds on the samples that an era takes from a source at some of its positions."""
        era = self._eras[number]
        before = int(self._counts[number].firsts[source])
        first, stop = (before + int(era.drawn(at)[source]) for at in (positions.start, positions.stop))
        if not self._shuffle or first == stop:
            return range(first, stop)
        # The block shuffle moves a draw by less than a round, except for the samples that earlier eras left unread.
        rounds = self._rounds[number]
        first, stop = max(0, first - rounds.size), stop + rounds.size
        unread = rounds.unread[source]
        if first < rounds.firsts[source] + len(unread):
            first = int(unread.min(initial=first))
        return range(first, stop)

    def samples_of(self, number: int, source: int, part: int, indices: Ints, taken: range, most: int) -> Ints:
        """Return the `taken` samples that are these indices of a part, as an era cuts it: at least the first `most`."""
        edges = self._edges[source]
        per_unit = int(self._counts[number].per_unit[source])
        units, within = np.divmod(indices, per_unit)
        first, stop = taken.start // per_unit, taken.stop // per_unit + 1
        slack = 3 * self._rounds[number].size if self._shuffle else 0
        stop = min(stop, first + slack + (most + 2) * int(edges[-1]))
        found = [_NONE]
        for offset in distinct(within).tolist():
            own = edges[part] + units[within == offset]
            found.append(self.passes[source].draws_of(own[own < edges[part + 1]], first, stop) * per_unit + offset)
        return np.concatenate(found)

    def positions_of(self, number: int, source: int, samples: Ints, within: range) -> Ints:
        """Return the positions `within` a range of an era that take any of these samples from a source."""
        if not len(samples):
            return _NONE
        era = self._eras[number]
        offset = self._counts[number].offsets[source]
        first, stop = era.slots(within.start), era.slots(within.stop)
        if self._shuffle:
            rounds = self._rounds[number]
            around = rounds.round_of(first).start, rounds.round_of(stop - 1).stop
            near = _slots_of(era, source, rounds.turns_of(source, samples) - offset, *around)
            slots = rounds.slots_of(source, samples, near)
        else:
            slots = _slots_of(era, source, samples - offset, first, stop)
        positions: Ints = slots[(slots >= first) & (slots < stop)] - first + within.start
        return positions


def _way_to_resize(era: Era, rounds: Rounds, slot: int, sources: Sequence[int]) -> str:
    """Advise where to resize: at the first end of a round after `slot` where these sources have nothing unread."""
    if era.amendment.num_samples:
        return "Extend the run here, and give sequence_length in a second amendment, whose error will say where."
    end = slot
    for _ in range(_ROUNDS_TRIED):
        end = rounds.round_of(end).stop
        unread = rounds.unread_at(end)
        if not any(len(unread[source]) for source in sources):
            return f"Move the amendment to position {era.start + end - slot:,}, the next at which none are."
    return "Give it the weight 0, or first give it enough weight to read those."


def _slots_of(era: Era, source: int, draws: Ints, first: int, stop: int) -> Ints:
    """Return the slots from `first` to `stop` that make any of these draws from a source, by bisection."""
    before, after = era.schedule.count(np.full(2, source), np.array([first, stop]))
    draws = draws[(draws >= before) & (draws < after)]
    low: Ints = np.full_like(draws, first)
    high = np.full_like(draws, stop)
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_later = era.schedule.count(np.full_like(draws, source), middle) <= draws
        low, high = np.where(is_later, middle, low), np.where(is_later, high, middle)
    return low
