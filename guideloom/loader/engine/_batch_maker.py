"""From a task to its batches. The same code runs in the caller's thread, on a worker thread and in a worker process."""

import copyreg
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._core import Ints, PerProcess, cut
from guideloom._core.workers import reduce_memoryview, seeded
from guideloom._io import Plan, run
from guideloom.errors import ShardCorruptError
from guideloom.storage.reading import Collate, LazyBatch
from guideloom.views import Info, OpenView, open_source, read_pass, source_ids
from guideloom.views.order import derive_key
from guideloom.views.states import changes_between

BatchFinisher: TypeAlias = Callable[[Any], Any]  # What is done to each batch last, such as making tensors of it.


class OpenedDataset:
    """Opens a view or a sequence once in each process, and makes sure that all processes see the same data."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._views: PerProcess[OpenView] = PerProcess()
        self._info: Info | None = None

    @property
    def view(self) -> OpenView:
        return self._views.get(self._open_unchanged)

    @property
    def info(self) -> Info:
        """The view's `info`, which outlasts `close`."""
        return self._info or self.view.info

    def lengths(self, indices: Ints) -> Ints:
        """Call the view's `lengths`. Passing this method around opens nothing."""
        return self.view.lengths(indices)

    def close(self) -> None:
        if view := self._views.take():
            view.close()

    def _open_unchanged(self) -> OpenView:
        view = open_source(self._dataset)
        if self._info and (changes := changes_between(self._info.description, view.info.description)):
            view.close()
            raise ShardCorruptError(f"The data changed while a loader was using it: {changes}. Make a new loader.")
        self._info = view.info
        return view


class BatchTask(NamedTuple):
    """Some steps in a row, on one rank."""

    indices: Ints  # The samples of all its steps.
    starts: range  # The position at which each step begins.
    epoch: int
    seed: int | None  # For the global generators, if the user's code has them to itself.
    samples: LazyBatch | bytes | None = None  # Once it is read. They are pickled if the task goes to a worker process.
    first: int = 0  # Where the task begins among `samples`, which several tasks may share.

    def parts(self, steps: int, batch_size: int) -> Iterator["BatchTask"]:
        """Divide a task that has been read into tasks of so many steps, which share its samples."""
        for step in range(0, len(self.starts), steps):
            first, stop = step * batch_size, (step + steps) * batch_size
            yield self._replace(indices=self.indices[first:stop], starts=self.starts[step : step + steps], first=first)


@dataclass(frozen=True)
class BatchMaker:
    """Reads tasks, and makes their batches. Worker processes get a copy."""

    dataset: OpenedDataset
    batch_size: int
    collate_fn: Collate | None
    convert_ids: Callable[[Ints], Any] | None  # With it, batches gain the ids of their samples, in this form.
    widens: bool  # Whether integers become int64 while they are copied, because the batches will become tensors.

    def read(self, task: BatchTask) -> Plan[BatchTask]:
        """Return the task with its `samples`."""
        return task._replace(samples=(yield from read_pass(self.dataset.view, task.indices, task.epoch)))

    def batches(self, task: BatchTask, finish: BatchFinisher | None = None, as_slices: bool = False) -> Iterator[Any]:
        """Yield a task's batches, and read it first if nobody has. `as_slices` cuts them from one large batch."""
        found = task.samples or run(read_pass(self.dataset.view, task.indices, task.epoch))
        samples: LazyBatch = _TaskUnpickler(found, self.dataset.view).load() if isinstance(found, bytes) else found
        ids = self._ids(task.indices)
        count = len(task.indices)

        def batch_of(start: int, stop: int) -> Any:
            own = task.first + start, task.first + stop
            if self.collate_fn is None:
                batch = samples.widened_batch(*own) if self.widens else samples.batch(*own)
            else:
                batch = _collated(self.collate_fn, list(samples.items(*own)), task.indices[start:stop])
            if ids:
                batch = _with_ids(batch, cut(ids, start, stop))
            return batch if finish is None else finish(batch)

        make = partial(cut, batch_of(0, count)) if as_slices else batch_of
        edges = np.minimum(self.batch_size * np.arange(len(task.starts) + 1), count).tolist()
        for position, (start, stop) in zip(task.starts, pairwise(edges), strict=True):
            if task.seed is None:
                yield make(start, stop)
            else:
                with seeded(derive_key("worker", task.seed, task.epoch, position)):
                    batch = make(start, stop)
                yield batch

    def pickled(self, task: BatchTask) -> BatchTask:
        """Return the task in a form that can go to a worker process."""
        if task.samples is None:
            return task
        stream = io.BytesIO()
        _TaskPickler(stream, self.dataset.view).dump(task.samples)
        return task._replace(samples=stream.getvalue())

    def _ids(self, indices: Ints) -> dict[str, Any]:
        if self.convert_ids is None:
            return {}
        ids = {"sample_id": indices.copy(), "source_id": source_ids(self.dataset.view, indices)}
        return {name: self.convert_ids(values) for name, values in ids.items() if values is not None}


class _TaskPickler(pickle.Pickler):
    """Writes an open view as its number in the tree. A worker has the same tree, with the user's functions in it."""

    def __init__(self, stream: io.BytesIO, view: OpenView) -> None:
        super().__init__(stream, protocol=5)
        self.dispatch_table = {**copyreg.dispatch_table, memoryview: reduce_memoryview}
        self._numbers = {id(each): number for number, each in enumerate(view.walk())}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))


class _TaskUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, view: OpenView) -> None:
        super().__init__(io.BytesIO(data))
        self._views = list(view.walk())

    def persistent_load(self, number: int) -> OpenView:
        return self._views[number]


def _collated(collate_fn: Collate, samples: list[Any], indices: Ints) -> Any:
    try:
        return collate_fn(samples)
    except Exception as error:
        error.add_note(f"While collating the samples {indices.tolist()}.")
        raise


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
