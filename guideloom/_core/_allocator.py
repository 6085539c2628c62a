"""A hint to the C library's memory allocator, which reading and writing depend on for their speed."""

from functools import cache

import numpy as np


@cache
def keep_freed_memory() -> None:
    """Have glibc keep up to 16 MiB of freed memory for reuse, which it does once it has seen a block that large freed.

    Otherwise glibc can return the memory of each read or write to the kernel, and faulting it in again halves the
    speed. Call this when a reader, a writer or a loader opens. Only the first call in a process does anything.
    """
    np.empty(16 * 2**20, np.uint8)
