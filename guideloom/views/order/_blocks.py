"""The block shuffle. Stored checkpoints depend on every bit of this.

The samples are rotated by a random amount, so that the cuts move from epoch to epoch. They are then cut into blocks
that are equal to within one sample, enough for a whole number of rounds. In a round each lane goes through one random
block, in random order, and position p belongs to lane p % lanes. Rank r takes positions r, r + world_size, and so on.
So if the world size divides the lanes, a block is read by one rank alone, although the order knows nothing of ranks.

Lanes stay in step because the longer blocks come first, in whole rounds. The long blocks that are left over go to the
first lanes of the last round, where their extra samples end the epoch.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from guideloom._core import Ints, distinct, whole_number
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key
from guideloom.views.order._order import Order
from guideloom.views.order._steps import EpochSteps, Permutation

_ROUND_SAMPLES, _ROUND_BYTES = 2**22, 2**30  # If a rank's share of a round is larger, it is read in parts.


@dataclass(frozen=True, repr=False)
class BlockShuffle(Order):
    """An order for remote or slow storage, which reads runs of neighbouring samples and mixes many runs at a time.

    Pass it to a loader as `shuffle`. Like the full shuffle, it resumes exactly under any batch size and world size.

    Args:
        block_size: The most samples in a block, which is read in one request.
        lanes: The blocks that are mixed at any time, over all ranks. Make it a multiple of every world size that the
            run may have: otherwise several ranks download each block.
    """

    block_size: int = 256
    lanes: int = 192

    def __post_init__(self) -> None:
        for name in ("block_size", "lanes"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), 1, 2**20))

    def __repr__(self) -> str:
        return f"BlockShuffle(block_size={self.block_size}, lanes={self.lanes})"

    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        cuts = _BlockCuts(length, self.block_size, self.lanes)
        return _BlockEpoch(cuts, derive_key("blocks", seed, epoch)).samples

    def _read_groups(self, steps: EpochSteps, sample_bytes: int) -> Iterator[EpochSteps]:
        cuts = _BlockCuts(steps.length, self.block_size, self.lanes)
        return BlockRounds(self, cuts.round_ends(steps.offset)).read_groups(steps, sample_bytes)


class BlockRounds(NamedTuple):
    """The coming rounds of a block shuffle: a loader's, or the one within a mix."""

    shuffle: BlockShuffle
    ends: Iterator[int]  # The positions at which all lanes have finished a block.

    def read_groups(self, steps: EpochSteps, sample_bytes: int) -> Iterator[EpochSteps]:
        """Cut the steps where rounds end, to the nearest step, so that each block is one request."""
        shuffle = self.shuffle
        readers = steps.world_size // math.gcd(steps.world_size, shuffle.lanes)
        if readers > 1:
            warnings.warn(
                f"With {shuffle} on {steps.world_size} ranks, {readers} ranks read each block. For new runs, make "
                "lanes a multiple of the world size.",
                stacklevel=1,
            )
        most_samples = max(1, min(_ROUND_SAMPLES, _ROUND_BYTES // max(1, sample_bytes)))
        if min(shuffle.lanes * shuffle.block_size, steps.length) // steps.world_size > most_samples:
            warnings.warn(
                f"{shuffle} mixes more than a rank can hold, so blocks are read piecemeal. For new runs, lower "
                "block_size.",
                stacklevel=1,
            )
        return steps.cut_at(self._steps_at_ends(steps, most_samples // steps.batch_size + 1))

    def _steps_at_ends(self, steps: EpochSteps, most_steps: int) -> Iterator[int]:
        """Yield the step nearest to each round's end, and further steps within a round of more than `most_steps`."""
        previous = 0
        for position in self.ends:
            nearest, _, _ = steps.place_of(position + steps.global_batch // 2)
            end = steps.total if position == steps.length else nearest
            yield from range(previous, end, most_steps)
            yield end
            previous = end


class _BlockCuts:
    """An epoch in `blocks` blocks: `long` of them, evenly spread, have `size + 1` samples, and the rest `size`."""

    def __init__(self, length: int, block_size: int, lanes: int) -> None:
        self.length, self.lanes = length, lanes
        self.rounds = max(1, -(-length // (lanes * block_size)))
        self.blocks = self.rounds * lanes
        self.size, self.long = divmod(length, self.blocks)
        self.long_rounds, self.long_lanes = divmod(self.long, lanes)

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return each position's round, and how many samples its lane has taken in that round before it."""
        turns = positions // self.lanes
        rounds = np.maximum(
            np.minimum(turns // (self.size + 1), self.long_rounds), (turns - self.long_rounds) // max(1, self.size)
        )
        rounds = np.minimum(rounds, self.rounds - 1)
        return rounds, turns - rounds * self.size - np.minimum(rounds, self.long_rounds)

    def round_ends(self, after: int) -> Iterator[int]:
        """Yield the positions beyond `after` at which a round ends."""
        (current,), _ = self.locate(np.array([min(after, self.length - 1)]))
        for rounds_done in range(int(current) + 1, self.rounds):
            yield self.lanes * (rounds_done * self.size + min(rounds_done, self.long_rounds))
        yield self.length

    def long_blocks_in(self, round_: int) -> int:
        """Count the lanes that have a long block in a round. They are the first lanes."""
        if round_ < self.long_rounds:
            return self.lanes
        return self.long_lanes if round_ == self.rounds - 1 else 0

    def start(self, number: int, *, long: bool) -> int:
        """Return the first sample of the long, or the short, block with this number among its kind."""
        if long:
            block = ((number + 1) * self.blocks - 1) // self.long
        else:
            block = number * self.blocks // (self.blocks - self.long)
        return block * self.length // self.blocks


class _BlockEpoch:
    """The order of one epoch."""

    def __init__(self, cuts: _BlockCuts, key: int) -> None:
        self._cuts, self._key = cuts, key
        self._rotation = derive_key(key, "turn") % max(1, cuts.length)
        self._short_order = FeistelShuffler.from_seed(cuts.blocks - cuts.long, derive_key(key, "deal", 0))
        self._long_order = FeistelShuffler.from_seed(cuts.long, derive_key(key, "deal", 1))
        sizes = cuts.size, cuts.size + 1
        within = [FeistelShuffler.from_seed(size, derive_key(key, "within")).shuffle(np.arange(size)) for size in sizes]
        self._within = np.concatenate(within)  # The order within a short block, and then within a long block.
        self._recent: tuple[int, Ints] | None = None  # The last result of `_round`, with its number.

    def samples(self, positions: Ints) -> Ints:
        cuts = self._cuts
        rounds, taken = cuts.locate(positions)
        lanes = positions % cuts.lanes
        samples = np.empty_like(positions)
        for number in distinct(rounds).tolist():
            own = rounds == number
            start, long, before, after = self._round(number)[:, lanes[own]]
            size = cuts.size + long
            # All blocks of a size share one permutation. Each block rotates it in its own way, before and after.
            samples[own] = start + (self._within[long * cuts.size + (taken[own] + before) % size] + after) % size
        return (samples + self._rotation) % max(1, cuts.length)

    def _round(self, number: int) -> Ints:
        """Return four rows with a column for each lane: its block's start, whether it is long, and its rotations."""
        cuts, recent = self._cuts, self._recent
        if recent is not None and recent[0] == number:
            return recent[1]
        earlier_long = min(number, cuts.long_rounds) * cuts.lanes
        long = cuts.long_blocks_in(number)
        long_blocks = self._long_order.shuffle(earlier_long + np.arange(long))
        short_blocks = self._short_order.shuffle(number * cuts.lanes - earlier_long + np.arange(cuts.lanes - long))
        starts = [cuts.start(block, long=True) for block in long_blocks.tolist()]
        starts += [cuts.start(block, long=False) for block in short_blocks.tolist()]
        keys = np.array([derive_key(self._key, start) >> 2 for start in starts], np.int64)
        blocks = np.array([starts, np.arange(cuts.lanes) < long, keys >> 31, keys % 2**31], np.int64)
        self._recent = number, blocks
        return blocks
