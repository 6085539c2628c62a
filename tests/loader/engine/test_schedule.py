"""Which way of reading is chosen. All ways give the same batches, so only these tests see a wrong choice."""

from types import SimpleNamespace

import pytest

from guideloom._core.workers import Workers
from guideloom.loader.engine._schedule import schedule_for
from guideloom.views.order import EpochSteps

STEPS = EpochSteps(length=8000, offset=0, batch_size=8, rank=0, world_size=1, drop_last=False)
NONE, THREADS, PROCESSES = Workers(0, "thread", 0), Workers(2, "thread", 8), Workers(2, "process", 8)


def schedule(workers, *, user_code=False, blocks=False, rows=16, in_place=True, remote=False):
    samples = SimpleNamespace(rows=rows, stored_size=32)
    info = SimpleNamespace(
        samples=samples, group_size=64, lazy_group_size=512, reads_in_place=in_place, is_remote=remote
    )
    return schedule_for(info, STEPS, workers, user_code, STEPS.cut_at([400, 1000]) if blocks else None)


@pytest.mark.parametrize(
    ("workers", "situation", "expected"),
    [
        (NONE, {}, ("caller", NONE, 64, 64, False, None, 1)),
        (THREADS, {}, ("thread", THREADS, 64, 8, True, None, 1)),
        (THREADS, {"in_place": False}, ("worker", THREADS, 8, 8, True, None, 1)),
        (THREADS, {"rows": None}, ("worker", THREADS, 8, 8, False, None, 1)),
        (THREADS, {"user_code": True}, ("worker", THREADS, 2, 2, False, None, 1)),
        (PROCESSES, {}, ("worker", PROCESSES, 8, 8, False, None, 1)),
        (PROCESSES, {"remote": True}, ("worker", PROCESSES, 8, 8, False, None, 1)),
    ],
)
def test_without_read_groups(workers, situation, expected):
    assert schedule(workers, **situation) == expected


def test_scattered_remote_samples_are_read_in_growing_groups():
    chosen = schedule(THREADS, remote=True)
    assert (chosen.reader, chosen.depth) == ("caller", 2)
    assert [group.total for group in chosen.read_groups] == [1, 3, 12, 48, 192, 256, 256, 232]


@pytest.mark.parametrize("user_code", [False, True])
def test_the_caller_reads_an_orders_groups_and_processes_run_only_the_users_code(user_code):
    chosen = schedule(PROCESSES, blocks=True, remote=True, user_code=user_code)
    assert (chosen.reader, chosen.depth, chosen.workers.are_processes) == ("caller", 1, user_code)
    assert [group.total for group in chosen.read_groups] == [400, 600]
