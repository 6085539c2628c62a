"""Merging ranges that lie near each other into fewer, larger reads: within one request, or across many plans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io._buffers import Buffers
from guideloom._io._files import EMPTY, Files, Plan, Ranges, Wait
from guideloom._io._plan import StartedPlan

T = TypeVar("T")

_GAP = 64 * 1024  # Up to this many unwanted bytes cost less than one more request.
_LONGEST = 8 * 2**20  # A longer run comes faster in several parts, side by side.


def coalesced(request: Ranges) -> Ranges:
    """Return a request for the same bytes in the same order, in which adjacent ranges have become one range."""
    files, ids, starts, sizes = request
    ends = starts + sizes
    begins = np.ones(len(ids), bool)
    begins[1:] = (ids[1:] != ids[:-1]) | (starts[1:] != ends[:-1])
    heads = begins.nonzero()[0]
    return Ranges(files, ids[heads], starts[heads], np.add.reduceat(ends - starts, heads))


def runs_of(request: Ranges) -> tuple[Ranges, Ints]:
    """Merge each range that begins within the previous range, or at its end, into a run.

    Return the request for the runs and, for each original range, the number of the run that holds it.
    """
    files, ids, starts, sizes = request
    ends = starts + sizes
    begins = np.ones(len(ids), bool)
    begins[1:] = (ids[1:] != ids[:-1]) | (starts[1:] < starts[:-1]) | (starts[1:] > ends[:-1])
    heads = begins.nonzero()[0]
    runs = Ranges(files, ids[heads], starts[heads], np.maximum.reduceat(ends, heads) - starts[heads])
    return runs, begins.cumsum() - 1


class CoalescedRead:
    """One read that covers several requests to the same files, in any order and across small gaps.

    Read `request`, which has no empty range, and pass the result to `receive`. Then `reply` answers each original
    request.
    """

    def __init__(self, requests: Sequence[Ranges]) -> None:
        self._edges = running_total([len(request.ids) for request in requests])
        ids = np.concatenate([request.ids for request in requests])
        starts = np.concatenate([request.starts for request in requests])
        self._sizes = np.concatenate([request.each_size() for request in requests])
        order = np.lexsort((starts, ids))
        order = order[self._sizes[order] > 0]
        # All files are laid end to end, with a gap between them that is never bridged.
        bases = running_total(requests[0].files.sizes + _GAP + 1)
        first = (bases[ids] + starts)[order]
        last = first + self._sizes[order]
        begins = np.ones(len(order), bool)
        begins[1:] = first[1:] > np.maximum.accumulate(last)[:-1] + _GAP
        part = (first - np.maximum.accumulate(first * begins)) // _LONGEST
        begins[1:] |= part[1:] != part[:-1]
        heads = begins.nonzero()[0]
        sizes = np.maximum.reduceat(last, heads) - first[heads]
        self.request = Ranges(requests[0].files, ids[order[heads]], starts[order[heads]], sizes)
        # For each range that was asked for: the covering range that holds it, and where.
        self._covers, self._offsets = np.zeros((2, len(ids)), np.int64)
        self._covers[order] = covers = begins.cumsum() - 1
        self._offsets[order] = first - first[heads][covers]

    def receive(self, cover: Buffers) -> None:
        """Take the reply to `request`."""
        self._cover = cover.stable() if len(cover) else Buffers.of([EMPTY])

    def reply(self, number: int) -> Buffers:
        """Cut the reply to one of the original requests out of the cover."""
        asked = slice(*self._edges[number : number + 2])
        return self._cover.parts(self._covers[asked], self._offsets[asked], self._sizes[asked])


class _Round:
    """Collects one round of requests from many plans, to read them with one `CoalescedRead` for each `Files`."""

    def __init__(self) -> None:
        self._requests: dict[Files, list[Ranges]] = defaultdict(list)
        self._reads: dict[Files, CoalescedRead] = {}

    def add(self, request: Ranges) -> Wait:
        self._requests[request.files].append(request)
        number = len(self._requests[request.files]) - 1
        return lambda: self._reads[request.files].reply(number)

    def read(self) -> Plan[None]:
        self._reads = {files: CoalescedRead(requests) for files, requests in self._requests.items()}
        covers = yield [read.request for read in self._reads.values()]
        for read, cover in zip(self._reads.values(), covers, strict=True):
            read.receive(cover)


def jointly(plans: Iterable[Plan[T]]) -> Plan[list[Callable[[], T]]]:
    """Read for many plans at once, and return for each plan the function that finishes it and gives its result.

    A plan's last step is left to that function, so that what waits in memory is bytes as they are stored. Which round
    is the last shows only afterwards, so one plan, the scout, goes ahead to find out. A plan that needs more rounds
    than the scout reads them by itself.
    """
    round_ = _Round()
    started = waiting = [StartedPlan(plan, round_.add) for plan in plans]
    while waiting := [plan for plan in waiting if plan.requests]:
        yield from round_.read()
        round_ = _Round()
        scout = max(waiting, key=lambda plan: plan.requests)
        scout.advance(round_.add)
        if not scout.requests:
            break
        for plan in waiting:
            if plan is not scout:
                plan.advance(round_.add)
    return [plan.result for plan in started]
