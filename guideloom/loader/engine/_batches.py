"""From the steps of an epoch to their batches.

The steps are cut into tasks, each of which is read with one plan. One job then makes a task's batches, whether it runs
in the caller's thread or on a worker. The only choice is who reads: this process, ahead of the job, or the job itself.
"""

import io
import pickle
from collections.abc import Callable, Generator, Iterator, Mapping, MutableMapping
from contextlib import closing
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints, PerProcess, Workers, cut, in_background, seeded
from guideloom._io import Plan, ReadAhead, run
from guideloom.errors import ShardCorruptError
from guideloom.loader.engine._checkpoint import identity
from guideloom.loader.engine._positions import order_for
from guideloom.loader.engine._read_groups import block_groups, read_in_groups, scattered_groups
from guideloom.storage import Collate, LazyBatch
from guideloom.views import Info, OpenView, open_source, read_pass
from guideloom.views.mix import source_ids
from guideloom.views.order import LengthGrouped, Order, Permutation, Steps, derive_key

Finish: TypeAlias = Callable[[Any], Any] | None  # What is done to each batch last, in the caller's process.


class Task(NamedTuple):
    """Some steps in a row."""

    indices: Ints
    starts: range  # The position at which each step begins.
    epoch: int
    seed: int | None  # For the global generators, if the user's code has them to itself.
    samples: LazyBatch | bytes | None = None  # What was read for it, pickled if it goes to a worker process.
    first: int = 0  # The number of its first sample among those, which several tasks may share.


