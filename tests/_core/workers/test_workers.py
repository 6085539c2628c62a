import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from functools import partial
from unittest.mock import mock_open

import numpy as np
import psutil
import pytest
from support import counting_storage, run

from guideloom import BatchLoader
from guideloom._core.workers import default_workers, in_parallel
from guideloom.errors import WorkerError

MODES = {
    "inline": {},
    "prefetch": {"prefetch": 8},
    "threads": {"num_workers": 3},
    "processes": {"num_workers": 3, "parallel_method": "process"},
}


@pytest.fixture(autouse=True)
def nothing_is_left():
    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())
    yield
    assert {thread for thread in threading.enumerate() if thread.name != "guideloom-hints"} <= threads
    assert set(multiprocessing.active_children()) <= children


@pytest.fixture(params=MODES)
def mode(request):
    return MODES[request.param]


@pytest.mark.parametrize("method", ["thread", "process"])
@pytest.mark.parametrize("workers", [0, 1, 3, 16])
def test_batches_do_not_depend_on_workers(tmp_path, workers, method):
    storage = counting_storage(tmp_path, [60, 43])
    options = {"sequence_length": 1, "local_batch_size": 10, "shuffle": True, "drop_last": False}
    loader = BatchLoader.from_storage(storage, num_workers=workers, parallel_method=method, **options)
    expected = [loader.sample_ids(step) for step in range(11)]
    assert [batch["tokens"].ravel().tolist() for batch in loader] == expected


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def failing_collate(fail, samples):
    if samples[0]["tokens"][0] == 50:
        fail()
    return int(samples[0]["tokens"][0])


def throw(kind, *arguments):
    raise kind(*arguments)


def failing_loader(path, fail, options):
    storage = counting_storage(path, [103])
    return BatchLoader.from_storage(
        storage, partial(failing_collate, fail), sequence_length=1, local_batch_size=10, **options
    )


def until_it_fails(loader, expected):
    batches, seen = iter(loader), []
    with pytest.raises(expected) as caught:
        seen.extend(batches)
    assert (seen, loader.state_dict()["observation_offset"]) == ([0, 10, 20, 30, 40], 50)
    with pytest.raises(expected):  # Asking again must not look like the end of the epoch.
        next(batches)
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("kind", "expected"), [(KeyError, KeyError), (StopIteration, RuntimeError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_an_error_reaches_the_caller_in_its_turn(tmp_path, mode, kind, expected):
    report = until_it_fails(failing_loader(tmp_path, partial(throw, kind, "the cause"), mode), expected)
    assert "the cause" in report and "in failing_collate" in report


@pytest.mark.slow
def test_an_error_that_cannot_be_pickled_still_arrives(tmp_path):
    loader = failing_loader(tmp_path, partial(throw, Unpicklable, "the", "cause"), MODES["processes"])
    assert "Unpicklable: the cause" in until_it_fails(loader, WorkerError)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_dead_worker_is_an_error(tmp_path):
    assert "exit code -9" in until_it_fails(failing_loader(tmp_path, die, MODES["processes"]), WorkerError)


def test_a_sequence_that_raises_stop_iteration_does_not_shorten_the_epoch(mode):
    class Stops(list):
        def __getitem__(self, index):
            return throw(StopIteration) if index == 5 else index

    with pytest.raises(RuntimeError):
        list(BatchLoader(Stops(range(9)), **mode))


@pytest.mark.parametrize("ending", ["break", "close"])
def test_leaving_early_ends_the_workers(mode, ending):
    loader = BatchLoader(range(1000), **mode)
    gc.disable()
    try:
        if ending == "break":
            for _ in loader:
                break
        else:
            with loader:
                next(batches := iter(loader))
            assert batches is not None
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("guideloom_")]
    finally:
        gc.enable()
    assert loader.state_dict()["observation_offset"] == 1


STUCK = """
import multiprocessing, signal, sys, threading, time, guideloom

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with Ctrl-C ignored.
multiprocessing.set_start_method("fork")  # No other method finds a function in a program that has no file.

def collate(samples):
    time.sleep(0 if samples[0] < 3 else float(sys.argv[2]))
    return samples[0]

loader = guideloom.BatchLoader(range(10**6), collate, num_workers=2, parallel_method=sys.argv[1])
try:
    for last in loader:
        if last == 2:
            print(flush=True)
except KeyboardInterrupt:
    print(loader.state_dict()["observation_offset"] - last, threading.active_count(), multiprocessing.active_children())
"""


def stuck(*arguments):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    program = subprocess.Popen([sys.executable, "-c", STUCK, *arguments], start_new_session=True, **streams)
    program.stdout.readline()
    return program


@pytest.mark.slow
@pytest.mark.parametrize(("method", "delay"), [("thread", "1"), ("process", "1000")])
def test_ctrl_c(method, delay):
    program = stuck(method, delay)
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=120) == ("1 1 []\n", "")


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_parent():
    program = stuck("process", "1000")
    assert len(psutil.Process(program.pid).children()) >= 2
    program.kill()
    assert program.communicate(timeout=120) == ("", "")  # The pipes close only when the workers are gone too.


