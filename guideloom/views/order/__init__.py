"""Sample order as arithmetic: every result is a pure function of a seed and a position.

Start with `_order.py`, which says what an order is. `_blocks.py` and `_lengths.py` are the two orders that users can
name. A loader sees any order as a `BoundOrder` (`_bound.py`), and divides it between ranks and steps with `EpochSteps`
(`_steps.py`). The `_mix_*.py` files are the arithmetic of a mix's own order. All of it stands on the keyed permutation
in `_feistel.py`.
"""

from guideloom.views.order._blocks import BlockRounds, BlockShuffle
from guideloom.views.order._bound import BoundOrder
from guideloom.views.order._feistel import MAX_LENGTH, FeistelShuffler
from guideloom.views.order._keys import derive_key, generator_for
from guideloom.views.order._lengths import LengthGrouped
from guideloom.views.order._mix_passes import Passes, in_pass, source_key
from guideloom.views.order._mix_rounds import MAX_ROUND, Rounds
from guideloom.views.order._mix_schedule import MAX_SAMPLES, Handover, Mixture, apportion
from guideloom.views.order._order import InOrder, Order, order_from
from guideloom.views.order._steps import EpochSteps
