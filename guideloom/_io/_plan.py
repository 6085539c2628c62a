"""Reads as plans, and the functions that run them.

A plan is a generator that does no IO. It yields a round of requests, is sent their replies, and returns its result. So
each read is written once, and can be run blocking, awaiting, or a few rounds ahead of its turn.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

from guideloom._io._files import Plan, Ranges, Wait

T = TypeVar("T")
U = TypeVar("U")


def ready(result: T) -> Plan[T]:
    """Return a plan that reads nothing, and gives `result`."""
    yield from ()
    return result


def together(plans: Sequence[Plan[T]]) -> Plan[list[T]]:
    """Combine plans into one plan. Each of its rounds holds the next round of every plan that has not finished."""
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


def both(first: Plan[T], second: Plan[U]) -> Plan[tuple[T, U]]:
    """Combine two plans as `together` does, and keep the types of their results."""
    plans: list[Plan[Any]] = [first, second]
    one, other = yield from together(plans)
    return one, other


def _start(request: Ranges) -> Wait:
    return request.files.start(request)


class StartedPlan(Generic[T]):
    """A plan whose next round has been started. A failure is kept until the result is asked for."""

    def __init__(self, plan: Plan[T], start: Callable[[Ranges], Wait] = _start) -> None:
        self._plan = plan
        self._waits: list[Wait] | None = None
        self._outcome: Exception | None = None  # The plan's error, or the `StopIteration` that holds its result.
        self.advance(start)

    @property
    def requests(self) -> int:
        """The number of requests that the plan is waiting for."""
        return len(self._waits or ())

    def advance(self, start: Callable[[Ranges], Wait] = _start) -> None:
        """Wait for this round, and start the next."""
        if self._outcome is None:
            waits, self._waits = self._waits, []
            try:
                replies: Any = None if waits is None else [wait() for wait in waits]
                self._waits = [start(request) for request in self._plan.send(replies)]
            except Exception as outcome:
                # A traceback would tie the result into a cycle with this frame, and so keep it in memory.
                self._outcome = outcome.with_traceback(None) if isinstance(outcome, StopIteration) else outcome

    def poll(self) -> None:
        """Advance if the replies are known to have arrived. A backend shows that by giving its `Wait` a `done()`."""
        if self._waits and all(hasattr(wait, "done") and wait.done() for wait in self._waits):
            self.advance()

    def result(self) -> T:
        """Run the remaining rounds. Return the plan's result, or raise its error."""
        while self._outcome is None:
            self.advance()
        if isinstance(self._outcome, StopIteration):
            result: T = self._outcome.value
            return result
        raise self._outcome


def run(plan: Plan[T]) -> T:
    """Run a plan, blocking."""
    return StartedPlan(plan).result()


class ReadAhead(Iterator[T]):
    """Yields the results of plans in order. While a result is in use, the next `depth` plans are already reading."""

    def __init__(self, plans: Iterable[Plan[T]], depth: int = 1) -> None:
        self._plans = iter(plans)
        self._depth = depth
        self._started: deque[StartedPlan[T]] = deque()

    def __next__(self) -> T:
        self._started.extend(map(StartedPlan, islice(self._plans, self._depth + 1 - len(self._started))))
        if not self._started:
            raise StopIteration
        return self._started.popleft().result()

    def poll(self) -> None:
        """Start the next round of each plan whose replies have arrived."""
        for plan in self._started:
            plan.poll()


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
