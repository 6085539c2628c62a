"""Memory maps through libc, and copies from raw addresses. Only `_mmap` and `_spans` make such addresses.

Python's own `mmap` objects keep a descriptor each before 3.13, which would limit a process to a few hundred shards.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from guideloom._support import Ints, running_total

_MAX_MAPPINGS = 32_000  # For the process: half of what Linux allows by default.
_COPIED_AT_ONCE = 2**19  # Bytes: enough to hide the cost of a call, few enough to stay in the processor's cache.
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


def _indexer(*shape: int) -> Callable[[Ints], NDArray[np.uint8]]:
    """Return the function that copies from the addresses one past those that it is given.

    The array behind it has an item at every address, mapped or not, so it must never get a name that a debugger or a
    traceback could print. The caller keeps the memory alive, and has checked that each range lies within it.
    """
    return np.asarray(_Memory(1, shape)).__getitem__


def gather(addresses: Ints, size: int) -> NDArray[np.uint8]:
    """Copy `size` bytes from each address, in one NumPy call however many files they lie in."""
    return _indexer(int(addresses.max()), size)(addresses - 1)


class PendingRows:
    """Rows that are copied only as they are sliced, a few steps' at a time. Slices that overlap may share memory."""

    def __init__(self, addresses: Ints, size: int, dtype: np.dtype[Any], owner: object, *, cold: bool) -> None:
        self._places, self._dtype, self._owner = addresses - 1, dtype, owner
        self.size, highest = size, int(addresses.max())
        self._copy, self._touch = _indexer(highest, size), None if cold else _indexer(highest)
        self._patches: dict[int, NDArray[np.uint8]] = {}
        self._copied: tuple[int, NDArray[Any]] = len(addresses) + 1, np.empty(0)

    @classmethod
    def join(cls, parts: Sequence[Any], order: Ints) -> Self | None:
        """Interleave without copying, if all parts are pending and alike. Row i is number `order[i]` of them all."""
        first = parts[0]
        if not all(isinstance(part, cls) and (part.size, part._dtype) == (first.size, first._dtype) for part in parts):
            return None
        addresses = np.concatenate([part._places for part in parts])[order] + 1
        if not can_gather(int(addresses.max()), first.size):
            return None
        cold = any(part._touch is None for part in parts)
        joined = cls(addresses, first.size, first._dtype, [part._owner for part in parts], cold=cold)
        for start, part in zip(running_total(list(map(len, parts))).tolist(), parts, strict=False):
            for number, row in part._patches.items():
                joined._patches.update(dict.fromkeys((order == start + number).nonzero()[0].tolist(), row))
        return joined

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, part: slice) -> NDArray[Any]:
        start, stop, _ = part.indices(len(self._places))
        first, rows = self._copied
        if start < first or stop > first + len(rows):
            first, rows = self._copied = start, self._rows(start, max(stop, start + _COPIED_AT_ONCE // self.size))
        return rows[start - first : stop - first]

    def _rows(self, start: int, stop: int) -> NDArray[Any]:
        places = self._places[start:stop]
        if self._touch:  # These loads overlap, where a copy waits for each page in turn. But they hold the GIL.
            self._touch(places)
        rows = self._copy(places)
        for number in self._patches.keys() & range(start, stop) if self._patches else ():
            rows[number - start] = self._patches[number]
        return rows.view(self._dtype)

    def __setitem__(self, numbers: list[int], rows: NDArray[np.uint8]) -> None:
        self._patches.update(zip(numbers, rows, strict=True))

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter(self[:])


def can_gather(highest_address: int, size: int) -> bool:
    """Say whether NumPy can describe the array that `gather` indexes."""
    return 0 < highest_address * size < 2**63
