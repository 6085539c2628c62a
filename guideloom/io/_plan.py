"""Reads as plans, and the drivers that run them.

A plan is a generator that does no IO. It yields a round of requests, is sent their replies, and returns its result.
So each read is written once, and can be run blocking, awaiting, or a few rounds ahead of its turn.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from guideloom._support import Ints

if TYPE_CHECKING:
    from guideloom.io._files import Files

T = TypeVar("T")


class Ranges(NamedTuple):
    """Byte ranges of numbered files. The reply is a list of read-only memoryviews.

    Given a `dtype`, a backend may instead reply with an object whose slices are lists of arrays of it.
    """

    files: Files
    ids: Ints
    starts: Ints
    sizes: Ints
    dtype: np.dtype[Any] | None = None


class Blocks(NamedTuple):
    """Byte ranges of one size. The reply is a new, writable uint8 array with one row for each.

    Given a `dtype`, the rows will be used a slice at a time, so a backend may reply with `PendingRows` of it.
    """

    files: Files
    ids: Ints
    starts: Ints
    sizes: int
    dtype: np.dtype[Any] | None = None


Request: TypeAlias = Ranges | Blocks
Plan: TypeAlias = Generator[Sequence[Request], list[Any], T]


def adjoined(request: Request) -> Ranges:
    """Ask for the same bytes in the same order, with ranges that follow on from each other as one."""
    files, ids, starts, sizes, _ = request
    ends, begins = starts + sizes, np.ones(len(ids), bool)
    begins[1:] = (ids[1:] != ids[:-1]) | (starts[1:] != ends[:-1])
    heads = begins.nonzero()[0]
    return Ranges(files, ids[heads], starts[heads], np.add.reduceat(ends - starts, heads))


def ready(result: T) -> Plan[T]:
    """Make a plan that reads nothing."""
    yield from ()
    return result


def together(*plans: Plan[Any]) -> Plan[list[Any]]:
    """Run plans side by side, sharing their rounds."""
    results: list[Any] = [None] * len(plans)
    replies: dict[int, Any] = dict.fromkeys(range(len(plans)))
    while True:
        rounds = {}
        for number, reply in replies.items():
            try:
                rounds[number] = plans[number].send(reply)
            except StopIteration as finished:
                results[number] = finished.value
        if not rounds:
            return results
        answers = iter((yield [request for requests in rounds.values() for request in requests]))
        replies = {number: [next(answers) for _ in requests] for number, requests in rounds.items()}


def _start(request: Request) -> Callable[[], Any]:
    return request.files.start(request)


class Running(Generic[T]):
    """A plan whose next round has been started. A failure is kept until the result is asked for."""

    def __init__(self, plan: Plan[T], start: Callable[[Request], Callable[[], Any]] = _start) -> None:
        self._plan = plan
        self._started: list[Callable[[], Any]] | None = None
        self._outcome: Exception | None = None
        self.advance(start)

    @property
    def requests(self) -> int:
        """How many requests it is waiting for."""
        return len(self._started or ())

    def advance(self, start: Callable[[Request], Callable[[], Any]] = _start) -> None:
        """Wait for this round, and start the next."""
        if self._outcome is None:
            started, self._started = self._started, []
            try:
                replies: Any = None if started is None else [finish() for finish in started]
                self._started = [start(request) for request in self._plan.send(replies)]
            except Exception as outcome:
                # A traceback would tie the result into a cycle with this frame, and so keep it in memory.
                self._outcome = outcome.with_traceback(None) if isinstance(outcome, StopIteration) else outcome

    def poll(self) -> None:
        """Advance if the replies are known to have arrived. A backend shows that by a method `done`."""
        if self._started and all(hasattr(finish, "done") and finish.done() for finish in self._started):
            self.advance()

    def result(self) -> T:
        while self._outcome is None:
            self.advance()
        if isinstance(self._outcome, StopIteration):
            result: T = self._outcome.value
            return result
        raise self._outcome


def run(plan: Plan[T]) -> T:
    """Run a plan, blocking."""
    return Running(plan).result()


def run_ahead(plans: Iterable[Plan[T]]) -> Iterator[T]:
    """Run plans in order, with the next ones' reads already under way while a result is being used."""
    running: deque[Running[T]] = deque()
    for number, plan in enumerate(plans):
        if number == 0:  # Nothing may delay the first result.
            yield run(plan)
            continue
        running.append(Running(plan))
        if len(running) > 1:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


async def run_async(plan: Plan[T]) -> T:
    """Run a plan without blocking the event loop."""
    import asyncio

    replies: Any = None
    while True:
        try:
            requests = plan.send(replies)
        except StopIteration as finished:
            result: T = finished.value
            return result
        replies = await asyncio.gather(*(request.files.read_async(request) for request in requests))
