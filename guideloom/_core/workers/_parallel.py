"""Running tasks side by side.

- Items arrive in the order of the tasks, and an error arrives in its turn: workers never change what the caller sees.
- Every worker is a thread. With processes, the thread passes its task to a child and waits for the reply.
- Closing the generator ends the workers.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, repeat, takewhile
from typing import Any, NamedTuple

from guideloom._core.workers._processes import LastingProcesses, closer_for, start_processes
from guideloom._core.workers._tasks import Outcome, TaskFunction, outcome_of

_THREAD_PREFIX = "guideloom"


def in_parallel(
    function: TaskFunction,
    tasks: Iterable[Any],
    *,
    workers: int,
    method: str | LastingProcesses,
    ahead: int,
    finish: Callable[[Any], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yield the items that `function` gives for each task, in order.

    Args:
        workers: The number of threads or processes.
        method: "thread", "process", a start method such as "spawn", or processes that outlast this call.
        ahead: The most tasks that have been submitted and not yet delivered.
        finish: Is applied to each item on a worker thread, and so always in the caller's process.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    resources = ExitStack()
    # This also runs at exit: a generator that is still held then is closed only after the modules have been emptied.
    stop = closer_for(resources, resources)
    try:
        pool = ThreadPoolExecutor(workers, _THREAD_PREFIX)
        resources.callback(_shut_down, pool)
        pending: deque[Future[Outcome]] = deque()
        error = None
        if isinstance(method, LastingProcesses):
            run = method.start(function, workers)
            # After an unfinished run, some of the processes are busy or dead.
            resources.callback(lambda: method.close() if pending or error else None)
        elif method == "thread":
            run = function
        else:
            run = start_processes(function, workers, resources, method)

        def finished_items(task: Any) -> Iterable[Any]:
            return run(task) if finish is None else (finish(item) for item in run(task))

        def submitted() -> Iterator[Future[Outcome]]:
            try:
                for task in tasks:
                    yield pool.submit(outcome_of, finished_items, task)
            except Exception as failure:  # A task that cannot be made fails in its turn, like any other.
                failed: Future[Outcome] = Future()
                failed.set_result(([], failure))
                yield failed

        futures = submitted()
        pending.extend(islice(futures, ahead))
        while pending:
            items, error = pending[0].result()
            pending.popleft()
            pending.extend(islice(futures, 1))
            items.reverse()
            while items:  # Popping lets go of each item as soon as the caller has it.
                yield items.pop()
            if error is not None:
                raise error
    finally:
        stop()


def in_background(items: Iterable[Any], ahead: int) -> Generator[Any, None, None]:
    """Yield the items of an iterable, which one thread reads up to `ahead` items early."""
    remaining = iter(items)
    end = object()
    results = in_parallel(lambda _: [next(remaining, end)], repeat(None), workers=1, method="thread", ahead=ahead)
    with closing(results):
        yield from takewhile(lambda item: item is not end, results)


def on_worker_thread() -> bool:
    """Say whether the caller runs on a thread that GuideLoom started."""
    return threading.current_thread().name.startswith(_THREAD_PREFIX)


def _shut_down(pool: Any) -> None:
    # The collector can close a generator on any thread, and a worker cannot wait for itself.
    pool.shutdown(wait=not on_worker_thread(), cancel_futures=True)


class Workers(NamedTuple):
    """How a loader's tasks are run: by `number` threads or processes, `prefetch` items ahead."""

    number: int
    method: str | LastingProcesses  # As for `in_parallel`.
    prefetch: int
    seeds_caller: bool = False  # Whether work in the caller's thread is seeded for each batch, as a process's is.

    @property
    def in_background(self) -> bool:
        return bool(self.number or self.prefetch)

    @property
    def are_processes(self) -> bool:
        return self.number > 0 and self.method != "thread"

    @property
    def are_seeded(self) -> bool:
        """Whether the global random generators are seeded for each batch. Threads share them, so cannot seed them."""
        return self.are_processes or (self.seeds_caller and not self.in_background)

    def run(
        self, function: TaskFunction, tasks: Iterable[Any], size: int = 1, finish: Callable[[Any], Any] | None = None
    ) -> Generator[Any, None, None]:
        """Yield the items of tasks that give up to `size` items each.

        Without workers or prefetch, the caller's thread runs the tasks, and `finish` is not applied.
        """
        if not self.in_background:
            return (item for task in tasks for item in function(task))
        method = self.method if self.number else "thread"
        ahead = max(self.number, -(-self.prefetch // size))
        return in_parallel(function, tasks, workers=self.number or 1, method=method, ahead=ahead, finish=finish)