class BatchReader:
    """Opens the dataset once in each process, and makes sure that all of them see the same data.

    With `ids_as`, batches gain the ids of their samples, converted by that function. `widens` says that the
    batches will become tensors, so that integers can be widened while they are copied.
    """

    def __init__(self, dataset: Any, batch_size: int, collate_fn: Collate | None, ids_as: Finish, widens: bool) -> None:
        self._dataset, self._batch_size, self._collate_fn, self._ids_as = dataset, batch_size, collate_fn, ids_as
        self._widens = widens
        self._opened: PerProcess[OpenView] = PerProcess()
        self._info: Info | None = None

    @property
    def view(self) -> OpenView:
        return self._opened.get(self._open)

    @property
    def info(self) -> Info:
        """Describe the data. That outlasts `close`."""
        return self._info or self.view.info

    def _open(self) -> OpenView:
        view = open_source(self._dataset)
        then, now = (identity(info.description) for info in (self._info or view.info, view.info))
        if then != now:
            view.close()
            raise ShardCorruptError(
                f"The data changed while a loader was using it: it was {then}, and is now {now}. Make a new loader."
            )
        self._info = view.info
        return view

    def close(self) -> None:
        if view := self._opened.take():
            view.close()

    def permutation(self, order: Order, seed: int, epoch: int) -> Permutation:
        permutation = order_for(self.info, order)._permutation(self.info.length, seed, epoch)
        if not isinstance(order, LengthGrouped):
            return permutation
        if self.info.staged:
            raise ValueError(
                "LengthGrouped would move samples across the stages or amendments of this mix. Pass shuffle=True, or "
                "mix PackedDatasets, which need no grouping."
            )
        return order._regrouped(permutation, self.view.lengths, self.info.length, seed, epoch)

    def batches(
        self, steps: Steps, order: Order, seed: int, epoch: int, workers: Workers, finish: Finish
    ) -> Generator[Any, None, None]:
        """Run the rest of an epoch."""
        info, permutation = self.view.info, self.permutation(order, seed, epoch)
        has_user_code = self._collate_fn is not None or info.runs_user_code
        rounds = block_groups(steps, self.view, order, epoch)
        if rounds is not None and not has_user_code:  # This process reads, and so there is no work to share out.
            workers = workers._replace(method="thread")
        size = self._steps_in_a_task(workers, has_user_code)
        worker_seed = seed if workers.are_seeded and has_user_code else None

        # Threads gain from a few long copies, since each one hands the GIL over.
        at_once = workers.in_background and not has_user_code and info.samples.rows is not None

        def tasks_of(some: Steps, size: int = size) -> Iterator[Task]:
            groups = some.groups(permutation, size, grow=some is steps)  # A read group arrives all at once.
            return (Task(indices, starts, epoch, worker_seed) for indices, starts in groups)

        def plans_of(some: Steps, size: int = size) -> Iterator[Plan[Task]]:
            return map(self._read, tasks_of(some, size))

        if rounds is not None:
            tasks = read_in_groups(map(plans_of, rounds), depth=1)
        elif info.is_remote and not workers.are_processes:
            tasks = read_in_groups(map(plans_of, scattered_groups(steps, info)), depth=2)
        elif at_once and info.reads_in_place and not workers.are_processes:
            return self._from_shared_reads(plans_of(steps, self._steps_in_a_read()), workers, size, finish)
        else:
            tasks = tasks_of(steps) if workers.in_background else ReadAhead(plans_of(steps))
        if workers.are_processes:
            return workers.run(self._make, map(self._pickled, tasks), size, finish)
        return workers.run(partial(self._make, finish=finish, at_once=at_once), tasks, size)

    def _steps_in_a_read(self) -> int:
        return max(1, self.info.lazy_group_size // self._batch_size)

    def _steps_in_a_task(self, workers: Workers, has_user_code: bool) -> int:
        if not workers.in_background:
            return self._steps_in_a_read()
        steps = self.info.group_size // self._batch_size
        if has_user_code:  # It may be slow, so run no further ahead than was asked.
            steps = min(steps, workers.prefetch // (2 * (workers.number or 1)))
        return max(1, steps)

    def _from_shared_reads(
        self, plans: Iterator[Plan[Task]], workers: Workers, size: int, finish: Finish
    ) -> Generator[Any, None, None]:
        """Run a few large plans on one more thread, since plans hold the GIL. Each worker then copies `size` steps."""

        def parts_of(task: Task) -> Iterator[Task]:
            for step in range(0, len(task.starts), size):
                first, last = step * self._batch_size, (step + size) * self._batch_size
                yield task._replace(
                    indices=task.indices[first:last], starts=task.starts[step : step + size], first=first
                )

        with closing(in_background(ReadAhead(plans), 1)) as tasks:
            parts = chain.from_iterable(map(parts_of, tasks))
            yield from workers.run(partial(self._make, finish=finish, at_once=True), parts, size)

    def _read(self, task: Task) -> Plan[Task]:
        return task._replace(samples=(yield from read_pass(self.view, task.indices, task.epoch)))

    def _make(self, task: Task, finish: Finish = None, at_once: bool = False) -> Iterator[Any]:
        """Yield a task's batches. With `at_once`, they are cut from one large batch."""
        found = task.samples or run(read_pass(self.view, task.indices, task.epoch))
        samples: LazyBatch = _Unpickler(found, self.view).load() if isinstance(found, bytes) else found
        ids, count = self._ids(task.indices), len(task.indices)

        def batch_of(start: int, stop: int) -> Any:
            own = task.first + start, task.first + stop
            if self._collate_fn is None:
                batch = samples.widened_batch(*own) if self._widens else samples.batch(*own)
            else:
                batch = self._collate(list(samples.items(*own)), task.indices[start:stop])
            if ids:
                batch = _with_ids(batch, cut(ids, start, stop))
            return batch if finish is None else finish(batch)

        make = partial(cut, batch_of(0, count)) if at_once else batch_of
        edges = np.minimum(self._batch_size * np.arange(len(task.starts) + 1), count).tolist()
        for position, (start, stop) in zip(task.starts, pairwise(edges), strict=True):
            if task.seed is None:
                yield make(start, stop)
            else:
                with seeded(derive_key("worker", task.seed, task.epoch, position)):
                    batch = make(start, stop)
                yield batch

    def _collate(self, samples: list[Any], indices: Ints) -> Any:
        assert self._collate_fn is not None
        try:
            return self._collate_fn(samples)
        except Exception as error:
            error.add_note(f"While collating the samples {indices.tolist()}.")
            raise

    def _ids(self, indices: Ints) -> dict[str, Any]:
        if self._ids_as is None:
            return {}
        ids = {"sample_id": indices.copy(), "source_id": source_ids(self.view, indices)}
        return {name: self._ids_as(values) for name, values in ids.items() if values is not None}

    def _pickled(self, task: Task) -> Task:
        if task.samples is None:
            return task
        stream = io.BytesIO()
        _Pickler(stream, self.view).dump(task.samples)
        return task._replace(samples=stream.getvalue())


class _Pickler(pickle.Pickler):
    """Writes an open view as its number in the tree. A worker has the same tree, with the user's functions in it."""

    def __init__(self, stream: io.BytesIO, view: OpenView) -> None:
        super().__init__(stream, protocol=5)
        self._numbers = {id(each): number for number, each in enumerate(view.walk())}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, view: OpenView) -> None:
        super().__init__(io.BytesIO(data))
        self._views = list(view.walk())

    def persistent_load(self, number: int) -> OpenView:
        return self._views[number]


def _with_ids(batch: Any, ids: Mapping[str, Any]) -> Any:
    if not isinstance(batch, MutableMapping):
        raise TypeError(
            f"with_ids adds keys to batches that are dicts, but this one is a {type(batch).__name__}. Leave it out, "
            "and read loader.last_sample_ids."
        )
    if taken := sorted(ids.keys() & batch.keys()):
        raise ValueError(f"with_ids would overwrite the batch's own {taken}. Rename that, or read last_sample_ids.")
    batch.update(ids)
    return batch
