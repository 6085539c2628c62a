"""Calls the C module at argv[1] with seeded arguments: sound ones, whose results must be NumPy's, and spoilt ones.

Every buffer is an allocation of its exact size, so that AddressSanitizer sees a step of one byte beyond it.
"""

import importlib.util
import os
import random
import sys
import tempfile
from collections import Counter

import numpy as np

from guideloom._core.kernels import _numpy as oracle
from guideloom._core.kernels._arguments import FieldPosition, Memory, Pieces, RowLayout, TokenRows, objects

spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
rng, dice = np.random.default_rng(0), random.Random(0)
ODD = [-(2**63), -(2**32), -1, 0, 1, 2, 3, 7, 8, 1023, 1024, 1025, 2**31, 2**32, 2**61, 2**62, 2**63 - 1]


class MismatchError(Exception):
    pass


def ints(values):
    return np.array(values, np.int64)


def memory(least):
    size = least + dice.choice([0, 0, 1, 500, 1024, 7000, 40_000])
    data = (rng.integers(256, size=size) * rng.integers(2, size=size)).astype("u1")
    stored = oracle.checksums(Pieces.of([data.data])).view("u1").copy().data if dice.random() < 0.7 else None
    if size and dice.random() < 0.05:
        data[dice.randrange(size)] ^= 1
    return Memory(data.data, stored, MismatchError)


def pieces_of(sizes):
    memories = list(map(memory, sizes))
    rooms = [len(each.data) - size for each, size in zip(memories, sizes, strict=True)]
    return Pieces(
        objects(memories), ints([dice.choice([0, room, dice.randint(0, room)]) for room in rooms]), ints(sizes)
    )


def some_pieces():
    return pieces_of([dice.choice([0, 1, 9, 1024, 2048, 3072, 5120, 7001, 34_000]) for _ in range(dice.randint(0, 7))])


def listed(pieces):
    return pieces.memories.tolist(), pieces.starts, pieces.sizes


def field(stride, kinds):
    size = dice.choice([size for size in (1, 2, 4, 8) if size <= stride])
    kind = dice.choice(kinds)
    return FieldPosition(stride, dice.randint(0, stride - size), size, "u" if kind == "f" and size == 1 else kind)


def cut(total):
    return np.diff([0, *sorted(dice.randint(0, total) for _ in range(dice.randint(0, 3))), total])


