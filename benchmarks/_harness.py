"""What the benchmarks share: interleaved timing, cache control and the report."""

import ctypes
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


@contextmanager
def scratch() -> Iterator[Path]:
    """Give a folder that is removed afterwards. For cold figures, TMPDIR must be on a real disk."""
    with tempfile.TemporaryDirectory(prefix="guideloom-benchmark-") as folder:
        yield Path(folder)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int = 5) -> dict[str, float]:
    """Measure each contender in turn, `rounds` times over, so that drift hits all alike. Return the medians."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def evict(folder: Path) -> None:
    """Drop a folder's files from the page cache. Pages that a process still has mapped stay."""
    for path in folder.rglob("*"):
        if path.is_file():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


@contextmanager
def in_memory(folder: Path) -> Iterator[None]:
    """Lock a folder's files into the page cache, if permitted: some virtual machines drop idle pages within seconds."""
    with ExitStack() as maps:
        for path in folder.rglob("*"):
            if path.is_file() and path.stat().st_size:
                with path.open("rb") as stream:
                    mapped = maps.enter_context(mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ))
                    while stream.read(2**20):
                        pass
                address = np.frombuffer(mapped, np.uint8).ctypes.data
                ctypes.CDLL(None).mlock(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)))
        yield


def bytes_from_disk() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def table(title: str, results: Mapping[str, float], unit: str) -> None:
    print(f"\n{title}")
    for name, value in results.items():
        print(f"  {name:<52}{value:>14,.{0 if value >= 1000 else 3}f} {unit}", flush=True)


def target(name: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
    """Print a figure beside its target."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    goal = f"at least {at_least:g}" if at_least is not None else f"at most {at_most:g}"
    print(f"  {name:<52}{value:>14,.3f} (target: {goal}; {'met' if met else 'MISSED'})", flush=True)
