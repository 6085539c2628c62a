"""The plan combinators and range merging, directly: any plans must get the bytes that they asked for, in few reads."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guideloom import _io as io

SIZES = [0, 300, 400_000]
CONTENTS = [np.random.default_rng(size).bytes(size) for size in SIZES]


class Counting:
    """A backend that notes each call's ranges."""

    def __init__(self):
        self.calls = []

    def size(self, path):
        return SIZES[int(path)]

    def read(self, paths, starts, sizes):
        self.calls.append(list(zip(map(int, paths), starts, sizes, strict=True)))
        return [CONTENTS[file][start : start + size] for file, start, size in self.calls[-1]]


@st.composite
def requests(draw):
    """Draw ranges that are empty, overlap, adjoin or lie far apart, with one size for all or a size each."""
    same_size = draw(st.none() | st.integers(1, 100))
    ranges = []
    for file in draw(st.lists(st.integers(1 if same_size else 0, 2), max_size=8)):
        size = same_size or draw(st.integers(0, min(100, SIZES[file])))
        last_end = sum(ranges[-1][1:]) if ranges else 0
        start = draw(st.just(last_end) | st.integers(0, 200) | st.integers(0, 8).map(lambda step: 50_000 * step))
        ranges.append((file, min(start, SIZES[file] - size), size))
    return ranges, same_size


SCRIPTS = st.lists(st.lists(st.lists(requests(), min_size=1, max_size=2), max_size=3), max_size=5)


def as_request(files, ranges, same_size):
    ids, starts, sizes = np.array(ranges, np.int64).reshape(-1, 3).T
    return io.Ranges(files, ids, starts, same_size or sizes)


def plan(files, rounds):
    """Ask for each round's requests, and return the bytes of every range."""
    found = []
    for each in rounds:
        replies = yield [as_request(files, *request) for request in each]
        found += [bytes(view) for reply in replies for view in reply.views()]
    return found


def expected(rounds):
    ranges = (entry for each in rounds for ranges, _ in each for entry in ranges)
    return [CONTENTS[file][start : start + size] for file, start, size in ranges]


def opened(backend):
    return io.open_files(backend, str, np.array(SIZES))


def counting_rounds(inner, rounds):
    replies = None
    while True:
        try:
            rounds.append(inner.send(replies))
        except StopIteration as finished:
            return finished.value
        replies = yield rounds[-1]


@given(SCRIPTS)
def test_plans_side_by_side_take_as_many_rounds_as_the_longest(scripts):
    files, rounds = opened(Counting()), []
    results = io.run(counting_rounds(io.together([plan(files, script) for script in scripts]), rounds))
    assert results == list(map(expected, scripts))
    assert len(rounds) == max(map(len, scripts), default=0)


@given(SCRIPTS, st.integers(0, 3))
def test_every_driver_gives_the_same_results(scripts, depth):
    files, wanted = opened(Counting()), list(map(expected, scripts))
    assert list(io.ReadAhead((plan(files, script) for script in scripts), depth)) == wanted
    assert [asyncio.run(io.run_async(plan(files, script))) for script in scripts] == wanted
    assert [finish() for finish in io.run(io.jointly(plan(files, script) for script in scripts))] == wanted
    assert io.run(io.both(io.ready("first"), plan(files, sum(scripts, [])))) == ("first", sum(wanted, []))


@given(st.integers(1, 6), st.integers(0, 3), st.data())
def test_reading_ahead_starts_no_more_than_asked_and_fails_in_turn(count, depth, data):
    bad, started = data.draw(st.integers(0, count - 1)), []

    def numbered(number):
        started.append(number)
        return (yield from io.ready(number + 0 // (number - bad)))

    results = io.ReadAhead(map(numbered, range(count)), depth)
    for number in range(bad):
        assert (next(results), len(started)) == (number, min(count, number + 1 + depth))
    with pytest.raises(ZeroDivisionError):
        next(results)


@given(st.lists(requests(), min_size=1, max_size=6))
def test_a_joint_round_reads_nothing_twice_and_bridges_just_the_small_gaps(wanted):
    backend = Counting()
    files = opened(backend)
    io.run(io.jointly(plan(files, [[request]]) for request in wanted))
    read = sum(backend.calls, [])
    assert len(backend.calls) <= 1
    for (file, start, size), (next_file, next_start, _) in pairwise(read):
        assert file < next_file or start + size + 64 * 1024 < next_start
    for file, start, size in read:
        inside = sorted(
            (a, a + n) for ranges, _ in wanted for f, a, n in ranges if n and f == file and start <= a < start + size
        )
        reached = np.maximum.accumulate([end for _, end in inside])
        assert (inside[0][0], reached[-1]) == (start, start + size)
        assert all(first <= end + 64 * 1024 for (first, _), end in zip(inside[1:], reached, strict=False))


@given(requests())
def test_coalescing_keeps_the_bytes_and_their_order_and_leaves_no_seam(request):
    merged = io.coalesced(as_request(opened(Counting()), *request))
    assert io.run(merged.read()).joined().tobytes() == b"".join(expected([[request]]))
    for (file, start, size), following in pairwise(zip(*merged[1:], strict=True)):
        assert (file, start + size) != following[:2]


@given(st.lists(st.lists(st.lists(st.binary(max_size=4), min_size=1, max_size=3), max_size=3), min_size=1), st.data())
def test_buffers_from_anywhere_are_grouped_and_interleaved(replies, data):
    parts = [
        io.Buffers.of(list(map(memoryview, sum(groups, [])))).grouped(np.cumsum([0, *map(len, groups)]))
        for groups in replies
    ]
    whole = [b"".join(group) for groups in replies for group in groups]
    order = data.draw(st.permutations(range(len(whole))))
    buffers, start = io.Buffers.interleave(parts, np.array(order, int)), data.draw(st.integers(0, len(whole)))
    assert list(map(bytes, buffers.views(start))) == [whole[number] for number in order[start:]]
    assert buffers.joined(np.uint8, 0, start).tobytes() == b"".join(whole[number] for number in order[:start])
