"""Where work is done: in this process, in local ones, or on an executor. What the work is does not matter here."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from guideloom._core import Progress, default_workers, in_parallel, require, whole_number
from guideloom.errors import GuideLoomError

# Does one shard, which is anything with a `number` and a `size` in bytes. It is also given a function to call with the
# bytes that it gets through and, in a process that was started for it, the number of threads that it may use.
Work: TypeAlias = Callable[[Any, Callable[[int], None], int | None], None]

_IN_FLIGHT = 512  # Shards that an executor is given at once, unless `workers` says otherwise.


class _BytesDone:
    """Counts the input bytes that are done, in memory that local workers share."""

    def __init__(self, shards: Iterable[Any]) -> None:
        known = shards if isinstance(shards, Sequence) else ()
        self._sizes = {shard.number: shard.size for shard in known}
        self._total = sum(self._sizes.values()) if known is shards else None
        self._slots = {number: slot for slot, number in enumerate(self._sizes)}
        self._done = multiprocessing.RawArray("q", len(self._slots) + 1)  # The last is for shards not known ahead.

    def advance(self, number: int, size: int) -> None:
        if (slot := self._slots.get(number)) is not None:
            self._done[slot] = min(self._sizes[number], self._done[slot] + size)

    def finish(self, number: int, size: int) -> None:
        if number in self._slots:
            self._done[self._slots[number]] = size
        else:
            self._done[-1] += size

    @contextmanager
    def reported_to(self, progress: Progress) -> Iterator[None]:
        stop = threading.Event()

        def report() -> None:
            while not stop.wait(0.2):
                progress(sum(self._done), self._total)

        progress(0, self._total)
        thread = threading.Thread(target=report, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        progress(sum(self._done), self._total)


@dataclass(frozen=True)
class Runner:
    """Runs `workers` calls at a time: on the executor if there is one, and otherwise on this machine."""

    workers: int
    executor: Executor | None

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Yield the results of light calls, which mostly wait for a disk or a network, in any order."""
        if self.executor:
            return _on_executor(self.executor, function, items, self.workers)
        count = self.workers
        return in_parallel(lambda item: [function(item)], items, workers=count, method="thread", ahead=count)

    def run(self, work: Work, shards: Iterable[Any], progress: Progress | None) -> None:
        """Do the work on every shard, or raise the first failure."""
        done = _BytesDone(shards)
        count = min(self.workers, len(shards)) if isinstance(shards, Sequence) else self.workers
        with done.reported_to(progress) if progress else nullcontext():
            if self.executor:
                for result in self.map(partial(_do, work, None, None), shards):
                    done.finish(*result)
            elif count < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
                for shard in shards:
                    done.finish(*_do(work, done, None, shard))
            else:
                self._run_in_processes(work, shards, count, done)

    def _run_in_processes(self, work: Work, shards: Iterable[Any], count: int, done: _BytesDone) -> None:
        # Results come in order. Files are all queued at once, so that a slow one leaves no worker idle.
        ahead = len(shards) if isinstance(shards, Sequence) else count + 1
        child = partial(_do_in_child, work, done, max(1, min(self.workers, default_workers()) // count))
        with closing(in_parallel(child, shards, workers=count, method="process", ahead=ahead)) as results:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                done.finish(*result)


def _do(work: Work, done: _BytesDone | None, threads: int | None, shard: Any) -> tuple[int, int]:
    work(shard, partial(done.advance, shard.number) if done else lambda _: None, threads)
    return shard.number, shard.size


def _do_in_child(work: Work, done: _BytesDone, threads: int, shard: Any) -> Iterator[tuple[int, int] | Exception]:
    try:
        yield _do(work, done, threads, shard)
    except (GuideLoomError, OSError) as error:  # Raised here, its message would gain this process's traceback.
        yield error


class _Dask(Executor):
    """Runs calls on Dask. Cancelling one that has begun succeeds there, yet it goes on, so `drain` cancels none."""

    def __init__(self, client: Any, executor: Executor) -> None:
        self._executor = executor
        self._stop = require("distributed", "dask").Event(client=client)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return self._executor.submit(_unless_stopped, self._stop, partial(function, *arguments, **options))

    def drain(self, futures: Iterable[Future[Any]]) -> None:
        """Wait for the calls that have begun, and let the others return at once."""
        self._stop.set()
        wait(futures)
        self._stop.clear()


def _unless_stopped(stop: Any, call: Callable[[], Any]) -> Any:
    return None if stop.is_set() else call()


def _as_executor(pool: Any) -> Executor:
    if hasattr(pool, "get_executor"):  # A Dask client has a `submit` too, but futures of another kind.
        return _Dask(pool, pool.get_executor(pure=False))
    if type(pool).__module__ == "distributed.cfexecutor":
        return _Dask(pool._client, pool)
    executor: Executor = pool
    return executor


def _on_executor(executor: Executor, function: Callable[[Any], Any], items: Iterable[Any], most: int) -> Iterator[Any]:
    """Yield the results as they come, with at most `most` calls in flight."""
    pending: set[Future[Any]] = set()
    try:
        for item in items:
            pending.add(executor.submit(function, item))
            done, pending = wait(pending, None if len(pending) >= most else 0, FIRST_COMPLETED)
            yield from (future.result() for future in done)
        while pending:
            done, pending = wait(pending, None, FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except Exception:  # What has begun must end first, or it would write into the next run.
        if isinstance(executor, _Dask):
            executor.drain(pending)
        else:
            wait([future for future in pending if not future.cancel()])
        raise
    finally:
        for future in pending:
            future.cancel()


@contextmanager
def runner_for(
    workers: int | None, executor: Any, scheduler: str | None, outputs: Sequence[str], *, light: bool = True
) -> Iterator[Runner]:
    """Give a runner on what the user chose. If its shards are `light` to hold, an executor gets many at once."""
    if executor is not None and (scheduler is not None or not hasattr(executor, "submit")):
        raise ValueError("Give either a concurrent.futures.Executor as executor, or an address as scheduler.")
    count = default_workers() if workers is None else whole_number("workers", workers, 1)
    if executor is None and scheduler is None:
        # What a process writes to its own memory:// is lost with it.
        yield Runner(1 if any(output.startswith("memory:") for output in outputs) else count, None)
        return
    chosen = (
        nullcontext(executor)
        if scheduler is None
        else require("distributed", "dask").Client(scheduler, set_as_default=False)
    )
    with chosen as pool:
        yield Runner(_IN_FLIGHT if workers is None and light else 2 * count, _as_executor(pool))
