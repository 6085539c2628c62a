"""The hot loops, which know nothing of shards or views.

`_numpy` defines and documents each kernel. `_compiled` has the same kernels in C, and is used if it was built.
`_arguments` has the types that both take.
"""

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from guideloom._core.kernels._arguments import BLOCK, IGNORED, Memory, Objects, Pieces, TokenRows, layout_of, objects

_TURNED_OFF = os.environ.get("GUIDELOOM_NO_KERNELS", "") not in ("", "0")
WERE_NOT_BUILT = not _TURNED_OFF and not find_spec(f"{__name__}._native")

if TYPE_CHECKING or _TURNED_OFF or WERE_NOT_BUILT:
    from guideloom._core.kernels import _numpy as _chosen
else:
    from guideloom._core.kernels import _compiled as _chosen

KERNELS = _chosen.DESCRIPTION  # Which kernels are in use: "NumPy", or "C" with the processor's features.

advise_ranges = _chosen.advise_ranges
block_checksums = _chosen.block_checksums
check = _chosen.check
checksums = _chosen.checksums
flagged = _chosen.flagged
gather = _chosen.gather
gather_widened = _chosen.gather_widened
next_token_batch = _chosen.next_token_batch
read_ranges = _chosen.read_ranges
