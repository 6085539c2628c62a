"""Having the kernel start to read parts of mapped files. A hint at memory that has since been unmapped does no harm.

Submitting a read costs the processor more than using its page does, so a long list goes to a thread of its own.
"""

import ctypes
import mmap
import os
import threading
from contextlib import suppress
from functools import cache

import numpy as np

from guideloom._support import Ints
from guideloom.io._memory import libc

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
            _advise_together(some)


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
        threading.Thread(target=_advise_together, args=(vectors,), name=_THREAD_NAME, daemon=True).start()
    except RuntimeError:  # The system has no more threads, or Python is shutting down.
        return False
    return True


@cache
def _can_advise_together() -> bool:
    """Linux allows that to every user from 6.13 on."""
    return _advise_together(np.zeros((1, 2), np.int64))


def _advise_together(vectors: Ints) -> bool:
    """Hint at all ranges in one call, and so without the GIL."""
    try:
        # Through libc, since builds of Python for older systems, such as conda's, lack `os.pidfd_open`.
        advise, process = libc().process_madvise, libc().pidfd_open(os.getpid(), 0)
    except AttributeError:
        return False
    if process < 0:
        return False
    try:
        count = ctypes.c_size_t(len(vectors))
        return bool(advise(process, ctypes.c_void_p(vectors.ctypes.data), count, mmap.MADV_WILLNEED, 0) != -1)
    finally:
        os.close(process)
