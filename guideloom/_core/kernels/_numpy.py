"""The kernels in NumPy. They define what the compiled kernels must do, and are used where those were not built."""

import os
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core._indices import Ints, ranges, running_total
from guideloom._core.kernels._arguments import BLOCK, IGNORED, FieldPosition, Pieces, RowLayout, TokenRows
from guideloom._core.kernels._crc32c import crc32c

DESCRIPTION = "NumPy"


def block_checksums(data: bytes | memoryview) -> bytes:
    """Return the CRC32C of each block of one buffer, as they are stored."""
    return crc32c([memoryview(data)]).tobytes()


def checksums(pieces: Pieces) -> NDArray[np.uint32]:
    """Return the CRC32C of each block of each piece, counting blocks from the piece's start."""
    return crc32c(pieces.views())


def check(pieces: Pieces) -> None:
    """Raise a memory's error for the first block that a piece touches and that does not match its checksum."""
    memories = pieces.memories.tolist()
    if not any(map(attrgetter("checksums"), memories)):
        return
    blocks, stored, places = [], [], []
    for memory, start, size in zip(memories, pieces.starts.tolist(), pieces.sizes.tolist(), strict=True):
        if memory.checksums is not None and size:
            first, last = start // BLOCK, -(-(start + size) // BLOCK)
            blocks.append(memory.data[first * BLOCK : last * BLOCK])
            stored.append(memory.checksums[4 * first : 4 * last])
            places += [(memory, block) for block in range(first, last)]
    wrong = crc32c(blocks) != np.frombuffer(b"".join(stored), "<u4")
    if wrong.any():
        memory, block = places[wrong.argmax()]
        raise memory.mismatch(block * BLOCK)


def gather(pieces: Pieces) -> NDArray[np.uint8]:
    """Check the pieces, and copy them end to end into a new array."""
    check(pieces)
    return np.frombuffer(bytearray().join(pieces.views()), np.uint8)


def gather_widened(pieces: Pieces, dtype: np.dtype[Any], count: int) -> Ints:
    """Check pieces that hold `count` integers in all, and concatenate the integers as int64."""
    return np.frombuffer(gather(pieces), dtype, count).astype(np.int64)


def flagged(ids: NDArray[Any], flags: NDArray[np.bool_]) -> Ints:
    """Return the positions of the ids whose flag is set. Ids count modulo the number of flags, a power of two."""
    return flags.take(ids.astype(np.uint32) & (len(flags) - 1)).nonzero()[0]


def read_ranges(ranges: Ints, out: memoryview) -> int:
    """Read each row of (descriptor, start, size) into `out`, end to end. Return the rows read before a failure."""
    done = 0
    for number, (descriptor, start, size) in enumerate(ranges.tolist()):
        try:
            if os.preadv(descriptor, [out[done : done + size]], start) != size:
                return number
        except OSError:
            return number
        done += size
    return len(ranges)


def advise_ranges(ranges: Ints) -> None:
    """Tell the kernel that each row of (descriptor, start, size) will be read. If that fails, so will the read."""
    for descriptor, start, size in ranges.tolist():
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)


def next_token_batch(rows: TokenRows, length: int, shift: int) -> dict[str, Ints]:
    """Check the rows, and make `input_ids`, `labels` and, given segments, `position_ids`.

    With a `shift` of 1, a sample has one token more than inputs, and each label is the next token.
    """
    pieces, counts, layouts, segments = rows
    check(pieces)
    kinds = layouts.tolist()
    if kinds and kinds.count(kinds[0]) == len(kinds):
        inputs, labels = _inputs_and_labels(pieces, counts, kinds[0], length, shift)
    else:
        inputs, labels = (np.empty((len(kinds), length), np.int64) for _ in range(2))
        for layout in set(kinds):
            alike = np.array([kind == layout for kind in kinds])
            their_pieces = pieces.at(ranges(running_total(counts)[:-1][alike], counts[alike]))
            inputs[alike], labels[alike] = _inputs_and_labels(their_pieces, counts[alike], layout, length, shift)
    if segments is None:
        return {"input_ids": inputs, "labels": labels}
    samples, columns = np.divmod(segments.cumsum() - segments, length + shift)
    targets = (columns >= shift).nonzero()[0]  # Nothing in its sample predicts a document's first token.
    labels[samples[targets], columns[targets] - shift] = IGNORED
    narrow = np.min_scalar_type(length + shift)
    starts = columns.astype(narrow).repeat(segments).reshape(-1, length + shift)[:, :length]
    positions = np.arange(length, dtype=narrow) - starts
    return {"input_ids": inputs, "labels": labels, "position_ids": positions.astype(np.int64)}


def _inputs_and_labels(pieces: Pieces, counts: Ints, layout: RowLayout, length: int, shift: int) -> tuple[Ints, Ints]:
    """Make the padded inputs and labels of samples that share one layout."""
    views = pieces.views()
    stride = layout.tokens.stride
    width = length + shift
    short: list[tuple[int, int]] = []  # The samples that need padding, and how many tokens they have.
    if pieces.sizes.sum() < len(counts) * width * stride:
        edges = running_total(counts)
        zeros = memoryview(bytes(width * stride))
        short = list(enumerate((np.diff(running_total(pieces.sizes)[edges]) // stride).tolist()))
        for sample, used in reversed(short):
            views.insert(edges[sample + 1], zeros[used * stride :])
    data = b"".join(views)

    def column(field: FieldPosition) -> NDArray[Any]:
        dtype = f"<{field.kind}{field.size}"
        return np.ndarray((len(counts), width), dtype, data, field.offset, (width * stride, stride))

    tokens = column(layout.tokens)
    inputs, labels = tokens[:, :length].astype(np.int64), tokens[:, shift:].astype(np.int64)
    if layout.loss_mask:
        np.copyto(labels, IGNORED, where=np.logical_not(column(layout.loss_mask)[:, shift:]))
    for sample, used in short:
        inputs[sample, used:] = layout.pad_id
        labels[sample, max(0, used - shift) :] = IGNORED
    return inputs, labels
