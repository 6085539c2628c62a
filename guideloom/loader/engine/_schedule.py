"""How the steps of an epoch are read: `schedule_for` decides, and `run_epoch` does it.

A *task* is some steps in a row, which are read with one plan. Where a request is slow, many tasks share their requests,
and form a *read group*. The schedule changes only the speed: every schedule gives the same batches.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, count
from typing import Any, Literal, NamedTuple

from guideloom._core.workers import Workers, in_background
from guideloom._io import Plan, ReadAhead, jointly
from guideloom.loader.engine._batch_maker import BatchFinisher, BatchMaker, BatchTask
from guideloom.views import Info
from guideloom.views.order import BoundOrder, EpochSteps

_SCATTERED_SAMPLES, _SCATTERED_BYTES = 2048, 16 * 2**20  # The most in a read group of scattered samples.


class ReadSchedule(NamedTuple):
    """Who reads an epoch, how many steps at a time, and how far ahead."""

    # The caller's thread, ahead of the workers; one more thread, also ahead of them; or each worker, for its own task.
    reader: Literal["caller", "thread", "worker"]
    workers: Workers  # They make the batches.
    steps_in_a_read: int
    steps_in_a_task: int  # Fewer than in a read only if the reader is a thread. The workers then share each read.
    cuts_batches: bool  # Whether a task's batches are cut from one large batch.
    read_groups: Iterator[EpochSteps] | None = None
    depth: int = 1  # How many reads, or read groups, are under way beyond the one in use.


def schedule_for(
    info: Info, steps: EpochSteps, workers: Workers, has_user_code: bool, order_groups: Iterator[EpochSteps] | None
) -> ReadSchedule:
    """Decide how to read. `order_groups` are the read groups that the order asks for, if it has any."""
    if order_groups is not None and not has_user_code:  # The caller reads, which leaves nothing for a process to do.
        workers = workers._replace(method="thread")
    large_read = max(1, info.lazy_group_size // steps.batch_size)
    task = _steps_for_a_worker(info, steps, workers, has_user_code) if workers.in_background else large_read
    has_threads = workers.in_background and not workers.are_processes
    # Threads gain from a few long copies, since each copy hands the GIL over.
    cuts_batches = has_threads and not has_user_code and info.samples.rows is not None
    schedule = ReadSchedule("caller", workers, task, task, cuts_batches)

    if order_groups is not None:
        return schedule._replace(read_groups=order_groups)
    if info.is_remote and not workers.are_processes:
        return schedule._replace(read_groups=_scattered_groups(info, steps), depth=2)
    if cuts_batches and info.reads_in_place:  # Such plans hold the GIL, so a few large ones are best.
        return schedule._replace(reader="thread", steps_in_a_read=large_read)
    return schedule._replace(reader="worker") if workers.in_background else schedule


def _steps_for_a_worker(info: Info, steps: EpochSteps, workers: Workers, has_user_code: bool) -> int:
    size = info.group_size // steps.batch_size
    if has_user_code:  # It may be slow, so run no further ahead than was asked.
        size = min(size, workers.prefetch // (2 * (workers.number or 1)))
    return max(1, size)


def _scattered_groups(info: Info, steps: EpochSteps) -> Iterator[EpochSteps]:
    """Cut the steps into read groups. The first has one step, so that the first batch comes at once."""
    samples = min(_SCATTERED_SAMPLES, _SCATTERED_BYTES // max(1, info.samples.stored_size))
    most = max(1, samples // steps.batch_size)
    ramp = [4**power for power in range(6) if 4**power < most]
    return steps.cut_at(chain(ramp, count(most, most)))


def run_epoch(
    maker: BatchMaker,
    steps: EpochSteps,
    order: BoundOrder,
    seed: int,
    epoch: int,
    workers: Workers,
    finish: BatchFinisher | None,
) -> Generator[Any, None, None]:
    """Return the batches of the steps. `finish` is applied to each batch last, always in the caller's process."""
    view = maker.dataset.view
    info = view.info
    permutation = order.permutation(seed, epoch, view.lengths)
    order_groups = order.read_groups(steps, epoch, info.samples.stored_size, view.block_rounds)
    has_user_code = maker.collate_fn is not None or info.runs_user_code
    schedule = schedule_for(info, steps, workers, has_user_code, order_groups)
    workers, size = schedule.workers, schedule.steps_in_a_task
    worker_seed = seed if workers.are_seeded and has_user_code else None

    def tasks_of(run: EpochSteps) -> Iterator[BatchTask]:
        grow = schedule.read_groups is None  # A read group arrives all at once, so small tasks would not come sooner.
        for indices, starts in run.tasks(permutation, schedule.steps_in_a_read, grow=grow):
            yield BatchTask(indices, starts, epoch, worker_seed)

    def batches_of(tasks: Iterator[BatchTask]) -> Generator[Any, None, None]:
        if workers.are_processes:
            return workers.run(maker.batches, map(maker.pickled, tasks), size, finish)
        return workers.run(partial(maker.batches, finish=finish, as_slices=schedule.cuts_batches), tasks, size)

    def batches_of_shared(reads: Iterator[BatchTask]) -> Generator[Any, None, None]:
        with closing(in_background(reads, 1)) as tasks:
            yield from batches_of(part for task in tasks for part in task.parts(size, steps.batch_size))

    if schedule.reader == "worker":
        return batches_of(tasks_of(steps))
    reads: Iterator[BatchTask]
    if schedule.read_groups is None:
        reads = ReadAhead(map(maker.read, tasks_of(steps)), schedule.depth)
    else:
        reads = _read_in_groups((map(maker.read, tasks_of(group)) for group in schedule.read_groups), schedule.depth)
    return batches_of_shared(reads) if schedule.reader == "thread" else batches_of(reads)


def _read_in_groups(groups: Iterable[Iterable[Plan[BatchTask]]], depth: int) -> Iterator[BatchTask]:
    """Yield each plan's result, in order, with `depth` more groups under way."""
    ahead = ReadAhead(map(jointly, groups), depth)
    for finishers in map(deque, ahead):
        while finishers:
            yield finishers.popleft()()
            ahead.poll()
