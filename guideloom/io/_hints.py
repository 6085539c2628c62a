"""Having the kernel start to read parts of mapped files. A hint at memory that has since been unmapped does no harm.

Submitting a read costs the processor more than using its page does, so a long list goes to a thread of its own.
"""

import mmap
import threading
from contextlib import suppress
from functools import cache

import numpy as np

from guideloom._util import Ints
from guideloom.io._memory import advise_together, libc

_MAX_VECTORS = 1024  # That one system call takes.
_WORTH_A_THREAD = 64
_MAX_THREADS = 4
_THREAD_NAME = "guideloom-hints"


def will_need(addresses: Ints, sizes: Ints | int) -> None:
    pages = addresses & -mmap.PAGESIZE
    vectors = np.stack([pages, addresses - pages + sizes], axis=1)
    if not _can_advise_together():
        for page, size in vectors.tolist():
            libc().madvise(page, size, mmap.MADV_WILLNEED)
        return
    for first in range(0, len(vectors), _MAX_VECTORS):
        some = vectors[first : first + _MAX_VECTORS]
        if len(some) < _WORTH_A_THREAD or not _advise_in_background(some):
            advise_together(some)


def wait_for_hints() -> None:
    for thread in _threads():
        with suppress(RuntimeError):  # It is still being started, or is the caller itself.
            thread.join()


def _threads() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]


def _advise_in_background(vectors: Ints) -> bool:
    """Start a thread that makes one call and ends: between two calls, it could wait long for the GIL."""
    is_worker = threading.current_thread() is not threading.main_thread()
    if is_worker or len(_threads()) >= _MAX_THREADS:
        return False
    try:
        threading.Thread(target=advise_together, args=(vectors,), name=_THREAD_NAME, daemon=True).start()
    except RuntimeError:  # The system has no more threads, or Python is shutting down.
        return False
    return True


@cache
def _can_advise_together() -> bool:
    """Linux allows that to every user from 6.13 on."""
    return advise_together(np.zeros((1, 2), np.int64))
