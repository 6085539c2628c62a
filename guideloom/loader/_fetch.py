"""The loader's job: from the indices of several steps to those steps' batches."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from guideloom._support import Ints
from guideloom.dataset import View, ViewReader
from guideloom.dataset._samples import Samples, Trace
from guideloom.engine._checkpoint import fingerprint_of
from guideloom.engine._collate import cut, stack
from guideloom.errors import ShardCorruptError
from guideloom.io._plan import Plan, ready, run, run_ahead
from guideloom.loader._windows import block_windows, is_remote, read_windows, scattered_windows
from guideloom.shuffle import BlockShuffle
from guideloom.shuffle._order import Order, Permutation, Steps
from guideloom.storage._storages import Storage

Task: TypeAlias = tuple[Ints, int]  # Indices, and the number of steps that they make up.

# Once glibc has seen a block this large freed (this one is never touched), it keeps that much for reuse. Otherwise it
# can return each group's memory to the kernel, and faulting it in again costs more than the read.
np.empty(16 * 2**20, np.uint8)


class Workers(NamedTuple):
    number: int
    method: str
    prefetch: int


class _SequenceSamples(Samples):
    """A user's own sequence. Its samples may be costly or random, so it is read one step at a time."""

    description = "sequence"
    sample_bytes = 0
    divisible = False

    def __init__(self, sequence: Any) -> None:
        self._sequence, self.length, self.fingerprint = sequence, len(sequence), fingerprint_of(sequence)

    def _read(self, indices: Ints) -> list[Any]:
        if len(indices) and callable(getattr(self._sequence, "__getitems__", None)):
            samples = list(self._sequence.__getitems__(indices.tolist()))
            if len(samples) != len(indices):
                raise ValueError(f"__getitems__ gave {len(samples)} samples for {len(indices)} indices.")
            return samples
        return [self._sequence[index] for index in indices.tolist()]

    def items(self, indices: Ints) -> Plan[list[Any]]:
        return ready(self._read(indices))

    def batch(self, indices: Ints) -> Plan[Any]:
        return ready(stack(self._read(indices), like=None if len(indices) else self._read(np.zeros(1, np.int64))[0]))

    def trace(self, index: int) -> Plan[list[Trace]]:
        return ready([])

    def close(self) -> None:
        """Leave the sequence to its owner."""


class _Finished:
    """Samples that were read here, or the failure to read them, on their way to a worker process."""

    def __init__(self, read: Callable[[], tuple[Any, int]]) -> None:
        self._outcome: tuple[Any, int] | Exception
        try:
            self._outcome = read()
        except Exception as error:
            self._outcome = error

    def __call__(self) -> tuple[Any, int]:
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
    return dataset._opener() if isinstance(dataset, ViewReader) else _SequenceSamples(dataset)


class Fetch:
    """Opens the dataset once in each process, and makes sure that all of them see the same data."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, batch_size: int) -> None:
        self._dataset, self._collate_fn, self._batch_size = dataset, collate_fn, batch_size
        self._open: tuple[int, Samples] | None = None
        self._identity: dict[str, Any] | None = None

    @property
    def samples(self) -> Samples:
        if self._open is None or self._open[0] != os.getpid():
            samples = open_samples(self._dataset)
            identity = {
                "view": samples.description,
                "data_fingerprint": samples.fingerprint,
                "num_samples": samples.length,
            }
            if self._identity not in (None, identity):
                samples.close()
                raise ShardCorruptError(
                    f"The data changed while a loader was using it: it was {self._identity}, and is now {identity}. "
                    "Make a new loader."
                )
            self._open, self._identity = (os.getpid(), samples), identity
        return self._open[1]

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint knows the data by. It outlasts `close`."""
        if self._identity is None:
            _ = self.samples
        return dict(self._identity or {})

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened is not None and opened[0] == os.getpid():
            opened[1].close()

    def batches(
        self,
        steps: Steps,
        order: Order,
        permutation: Permutation,
        workers: Workers,
        finish: Callable[[Any], Any] | None,
    ) -> Generator[Any, None, None]:
        """Run one pass. `finish` is applied to each batch in this process."""
        samples, in_background = self.samples, bool(workers.number or workers.prefetch)
        most = samples.group_size if in_background or self._collate_fn is not None else samples.draft_size
        size = max(1, most // self._batch_size) if samples.divisible else 1
        if in_background and self._collate_fn is not None:  # It may be slow, so run no further ahead than was asked.
            size = max(1, min(size, workers.prefetch // (2 * (workers.number or 1))))
        method = workers.method if workers.number else "thread"
        tasks: Iterable[Any] = steps.groups(permutation, size)
        job: Callable[[Any], Iterator[Any]] = self
        windows, windows_ahead = self._windows(steps, order, method)
        if windows is not None:
            plans = (map(self._read, window.groups(permutation, size)) for window in windows)
            tasks, job = read_windows(plans, windows_ahead), self._finish
            if method == "process" and self._collate_fn is not None:
                tasks = map(_Finished, tasks)
            else:
                method = "thread"  # What was read lies in this process, and there is no collate_fn to share out.
        elif in_background and method == "thread" and self._collate_fn is None and samples.rows is not None:
            job, finish = partial(self._in_one_piece, finish), None
        if in_background:
            from guideloom.engine._workers import in_parallel

            ahead = max(workers.number, -(-workers.prefetch // size))
            yield from in_parallel(job, tasks, workers=workers.number or 1, method=method, ahead=ahead, finish=finish)
        else:
            for batch in self._inline(tasks) if windows is None else (b for task in tasks for b in job(task)):
                yield batch if finish is None else finish(batch)

    def _windows(self, steps: Steps, order: Order, method: str) -> tuple[Iterator[Steps] | None, int]:
        """Return the runs of steps that share their requests, if that pays, and how many to have under way."""
        samples = self.samples
        if isinstance(samples, _SequenceSamples):
            return None, 0
        if isinstance(order, BlockShuffle) and not samples.endless:
            return block_windows(steps, samples, order), 1
        if method == "thread" and is_remote(samples):  # Worker processes each make their own requests.
            return scattered_windows(steps, samples), 2
        return None, 0

    def __call__(self, task: Task) -> Iterator[Any]:
        return self._batches(*run(self._read(task)))

    def _in_one_piece(self, finish: Callable[[Any], Any] | None, task: Task) -> Iterator[Any]:
        """Finish a group before cutting it. Threads gain from a few long copies: each one hands the GIL over."""
        group, steps = run(self._read(task))
        whole = group if steps == 1 else cut(group, 0, steps * self._batch_size)
        return self._batches(whole if finish is None else finish(whole), steps)

    def _finish(self, read: Callable[[], tuple[Any, int]]) -> Iterator[Any]:
        return self._batches(*read())

    def _inline(self, tasks: Iterable[Task]) -> Iterator[Any]:
        """Do the tasks in this thread, with the next one's reads requested in advance."""
        plans = map(self._read, tasks)
        for group in map(run, plans) if isinstance(self.samples, _SequenceSamples) else run_ahead(plans):
            yield from self._batches(*group)

    def _read(self, task: Task) -> Plan[tuple[Any, int]]:
        (indices, steps), samples = task, self.samples
        read = samples.items if self._collate_fn is not None else samples.draft if steps > 1 else samples.batch
        return (yield from read(indices)), steps

    def _batches(self, group: Any, steps: int) -> Iterator[Any]:
        size = self._batch_size
        for start in range(0, steps * size, size):
            batch = group if steps == 1 else cut(group, start, start + size)
            yield batch if self._collate_fn is None else self._collate_fn(batch)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}
