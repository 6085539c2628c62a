"""Our side of each benchmark that the release had. This file runs under both versions, so it uses the release's API.

A case is a generator of figures, one a round. As a program, this prints a figure of one case for each line of input.
"""

import gc
import os
import resource
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from _harness import evict, scratch, seconds

import guideloom as gl
from guideloom.corpus import build
from guideloom.data import DataLoader, Filter, Map, Pack

Figures = Iterator[float]
TOKENS = [("tokens", "u2")]
SETTINGS = {
    "": {},
    ", prefetch": {"prefetch": 32},
    ", 2 threads": {"num_workers": 2, "prefetch": 32},
    ", 2 processes": {"num_workers": 2, "prefetch": 32, "parallel_method": "process"},
}


class Case(NamedTuple):
    figures: Callable[[Path], Figures]  # Takes the folder of all the data.
    unit: str = "samples/s"  # A rate has a slash. Of the others, less is better.
    is_cold: bool = False


class Work(NamedTuple):
    folder: str
    view: Callable[[Path], Any]
    batch: int = 32
    collate: Callable[[list[Any]], Any] | None = None

    def loader(self, root: Path, **options: Any) -> Any:
        options = {"local_batch_size": self.batch, "shuffle": True, "device": "cpu", **options}
        return gl.StatefulDataLoader(self.view(root / self.folder), self.collate, **options)


def windows(folder: Path, length: int = 2048) -> Any:
    return gl.StreamDataset(gl.open_storage(folder), length)


def next_tokens(folder: Path, masked: bool = False) -> Any:
    return gl.CausalLMDataset(gl.open_storage(folder), 2048, shift_labels=True, document_masking=masked)


def documents(folder: Path) -> Any:
    return gl.DocumentDataset(gl.open_storage(folder))


def packs(folder: Path) -> Any:
    return gl.PackedDataset(gl.open_storage(folder), 2048, shift_labels=True)


def mixed(view: Callable[[Path], Any], folder: Path) -> Any:
    sources = {path.name: view(path) for path in sorted(folder.iterdir())}
    return gl.MixedDataset(sources, {name: 1 + number % 3 for number, name in enumerate(sources)}, num_samples=10**9)


def joined(samples: list[Any]) -> tuple[torch.Tensor, list[int]]:
    arrays = [sample["tokens"] for sample in samples]
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64)), list(map(len, arrays))


masked = partial(next_tokens, masked=True)
OF_PEERS = {
    "windows": Work("tokens", windows),
    "short windows": Work("tokens", partial(windows, length=512), 256),
    "documents": Work("tokens", documents, collate=joined),
    "masked": Work("tokens", masked),
    "spans": Work("spans", windows),
}
OF_TRAINING = {
    "next tokens": Work("tokens", next_tokens),
    "packs": Work("tokens", packs),
    "windows, mix of 100": Work("sources", partial(mixed, windows)),
    "masked, mix of 100": Work("sources", partial(mixed, masked)),
}


