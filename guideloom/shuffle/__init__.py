"""Sample order as arithmetic: every result is a pure function of a seed and a position."""

from guideloom.shuffle._blocks import BlockShuffle
from guideloom.shuffle._feistel import FeistelShuffler

__all__ = ["BlockShuffle", "FeistelShuffler"]
