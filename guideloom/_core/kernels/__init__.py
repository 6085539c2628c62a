"""The hot loops, which know nothing of shards or views. Each exists in NumPy and, where that was built, in C."""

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

KERNELS = _chosen.DESCRIPTION
block_checksums, check, checksums = _chosen.block_checksums, _chosen.check, _chosen.checksums
gather, gather_widened, next_token_batch = _chosen.gather, _chosen.gather_widened, _chosen.next_token_batch
advise_ranges, read_ranges, flagged = _chosen.advise_ranges, _chosen.read_ranges, _chosen.flagged