def forever(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader


def speed(batches: Iterator[Any], size: int, duration: float) -> float:
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration:
        next(batches)
        steps += 1
    return steps * size / elapsed


def warm(work: Work, options: dict[str, Any], root: Path) -> Figures:
    batches = forever(work.loader(root, **options))
    speed(batches, work.batch, 1.5)
    while True:
        speed(batches, work.batch, 0.03)  # Use up what was prefetched while the others ran.
        yield speed(batches, work.batch, 0.15)


def cold(work: Work, options: dict[str, Any], root: Path) -> Figures:
    """Read 2% of an epoch, counted from the first batch on."""

    def once() -> float:
        with work.loader(root, **options) as loader:
            next(batches := iter(loader))
            steps = len(loader) // 50
            return steps * work.batch / seconds(lambda: deque(islice(batches, steps), 0))

    while True:
        evict(root / work.folder)
        figure = once()
        gc.collect()  # Whatever is still mapped would stay in the page cache.
        yield figure


def first_batch(work: Work, share: float, root: Path) -> Figures:
    """Time the batch at a share of the epoch, in a new process that has its libraries imported."""
    while True:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            start, loader = time.perf_counter(), work.loader(root)
            if share:
                offset = int(share * len(loader)) * work.batch
                loader.load_state_dict(loader.state_dict() | {"observation_offset": offset})
            next(batches := iter(loader))  # noqa: F841
            os.write(writing, str(1000 * (time.perf_counter() - start)).encode())
            os._exit(0)
        os.close(writing)
        with os.fdopen(reading) as stream:
            figure = float(stream.read())
        os.waitpid(child, 0)
        yield figure


def waiting(options: dict[str, Any], root: Path) -> Figures:
    batches = forever(OF_PEERS["windows"].loader(root, **options))
    speed(batches, 32, 1.5)
    while True:
        waited = 0.0
        for _ in range(100):
            waited += seconds(lambda: next(batches))
            time.sleep(0.005)
        yield 100 * waited / (waited + 0.5)


def scan(loader: Any, backend: Any, root: Path, **options: Any) -> Figures:
    while True:
        evict(root / "tokens")
        storage = gl.open_storage(root / "tokens", read_interface=backend)
        with loader.from_storage(storage, sequence_length=2048, local_batch_size=32, **options) as batches:
            figure = 32 * len(batches) / seconds(partial(deque, batches, 0))
        gc.collect()
        yield figure


OPEN = """
import sys, guideloom
storage = guideloom.open_storage(sys.argv[1])
batches = iter(guideloom.BatchLoader.from_storage(storage, sequence_length=2048, local_batch_size=32, shuffle=True))
next(batches)
"""
MEMORY = f"""{OPEN}
peak = 0
for step, _ in enumerate(batches):
    if step % 100 == 0:
        peak = max(peak, int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
print(peak * 1024 / 1e6)
"""


def python(code: str, root: Path) -> str:
    return subprocess.check_output([sys.executable, "-P", "-c", code, root / "tokens"], text=True)


def repeated(measure: Callable[[Path], float], root: Path) -> Figures:
    while True:
        yield measure(root)


def timed(work: Callable[[Path], object]) -> Case:
    return Case(partial(repeated, lambda root: 1000 * seconds(lambda: work(root))), "ms")


def writing(write: Callable[[Path, Path], object], root: Path) -> Figures:
    with scratch() as folder:
        while True:
            shutil.rmtree(folder / "out", ignore_errors=True)
            os.sync()
            yield 1000 * seconds(lambda: write(root, folder / "out"))


def small_records(at_once: int, root: Path) -> Figures:
    rows = np.random.default_rng(0).integers(50_257, size=(20_000, 500), dtype=np.uint16)
    records = [{"tokens": tokens, "spans": [(500, {"id": number})]} for number, tokens in enumerate(rows)]

    def write(_: Path, folder: Path) -> None:
        with gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(TOKENS)).sync_writer() as writer:
            for first in range(0, len(records), at_once):
                if at_once == 1:
                    writer.append(0, records[first])
                else:
                    writer.extend(0, records[first : first + at_once])

    return writing(write, root)


def large_arrays(root: Path) -> Figures:
    array = np.random.default_rng(0).integers(50_257, size=2**25, dtype=np.uint16)

    def write(_: Path, folder: Path) -> None:
        with gl.StreamStorage(folder, gl.StreamNumpyFormat(TOKENS)).sync_writer() as writer:
            writer.extend(0, [{"tokens": array}] * 8)

    return writing(write, root)


def many_shards(backend: Any, root: Path) -> float:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    storage = gl.open_storage(root / "many", read_interface=backend)
    with gl.BatchLoader.from_storage(storage, sequence_length=512, local_batch_size=32, shuffle=True) as loader:
        return 80_000 / seconds(lambda: deque(loader, 0))


def foreign(view: Callable[[Path], Any], name: str, root: Path) -> float:
    with gl.BatchLoader(view(root / "foreign" / name), local_batch_size=32, shuffle=True) as loader:
        next(batches := iter(loader))
        return 200 * 32 / seconds(lambda: deque(islice(batches, 200), 0))


def record_loader(_: Path) -> Figures:
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(4.6, 0.7, 10_000).astype(int), 1, 512)
    records = [{"tokens": rng.integers(50_000, size=length, dtype=np.int32)} for length in lengths]
    operations = [
        Map(lambda record: {"tokens": record["tokens"] + 1}),
        Filter(lambda record: len(record["tokens"]) >= 32),
        Pack(512, keys="tokens", position_key="positions"),
    ]
    while True:
        yield len(records) / seconds(lambda: list(DataLoader(records, operations=operations, batch_size=32)))


