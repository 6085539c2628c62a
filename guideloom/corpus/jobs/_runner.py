"""`Runner`: calls a function on each item of a job, in this process, in local processes, or on an executor."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from guideloom._core import Progress, keep_freed_memory
from guideloom._core.workers import default_workers, in_parallel
from guideloom.corpus.jobs._byte_counter import ByteCounter
from guideloom.corpus.jobs._executors import map_on_executor
from guideloom.errors import GuideLoomError

Advance: TypeAlias = Callable[[int], None]  # Is called with the number of further bytes that are done.

# `work(item, advance, threads)` does one item, and stores its own result. An item is a shard, a part, or anything else
# with a `number` and a `size` in bytes. `threads` is how many threads the work may use in a process that was started
# for it, and None elsewhere. Both the work and the items must be picklable.
Work: TypeAlias = Callable[[Any, Advance, int | None], None]


@dataclass(frozen=True)
class Runner:
    """Runs `workers` calls at a time: on the executor if there is one, and otherwise on this machine."""

    workers: int
    executor: Executor | None

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield the results, in any order, of calls that mostly wait for a disk or a network."""
        if self.executor:
            return map_on_executor(self.executor, function, items, self.workers)
        count = self.workers
        return in_parallel(lambda item: [function(item)], items, workers=count, method="thread", ahead=count)

    def run(self, work: Work, items: Iterable[Any], progress: Progress = lambda done, total: None) -> None:
        """Do the work on every item, or raise the first failure. Only this process calls `progress`."""
        counter = ByteCounter(items)
        processes = min(self.workers, len(items)) if isinstance(items, Sequence) else self.workers
        if self.executor:
            results = self.map(partial(_do, work, None, None), items)
        elif processes < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
            results = (_do(work, counter, None, item) for item in items)
        else:
            self._run_in_processes(work, items, processes, counter, progress)
            return
        with counter.reporting_to(progress):
            for number, size in results:
                counter.finish(number, size)

    def _run_in_processes(
        self, work: Work, items: Iterable[Any], processes: int, counter: ByteCounter, progress: Progress
    ) -> None:
        # Results come in order. So a list is queued whole, or one slow item would leave the other workers idle.
        ahead = len(items) if isinstance(items, Sequence) else processes + 1
        threads = max(1, min(self.workers, default_workers()) // processes)
        child = partial(_do_in_child, work, counter, threads)
        with ExitStack() as reporting:

            def items_after_fork() -> Iterator[Any]:
                # Reporting starts a thread, and forking with threads is unsafe. `in_parallel` forks before it iterates.
                reporting.enter_context(counter.reporting_to(progress))
                yield from items

            results = in_parallel(child, items_after_fork(), workers=processes, method="process", ahead=ahead)
            with closing(results):
                for result in results:
                    if isinstance(result, Exception):
                        raise result
                    counter.finish(*result)


def _do(work: Work, counter: ByteCounter | None, threads: int | None, item: Any) -> tuple[int, int]:
    """Do one item, and return its number and size."""
    keep_freed_memory()
    advance = partial(counter.advance, item.number) if counter else lambda size: None
    work(item, advance, threads)
    return item.number, item.size


def _do_in_child(work: Work, counter: ByteCounter, threads: int, item: Any) -> Iterator[tuple[int, int] | Exception]:
    try:
        yield _do(work, counter, threads, item)
    except (GuideLoomError, OSError) as error:  # If it were raised here, its message would gain the child's traceback.
        yield error
