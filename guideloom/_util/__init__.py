"""Small helpers that every layer uses."""

from guideloom._util._callers import calling_frames
from guideloom._util._checks import checked_indices, flag, whole_number
from guideloom._util._collate import cut, is_arrays, map_leaves, pad, rebuild, stack, stack_leaves
from guideloom._util._dtypes import (
    SMALL_FLOATS,
    as_array,
    as_dtype,
    dtype_name,
    is_float,
    is_numeric,
    is_small_float,
    is_tensor,
)
from guideloom._util._imports import lazy_names, require
from guideloom._util._indices import Ints, cut_evenly, distinct, groups, pick_groups, ranges, running_total
from guideloom._util._paths import common_folder
from guideloom._util._pickling import pickled
from guideloom._util._process import PerProcess
