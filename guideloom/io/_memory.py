"""All that uses ctypes: memory maps through libc, hints to the kernel, and copies from raw addresses.

Python's own `mmap` objects keep a descriptor each before 3.13, which would limit a process to a few hundred shards.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._util import Ints

Copier: TypeAlias = Callable[[Ints], NDArray[np.uint8]]

_MAX_MAPPINGS = 32_000  # For the process: half of what Linux allows by default.
_FAILED = ctypes.c_void_p(-1).value
_mapped: set[int] = set()


@cache
def libc() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    library.mmap.argtypes, library.mmap.restype = [pointer, size, number, number, number, ctypes.c_int64], pointer
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, number]
    return library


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
        address = libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        super().__init__(address, (size,))
        self._unmap = libc().munmap
        self.address, self.size, self._scan = address, size, False
        _mapped.add(address)
        libc().madvise(address, size, mmap.MADV_RANDOM)

    def expect(self, *, scan: bool) -> None:
        """Turn the kernel's read-ahead on or off. Left on, it reads a hundred times what scattered reads use."""
        if scan != self._scan:
            self._scan = scan
            for name in ("MADV_NORMAL", "MADV_HUGEPAGE") if scan else ("MADV_RANDOM", "MADV_NOHUGEPAGE"):
                if hasattr(mmap, name):  # With huge pages, Linux reads ahead and maps 2 MiB at a time.
                    libc().madvise(self.address, self.size, getattr(mmap, name))

    def __del__(self, forget: Callable[[int], None] = _mapped.discard) -> None:
        if self.address:
            forget(self.address)
            self._unmap(self.address, self.size)


def address_of(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def copier(highest_address: int, size: int, *, prefetch: bool) -> Copier:
    """Return a function that copies `size` bytes from each address into the rows of a new array.

    It checks nothing: the caller keeps the memory alive, and knows that each range lies within it. `prefetch` loads the
    first byte of every row first. Those loads overlap, where a copy waits for each in turn, but they hold the GIL.
    """
    if not 0 < highest_address * size < 2**63:  # NumPy could not describe the array below.
        return partial(_copy_each, size)
    # These arrays have a row at every address from 1 on, mapped or not, so that one index copies from any number of
    # files. They must never get a name that a debugger or a traceback could print.
    rows_at = np.asarray(_Memory(1, (highest_address, size))).__getitem__
    bytes_at = np.asarray(_Memory(1, (highest_address,))).__getitem__ if prefetch else None

    def copy(addresses: Ints) -> NDArray[np.uint8]:
        indices = addresses - 1
        if bytes_at:
            bytes_at(indices)
        return rows_at(indices)

    return copy


def _copy_each(size: int, addresses: Ints) -> NDArray[np.uint8]:
    rows = np.empty((len(addresses), size), np.uint8)
    first = address_of(rows)
    for row, address in enumerate(addresses.tolist()):
        ctypes.memmove(first + row * size, address, size)
    return rows


def advise_together(vectors: Ints) -> bool:
    """Tell Linux that these (address, size) pairs will be needed, in one call and so without the GIL, if it allows."""
    try:
        # Through libc, since builds of Python for older systems, such as conda's, lack `os.pidfd_open`.
        advise, process = libc().process_madvise, libc().pidfd_open(os.getpid(), 0)
    except AttributeError:
        return False
    if process < 0:
        return False
    try:
        count = ctypes.c_size_t(len(vectors))
        return bool(advise(process, ctypes.c_void_p(address_of(vectors)), count, mmap.MADV_WILLNEED, 0) != -1)
    finally:
        os.close(process)
