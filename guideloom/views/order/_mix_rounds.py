"""The block shuffle within a mix. Stored checkpoints depend on every bit of this.

Each source is shuffled in whole blocks, so its draws run through neighbouring samples. The schedule is that of any mix.
Its slots are cut into rounds, and slot s belongs to lane s % lanes. Within a round, each source's draws are dealt out
anew: every lane gets a stretch of consecutive draws, in random order. A rank has the same lanes at every step, so it
reads a few long ranges in a round. No draw changes places with a draw of another pass.

An amendment may cut a round short, and leave scattered draws unread. The next rounds deal those draws out first.
So what a source has given is always all its draws below some *horizon*, less a list that is no longer than a round.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from guideloom._core import Ints
from guideloom.views.order._blocks import BlockShuffle
from guideloom.views.order._feistel import mix_bits
from guideloom.views.order._mix_passes import Passes
from guideloom.views.order._mix_schedule import Handover, Mixture

MAX_ROUND = 2**22  # Every rank works out each round in full.


@dataclass
class Rounds:
    """The rounds from `first_slot` on. The arrays and sequences have an entry for each source.

    A source's samples are numbered without end, through all its passes. Its *turns* are numbered in the same way, in
    the order of their slots. Without rounds, each turn would take the sample of its own number.
    """

    shuffle: BlockShuffle
    key: int
    schedule: Mixture | Handover
    first_slot: int
    firsts: Ints  # The first turn from that slot on.
    offsets: Ints  # From the schedule's count of draws to the turn.
    per_unit: Ints  # The samples for each draw of the order.
    orders: Sequence[Passes]
    unread: Sequence[Ints]  # The samples below the horizon that earlier rounds left, in order.
    _recent: tuple[range, Ints] | None = field(default=None, init=False)  # The last round dealt, and its samples.

    @property
    def size(self) -> int:
        """The slots in a whole round."""
        return self.shuffle.lanes * self.shuffle.block_size

    def round_of(self, slot: int) -> range:
        """Return the slots of the round that has this slot. Each epoch begins a round."""
        epoch = self.schedule.epoch_of(slot)
        start = slot - (slot - epoch.start) % self.size
        return range(max(start, self.first_slot), min(start + self.size, epoch.stop))

    def samples(self, slots: Ints) -> Ints:
        """Return the sample that each slot takes from its source."""
        samples = np.empty_like(slots)
        waiting = np.arange(len(slots))
        while len(waiting):
            round_ = self.round_of(int(slots[waiting[0]]))
            recent = self._recent
            if recent is None or recent[0] != round_:
                recent = self._recent = round_, self._deal(round_)[1]
            inside = (slots[waiting] >= round_.start) & (slots[waiting] < round_.stop)
            samples[waiting[inside]] = recent[1][slots[waiting[inside]] - round_.start]
            waiting = waiting[~inside]
        return samples

    def turns_of(self, source: int, samples: Ints) -> Ints:
        """Return, for each sample that these rounds give, some turn in the round that gives it."""
        first, unread = int(self.firsts[source]), self.unread[source]
        return np.concatenate([first + np.isin(unread, samples).nonzero()[0], samples[samples >= first + len(unread)]])

    def slots_of(self, source: int, samples: Ints, near: Ints) -> Ints:
        """Return the slots that take any of these samples, in the rounds that have the slots `near`."""
        found = [np.empty(0, np.int64)]
        for round_ in set(map(self.round_of, near.tolist())):
            sources, taken = self._deal(round_)
            found.append(round_.start + ((sources == source) & np.isin(taken, samples)).nonzero()[0])
        return np.concatenate(found)

    def unread_at(self, slot: int) -> list[Ints]:
        """Return what each source would leave unread below its horizon, if the rounds ended before this slot."""
        round_ = self.round_of(slot)
        numbers = np.arange(len(self.firsts))
        turns = self.schedule.count(numbers, np.full_like(numbers, round_.start)) + self.offsets
        sources, samples = self._deal(round_) if slot > round_.start else np.empty((2, 0), np.int64)
        left = []
        for source, (first, unread) in enumerate(zip(self.firsts.tolist(), self.unread, strict=True)):
            given = samples[: slot - round_.start][sources[: slot - round_.start] == source]
            horizon = max(first + len(unread), int(turns[source]))
            at_start = [unread[turns[source] - first :], np.arange(horizon, given.max(initial=0))]
            left.append(np.setdiff1d(np.concatenate(at_start), given, assume_unique=True))
        return left

    def _deal(self, round_: range) -> tuple[Ints, Ints]:
        """Return the source and the sample of each slot in a round."""
        slots = np.arange(round_.start, round_.stop)
        sources, turns = self.schedule.draws(slots)
        turns += self.offsets[sources]
        samples = np.empty_like(slots)
        chance = mix_bits(slots.view(np.uint64), self.key)
        by_lane = np.lexsort((chance, _lane_ranks(self.shuffle.lanes)[slots % self.shuffle.lanes], sources))
        ends = np.bincount(sources).cumsum()
        for source, own in enumerate(np.split(by_lane, ends[:-1])):
            if not len(own):
                continue
            first, unread = int(self.firsts[source]), self.unread[source]
            passes = self.orders[source].passes_of(turns[own] // self.per_unit[source])
            # The very first turn keeps its sample, since after a change of length that sample begins with padding.
            own = own[np.lexsort((passes, turns[own] != first))]
            dealt = turns[own].min() + np.arange(len(own))
            is_early = dealt < first + len(unread)
            dealt[is_early] = unread[dealt[is_early] - first]
            samples[own] = dealt
        return sources, samples


def _lane_ranks(lanes: int) -> Ints:
    """Sort the lanes by their lowest bits first. On 2, 4, 8, ... ranks, the stretches of one rank then adjoin."""
    numbers = np.arange(lanes)
    return np.lexsort([(numbers >> bit) % 2 for bit in reversed(range(lanes.bit_length()))]).argsort()
