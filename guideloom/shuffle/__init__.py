"""Sample order as arithmetic: every result is a pure function of a seed and a position."""

from guideloom.shuffle._blocks import BlockShuffle
from guideloom.shuffle._feistel import MAX_LENGTH, FeistelShuffler
from guideloom.shuffle._keys import derive_key, generator_for
from guideloom.shuffle._lengths import LengthGrouped
from guideloom.shuffle._mixture import MAX_SAMPLES, Handover, Mixture, apportion
from guideloom.shuffle._order import FullShuffle, InOrder, Order, Permutation, Steps
from guideloom.shuffle._passes import Passes, in_pass, source_key
from guideloom.shuffle._rounds import MAX_ROUND, Rounds

__all__ = ["BlockShuffle", "FeistelShuffler", "LengthGrouped"]
