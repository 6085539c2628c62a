"""Warm, shuffled int64 batches of 32 x 2048 from the training views, and the time that packing takes to plan.

Documents have log-normal lengths with a mean of about 500 tokens. Name parts to run only those: batches, packing.
"""

import sys
import tracemalloc
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from _harness import interleaved, scratch, seconds, table, target

from guideloom import (
    CausalLMDataset,
    MixedDataset,
    PackedDataset,
    StatefulDataLoader,
    StreamDataset,
    StreamNumpyFormat,
    StreamStorage,
    View,
    merge,
    open_storage,
)

BATCH, LENGTH, SOURCES = 32, 2048, 100


def write(folder: Path, documents: int, seed: int, dtype: str = "u2") -> list[int]:
    """Write one shard, and return its documents' lengths."""
    rng = np.random.default_rng(seed)
    lengths = np.ceil(rng.lognormal(np.log(500) - 0.5, 1, documents)).astype(np.int64)
    tokens = rng.integers(np.iinfo(dtype).max, size=lengths.sum(), dtype=dtype).view([("tokens", dtype)])
    storage = StreamStorage(folder, StreamNumpyFormat(tokens.dtype))
    with storage.sync_writer() as writer:
        writer.extend(0, (tokens[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()])))
    storage.seal()
    return lengths.tolist()


def ours(view: View) -> Iterator[object]:
    with StatefulDataLoader(view, local_batch_size=BATCH, shuffle=True, device="cpu") as loader:
        while True:
            yield from loader


def memmap_loop(folder: Path) -> Iterator[object]:
    """Yield tokens only: no labels, no positions."""
    maps = [np.memmap(path, np.uint16, "r") for path in sorted(folder.glob("*.rows"))]
    places = np.array([(n, row * LENGTH) for n, rows in enumerate(maps) for row in range(len(rows) // LENGTH)])
    rng = np.random.default_rng(0)
    while True:
        for chosen in places[rng.permutation(len(places))[len(places) % BATCH :]].reshape(-1, BATCH, 2):
            windows = [maps[shard][start : start + LENGTH] for shard, start in chosen.tolist()]
            yield torch.from_numpy(np.stack(windows).astype(np.int64))


def rate(batches: Iterator[object], count: int = 2048) -> float:
    return count * BATCH / seconds(lambda: sum(1 for _ in islice(batches, count)))


def batches(root: Path) -> None:
    """Read the same 0.5 GB as one dataset of 100 shards, and as a mix of 100 datasets."""
    folders = [root / f"source-{number}" for number in range(SOURCES)]
    for number, folder in enumerate(folders):
        write(folder, 5000, number)
    merge(folders, root / "all")
    whole, weights = open_storage(root / "all"), {folder.name: 1 + n % 3 for n, folder in enumerate(folders)}

    def masked(storage: StreamStorage) -> View:
        return CausalLMDataset(storage, LENGTH, shift_labels=True, document_masking=True)

    def mixed(make) -> View:
        return MixedDataset({f.name: make(open_storage(f)) for f in folders}, weights, num_samples=10**9)

    loaders = {
        "np.memmap loop, tokens only": memmap_loop(root / "all"),
        "CausalLMDataset": ours(CausalLMDataset(whole, LENGTH, shift_labels=True)),
        "CausalLMDataset, masked": ours(masked(whole)),
        "CausalLMDataset, masked, mix of 100": ours(mixed(masked)),
        "PackedDataset": ours(PackedDataset(whole, LENGTH, shift_labels=True)),
        "StreamDataset": ours(StreamDataset(whole, LENGTH)),
        "StreamDataset, mix of 100": ours(mixed(lambda storage: StreamDataset(storage, LENGTH))),
    }
    for loader in loaders.values():
        rate(loader, 4096)
    rates = interleaved({name: lambda loader=loader: rate(loader) for name, loader in loaders.items()}, 7)
    table("Warm batches", rates, "windows/s")
    one = rates["CausalLMDataset, masked"]
    target("masked, against the np.memmap loop", one / rates["np.memmap loop, tokens only"], at_least=0.7)
    target("masked, 100 sources against one", rates["CausalLMDataset, masked, mix of 100"] / one, at_least=0.5)
    target("plain, 100 sources against one", rates["StreamDataset, mix of 100"] / rates["StreamDataset"], at_least=0.5)


def packing(root: Path) -> None:
    """Time opening a `PackedDataset`, which reads the lengths and packs them. 10M is the same shard ten times."""
    lengths = write(root / "1M", 10**6, 0, "u1")
    merge([root / "1M"] * 10, root / "10M")
    for name, all_lengths, rounds in ("1M", lengths, 5), ("10M", lengths * 10, 3):

        def pack(folder: Path = root / name) -> float:
            return PackedDataset(open_storage(folder), LENGTH, shift_labels=True).report().fill

        work = {"packing": pack, "sorted": lambda values=all_lengths: sorted(values)}
        times = interleaved({key: lambda job=job: seconds(job) for key, job in work.items()}, rounds)
        table(f"{name} documents", times, "s")
        target("against sorted", times["packing"] / times["sorted"], at_most=15)
        tracemalloc.start()
        target("fill, in percent", 100 * pack(), at_least=99)
        table("Peak memory while packing", {name: tracemalloc.get_traced_memory()[1] / 1e6}, "MB")
        tracemalloc.stop()


if __name__ == "__main__":
    for part in sys.argv[1:] or ("batches", "packing"):
        with scratch() as root:
            {"batches": batches, "packing": packing}[part](root)
