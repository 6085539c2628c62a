"""The loader's job: from the indices of several steps to those steps' batches."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._support import Ints
from guideloom.dataset import View, ViewReader
from guideloom.dataset._records import SequenceSamples
from guideloom.dataset._samples import Samples
from guideloom.engine._collate import cut
from guideloom.engine._identity import Identity
from guideloom.engine._workers import LastingProcesses, in_parallel, seed_worker
from guideloom.errors import ShardCorruptError
from guideloom.io._plan import Plan, run, run_ahead
from guideloom.loader._windows import block_windows, is_remote, read_windows, scattered_windows
from guideloom.shuffle import BlockShuffle
from guideloom.shuffle._keys import derive_key
from guideloom.shuffle._order import Order, Permutation, Steps
from guideloom.storage._storages import Storage

Task: TypeAlias = tuple[Ints, range]  # Indices, and the position at which each of their steps begins.
Group: TypeAlias = tuple[Any, Task]  # What was read for a task.
Finish: TypeAlias = Callable[[Any], Any] | None  # What is done to each batch, in the caller's process.
Pass: TypeAlias = Generator[Any, None, None]

# Once glibc has seen a block this large freed (this one is never touched), it keeps that much for reuse. Otherwise it
# can return each group's memory to the kernel, and faulting it in again costs more than the read.
np.empty(16 * 2**20, np.uint8)


class Workers(NamedTuple):
    number: int
    method: str | LastingProcesses
    prefetch: int

    @property
    def in_background(self) -> bool:
        return bool(self.number or self.prefetch)

    @property
    def are_processes(self) -> bool:
        return self.number > 0 and self.method != "thread"

    def run(self, job: Callable[[Any], Iterator[Any]], tasks: Iterable[Any], steps: int, finish: Finish) -> Pass:
        """Do tasks of up to this many steps each."""
        method, ahead = self.method if self.number else "thread", max(self.number, -(-self.prefetch // steps))
        return in_parallel(job, tasks, workers=self.number or 1, method=method, ahead=ahead, finish=finish)


class _Finished:
    """Samples that were read here, or the failure to read them, on their way to a worker process."""

    def __init__(self, read: Callable[[], Group]) -> None:
        self._outcome: Group | Exception
        try:
            samples, task = read()
            self._outcome = samples[:], task
        except Exception as error:
            self._outcome = error

    def __call__(self) -> Group:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


def check_dataset(dataset: Any) -> Any:
    if isinstance(dataset, Storage):
        raise TypeError("dataset is a storage. Use from_storage(storage, ...), or wrap it in a view.")
    if isinstance(dataset, str | bytes | Mapping) or not all(hasattr(dataset, n) for n in ("__len__", "__getitem__")):
        raise TypeError(
            f"dataset must be a view or a sequence of samples, not {type(dataset).__name__}. "
            "For data on disk, use from_storage(open_storage(path), ...)."
        )
    return dataset


def open_samples(dataset: Any) -> Samples:
    if isinstance(dataset, View):
        return dataset._open()
    return dataset._opener() if isinstance(dataset, ViewReader) else SequenceSamples(dataset)


class Fetch:
    """Opens the dataset once in each process, and makes sure that all of them see the same data."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, batch_size: int) -> None:
        self._dataset, self._collate_fn, self._batch_size = dataset, collate_fn, batch_size
        self._open: tuple[int, Samples] | None = None
        self._identity: Identity | None = None
        self.is_schedule = False  # Known with the identity.

    @property
    def samples(self) -> Samples:
        if self._open is None or self._open[0] != os.getpid():
            samples = open_samples(self._dataset)
            identity = samples.identity
            if self._identity is not None and self._identity != identity:
                samples.close()
                raise ShardCorruptError(
                    "The data changed while a loader was using it: "
                    f"it was {self._identity.stored()}, and is now {identity.stored()}. "
                    "Make a new loader."
                )
            self._open, self._identity = (os.getpid(), samples), identity
            self.is_schedule = samples.is_schedule
        return self._open[1]

    @property
    def identity(self) -> Identity:
        """What a checkpoint knows the data by. It outlasts `close`."""
        return self._identity or self.samples.identity

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened is not None and opened[0] == os.getpid():
            opened[1].close()

    def batches(
        self, steps: Steps, order: Order, permutation: Permutation, key: int, workers: Workers, finish: Finish
    ) -> Pass:
        """Run one pass. Worker processes are seeded for each step, from `key` and its position."""
        size = self._steps_in_a_group(workers)
        windows, ahead = self._windows(steps, order, workers)
        if windows is None:
            return self._from_tasks(steps.groups(permutation, size), key, workers, size, finish)
        plans = (map(self._read, window.groups(permutation, size)) for window in windows)
        return self._from_reads(read_windows(plans, ahead), key, workers, size, finish)

    def _steps_in_a_group(self, workers: Workers) -> int:
        samples, collates = self.samples, self._collate_fn is not None
        most = samples.group_size if workers.in_background or collates else samples.draft_size
        size = most // self._batch_size if samples.divisible else 1
        if workers.in_background and collates:  # It may be slow, so run no further ahead than was asked.
            size = min(size, workers.prefetch // (2 * (workers.number or 1)))
        return max(1, size)

    def _windows(self, steps: Steps, order: Order, workers: Workers) -> tuple[Iterator[Steps] | None, int]:
        """Return the runs of steps that share their requests, if that pays, and how many to have under way."""
        samples = self.samples
        if isinstance(samples, SequenceSamples):
            return None, 0
        if isinstance(order, BlockShuffle) and not samples.endless:
            return block_windows(steps, samples, order), 1
        if not workers.are_processes and is_remote(samples):  # Worker processes each make their own requests.
            return scattered_windows(steps, samples), 2
        return None, 0

    def _from_tasks(self, tasks: Iterable[Task], key: int, workers: Workers, size: int, finish: Finish) -> Pass:
        """Read each group by itself. In the caller's thread, the next one's reads are requested in advance."""
        if not workers.in_background:
            plans = map(self._read, tasks)
            groups = map(run, plans) if isinstance(self.samples, SequenceSamples) else run_ahead(plans)
            return self._batches(groups, finish)
        if not workers.are_processes and self._collate_fn is None and self.samples.rows is not None:
            return workers.run(partial(self._in_one_piece, finish), tasks, size, None)
        return workers.run(self._do, zip(repeat(key if workers.are_processes else None), tasks), size, finish)

    def _from_reads(
        self, reads: Iterable[Callable[[], Group]], key: int, workers: Workers, size: int, finish: Finish
    ) -> Pass:
        """Go on from groups that were read together, and so lie in this process."""
        if not workers.in_background:
            return self._batches((read() for read in reads), finish)
        if workers.are_processes and self._collate_fn is not None:  # Only that is work to share out.
            return workers.run(partial(self._complete, key), map(_Finished, reads), size, finish)
        return workers._replace(method="thread").run(partial(self._complete, None), reads, size, finish)

    def _do(self, keyed: tuple[int | None, Task]) -> Pass:
        key, task = keyed
        if key is not None:
            seed_worker(derive_key(key, "read", task[1][0]))
        return self._batches([run(self._read(task))], key=key)

    def _complete(self, key: int | None, read: Callable[[], Group]) -> Pass:
        return self._batches([read()], key=key)

    def _in_one_piece(self, finish: Finish, task: Task) -> Pass:
        """Finish a group before cutting it. Threads gain from a few long copies: each one hands the GIL over."""
        group, (indices, starts) = run(self._read(task))
        whole = group if len(starts) == 1 else cut(group, 0, len(indices))
        return self._batches([(whole if finish is None else finish(whole), task)])

    def _read(self, task: Task) -> Plan[Group]:
        (indices, starts), samples = task, self.samples
        if self._collate_fn is None:
            read = samples.draft if len(starts) > 1 else samples.batch
        else:
            read = samples.pending_items if len(starts) > 1 else samples.items
        return (yield from read(indices)), task

    def _batches(self, groups: Iterable[Group], finish: Finish = None, key: int | None = None) -> Pass:
        size, collate = self._batch_size, self._collate_fn
        for group, (indices, starts) in groups:
            for step, position in enumerate(starts):
                first = step * size
                batch = group if len(starts) == 1 else cut(group, first, first + size)
                if collate is not None:
                    if key is not None:
                        seed_worker(derive_key(key, position))
                    try:
                        batch = collate(batch)
                    except Exception as error:
                        error.add_note(f"While collating the samples {indices[first : first + size].tolist()}.")
                        raise
                yield batch if finish is None else finish(batch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}
