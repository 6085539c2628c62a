"""Telling the kernel about reads in advance: when that pays, and how it is done.

A hint costs as much as a whole read from the page cache, so hints are given only while this process is seen to go to
disk. `mincore` cannot tell that: for files that the user may not write, it reports every page as present.
Where the system counts nothing, as under gVisor, hints are always given: a cold read without one costs far more.
"""

import mmap
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np

from guideloom._core import Ints, distinct, ranges
from guideloom._core.kernels import advise_ranges
from guideloom._io._files import Ranges
from guideloom._io.local._libc import advise_together, libc

_AFTER_DISK = 2**15  # Ranges that are still hinted after the last sign of disk activity: several reads' worth.
_AT_FIRST = 2**11  # Ranges that are hinted before anything is known.
_ONE_RANGE = 16 * 1024  # Longer ranges count as several, since a hint costs by the page.
_NEAR = 128 * 1024  # A gap of up to this many bytes is cheaper to read through than to skip.
_LONG = 64 * 2**20  # Beside a range of this size, the kernel's read-ahead beyond its end costs nothing.
_LONGEST_HINT = 128 * 1024  # Linux cuts a hint to the device's read-ahead size, which is usually at least this.
_MAX_VECTORS = 1024  # The most ranges that one system call takes.
_WORTH_A_THREAD = 64  # Ranges. Submitting a read costs the processor more than using its page does.
_MAX_THREADS = 4
_THREAD_NAME = "guideloom-hints"


class _DiskWatch:
    """Notices when this process reads from the disk, by its counts of major page faults and of input blocks."""

    def __init__(self) -> None:
        self._activity: int | None = None
        self._hints_left = _AT_FIRST

    def is_cold(self, request: Ranges) -> bool:
        """Say whether these ranges are worth hinting. A race between threads costs a few hints at most."""
        if sys.platform == "win32":
            return False
        import resource

        usage = resource.getrusage(resource.RUSAGE_SELF)
        if not usage.ru_minflt:  # No process gets this far without a page fault, so they are not being counted.
            return True
        activity = usage.ru_majflt + usage.ru_inblock
        if self._activity not in (None, activity):
            self._hints_left = _AFTER_DISK
        self._activity = activity
        cold = self._hints_left > 0
        self._hints_left -= max(len(request.ids), int(request.each_size().sum()) // _ONE_RANGE)
        return cold


is_cold = _DiskWatch().is_cold


class ScanDetector:
    """Tells a pass in order, which the kernel's own read-ahead serves best, from scattered reads."""

    def __init__(self) -> None:
        self._file, self._start, self._end = -1, 0, 0  # The last range of the previous request.

    def is_scan(self, request: Ranges) -> bool:
        """Say whether most ranges closely follow the previous range. The request must not be empty."""
        _, ids, starts, sizes = request
        ends: Ints = starts + sizes
        follows = (ids[1:] == ids[:-1]) & (starts[1:] >= starts[:-1]) & (starts[1:] <= ends[:-1] + _NEAR)
        continues = ids[0] == self._file and self._start <= starts[0] <= self._end + _NEAR
        self._file, self._start, self._end = int(ids[-1]), int(starts[-1]), int(ends[-1])
        return bool(2 * (np.count_nonzero(follows) + continues) > len(ids) or np.min(sizes) > _LONG)


def in_parts(starts: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
    """Cut ranges into parts that one hint can cover. Return each part's range number, its start and its size."""
    counts = -(-sizes // _LONGEST_HINT)
    if (counts == 1).all():
        return np.arange(len(sizes)), starts, sizes
    numbers = np.arange(len(sizes)).repeat(counts)
    skipped = _LONGEST_HINT * ranges(np.zeros_like(counts), counts)
    return numbers, starts[numbers] + skipped, np.minimum(sizes[numbers] - skipped, _LONGEST_HINT)


def will_need(addresses: Ints, sizes: Ints) -> None:
    """Have the kernel start to read parts of mapped files. A hint at memory that has been unmapped does no harm."""
    pages = addresses & -mmap.PAGESIZE
    vectors = np.stack(in_parts(pages, addresses - pages + sizes)[1:], axis=1)
    if not _can_advise_together():
        for page, size in vectors.tolist():
            libc().madvise(page, size, mmap.MADV_WILLNEED)
        return
    for first in range(0, len(vectors), _MAX_VECTORS):
        group = vectors[first : first + _MAX_VECTORS]
        _advise(partial(advise_together, group), len(group))


def will_need_once(addresses: Ints, sizes: Ints) -> None:
    """Hint as `will_need` does, for small ranges that share their pages: one hint for each run of pages."""
    firsts, lasts = addresses // mmap.PAGESIZE, (addresses + sizes - 1) // mmap.PAGESIZE
    pages = distinct(ranges(firsts, lasts - firsts + 1))
    heads = np.flatnonzero(np.diff(pages, prepend=-2) > 1)
    will_need(pages[heads] * mmap.PAGESIZE, np.diff(heads, append=len(pages)) * mmap.PAGESIZE)


def will_read(ranges: Ints, descriptors: object) -> None:
    """Have the kernel start to read rows of (descriptor, start, size).

    `descriptors` is held until the hints have been given, which keeps the descriptors open.
    """
    _advise(lambda: (advise_ranges(ranges), descriptors), len(ranges))


def wait_for_hints() -> None:
    """Wait until all threads that give hints have ended."""
    for thread in _threads():
        with suppress(RuntimeError):  # It is still being started, or is the caller itself.
            thread.join()


def _threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]


def _advise(call: Callable[[], object], count: int) -> None:
    """Run a call that gives `count` hints, on a thread of its own if they are many.

    The thread makes one call and ends: between two calls, it could wait long for the GIL.
    """
    is_worker = threading.current_thread() is not threading.main_thread()
    if count >= _WORTH_A_THREAD and not is_worker and len(_threads()) < _MAX_THREADS:
        with suppress(RuntimeError):  # The system has no more threads, or Python is shutting down.
            return threading.Thread(target=call, name=_THREAD_NAME, daemon=True).start()
    call()


@cache
def _can_advise_together() -> bool:
    """Say whether one system call can give many hints. Linux allows that to every user from 6.13 on."""
    return advise_together(np.zeros((1, 2), np.int64))
