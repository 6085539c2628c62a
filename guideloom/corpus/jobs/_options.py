"""The arguments by which a user says where a job runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from guideloom._core import require, whole_number
from guideloom._core.workers import default_workers
from guideloom.corpus.jobs._executors import as_executor
from guideloom.corpus.jobs._runner import Runner
from guideloom.storage.shards import Location

_IN_FLIGHT = 512  # How many calls an executor is given at once, unless `workers` says otherwise.


@dataclass(frozen=True)
class RunnerOptions:
    """A job's arguments of these names. `build` documents them."""

    workers: int | None
    executor: Any
    scheduler: str | None

    def __post_init__(self) -> None:
        if self.executor is not None and (self.scheduler is not None or not hasattr(self.executor, "submit")):
            raise ValueError("Give either a concurrent.futures.Executor as executor, or an address as scheduler.")
        self._worker_count()

    def _worker_count(self) -> int:
        return default_workers() if self.workers is None else whole_number("workers", self.workers, 1)

    @contextmanager
    def open(self, outputs: Iterable[Location], *, items_hold_data: bool = False) -> Iterator[Runner]:
        """Give a runner whose workers can write to `outputs`.

        With `items_hold_data`, an executor is given only a few items at once, so that they do not fill the memory.
        """
        count = self._worker_count()
        if self.executor is None and self.scheduler is None:
            # What a child process writes to memory:// is lost when the child ends.
            is_in_memory = any(output.path.startswith("memory:") for output in outputs)
            yield Runner(1 if is_in_memory else count, None)
            return
        if self.scheduler is None:
            connection = nullcontext(self.executor)
        else:
            connection = require("distributed", "dask").Client(self.scheduler, set_as_default=False)
        in_flight = _IN_FLIGHT if self.workers is None and not items_hold_data else 2 * count
        with connection as pool:
            yield Runner(in_flight, as_executor(pool))


class ArrayTask(NamedTuple):
    """One of `total` independent processes that share a job through its output directory. An ordinary run is 0 of 1."""

    number: int
    total: int

    @classmethod
    def checked(cls, task: int | None, tasks: int | None) -> Self:
        if (task is None) != (tasks is None):
            raise ValueError("task and tasks go together: give this job's number, from 0, and the number of jobs.")
        total = whole_number("tasks", 1 if tasks is None else tasks, 1)
        return cls(whole_number("task", task or 0, 0, total - 1), total)

    @property
    def is_alone(self) -> bool:
        return self.total == 1

    def owns(self, item_number: int) -> bool:
        """Say whether the shard or part of this number is this task's to do."""
        return item_number % self.total == self.number
