"""Speed and memory of the running process, and the disk's own speed."""

import json
import subprocess
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from _peers.workloads import Workload, check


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
    check(work, batches)
    peak = private_megabytes()
    for _ in range(5):
        speed(batches, work, 0.25)
        peak = max(peak, private_megabytes())
    while True:
        speed(batches, work, 0.03)  # The others have emptied the processor's caches.
        yield speed(batches, work, 0.25), (peak := max(peak, private_megabytes())) - before


def fio_reads(folder: Path) -> float:
    """Return the random 4 KiB reads a second that fio gets from these files at depth 64."""
    files = ":".join(path.name for path in sorted(folder.glob("*.rows"))[:128])  # Its options hold 4,096 characters.
    options = "--rw=randread --bs=4k --iodepth=64 --ioengine=libaio --direct=1 --runtime=1 --time_based --readonly"
    report = subprocess.check_output(
        ["fio", "--name=limit", "--output-format=json", *options.split(), f"--filename={files}"], cwd=folder
    )
    return float(json.loads(report)["jobs"][0]["read"]["iops"])
