"""Shuffled int64 batches of 32 x 2048 from 2 GiB of uint16 in 64 shards, with default settings.

Measures warm and cold speed against a bare `np.memmap` loop, workers, a cold scan, start-up time and private memory.
"""

import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from _harness import bytes_from_disk, evict, in_memory, interleaved, scratch, seconds, table, target

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    PosixPreadIO,
    StatefulDataLoader,
    StreamDataset,
    StreamNumpyFormat,
    StreamStorage,
    merge,
    open_storage,
)

SHARDS, SHARD_TOKENS, BATCH, LENGTH = 64, 2**24, 32, 2048
WINDOWS = SHARDS * SHARD_TOKENS // LENGTH


def write(folder: Path) -> None:
    storage = StreamStorage(folder, StreamNumpyFormat([("tokens", "u2")]))
    rng = np.random.default_rng(0)
    with storage.sync_writer() as writer:
        for shard in range(SHARDS):
            rows = rng.integers(50_257, size=SHARD_TOKENS, dtype=np.uint16).view([("tokens", "u2")])
            ends = np.cumsum(rng.lognormal(5.7, 1, SHARD_TOKENS // 400).astype(int) + 2)  # About 500 tokens each.
            writer.extend(shard, np.split(rows, ends[ends < SHARD_TOKENS]))
    storage.seal()


def ours(folder: Path, masked: bool = False, **changes: object) -> Iterator[object]:
    storage = open_storage(folder)
    view = (
        CausalLMDataset(storage, LENGTH, shift_labels=True, document_masking=True)
        if masked
        else StreamDataset(storage, LENGTH)
    )
    options = {"local_batch_size": BATCH, "shuffle": True, "device": "cpu", **changes}
    with StatefulDataLoader(view, **options) as loader:
        while True:
            yield from loader


def shuffled_batches() -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(WINDOWS).reshape(-1, BATCH)


def memmap_loop(folder: Path) -> Iterator[object]:
    maps = [np.memmap(path, np.uint16, "r") for path in sorted(folder.glob("*.rows"))]
    for indices in shuffled_batches():
        places = [divmod(index * LENGTH, SHARD_TOKENS) for index in indices.tolist()]
        windows = [maps[shard][start : start + LENGTH] for shard, start in places]
        yield torch.from_numpy(np.stack(windows).astype(np.int64))


def ram_gather(folder: Path) -> Iterator[object]:
    windows = np.concatenate([np.fromfile(path, np.uint16) for path in sorted(folder.glob("*.rows"))])
    windows = windows.reshape(WINDOWS, LENGTH)
    for indices in shuffled_batches():
        yield torch.from_numpy(windows[indices].astype(np.int64))


def rate(batches: Iterable[object], count: int) -> float:
    return count * BATCH / seconds(lambda: sum(1 for _ in islice(batches, count)))


def warm(folder: Path) -> None:
    loaders = {"GuideLoom": ours(folder), "np.memmap loop": memmap_loop(folder), "RAM gather": ram_gather(folder)}
    for batches in loaders.values():
        rate(batches, WINDOWS // BATCH)
    rates = interleaved({name: lambda batches=batches: rate(batches, 8192) for name, batches in loaders.items()}, 7)
    table("Warm: after one epoch", rates, "windows/s")
    target("against the np.memmap loop", rates["GuideLoom"] / rates["np.memmap loop"], at_least=2.5)
    target("share of the RAM gather", rates["GuideLoom"] / rates["RAM gather"], at_least=0.55)


def cold(folder: Path) -> None:
    overread: dict[str, list[float]] = {}

    def measure(name: str, loader: Callable[[Path], Iterator[object]], count: int) -> Callable[[], float]:
        def once() -> float:
            evict(folder)
            before, result = bytes_from_disk(), rate(loader(folder), count)
            overread.setdefault(name, []).append((bytes_from_disk() - before) / (count * BATCH * LENGTH * 2))
            return result

        return once

    # The loop's read-around pulls the whole dataset into memory within 300 batches, so only its first ones are cold.
    runs = {"GuideLoom": (ours, 1000), "np.memmap loop": (memmap_loop, 50)}
    rates = interleaved({name: measure(name, *run) for name, run in runs.items()})
    table("Cold: opening included", rates, "windows/s")
    table("Cold: bytes read for each byte used", {name: np.median(ratios) for name, ratios in overread.items()}, "")
    target("against the np.memmap loop", rates["GuideLoom"] / rates["np.memmap loop"], at_least=10)
    target("bytes read for each byte used", np.median(overread["GuideLoom"]), at_most=2.5)


def waiting(batches: Iterator[object]) -> float:
    """Return the percentage of its time that a loop waits, when each step is 5 ms with the GIL released."""
    waited = 0.0
    for _ in range(300):
        waited += seconds(lambda: next(batches))
        time.sleep(0.005)
    return 100 * waited / (waited + 300 * 0.005)


def workers(folder: Path, *, masked: bool) -> None:
    loaders = {
        "inline": ours(folder, masked),
        "prefetch=32": ours(folder, masked, prefetch=32),
        "2 threads, prefetch=32": ours(folder, masked, num_workers=2, prefetch=32),
        "2 processes, prefetch=32": ours(folder, masked, num_workers=2, prefetch=32, parallel_method="process"),
    }
    for batches in reversed(loaders.values()):  # Processes first, so that they are forked without threads.
        rate(batches, WINDOWS // BATCH // (4 if masked else 1) - 1)
    count, title = (1024, "Masked batches") if masked else (4096, "Windows")
    rates = interleaved({name: lambda batches=batches: rate(batches, count) for name, batches in loaders.items()})
    table(f"{title}, warm, with workers", rates, "windows/s")
    target("2 threads, against inline", rates["2 threads, prefetch=32"] / rates["inline"], at_least=1.4)
    loaders["limit: a list of ready tensors"] = iter([{"tokens": row} for row in torch.zeros(1000, 1)].pop, None)
    waits = interleaved({name: lambda batches=batches: waiting(batches) for name, batches in loaders.items()}, 3)
    table("Time that a 5 ms step waits for data", waits, "%")
    target("with 2 threads", waits["2 threads, prefetch=32"], at_most=1)


def scan(folder: Path) -> None:
    def from_disk(read: Callable[[], object]) -> float:
        # A virtual machine may give idle memory back to its host. Without this pass, whoever comes first pays for it.
        evict(folder)
        read()
        evict(folder)
        return 2048 / seconds(read)

    def numpy_epoch(backend: PosixPreadIO | None = None) -> None:
        storage = open_storage(folder, read_interface=backend)
        with BatchLoader.from_storage(storage, sequence_length=LENGTH, local_batch_size=BATCH) as loader:
            deque(loader, 0)

    readers = {
        "NumPy batches": numpy_epoch,
        "NumPy batches, with PosixPreadIO": lambda: numpy_epoch(PosixPreadIO()),
        "int64 tensors": lambda: rate(ours(folder, shuffle=False), WINDOWS // BATCH),
        "cat": lambda: subprocess.run(["cat", *sorted(folder.glob("*.rows"))], stdout=subprocess.DEVNULL, check=True),
    }
    rates = interleaved({name: lambda read=read: from_disk(read) for name, read in readers.items()}, 9)
    table("A cold pass in order", rates, "MiB/s")
    target("NumPy batches, as a share of cat", rates["NumPy batches"] / rates["cat"], at_least=0.8)
    target("int64 tensors, as a share of cat", rates["int64 tensors"] / rates["cat"], at_least=0.8)


OPEN = """
import sys, guideloom
storage = guideloom.open_storage(sys.argv[1])
batches = iter(guideloom.BatchLoader.from_storage(storage, sequence_length=2048, local_batch_size=32, shuffle=True))
next(batches)
"""
MEMORY = f"""{OPEN}
peak = 0
for step, _ in zip(range(16_000), batches):
    if step % 100 == 0:
        peak = max(peak, int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
print(peak * 1024 / 1e6)
"""


def python(code: str, *arguments: object) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], text=True, env=environment)


def start_and_memory(folder: Path, larger: Path) -> None:
    programs = {"import, open and first NumPy batch": OPEN, "import numpy": "import numpy"}
    times = interleaved(
        {n: lambda code=code: seconds(lambda: python(code, folder)) for n, code in programs.items()}, 15
    )
    table("Start-up: a whole process", times, "s")
    target("against importing NumPy", times["import, open and first NumPy batch"] / times["import numpy"], at_most=2)
    merge([folder] * 10, larger)
    sizes = {"2 GiB in 64 shards": folder, "20 GiB in 640 shards (hard links)": larger}
    memory = interleaved({name: lambda path=path: float(python(MEMORY, path)) for name, path in sizes.items()}, 3)
    table("Peak private memory over 16,000 batches", memory, "MB")
    target("the larger of the two", max(memory.values()), at_most=100)


if __name__ == "__main__":
    with scratch() as root:
        write(root / "data")
        cold(root / "data")
        scan(root / "data")
        evict(root / "data")
        with in_memory(root / "data"):
            warm(root / "data")
            workers(root / "data", masked=False)
            workers(root / "data", masked=True)
            start_and_memory(root / "data", root / "larger")
