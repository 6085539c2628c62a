"""The kernels of `_numpy.py`, done by the C code in `c/`. The arrays are allocated here, and the C code fills them."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core._indices import Ints
from guideloom._core.kernels import _native
from guideloom._core.kernels._arguments import BLOCK, Memory, Pieces, TokenRows

DESCRIPTION = f"C ({_native.VECTORS}, CRC32C by {_native.CHECKSUMS})"

advise_ranges, read_ranges = _native.advise_ranges, _native.read_ranges


def _listed(pieces: Pieces) -> tuple[list[Any], Ints, Ints]:
    return pieces.memories.tolist(), np.ascontiguousarray(pieces.starts), np.ascontiguousarray(pieces.sizes)


def block_checksums(data: bytes | memoryview) -> bytes:
    out = bytearray(4 * -(-len(data) // BLOCK))
    _native.checksums(([Memory(memoryview(data))], array("q", [0]), array("q", [len(data)])), out)
    return bytes(out)


def checksums(pieces: Pieces) -> NDArray[np.uint32]:
    out = np.empty(((pieces.sizes + (BLOCK - 1)) // BLOCK).sum(), np.uint32)
    _native.checksums(_listed(pieces), out)
    return out


def check(pieces: Pieces) -> None:
    _native.gather(_listed(pieces))


def gather(pieces: Pieces) -> NDArray[np.uint8]:
    out = np.empty(pieces.sizes.sum(), np.uint8)
    _native.gather(_listed(pieces), out)
    return out


def gather_widened(pieces: Pieces, dtype: np.dtype[Any], count: int) -> Ints:
    out = np.empty(count, np.int64)
    size = dtype.itemsize
    _native.gather_widened(_listed(pieces), (size, 0, size, dtype.kind), out)
    return out


def flagged(ids: NDArray[Any], flags: NDArray[np.bool_]) -> Ints:
    out = np.empty(len(ids), np.int64)
    is_wide = ids.dtype != np.uint16
    ids = np.require(ids, np.uint32 if is_wide else np.uint16, ["C_CONTIGUOUS", "ALIGNED"])
    return out[: _native.flagged(ids, is_wide, flags, out)]


def next_token_batch(rows: TokenRows, length: int, shift: int) -> dict[str, Ints]:
    pieces, counts, layouts, segments = rows
    names = ("input_ids", "labels") if segments is None else ("input_ids", "labels", "position_ids")
    batch = {name: np.empty((len(counts), length), np.int64) for name in names}
    arrays = batch.values() if segments is None else (*batch.values(), segments)
    _native.next_tokens(_listed(pieces), counts, tuple(layouts.tolist()), length, shift, *arrays)
    return batch
