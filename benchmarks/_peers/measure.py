"""Each measurement runs in a forked child: libraries are already imported, and nothing else carries over."""

import json
import os
import shutil
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil

from _peers.workloads import Workload, check


@contextmanager
def child(steps: Callable[[], Iterator[Any]]) -> Iterator[Callable[[], Any]]:
    """Run a generator in a child process. The function that is given back advances it by one result."""
    ours, theirs = Pipe()
    if not (pid := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            results = steps()
            while theirs.recv():
                theirs.send(next(results))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    theirs.close()

    def advance() -> Any:
        ours.send(True)
        return ours.recv()

    try:
        yield advance
    finally:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.waitpid(pid, 0)
        while any(_is_alive(process) for process in family[1:]):  # Their mappings would keep pages in the cache.
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def in_child(work: Callable[[], Any]) -> Any:
    with child(lambda: iter([work()])) as advance:
        return advance()


def speed(batches: Iterator[Any], work: Workload, seconds: float, most: int | None = None) -> float:
    """Return samples a second, over that time or that many batches."""
    count, start = 0, time.perf_counter()
    for _ in islice(batches, most):
        count += 1
        if time.perf_counter() - start > seconds:
            break
    return count * work.batch / (time.perf_counter() - start)


def _kilobytes(path: str, field: str) -> int:
    return int(Path(path).read_text().split(f"{field}:")[1].split()[0])


def private_megabytes() -> float:
    """Return this process's anonymous memory, plus what its workers hold beyond what they share with it."""
    workers = sum(_kilobytes(f"/proc/{p.pid}/smaps_rollup", "Private_Dirty") for p in psutil.Process().children(True))
    return (_kilobytes("/proc/self/status", "RssAnon") + workers) * 1024 / 1e6


def warm_rounds(open_batches: Callable[[], Iterator[Any]], work: Workload) -> Iterator[tuple[float, float]]:
    """Warm up, then yield a round's speed, with the most memory gained since before the data was opened."""
    before, batches = private_megabytes(), open_batches()
    check(work, next(batches))
    peak = private_megabytes()
    for _ in range(6):
        speed(batches, work, 0.25)
        peak = max(peak, private_megabytes())
    while True:
        speed(batches, work, 0.05)  # Use up what was prefetched while the others ran.
        yield speed(batches, work, 0.4), (peak := max(peak, private_megabytes())) - before


def fio_reads(folder: Path) -> float | None:
    """Return the random 4 KiB reads a second that fio gets from these files at depth 64, if fio is installed."""
    if not shutil.which("fio"):
        return None
    files = ":".join(path.name for path in sorted(folder.glob("*.rows"))[:128])  # Its options hold 4,096 characters.
    options = "--rw=randread --bs=4k --iodepth=64 --ioengine=libaio --direct=1 --runtime=1 --time_based --readonly"
    report = subprocess.check_output(
        ["fio", "--name=limit", "--output-format=json", *options.split(), f"--filename={files}"], cwd=folder
    )
    return float(json.loads(report)["jobs"][0]["read"]["iops"])
