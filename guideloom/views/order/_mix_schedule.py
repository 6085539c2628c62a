"""Which source stands at each position of a mix. Stored checkpoints depend on every bit.

Weights become whole counts for each stage. The sources are the leaves of a balanced tree, and each node deals its slots
to its two children, so a position finds its source, and the number of that source's slots before it, in one descent.

A node could deal by rounding `k * share`, but that pattern has a period, and ranks take every n-th position: at 1:1,
each of two ranks would get one source. So the rounding is dithered. The node's slots fall into blocks just long enough
for the smaller child to be due one. Its count at each block's edge is rounded up or down at random, in proportion to
the remainder, and its slots in the block are evenly spaced from a random phase. Every slot then goes to the child with
exactly its share as the probability, the child is never two slots off its share, and at the end it is not off at all.
"""

import math
from collections.abc import Iterator, Sequence
from numbers import Rational
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom.views.order._feistel import mix_bits
from guideloom.views.order._keys import derive_key

MAX_SAMPLES = 2**50  # Keeps `_divide` exact.


def apportion(weights: Sequence[Rational], total: int) -> list[int]:
    """Split a total into whole counts, each less than 1 from its share. The largest remainders are rounded up."""
    common = math.lcm(*(int(weight.denominator) for weight in weights))
    parts = [int(weight.numerator) * (common // int(weight.denominator)) for weight in weights]
    whole = sum(parts)
    shares = [divmod(part * total, whole) for part in parts]
    counts = [count for count, _ in shares]
    for number in sorted(range(len(shares)), key=lambda number: -shares[number][1])[: total - sum(counts)]:
        counts[number] += 1
    return counts


def _divide(a: Ints, b: Ints, divisor: Ints) -> tuple[Ints, Ints]:
    """Return `divmod(a * b, divisor)` for b <= divisor, though the product may not fit 64 bits.

    A float estimate of the quotient is off by 1 at most, so the remainder is small, and survives wrapping around.
    """
    estimate = (a * (b / divisor)).astype(np.int64)
    correction, remainder = np.divmod(a * b - estimate * divisor, divisor)
    return estimate + correction, remainder


def _below(bits: Any, limit: Ints) -> Ints:
    """Turn 63 random bits into a number below the limit."""
    number: Ints = bits.view(np.int64) % limit
    return number


class _StageTree:
    """Deals the slots of one stage. Node n has the children 2n and 2n + 1, and the root is node 1."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._depth = (len(counts) - 1).bit_length()
        leaves = 2**self._depth
        totals = np.zeros(2 * leaves, np.int64)
        totals[leaves : leaves + len(counts)] = counts
        for node in range(leaves - 1, 0, -1):
            totals[node] = totals[2 * node] + totals[2 * node + 1]
        self._total = totals[:leaves]
        self._fewer = np.minimum(totals[0::2], totals[1::2])  # The slots of each node's smaller child.
        self._left_is_fewer = totals[0::2] < totals[1::2]
        self._block = -(-self._total // np.maximum(self._fewer, 1))

    def deal(self, slots: Ints, keys: Any) -> tuple[Ints, Ints]:
        """Return each slot's source, and how many earlier slots have that source."""
        nodes = np.ones(len(slots), np.int64)
        for _ in range(self._depth):
            taken, before = self._to_fewer(nodes, slots, keys)
            slots = np.where(taken, before, slots - before)
            nodes = 2 * nodes + (taken ^ self._left_is_fewer[nodes])
        return nodes - 2**self._depth, slots

    def count(self, sources: Ints, slots: Ints, keys: Any) -> Ints:
        """Return how many of the slots before each of these go to its given source."""
        leaves = sources + 2**self._depth
        for level in range(self._depth, 0, -1):
            nodes = leaves >> level
            is_right = (leaves >> (level - 1)) % 2 == 1
            before = self._fewer[nodes]
            inside = slots < self._total[nodes]
            before[inside] = self._to_fewer(nodes[inside], slots[inside], keys[inside])[1]
            slots = np.where(is_right ^ self._left_is_fewer[nodes], before, slots - before)
        return slots

    def _to_fewer(self, nodes: Ints, slots: Ints, keys: Any) -> tuple[Any, Ints]:
        """Say whether each node gives this slot to its smaller child, and how many slots it gave that child before."""
        total, fewer, size = self._total[nodes], self._fewer[nodes], self._block[nodes]
        block, place = np.divmod(slots, size)
        start = slots - place
        size = np.minimum(size, total - start)
        key = mix_bits(nodes.view(np.uint64), keys)
        block = block.view(np.uint64) * 2
        due, remainder = _divide(start, fewer, total)
        before = due + (remainder + _below(mix_bits(block, key), total) >= total)
        inside = due + (remainder + size * fewer + _below(mix_bits(block + 2, key), total)) // total - before
        passed, phase = np.divmod(place * inside + _below(mix_bits(block + 1, key), size), size)
        return phase + inside >= size, before + passed


class Mixture:
    """An endless order. Each epoch runs through the stages, in which source s has `counts[stage][s]` slots."""

    def __init__(self, counts: Sequence[Sequence[int]], seed: int) -> None:
        table = np.array(counts, np.int64)
        self._trees = [_StageTree(row) for row in counts]
        self._earlier = table.cumsum(0) - table  # For each stage, every source's slots in the stages before it.
        self._each_epoch = table.sum(0)
        self._ends = table.sum(1).cumsum()
        self._starts = self._ends - table.sum(1)
        self._stage_keys = [derive_key("mix stage", seed, stage) for stage in range(len(counts))]

    def draws(self, slots: Ints) -> tuple[Ints, Ints]:
        """Return each slot's source, and how many samples were drawn from that source before."""
        sources, draws = np.empty_like(slots), np.empty_like(slots)
        for own, stage, within, keys, epochs in self._by_stage(slots):
            sources[own], inside = self._trees[stage].deal(within, keys)
            draws[own] = inside + self._earlier[stage][sources[own]] + epochs * self._each_epoch[sources[own]]
        return sources, draws

    def count(self, sources: Ints, slots: Ints) -> Ints:
        """Return how many samples were drawn from each of these sources before its given slot."""
        counts = np.empty_like(slots)
        for own, stage, within, keys, epochs in self._by_stage(slots):
            inside = self._trees[stage].count(sources[own], within, keys)
            counts[own] = inside + self._earlier[stage][sources[own]] + epochs * self._each_epoch[sources[own]]
        return counts

    def epoch_of(self, slot: int) -> range:
        """Return the slots of the epoch that has this slot."""
        length = int(self._ends[-1])
        return range(slot - slot % length, slot - slot % length + length)

    def _by_stage(self, slots: Ints) -> Iterator[tuple[Any, int, Ints, Any, Ints]]:
        """Yield for each stage: a mask of its slots, its number, and those slots' places in it, keys and epochs."""
        epochs, slots = np.divmod(slots, self._ends[-1])
        stages = self._ends.searchsorted(slots, "right")
        for stage in np.bincount(stages).nonzero()[0].tolist():
            own = stages == stage
            keys = mix_bits(epochs[own].view(np.uint64), self._stage_keys[stage])
            yield own, stage, slots[own] - self._starts[stage], keys, epochs[own]


class Handover:
    """One mixture for the slots before `end`, then a second mixture from its start. It has a `Mixture`'s methods."""

    def __init__(self, first: "Mixture | Handover", end: int, then: Mixture, sources: int) -> None:
        self._first, self._end, self._then = first, end, then
        self._at_end = first.count(np.arange(sources), np.full(sources, end))

    def draws(self, slots: Ints) -> tuple[Ints, Ints]:
        late = slots >= self._end
        if not late.any():
            return self._first.draws(slots)
        sources, draws = np.empty_like(slots), np.empty_like(slots)
        sources[~late], draws[~late] = self._first.draws(slots[~late])
        sources[late], draws[late] = self._then.draws(slots[late] - self._end)
        return sources, draws + late * self._at_end[sources]

    def count(self, sources: Ints, slots: Ints) -> Ints:
        early = self._first.count(sources, np.minimum(slots, self._end))
        return early + self._then.count(sources, np.maximum(slots - self._end, 0))

    def epoch_of(self, slot: int) -> range:
        if slot < self._end:
            epoch = self._first.epoch_of(slot)
            return range(epoch.start, min(epoch.stop, self._end))
        epoch = self._then.epoch_of(slot - self._end)
        return range(self._end + epoch.start, self._end + epoch.stop)
