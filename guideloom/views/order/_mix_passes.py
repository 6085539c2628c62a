"""The order in which a mix goes through one source: pass after pass, each a new shuffle. Checkpoints depend on it.

A source may grow at some draw. The rest of that pass is then one more shuffle, of the draws that the pass still had and
of the new samples. So a lookup descends through the growths of its own pass, and no table is kept.

For the block shuffle, each of these shuffles moves whole blocks of neighbours, and keeps the order within them.
"""

from copy import copy
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints
from guideloom.views.order._feistel import FeistelShuffler, mix_bits, shuffle_each
from guideloom.views.order._keys import derive_key


def source_key(seed: int, name: str) -> int:
    """Return the key from which all shuffles of one source follow."""
    return derive_key("mix source", seed, name)


def in_pass(places: Ints, passes: Ints, lengths: Ints, keys: Any, block: Any = None, *, undo: bool = False) -> Ints:
    """Return the sample at each place of a whole pass or, with `undo`, the place of each sample."""
    keys = mix_bits(passes.view(np.uint64), keys)
    if block is None:
        return shuffle_each(places, lengths, keys, undo=undo)
    # The samples are rotated by a random amount, so that the cuts move. What fills no block comes last.
    rotation = mix_bits(keys, 0).view(np.int64) % lengths
    blocks, within = np.divmod((places - rotation) % lengths if undo else places, block)
    whole = blocks < lengths // block
    blocks[whole] = shuffle_each(blocks[whole], (lengths // block)[whole], keys[whole], undo=undo)
    moved: Ints = blocks * block + within
    return moved if undo else (moved + rotation) % lengths


class _BlockShuffler(NamedTuple):
    """Does for blocks what a `FeistelShuffler` does for samples."""

    length: int
    key: int
    block: int

    def shuffle(self, places: Ints, *, undo: bool = False) -> Ints:
        return in_pass(
            places, np.zeros_like(places), np.full_like(places, self.length), self.key, self.block, undo=undo
        )

    def unshuffle(self, samples: Ints) -> Ints:
        return self.shuffle(samples, undo=True)


class _Growth(NamedTuple):
    """The point at which data was appended to a source."""

    start: int  # The draw from which it holds.
    number: int  # The pass that it falls into.
    unread: int  # The draws that this pass still had.
    before: int  # The source's length before.
    length: int  # The source's length after.
    rest: FeistelShuffler | _BlockShuffler  # Shuffles the unread draws together with the new samples.

    @property
    def end(self) -> int:
        """The draw that begins the next pass."""
        return self.start + self.rest.length

    def progress(self, draw: int) -> tuple[int, int, int]:
        if draw < self.end:
            return self.number, self.end - draw, self.length
        whole, place = divmod(draw - self.end, self.length)
        return self.number + 1 + whole, self.length - place, self.length


class Passes:
    """One source's order, from draws to samples and back.

    Draws are numbered from 0 without end. Samples are numbered through the source and all that was appended to it.
    """

    def __init__(self, key: int, length: int, block: int | None) -> None:
        self._key, self._block = key, block
        self._growths = [_Growth(0, -1, 0, length, length, FeistelShuffler.from_seed(0, 0))]

    def grown(self, draw: int, added: int, *, is_begun: bool = False) -> "Passes":
        """Return the order in which the source grows at a draw. With `is_begun`, the draw before is still in use."""
        number, unread, before = self._growths[-1].progress(draw - is_begun)
        unread -= is_begun
        key = derive_key("mix growth", self._key, len(self._growths))
        rest: FeistelShuffler | _BlockShuffler
        if self._block is None:
            rest = FeistelShuffler.from_seed(unread + added, key)
        else:
            rest = _BlockShuffler(unread + added, key, self._block)
        grown = copy(self)
        grown._growths = [*self._growths, _Growth(draw, number, unread, before, before + added, rest)]
        return grown

    def progress(self, draw: int) -> tuple[int, int, int]:
        """Return a draw's pass, how many draws that pass has from this draw on, and the source's length."""
        return self._growths[self._growth_at(draw)].progress(draw)

    def _growth_at(self, draw: int) -> int:
        """Return the number of the last growth that holds from this draw or an earlier one."""
        return next(number for number in reversed(range(len(self._growths))) if self._growths[number].start <= draw)

    def passes_of(self, draws: Ints) -> Ints:
        """Return the pass that each draw belongs to."""
        table = np.array([(growth.start, growth.number, growth.end, growth.length) for growth in self._growths])
        _, number, end, length = table[table[:, 0].searchsorted(draws, "right") - 1].T
        passes: Ints = np.where(draws < end, number, number + 1 + (draws - end) // length)
        return passes

    def samples(self, draws: Ints) -> tuple[Ints, Ints]:
        """Return the sample that each draw takes, and its pass."""
        samples, passes = np.empty_like(draws), np.empty_like(draws)
        draws = draws.copy()
        waiting = np.arange(len(draws))
        for growth in reversed(self._growths):
            late, rest = waiting[draws[waiting] >= growth.end], waiting[draws[waiting] < growth.end]
            if len(late):
                whole, places = np.divmod(draws[late] - growth.end, growth.length)
                passes[late] = growth.number + 1 + whole
                samples[late] = in_pass(places, passes[late], np.full_like(late, growth.length), self._key, self._block)
            if not len(rest):
                break
            is_settled = draws[rest] >= growth.start
            own = rest[is_settled]
            picked = growth.rest.shuffle(draws[own] - growth.start)
            draws[own] = growth.start + picked
            samples[own] = growth.before + picked - growth.unread
            passes[own] = growth.number
            is_settled[is_settled] = picked >= growth.unread  # The others go on, as draws of the order before.
            waiting = rest[~is_settled]
        return samples, passes

    def draws_of(self, samples: Ints, start: int, stop: int) -> Ints:
        """Return the draws from `start` to `stop` that take any of these samples."""
        draws = np.empty(0, np.int64)
        if not len(samples):
            return draws
        first = max(0, start - self._growths[-1].length)  # Within a pass, a growth moves draws of the order before it.
        earliest = self._growth_at(first) if first else 0  # A source may also grow before its first draw.
        for growth in self._growths[earliest : self._growth_at(stop) + 1]:
            # Each order is needed up to the end of the pass in which the next order takes over.
            unread = draws[(draws >= growth.start) & (draws < growth.start + growth.unread)] - growth.start
            own = samples[samples < growth.length]
            picked = np.concatenate([unread, growth.unread + own[own >= growth.before] - growth.before])
            passes = np.arange(max(0, (first - growth.end) // growth.length), -(-(stop - growth.end) // growth.length))
            same = np.tile(own, len(passes))
            whole = passes.repeat(len(own))
            lengths = np.full_like(whole, growth.length)
            places = in_pass(same, growth.number + 1 + whole, lengths, self._key, self._block, undo=True)
            later = growth.end + whole * growth.length + places
            draws = np.concatenate([draws[draws < growth.start], growth.start + growth.rest.unshuffle(picked), later])
        return draws[(draws >= start) & (draws < stop)]
