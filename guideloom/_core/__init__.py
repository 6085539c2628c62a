"""What knows nothing of datasets: argument checks, index arithmetic, collation and progress bars.

`workers` runs tasks on threads and processes, and `kernels` has the hot loops.
"""

from guideloom._core._allocator import keep_freed_memory
from guideloom._core._callers import calling_frames
from guideloom._core._checks import checked_function, checked_indices, flag, whole_number
from guideloom._core._collate import cut, is_arrays, map_leaves, pad, rebuild, stack, stack_leaves
from guideloom._core._dtypes import (
    SMALL_FLOATS,
    as_array,
    as_dtype,
    dtype_name,
    is_float,
    is_numeric,
    is_small_float,
    is_tensor,
)
from guideloom._core._imports import lazy_names, require
from guideloom._core._indices import Ints, cut_evenly, distinct, groups, pick_groups, ranges, running_total
from guideloom._core._paths import common_folder
from guideloom._core._per_process import PerProcess
from guideloom._core._progress import Progress, ProgressArgument, shown