START_METHODS = """
import multiprocessing, sys
from guideloom import BatchLoader, StreamDataset, open_storage

def batches(loader):
    loader.set_epoch(0)
    return [batch["tokens"].tolist() for batch in loader]

def in_child(loader, reader, expected):
    assert batches(loader) == expected and reader[3]["tokens"][0] == 6

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[2])
    view = StreamDataset(open_storage(sys.argv[1]), 2)
    options = dict(local_batch_size=5, shuffle=True, num_workers=2)
    loader, reader = BatchLoader(view, **options), view.sync_reader().open()
    expected = batches(loader)
    assert batches(BatchLoader(view, parallel_method="process", **options)) == expected
    loader.set_epoch(0)
    under_way = iter(loader)
    first = next(under_way), reader[0]
    child = multiprocessing.Process(target=in_child, args=(loader, reader, expected))
    child.start()
    child.join()
    assert [batch["tokens"].tolist() for batch in under_way] == expected[1:]
    sys.exit(child.exitcode)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_reading_in_the_parent_and_then_in_children(tmp_path, method):
    counting_storage(tmp_path / "data", [70, 130])
    (tmp_path / "script.py").write_text(START_METHODS)
    assert run(sys.executable, tmp_path / "script.py", tmp_path / "data", method, timeout=300).returncode == 0


def test_kept_batches_never_change(tmp_path, mode):
    storage, before = counting_storage(tmp_path, [20_000, 20_000]), psutil.Process().num_fds()
    with BatchLoader.from_storage(storage, sequence_length=4, local_batch_size=2, **mode) as loader:
        kept = [batch["tokens"] for batch in loader]
    assert len(kept) == 5000 and psutil.Process().num_fds() <= before
    kept[1000][:] = 0
    assert np.flatnonzero(np.ravel(kept) != np.arange(40_000)).tolist() == list(range(8000, 8008))


def test_default_workers_follow_the_quota_and_the_affinity(monkeypatch):
    """The machine has 64 cores, of which this process may use 4. There are a quarter more workers than CPUs."""
    context, exists = importlib.import_module("loky.backend.context"), os.path.exists
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max" or exists(path))
    for quota, workers in [("150000", 3), ("50000", 2), ("6400000", 5), ("max", 5)]:
        monkeypatch.setattr(context, "open", mock_open(read_data=f"{quota} 100000\n"), raising=False)
        assert default_workers() == workers


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_memoryviews_go_to_a_process_and_come_back(method):
    tasks = [[memoryview(b"warp and weft")[5:8]], [memoryview(b"")]]
    views = list(in_parallel(list, tasks, workers=1, method=method, ahead=2))
    assert [(type(view), bytes(view)) for view in views] == [(memoryview, b"and"), (memoryview, b"")]
    with pytest.raises(TypeError, match="cannot pickle memoryview"):  # A copy would not see later changes.
        list(in_parallel(list, [[memoryview(bytearray(2))]], workers=1, method="fork", ahead=1))
