"""CRC32C in NumPy, for many blocks at once.

A CRC is linear. A block's CRC is the XOR of one term for each byte and one term for the block's length, and a byte's
term depends only on its value and its distance from the end. So a table of the terms replaces the loop over bytes.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from guideloom._core.kernels._arguments import BLOCK

_POLYNOMIAL = 0x82F63B78
_ONES = np.uint32(0xFFFFFFFF)
_AT_ONCE = 32  # Blocks. Their terms then stay in the processor's cache.


@cache
def _tables() -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Return the terms of each place and value in a whole block, and the term of each length."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = (last >> 1) ^ (last & 1) * np.uint32(_POLYNOMIAL)
    terms, lengths = [last], [_ONES]
    for _ in range(BLOCK):  # Each step appends one zero byte.
        terms.append((terms[-1] >> 8) ^ last[terms[-1] & 255])
        lengths.append((lengths[-1] >> 8) ^ last[lengths[-1] & 255])
    return np.concatenate(terms[BLOCK - 1 :: -1]), np.array(lengths) ^ _ONES


def _of_rows(rows: NDArray[np.uint8]) -> NDArray[np.uint32]:
    """Return the checksum of each row. A row is at most one block long."""
    terms, lengths = _tables()
    places = 256 * np.arange(BLOCK - rows.shape[1], BLOCK)
    checksums: NDArray[np.uint32] = np.bitwise_xor.reduce(terms.take(places + rows), axis=1) ^ lengths[rows.shape[1]]
    return checksums


def crc32c(buffers: Sequence[memoryview]) -> NDArray[np.uint32]:
    """Return the checksum of each block of each buffer. A buffer's last block may be short."""
    found = []
    for group in _joined(buffers):
        values = np.frombuffer(group, np.uint8)
        whole = len(group) // BLOCK
        blocks, rest = values[: whole * BLOCK].reshape(whole, BLOCK), values[whole * BLOCK :]
        found += [_of_rows(blocks[first : first + _AT_ONCE]) for first in range(0, whole, _AT_ONCE)]
        if len(rest):
            found.append(_of_rows(rest[np.newaxis]))
    return np.concatenate([np.empty(0, np.uint32), *found], dtype="<u4")


def _joined(buffers: Sequence[memoryview]) -> Iterator[bytes | memoryview]:
    """Join small buffers, as long as they end with a whole block."""
    waiting: list[memoryview] = []
    for buffer in buffers:
        if len(buffer) % BLOCK or len(buffer) >= _AT_ONCE * BLOCK:
            yield b"".join(waiting)
            yield buffer
            waiting = []
        else:
            waiting.append(buffer)
    yield b"".join(waiting)
