"""Sample order as arithmetic: every result is a pure function of a seed and a position."""

from guideloom.shuffle._blocks import BlockShuffle
from guideloom.shuffle._feistel import MAX_LENGTH, FeistelShuffler
from guideloom.shuffle._keys import derive_key, generator_for
from guideloom.shuffle._mixture import MAX_SAMPLES, Mixture, apportion
from guideloom.shuffle._order import FullShuffle, InOrder, Order, Permutation, Steps

__all__ = ["BlockShuffle", "FeistelShuffler"]
