"""Running a job's tasks on threads or processes, with the results in order.

A process worker is a thread worker with a child attached by a pipe of its own. So a child's death is an end-of-file
for exactly one waiting thread, even in mid-message, where a pool with one shared pipe would hang. Results cross as
plain pickles: torch's shared-memory tensors would cost a descriptor for every batch that the user keeps.
"""

from __future__ import annotations

import os
import pickle
import random
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from itertools import islice, repeat, takewhile
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._core._pickling import pickled
from guideloom._core._process import PerProcess
from guideloom.errors import WorkerError

# A job turns a task into any number of items.
Job: TypeAlias = Callable[[Any], Iterable[Any]]
_Outcome: TypeAlias = tuple[list[Any], BaseException | None]


def _collect(produce: Callable[[], Iterable[Any]]) -> _Outcome:
    """Keep the items that came before a failure: they are delivered first, as they would be without workers."""
    items: list[Any] = []
    try:
        for item in produce():
            items.append(item)  # noqa: PERF402
    except BaseException as error:
        return items, error
    return items, None


class LastingProcesses:
    """A method for `in_parallel` whose processes outlive a run that went to its end, for the next run of that job."""

    def __init__(self) -> None:
        self._started: PerProcess[tuple[Job, Callable[[], Any]]] = PerProcess()

    def start(self, job: Job, count: int) -> Job:
        def start_all() -> tuple[Job, Callable[[], Any]]:
            with ExitStack() as resources:
                produce = _start_children(job, count, resources)
                return produce, weakref.finalize(self, _close_own, os.getpid(), resources.pop_all())

        return self._started.get(start_all)[0]

    def close(self) -> None:
        if started := self._started.take():
            started[1]()