def remote(protocol: str, shuffle: Any, steps: int | None, root: Path) -> float:
    host, name = os.environ["SLOW_SERVER"], f"{root.name}/tokens"
    options = {"endpoint_url": host, "key": "testing", "secret": "testing"} if protocol == "s3" else {}
    storage = gl.open_storage(f"s3://{name}" if protocol == "s3" else f"{host}/{name}", storage_options=options)
    loader = gl.BatchLoader.from_storage(storage, sequence_length=2048, local_batch_size=32, shuffle=shuffle)
    taken = seconds(lambda: deque(islice(loader, steps), 0))
    loader.close()
    return 32 * (steps or len(loader)) / taken


def tokenize(root: Path, output: Path) -> None:
    build(root / "text/corpus", output, tokenizer=str(root / "text/tokenizer.json"))


def all_cases() -> Iterator[tuple[str, Case]]:
    for name, work in OF_PEERS.items():
        for setting, options in islice(SETTINGS.items(), 4 if name == "windows" else 3):
            yield f"warm: {name}{setting}", Case(partial(warm, work, options))
        for setting, options in islice(SETTINGS.items(), 3):
            yield f"cold: {name}{setting}", Case(partial(cold, work, options), is_cold=True)
        yield f"start: {name}", Case(partial(first_batch, work, 0), "ms")
        yield f"start: {name}, resumed", Case(partial(first_batch, work, 0.9), "ms")
    for name, work in OF_TRAINING.items():
        yield f"warm: {name}", Case(partial(warm, work, {}))
    for setting, options in SETTINGS.items():
        yield f"wait: a 5 ms step{setting}", Case(partial(waiting, options), "%")
    yield "scan: arrays", Case(partial(scan, gl.BatchLoader, None), is_cold=True)
    yield "scan: arrays, with pread", Case(partial(scan, gl.BatchLoader, gl.PosixPreadIO()), is_cold=True)
    yield "scan: tensors", Case(partial(scan, gl.StatefulDataLoader, None, device="cpu"), is_cold=True)
    yield "process: time to a batch", timed(partial(python, OPEN))
    yield "process: private memory", Case(partial(repeated, lambda root: float(python(MEMORY, root))), "MB")
    yield "packing: a plan", timed(lambda root: packs(root / "tokens").report())
    yield "records: map, filter, pack", Case(record_loader)
    yield "shards: opening 10,000", timed(lambda root: gl.open_storage(root / "many").sync_reader().open().close())
    for backend in gl.MmapIO(), gl.PosixPreadIO(), gl.SeekIO():
        yield f"shards: an epoch with {backend}", Case(partial(repeated, partial(many_shards, backend)))
    for tool, name in ("Megatron", "export"), ("datatrove", "web.ds"):
        yield f"foreign: {tool}, opening", timed(lambda root, name=name: gl.open_storage(root / "foreign" / name))
        for title, view in ("next tokens", next_tokens), ("masked", masked), ("documents", documents):
            yield f"foreign: {tool}, {title}", Case(partial(repeated, partial(foreign, view, name)))
    for protocol in "http", "s3":
        for title, shuffle, steps in ("full", True, 100), ("block", gl.BlockShuffle(), None):
            figures = partial(repeated, partial(remote, protocol, shuffle, steps))
            yield f"remote: {protocol}, {title} shuffle", Case(figures)
    yield "writing: append", Case(partial(small_records, 1), "ms")
    yield "writing: extend", Case(partial(small_records, 200), "ms")
    yield "writing: large arrays", Case(large_arrays, "ms")
    for title, write in {
        "from datatrove": lambda root, output: gl.convert(root / "foreign/web.ds", output),
        "to Megatron": lambda root, output: gl.convert(root / "foreign/ours", output / "data", to="megatron"),
        "build": tokenize,
    }.items():
        yield f"writing: {title}", Case(partial(writing, write), "ms")


CASES = dict(all_cases())

if __name__ == "__main__":
    figures = CASES[sys.argv[1]].figures(Path(sys.argv[2]))
    for _ in sys.stdin:
        print(next(figures), flush=True)
