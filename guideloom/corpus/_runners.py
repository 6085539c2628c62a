"""Where the work is done: here, in local processes, or on an executor."""

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

from guideloom._util import require
from guideloom._workers import in_parallel
from guideloom.corpus._cpus import usable_cpus
from guideloom.corpus._pieces import ShardInput
from guideloom.corpus._shard import Job
from guideloom.errors import GuideLoomError

Progress: TypeAlias = Callable[[int, int | None], None]


def default_workers() -> int:
    """Take a quarter more than there are CPUs, so that none is idle while a worker waits for its commit."""
    cpus = usable_cpus()
    return cpus + -(-cpus // 4)


class Meter:
    """Counts the input bytes that are done, in memory that local workers share."""

    def __init__(self, shards: Sequence[ShardInput] | None) -> None:
        self._sizes = [shard.size for shard in shards or ()]
        self.total = None if shards is None else sum(self._sizes)
        self._slots = {shard.number: slot for slot, shard in enumerate(shards or ())}
        self._done = multiprocessing.RawArray("q", len(self._slots) + 1)  # The last is for shards not known ahead.

    def advance(self, shard: ShardInput, size: int) -> None:
        if (slot := self._slots.get(shard.number)) is not None:
            self._done[slot] = min(self._sizes[slot], self._done[slot] + size)

    def finish(self, number: int, size: int) -> None:
        slot = self._slots.get(number, -1)
        self._done[slot] = size + (self._done[slot] if slot < 0 else 0)

    @contextmanager
    def shown(self, progress: Progress | None) -> Iterator[None]:
        if progress is None:
            yield
            return
        stop = threading.Event()

        def show() -> None:
            while not stop.wait(0.2):
                progress(sum(self._done), self.total)

        progress(0, self.total)
        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        progress(sum(self._done), self.total)


@dataclass
class _InChild:
    job: Job
    meter: Meter
    threads: int

    def __call__(self, shard: ShardInput) -> Iterator[tuple[int, int] | Exception]:
        self.job.tokenizer.use_threads(self.threads)
        try:
            self.job(shard, lambda size: self.meter.advance(shard, size), self.threads)
            yield shard.number, shard.size
        except (GuideLoomError, OSError) as error:  # Raised here, its message would gain this process's traceback.
            yield error


class Local:
    def __init__(self, workers: int) -> None:
        self._workers = workers

    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        """Run light tasks, which mostly wait for a disk or a network."""
        count = self._workers
        return in_parallel(lambda task: [function(task)], tasks, workers=count, method="thread", ahead=count)

    def make(self, job: Job, shards: Iterable[ShardInput], meter: Meter) -> None:
        count = min(self._workers, len(shards)) if isinstance(shards, Sequence) else self._workers
        if count < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
            for shard in shards:
                job(shard, lambda size: meter.advance(shard, size))  # noqa: B023
                meter.finish(shard.number, shard.size)
            return
        # Results come in order. Files are all queued at once, so that a slow one leaves no worker idle.
        ahead = len(shards) if isinstance(shards, Sequence) else count + 1
        child = _InChild(job, meter, max(1, min(self._workers, default_workers()) // count))
        with closing(in_parallel(child, shards, workers=count, method="process", ahead=ahead)) as results:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                meter.finish(*result)


def _make(job: Job, shard: ShardInput) -> tuple[int, int]:
    job(shard)
    return shard.number, shard.size


class OnExecutor:
    def __init__(self, executor: Executor, in_flight: int) -> None:
        self._executor, self._in_flight = executor, in_flight

    def map(self, function: Callable[..., Any], tasks: Iterable[Any], *first: Any) -> Iterator[Any]:
        """Yield the results as they come."""
        pending: set[Future[Any]] = set()
        try:
            for task in tasks:
                pending.add(self._executor.submit(function, *first, task))
                done, pending = wait(pending, None if len(pending) >= self._in_flight else 0, FIRST_COMPLETED)
                yield from (future.result() for future in done)
            while pending:
                done, pending = wait(pending, None, FIRST_COMPLETED)
                yield from (future.result() for future in done)
        except Exception:  # What has begun must end first, or it would write into the next run.
            wait([future for future in pending if not future.cancel()])
            raise
        finally:
            for future in pending:
                future.cancel()

    def make(self, job: Job, shards: Iterable[ShardInput], meter: Meter) -> None:
        for result in self.map(_make, shards, job):
            meter.finish(*result)


@contextmanager
def executor_for(given: Any, address: str | None) -> Iterator[Executor | None]:
    """Give what the user chose to run on, if anything."""
    chosen = (
        nullcontext(given) if address is None else require("distributed", "dask").Client(address, set_as_default=False)
    )
    with chosen as pool:
        # A Dask client has a `submit` too, but futures of another kind.
        yield pool.get_executor(pure=False) if hasattr(pool, "get_executor") else pool