class Workers(NamedTuple):
    """How a loader's tasks are done: by `number` threads or processes, `prefetch` items ahead."""

    number: int
    method: str | LastingProcesses  # "thread", "process", or processes by a start method such as "spawn".
    prefetch: int
    seeds_caller: bool = False  # Whether work in the caller's thread is seeded for each batch, as a process's is.

    @property
    def are_seeded(self) -> bool:
        return self.are_processes or (self.seeds_caller and not self.in_background)

    @property
    def in_background(self) -> bool:
        return bool(self.number or self.prefetch)

    @property
    def are_processes(self) -> bool:
        return self.number > 0 and self.method != "thread"

    def run(
        self, job: Job, tasks: Iterable[Any], size: int = 1, finish: Callable[[Any], Any] | None = None
    ) -> Generator[Any, None, None]:
        """Yield the items of tasks that give up to `size` each. Without workers or prefetch, the caller does them."""
        if not self.in_background:
            return (item for task in tasks for item in job(task))
        method, ahead = self.method if self.number else "thread", max(self.number, -(-self.prefetch // size))
        return in_parallel(job, tasks, workers=self.number or 1, method=method, ahead=ahead, finish=finish)


def _close_own(owner: int, resources: ExitStack) -> None:
    if os.getpid() == owner:  # After a fork, the workers are the parent's.
        resources.close()


def in_parallel(
    job: Job,
    tasks: Iterable[Any],
    *,
    workers: int,
    method: str | LastingProcesses,
    ahead: int,
    finish: Callable[[Any], Any] | None = None,
) -> Generator[Any, None, None]:
    """Yield each task's items in order, with up to `ahead` tasks begun. Closing the generator ends the workers.

    `finish` is applied to each item off the caller's thread, but always in the caller's process.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    resources = ExitStack()
    # This also runs at exit: a generator that is still held then is closed only after the modules have been emptied.
    stop = weakref.finalize(resources, _close_own, os.getpid(), resources)
    try:
        pool = ThreadPoolExecutor(workers, "guideloom")
        resources.callback(_shut_down, pool)
        pending: deque[Future[_Outcome]] = deque()
        error = None
        if isinstance(method, LastingProcesses):
            produce = method.start(job, workers)
            resources.callback(lambda: method.close() if pending or error else None)  # Some are busy, or dead.
        else:
            produce = job if method == "thread" else _start_children(job, workers, resources, method)

        def work(task: Any) -> _Outcome:
            return _collect(lambda: produce(task) if finish is None else (finish(item) for item in produce(task)))

        def submitted() -> Iterator[Future[_Outcome]]:
            try:
                for task in tasks:
                    yield pool.submit(work, task)
            except Exception as failure:  # A task that cannot be made fails in its turn, like any other.
                failed: Future[_Outcome] = Future()
                failed.set_result(([], failure))
                yield failed

        futures = submitted()
        pending.extend(islice(futures, ahead))
        while pending:
            items, error = pending[0].result()
            pending.popleft()
            pending.extend(islice(futures, 1))
            items.reverse()
            while items:
                yield items.pop()
            if error is not None:
                raise error
    finally:
        stop()


def in_background(items: Iterable[Any], ahead: int) -> Generator[Any, None, None]:
    """Yield the items of a stream that one thread reads, up to `ahead` early."""
    remaining, end = iter(items), object()
    results = in_parallel(lambda _: [next(remaining, end)], repeat(None), workers=1, method="thread", ahead=ahead)
    with closing(results):
        yield from takewhile(lambda item: item is not end, results)


def on_worker_thread() -> bool:
    return threading.current_thread().name.startswith("guideloom")


def _shut_down(pool: Any) -> None:
    # The collector can close a generator on any thread, and a worker cannot wait for itself.
    pool.shutdown(wait=not on_worker_thread(), cancel_futures=True)


def _start_children(job: Job, count: int, resources: ExitStack, method: str = "process") -> Job:
    """Start them all before any thread of ours, since forking with threads is unsafe."""
    children = _Children()
    resources.callback(children.close)
    for _ in range(count):
        children.start(job, method)
    return children.produce


class _Children:
    """Worker processes. A thread takes an idle one, with its pipe, for the length of a task."""

    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._idle: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        self._ended = False

    def start(self, job: Job, method: str) -> None:
        import multiprocessing

        if method == "process":
            method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        context: Any = multiprocessing.get_context(method)
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(job, theirs), name="guideloom-worker", daemon=True)
        try:
            child.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            ours.close()
            raise WorkerError(
                f"Worker processes started by {method!r} need a dataset and functions that can be pickled ({error}). "
                "Define them at the top of a module, or use threads."
            ) from error
        finally:
            theirs.close()
        self._processes.append(child)
        self._idle.put((child, ours))

    def produce(self, task: Any) -> Iterator[Any]:
        child, pipe = self._idle.get()
        try:
            pipe.send_bytes(pickled(task))
            reply = pipe.recv_bytes()
        except (EOFError, OSError):
            child.join(1)
            raise WorkerError(
                f"Worker process {child.pid} died (exit code {child.exitcode}). A code of -9 usually means that memory "
                "ran out, and 1 that a script lacks an `if __name__ == '__main__':` guard. Run without workers to see "
                "an error in place."
            ) from None
        finally:
            self._idle.put((child, pipe))
            if self._ended:
                self._release_idle()
        items, error = pickle.loads(reply)
        yield from items
        if error is not None:
            raise error

    def close(self) -> None:
        for child in self._processes:
            child.kill()
            child.join()
        self._ended = True
        self._release_idle()

    def _release_idle(self) -> None:
        """Close the descriptors that no thread is using. They go back into the queue, so that a late task fails."""
        taken = []
        with suppress(Empty):
            while True:
                taken.append(self._idle.get_nowait())
        for child, pipe in taken:
            pipe.close()
            child.close()
            self._idle.put((child, pipe))


def seed_globals(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    random.seed(key)
    np.random.seed(key % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key >> 32)  # It uses 32 bits, and with NumPy's would repeat its numbers.


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Seed the global generators for a while, and then put them back as they were. No other thread may use them."""
    python_state, numpy_state, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
    with torch.random.fork_rng(devices=[]) if torch else nullcontext():
        seed_globals(key)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _serve(job: Job, pipe: Any) -> None:
    import multiprocessing
    from multiprocessing.connection import wait

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent acts on it.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
    seed_globals(int.from_bytes(os.urandom(8)))  # Or all forked workers would draw the same "random" numbers.
    parent: Any = multiprocessing.parent_process()

    def follow_parent() -> None:
        wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            task = pickle.loads(pipe.recv_bytes())
            items, error = _collect(lambda: job(task))  # noqa: B023
            try:
                reply = pickled((items, error and _portable(error)))
            except Exception as failure:
                failure.add_note("A worker process can only return what can be pickled. Threads have no such limit.")
                reply = pickle.dumps(([], _portable(failure)))
            pipe.send_bytes(reply)


def _portable(error: BaseException) -> BaseException:
    """Return the error in a form that survives pickling, with its traceback as a note."""
    import traceback

    note = f"In worker process {os.getpid()}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = WorkerError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
