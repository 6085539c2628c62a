"""The block shuffle. Stored checkpoints depend on every bit of this.

The samples, turned by a random amount so that the cuts move from epoch to epoch, are cut into equal blocks (to within
one sample) for a whole number of rounds. In a round each lane goes through one random block, in random order, and
position p belongs to lane p % lanes. Rank r takes positions r, r + world_size, ..., so if the world size divides the
lanes, a block is read by one rank alone, although the order knows nothing of ranks.

Lanes stay in step because the longer blocks come first, in whole rounds. Those left over go to the first lanes of the
last round, where their extra samples end the epoch.
"""

from collections.abc import Iterator

import numpy as np

from guideloom._core import Ints, distinct, whole_number
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._keys import derive_key
from guideloom.views.order._order import Order, Permutation


class BlockShuffle(Order):
    """An order for remote or slow storage, which reads runs of neighbouring samples and mixes many runs at a time.

    Pass it to a loader as `shuffle`. Like the full shuffle, it resumes exactly under any batch size and world size.

    Args:
        block_size: The most samples in a block, which is read in one request.
        lanes: The blocks that are mixed at any time, over all ranks. Make it a multiple of every world size that the
            run may have: otherwise several ranks download each block.
    """

    def __init__(self, block_size: int = 256, lanes: int = 192) -> None:
        self._block_size = whole_number("block_size", block_size, 1, 2**20)
        self._lanes = whole_number("lanes", lanes, 1, 2**20)

    def _permutation(self, length: int, seed: int, epoch: int) -> Permutation:
        return _Epoch(_Cuts(length, self._block_size, self._lanes), derive_key("blocks", seed, epoch)).samples

    def _round_ends(self, length: int, after: int) -> Iterator[int]:
        """Yield the positions beyond `after` at which all lanes have finished a block."""
        cuts = _Cuts(length, self._block_size, self._lanes)
        first = int(cuts.locate(np.array([min(after, length - 1)]))[0][0])
        yield from (cuts.lanes * (n * cuts.size + min(n, cuts.long_rounds)) for n in range(first + 1, cuts.rounds))
        yield length

    def __repr__(self) -> str:
        return f"BlockShuffle(block_size={self._block_size}, lanes={self._lanes})"


class _Cuts:
    """Of `blocks` blocks, `long` have `size + 1` samples and the others `size`. The long ones are spread evenly."""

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

    def start(self, number: int, *, long: bool) -> int:
        """Return the first sample of the long, or the short, block with this number among its kind."""
        if long:
            block = ((number + 1) * self.blocks - 1) // self.long
        else:
            block = number * self.blocks // (self.blocks - self.long)
        return block * self.length // self.blocks


class _Epoch:
    def __init__(self, cuts: _Cuts, key: int) -> None:
        self._cuts, self._key = cuts, key
        self._turn = derive_key(key, "turn") % max(1, cuts.length)
        # Each of these pairs is for short blocks, then long ones.
        counts, sizes = (cuts.blocks - cuts.long, cuts.long), (cuts.size, cuts.size + 1)
        self._dealers = [FeistelShuffler.from_seed(counts[n], derive_key(key, "deal", n)) for n in (0, 1)]
        within = [FeistelShuffler.from_seed(size, derive_key(key, "within")).shuffle(np.arange(size)) for size in sizes]
        self._within = np.concatenate(within)
        self._recent: tuple[int, Ints] = (-1, self._within)

    def samples(self, positions: Ints) -> Ints:
        cuts = self._cuts
        rounds, taken = cuts.locate(positions)
        lanes, samples = positions % cuts.lanes, np.empty_like(positions)
        for number in distinct(rounds).tolist():
            own = rounds == number
            start, long, before, after = self._round(number)[:, lanes[own]]
            size = cuts.size + long
            # All blocks of a size share one permutation, which each turns in its own way, before and after.
            samples[own] = start + (self._within[long * cuts.size + (taken[own] + before) % size] + after) % size
        return (samples + self._turn) % max(1, cuts.length)

    def _round(self, number: int) -> Ints:
        """Describe the block of each lane: its start, whether it is long, and its two turns."""
        cuts, recent = self._cuts, self._recent
        if recent[0] == number:
            return recent[1]
        in_whole_rounds = min(number, cuts.long_rounds) * cuts.lanes
        long = cuts.lanes if number < cuts.long_rounds else cuts.long_lanes if number == cuts.rounds - 1 else 0
        longs = self._dealers[1].shuffle(in_whole_rounds + np.arange(long))
        shorts = self._dealers[0].shuffle(number * cuts.lanes - in_whole_rounds + np.arange(cuts.lanes - long))
        starts = [cuts.start(n, long=True) for n in longs.tolist()] + [
            cuts.start(n, long=False) for n in shorts.tolist()
        ]
        keys = np.array([derive_key(self._key, start) >> 2 for start in starts], np.int64)
        blocks = np.array([starts, np.arange(cuts.lanes) < long, keys >> 31, keys % 2**31], np.int64)
        self._recent = number, blocks
        return blocks
