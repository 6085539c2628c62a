"""CRC32C in NumPy, for many blocks at once.

A CRC is linear: that of a block is the XOR of one term for each byte, which depends only on the byte's value and its
distance from the end, and of one term for the block's length. So a table of those terms replaces the loop over bytes.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 1024  # The bytes that one checksum covers.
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
    terms, lengths = _tables()
    places = 256 * np.arange(BLOCK - rows.shape[1], BLOCK)
    checksums: NDArray[np.uint32] = np.bitwise_xor.reduce(terms.take(places + rows), axis=1) ^ lengths[rows.shape[1]]
    return checksums


def block_checksums(data: Any) -> NDArray[np.uint32]:
    """Return the CRC32C of each block of a buffer. The last block may be short."""
    values = np.frombuffer(data, np.uint8)
    whole = len(values) // BLOCK
    blocks, rest = values[: whole * BLOCK].reshape(whole, BLOCK), values[whole * BLOCK :]
    groups = [blocks[first : first + _AT_ONCE] for first in range(0, whole, _AT_ONCE)]
    if len(rest):
        groups.append(rest[np.newaxis])
    return np.concatenate([np.empty(0, np.uint32), *map(_of_rows, groups)], dtype="<u4")