def checksums():
    pieces = some_pieces()
    out = np.empty((-(-pieces.sizes // 1024)).sum(), "u4")
    return native.checksums, [listed(pieces), out], [out], lambda: [oracle.checksums(pieces)]


def gather():
    pieces = some_pieces()
    out = np.empty(pieces.sizes.sum(), "u1")
    return native.gather, [listed(pieces), out], [out], lambda: [oracle.gather(pieces)]


def check():
    pieces = some_pieces()
    return native.gather, [listed(pieces)], [], lambda: oracle.check(pieces) or []


def gather_widened():
    dtype = np.dtype(dice.choice("iu") + dice.choice("1248"))
    counts = [dice.choice([0, 1, 7, 512, 3001]) for _ in range(dice.randint(0, 4))]
    pieces, out = pieces_of([count * dtype.itemsize for count in counts]), np.empty(sum(counts), np.int64)
    arguments = [listed(pieces), FieldPosition(dtype.itemsize, 0, dtype.itemsize, dtype.kind), out]
    return native.gather_widened, arguments, [out], lambda: [oracle.gather_widened(pieces, dtype, len(out))]


def next_tokens():
    count, length, shift = dice.randint(0, 4), dice.choice([1, 2, 7, 70, 600]), dice.randint(0, 1)
    layouts, sizes, counts, segments = [], [], [], []
    for _ in range(count):
        stride = dice.choice([1, 2, 3, 4, 5, 8, 12])
        new = RowLayout(field(stride, "iu"), dice.choice([None, field(stride, "iuf")]), dice.choice([0, 2**32 - 1]))
        layouts.append(dice.choice([new, *layouts]))
        own = cut(dice.choice([length + shift, dice.randint(0, length + shift)])) * layouts[-1].tokens.stride
        sizes += own.tolist()
        counts.append(len(own))
        segments += filter(None, cut(length + shift))
    rows = TokenRows(pieces_of(sizes), ints(counts), objects(layouts), dice.choice([None, ints(segments)]))
    outs = [np.empty((count, length), np.int64) for _ in range(2 if rows.segments is None else 3)]
    arguments = [listed(rows.pieces), rows.counts, tuple(layouts), length, shift, *outs]
    arguments += [] if rows.segments is None else [rows.segments]
    return native.next_tokens, arguments, outs, lambda: oracle.next_token_batch(rows, length, shift).values()


def flagged():
    ids = rng.integers(dice.choice([5, 300, 2**16]), size=dice.choice([0, 1, 7, 3001])).astype(
        dice.choice(["u2", "u4"])
    )
    flags = rng.random(dice.choice([1, 256, 2**16])) < dice.random()
    out = np.zeros(len(ids), np.int64)

    def scan(*arguments):
        return [out[: native.flagged(*arguments)]]

    return scan, [ids, ids.itemsize == 4, flags, out], [out], lambda: [oracle.flagged(ids, flags)]


def read_ranges():
    ranges = [(DESCRIPTOR, dice.randint(0, 9000), dice.randint(0, 1000)) for _ in range(dice.randint(0, 5))]
    out = np.empty(sum(size for *_, size in ranges), "u1")
    expected = np.frombuffer(b"".join(os.pread(file, size, start) for file, start, size in ranges), "u1")

    def read(ranges, out):  # Only this program's own file is read, whatever else is spoilt.
        if isinstance(ranges, np.ndarray) and ranges.dtype == np.int64:
            ranges.flat[::3] = DESCRIPTOR
        elif not isinstance(ranges, int | float | str | None):
            return
        native.advise_ranges(ranges)
        native.read_ranges(ranges, out)

    return read, [ints(ranges), out], [out], lambda: [expected]


def spoilt(value):
    """Change one thing, anywhere within a value."""
    if dice.random() < 0.08:
        return dice.choice([None, 1.5, "text", b"", (), [], (1, 2, 3), object(), ints([]), dice.choice(ODD)])
    if isinstance(value, list | tuple) and value:
        items, place = list(value), dice.randrange(len(value))
        items[place : place + 1] = dice.choices([[spoilt(items[place])], [], [items[place]] * 2], [12, 1, 1])[0]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | memoryview):
        array = np.asarray(value).ravel().copy()
        if array.dtype == np.int64 and len(array) and dice.random() < 0.7:
            place = dice.randrange(len(array))
            array[place] = dice.choice([*ODD, *[int(array[place]) % 2**62 + step for step in (-1, 1, 8)] * 6])
            return array
        unaligned = np.empty(array.nbytes + 1, "u1")[1:]
        return dice.choice([array[:-1].copy(), np.append(array, array[:1]), array[::2], array.tobytes(), unaligned])
    return dice.choice([*ODD, value + 1, value - 1]) if isinstance(value, int) else None


def outcome(work):
    try:
        return [array.tolist() for array in work()]
    except MismatchError as error:
        return error.args


with tempfile.TemporaryFile() as file:
    file.write(rng.bytes(10_000))
    file.flush()
    DESCRIPTOR, seen = file.fileno(), Counter()
    for _ in range(int(sys.argv[2])):
        case = dice.choice([checksums, gather, check, gather_widened, flagged, read_ranges, *[next_tokens] * 3])
        function, arguments, outs, expected = case()
        result = outcome(lambda: function(*arguments) or outs)  # noqa: B023
        assert result == outcome(expected), case.__name__
        seen["equal" if isinstance(result, list) else "mismatch"] += 1
        for _ in range(20):
            place = dice.randrange(len(arguments))
            try:
                function(*arguments[:place], spoilt(arguments[place]), *arguments[place + 1 :])
            except (ValueError, TypeError, BufferError, OverflowError, MismatchError):
                seen["refused"] += 1
print(native.VECTORS, native.CHECKSUMS, seen["equal"], seen["mismatch"], seen["refused"], sep=";")
