"""Sample order as arithmetic: every result is a pure function of a seed and a position."""

from guideloom.views.order._blocks import BlockShuffle
from guideloom.views.order._feistel import MAX_LENGTH, FeistelShuffler
from guideloom.views.order._keys import derive_key, generator_for
from guideloom.views.order._lengths import LengthGrouped
from guideloom.views.order._mixture import MAX_SAMPLES, Handover, Mixture, apportion
from guideloom.views.order._order import FullShuffle, InOrder, Order, Permutation, Steps
from guideloom.views.order._passes import Passes, in_pass, source_key
from guideloom.views.order._rounds import MAX_ROUND, Rounds
