"""Memory maps through libc. Every raw address in the package is handled here or in `_mmap`.

Python's own `mmap` objects keep a descriptor each before 3.13, which would limit a process to a few hundred shards.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints

_MAX_MAPPINGS = 32_000  # For the process: half of what Linux allows by default.
_FAILED = ctypes.c_void_p(-1).value
_mapped: set[int] = set()


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, number, number, number, ctypes.c_int64], pointer
    libc.munmap.argtypes = [pointer, size]
    libc.madvise.argtypes = [pointer, size, number]
    return libc


class _Memory:
    """Read-only memory, as NumPy wants to be shown it. Arrays made from this object keep it alive."""

    def __init__(self, address: int, shape: tuple[int, ...]) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "typestr": "|u1",
            "shape": shape,
            "strides": (1,) * len(shape),
        }


class Mapping(_Memory):
    """A whole file in memory, until the last view of it is gone. It needs no open descriptor."""

    address = 0

    def __init__(self, descriptor: int, size: int) -> None:
        if len(_mapped) >= _MAX_MAPPINGS:
            raise OSError("too many mappings")
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        super().__init__(address, (size,))
        self._unmap = _libc().munmap
        self.address, self.size, self._scan = address, size, False
        _mapped.add(address)
        _libc().madvise(address, size, mmap.MADV_RANDOM)

    def expect(self, *, scan: bool) -> None:
        """Turn the kernel's read-ahead on or off. Left on, it reads a hundred times what scattered reads use."""
        if scan != self._scan:
            self._scan = scan
            for name in ("MADV_NORMAL", "MADV_HUGEPAGE") if scan else ("MADV_RANDOM", "MADV_NOHUGEPAGE"):
                if hasattr(mmap, name):  # With huge pages, Linux reads ahead and maps 2 MiB at a time.
                    _libc().madvise(self.address, self.size, getattr(mmap, name))

    def __del__(self, forget: Callable[[int], None] = _mapped.discard) -> None:
        if self.address:
            forget(self.address)
            self._unmap(self.address, self.size)


def will_need(addresses: Ints, sizes: Ints | int) -> None:
    """Have the kernel start reading these ranges."""
    pages = addresses & -mmap.PAGESIZE
    madvise = _libc().madvise
    for page, size in zip(pages.tolist(), (addresses - pages + sizes).tolist(), strict=True):
        madvise(page, size, mmap.MADV_WILLNEED)


def gather(addresses: Ints, size: int) -> NDArray[np.uint8]:
    """Copy `size` bytes from each address, in one NumPy call however many files they lie in.

    The array that is indexed has a row at every address, mapped or not, so it must never get a name that a debugger
    or a traceback could print. The caller keeps the mappings alive, and has checked that each range lies in one.
    """
    rows: NDArray[np.uint8] = np.asarray(_Memory(1, (int(addresses.max()), size)))[addresses - 1]
    return rows


def can_gather(highest_address: int, size: int) -> bool:
    """Say whether NumPy can describe the array that `gather` indexes."""
    return 0 < highest_address * size < 2**63
