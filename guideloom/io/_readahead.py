"""When to tell the kernel about reads in advance.

A hint costs as much as a whole read from the page cache, so hints are given only while this process is seen to go to
disk. `mincore` cannot tell that: for files that the user may not write, it reports every page as present.
Where the system counts nothing, as under gVisor, hints are always given: a cold read without one costs far more.
"""

import sys

import numpy as np

from guideloom._util import Ints
from guideloom.io._plan import Ranges

_AFTER_DISK = 2**15  # Ranges that are still hinted after the last sign of disk activity: several reads' worth.
_NEAR = 128 * 1024  # A gap of up to this many bytes is cheaper to read through than to skip.


class _DiskWatch:
    def __init__(self) -> None:
        self._activity = -1
        self._hints_left = 0

    def is_cold(self, ranges: int) -> bool:
        """Say whether this many ranges are worth hinting. A race between threads costs a few hints at most."""
        if sys.platform == "win32":
            return False
        import resource

        usage = resource.getrusage(resource.RUSAGE_SELF)
        if not usage.ru_minflt:  # No process gets this far without a page fault, so they are not being counted.
            return True
        activity = usage.ru_majflt + usage.ru_inblock
        if activity != self._activity:
            self._activity, self._hints_left = activity, _AFTER_DISK
        cold = self._hints_left > 0
        self._hints_left -= ranges
        return cold


is_cold = _DiskWatch().is_cold


class ScanDetector:
    """Tells a pass in order, which the kernel's own read-ahead serves best, from scattered reads."""

    def __init__(self) -> None:
        self._file, self._start, self._end = -1, 0, 0

    def is_scan(self, request: Ranges) -> bool:
        """Say whether most ranges closely follow the one before them. The request must not be empty."""
        _, ids, starts, sizes = request
        ends: Ints = starts + sizes
        follows = (ids[1:] == ids[:-1]) & (starts[1:] >= starts[:-1]) & (starts[1:] <= ends[:-1] + _NEAR)
        continues = ids[0] == self._file and self._start <= starts[0] <= self._end + _NEAR
        self._file, self._start, self._end = int(ids[-1]), int(starts[-1]), int(ends[-1])
        return bool(2 * (np.count_nonzero(follows) + continues) > len(ids) or np.min(sizes) > _NEAR)
