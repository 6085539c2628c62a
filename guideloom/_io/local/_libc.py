"""Calls into libc through ctypes: memory maps, and hints to the kernel.

Python's own `mmap` objects keep a descriptor each before 3.13, which would limit a process to a few hundred shards.
"""

import ctypes
import mmap
import os
from functools import cache
from typing import Any

from guideloom._core import Ints

_MAX_MAPPINGS = 32_000  # For the process: half of what Linux allows by default.
_MAX_MAPPED_BYTES = 64 * 2**30  # Shuffled reads soon need page tables for all that is mapped: 128 MiB for this much.
_FAILED = ctypes.c_void_p(-1).value


@cache
def libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes, library.mmap.restype = [pointer, size, number, number, number, ctypes.c_int64], pointer
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, number]
    return library


def mapping_budget() -> int:
    """Return how many bytes this process may have mapped. Under `ulimit -v`, most is left to the user."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return _MAX_MAPPED_BYTES if limit == resource.RLIM_INFINITY else min(_MAX_MAPPED_BYTES, limit // 8)


class MappedFile:
    """A whole file, mapped until the last array that was made from this object is gone. It keeps no descriptor open."""

    count = total_size = 0  # Of all mapped files in this process.
    address = 0

    def __init__(self, descriptor: int, size: int) -> None:
        if MappedFile.count >= _MAX_MAPPINGS or MappedFile.total_size + size > mapping_budget():
            raise OSError("too much is mapped")
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._unmap = libc().munmap
        self.address, self.size = address, size
        self._scan = False
        self.__array_interface__ = {"version": 3, "data": (address, True), "typestr": "|u1", "shape": (size,)}
        MappedFile.count += 1
        MappedFile.total_size += size
        libc().madvise(address, size, mmap.MADV_RANDOM)

    def expect(self, *, scan: bool) -> None:
        """Turn the kernel's read-ahead on or off. Left on, it reads a hundred times what scattered reads use."""
        if scan != self._scan:
            self._scan = scan
            libc().madvise(self.address, self.size, mmap.MADV_NORMAL if scan else mmap.MADV_RANDOM)
            # Linux then reads two huge pages at each fault: 4 MiB where pages have 4 KiB, but 1 GiB where they have 64.
            huge_pages = getattr(mmap, "MADV_HUGEPAGE" if scan else "MADV_NOHUGEPAGE", None)
            if huge_pages is not None and mmap.PAGESIZE == 4096:
                libc().madvise(self.address, self.size, huge_pages)

    def __del__(self) -> None:
        if self.address:
            mappings = type(self)  # At exit, the module's names may be gone.
            mappings.count -= 1
            mappings.total_size -= self.size
            self._unmap(self.address, self.size)


def advise_together(vectors: Ints) -> bool:
    """Tell Linux in one call, without the GIL, that these (address, size) pairs will be needed. Say if it worked."""
    try:
        # Through libc, since builds of Python for older systems, such as conda's, lack `os.pidfd_open`.
        advise = libc().process_madvise
        process = libc().pidfd_open(os.getpid(), 0)
    except AttributeError:
        return False
    if process < 0:
        return False
    try:
        address, count = ctypes.c_void_p(vectors.ctypes.data), ctypes.c_size_t(len(vectors))
        return bool(advise(process, address, count, mmap.MADV_WILLNEED, 0) != -1)
    finally:
        os.close(process)
