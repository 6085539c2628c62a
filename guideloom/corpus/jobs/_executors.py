"""Running calls on a user's `concurrent.futures.Executor`, or on Dask.

After a failure, every call that has begun must end before the error is raised. Otherwise that call could write into the
output of the next run.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from functools import partial
from typing import Any

from guideloom._core import require


def as_executor(pool: Any) -> Executor:
    """Return an executor for a Dask client, for Dask's own executor, or for any other executor."""
    if hasattr(pool, "get_executor"):  # A Dask client has a `submit` too, but futures of another kind.
        return _DaskExecutor(pool, pool.get_executor(pure=False))
    if type(pool).__module__ == "distributed.cfexecutor":
        return _DaskExecutor(pool._client, pool)
    executor: Executor = pool
    return executor


def map_on_executor(
    executor: Executor, function: Callable[[Any], Any], items: Iterable[Any], max_in_flight: int
) -> Iterator[Any]:
    """Yield the function's result for each item, in the order in which the calls end."""
    pending: set[Future[Any]] = set()
    try:
        for item in items:
            pending.add(executor.submit(function, item))
            timeout = None if len(pending) >= max_in_flight else 0
            done, pending = wait(pending, timeout, FIRST_COMPLETED)
            yield from (future.result() for future in done)
        while pending:
            done, pending = wait(pending, None, FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except Exception:
        if isinstance(executor, _DaskExecutor):
            executor.drain(pending)
        else:
            wait([future for future in pending if not future.cancel()])
        raise
    finally:
        for future in pending:
            future.cancel()


class _DaskExecutor(Executor):
    """Dask reports a running call as cancelled, yet lets it go on. So calls are stopped by an event instead."""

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
