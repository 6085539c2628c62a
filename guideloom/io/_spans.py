"""Merging ranges that lie near each other into fewer, larger reads: within one request, or across many plans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from guideloom._support import running_total
from guideloom.io._files import EMPTY, Files, as_reply
from guideloom.io._memory import can_gather, gather
from guideloom.io._plan import Blocks, Plan, Ranges, Request, Running

T = TypeVar("T")

_GAP = 64 * 1024  # Up to this many unwanted bytes cost less than one more request.
_LONGEST = 8 * 2**20  # A longer run comes faster in several parts, side by side.


class Spans:
    """Covers some requests to the same files. `request` reads the cover, and has no empty range."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._edges = running_total([len(request.ids) for request in requests])
        ids, starts = (np.concatenate([request[column] for request in requests]) for column in (1, 2))
        self._sizes = np.concatenate([request.sizes + 0 * request.starts for request in requests])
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
        self._spans, self._offsets = np.zeros((2, len(ids)), np.int64)
        self._spans[order] = spans = begins.cumsum() - 1
        self._offsets[order] = first - first[heads][spans]

    def receive(self, cover: Sequence[memoryview]) -> None:
        """Take the reply to `request`."""
        self._cover = cover
        arrays = [np.frombuffer(view, np.uint8) for view in cover]
        assert [len(array) for array in arrays] == self.request.sizes.tolist()  # `gather` checks no bounds.
        self._addresses = np.array([array.__array_interface__["data"][0] for array in arrays], np.int64)

    def reply(self, number: int) -> Any:
        """Cut out the reply to one of the requests."""
        request, own = self._requests[number], slice(*self._edges[number : number + 2])
        spans, offsets, sizes = self._spans[own], self._offsets[own], self._sizes[own]
        if isinstance(request, Blocks) and sizes.any():
            addresses = self._addresses[spans] + offsets
            if addresses.min() > 0 and can_gather(int(addresses.max()), request.sizes):
                return gather(addresses, request.sizes)
        return as_reply(request, list(map(self._view, spans.tolist(), offsets.tolist(), sizes.tolist())))

    def _view(self, span: int, offset: int, size: int) -> memoryview:
        """Copy, since a small sample that the user keeps must not keep a large span alive."""
        whole = self._cover[span] if size else EMPTY
        return whole if size == len(whole) else memoryview(whole[offset : offset + size].tobytes())


class _Round:
    """Collects the requests of many plans, to read them as one."""

    def __init__(self) -> None:
        self.requests: dict[Files, list[Request]] = defaultdict(list)
        self.spans: dict[Files, Spans] = {}

    def add(self, request: Request) -> Callable[[], Any]:
        self.requests[request.files].append(request)
        number = len(self.requests[request.files]) - 1
        return lambda: self.spans[request.files].reply(number)

    def read(self) -> Plan[None]:
        self.spans = {files: Spans(requests) for files, requests in self.requests.items()}
        covers = yield [spans.request for spans in self.spans.values()]
        for spans, cover in zip(self.spans.values(), covers, strict=True):
            spans.receive(cover)


def jointly(plans: Iterable[Plan[T]]) -> Plan[list[Callable[[], T]]]:
    """Read for many plans at once, and return for each the function that finishes it.

    Finishing is what decodes, so it is put off: what waits in memory is bytes as they are stored. Which round is the
    last shows only afterwards, so one plan goes ahead to find out. Any that needs more rounds then reads by itself.
    """
    round_ = _Round()
    runs = waiting = [Running(plan, round_.add) for plan in plans]
    while waiting := [run for run in waiting if run.requests]:
        yield from round_.read()
        round_, scout = _Round(), max(waiting, key=lambda run: run.requests)
        scout.advance(round_.add)
        if not scout.requests:
            break
        for run in waiting:
            if run is not scout:
                run.advance(round_.add)
    return [run.result for run in runs]
