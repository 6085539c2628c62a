"""Batches of 32 x 2048 from 1 GiB of uint16 in 32 shards, on a loopback server that adds 30 ms to each request.

Measures the full and the block shuffle over HTTP and over S3, with default settings, and how well each order mixes.
Arguments choose among the parts: http, s3, mixing, checks and mix.
"""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from _harness import interleaved, scratch, seconds, table, target
from fsspec.asyn import sync

from guideloom import (
    BatchLoader,
    BlockShuffle,
    CausalLMDataset,
    MixedDataset,
    StreamNumpyFormat,
    StreamStorage,
    open_storage,
)

SHARDS, SHARD_TOKENS, BATCH, LENGTH, RANKS = 32, 2**24, 32, 2048, 4
WINDOWS, WINDOW_BYTES = SHARDS * SHARD_TOKENS // LENGTH, 2 * LENGTH


def write(folder: Path, seed: int = 0) -> None:
    storage = StreamStorage(folder, StreamNumpyFormat([("tokens", "u2")]))
    tokens = np.random.default_rng(seed).integers(50_257, size=SHARD_TOKENS, dtype=np.uint16)
    with storage.sync_writer() as writer:
        for shard in range(SHARDS):
            writer.append(shard, {"tokens": tokens})
    storage.seal()


@contextmanager
def server(folder: Path) -> Iterator[str]:
    command = [sys.executable, str(Path(__file__).with_name("_slow_server.py")), str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


class Store:
    def __init__(self, host: str, protocol: str, folder: Path) -> None:
        self.host, self.url, self.options = host, f"{host}/bucket/data", {}
        if protocol == "s3":
            self.url, self.options = "s3://bucket/data", {"endpoint_url": host, "key": "testing", "secret": "testing"}
        self.shards = [f"{self.url}/{path.name}" for path in sorted(folder.glob("*.rows"))]
        pool = {"config_kwargs": {"max_pool_connections": SHARDS}} if protocol == "s3" else {}
        self.filesystem = fsspec.filesystem(protocol, **self.options, **pool)
        self.storage = open_storage(self.url, storage_options=self.options)

    def counts(self) -> list[int]:
        return json.loads(fsspec.filesystem("http").cat_file(f"{self.host}/counts"))

    def load(self, steps: int | None = None, **options: Any) -> float:
        """Return windows a second, opening included."""
        loader = BatchLoader.from_storage(self.storage, sequence_length=LENGTH, local_batch_size=BATCH, **options)
        taken = seconds(lambda: sum(1 for _ in islice(loader, steps)))
        windows = (steps or len(loader)) * BATCH
        loader.close()
        return windows / taken

    def one_at_a_time(self, count: int = 25) -> float:
        starts = (np.random.default_rng(0).integers(WINDOWS // SHARDS, size=count) * WINDOW_BYTES).tolist()
        read = self.filesystem.cat_file
        return count / seconds(
            lambda: [read(self.shards[0], start=start, end=start + WINDOW_BYTES) for start in starts]
        )

    def download(self, at_once: int) -> float:
        """Fetch every shard into memory and drop it, so that no disk is involved."""

        async def fetch(shards: list[str]) -> None:
            for shard in shards:
                await self.filesystem._cat_file(shard, start=0, end=2 * SHARD_TOKENS)

        async def fetch_all() -> None:
            await asyncio.gather(*(fetch(self.shards[first::at_once]) for first in range(at_once)))

        return WINDOWS / seconds(lambda: sync(self.filesystem.loop, fetch_all))


def speed(store: Store, title: str) -> None:
    contenders = {
        "one request at a time": store.one_at_a_time,
        "full shuffle": lambda: store.load(100, shuffle=True),
        "block shuffle": lambda: store.load(shuffle=BlockShuffle()),
        "downloading the shards, 8 at a time": lambda: store.download(8),
        "downloading the shards, all at once": lambda: store.download(SHARDS),
    }
    rates = interleaved(contenders, 3)
    table(title, rates, "windows/s")
    download = max(rate for name, rate in rates.items() if name.startswith("downloading"))
    target("full shuffle against one at a time", rates["full shuffle"] / rates["one request at a time"], at_least=30)
    target("block shuffle, share of the faster download", rates["block shuffle"] / download, at_least=0.5)


def mixing(shuffle: bool | BlockShuffle) -> tuple[float, float, float]:
    """Score global batches on the worst case: data that is sorted into 32 sources.

    Returns the share of samples that would have to change source for a batch, and for 32 batches in a row, to match
    the dataset, and the share that have one of their 8 nearest neighbours in their batch.
    """
    loader = BatchLoader(range(WINDOWS), local_batch_size=WINDOWS, shuffle=shuffle)
    order = np.array(loader.sample_ids(0))

    def skew(size: int) -> float:
        counts = np.array([np.bincount(run * 32 // WINDOWS, minlength=32) for run in order.reshape(-1, size)])
        return np.abs(counts / size - 1 / 32).sum(axis=1).mean() / 2

    near = np.diff(np.sort(order.reshape(-1, BATCH * RANKS))) <= 4
    paired = np.pad(near, ((0, 0), (1, 0))) | np.pad(near, ((0, 0), (0, 1)))
    return skew(BATCH * RANKS), skew(32 * BATCH * RANKS), paired.mean()


def traffic(store: Store, shuffle: bool | BlockShuffle, share: int = 1) -> tuple[int, float]:
    """Return an epoch's requests over all ranks, and the most bytes that a rank got for each that it used.

    With `share`, only that fraction of the epoch is run, by splitting it between more ranks, and then scaled up.
    """
    requests, overread = 0, 0.0
    store.counts()
    for rank in range(RANKS):
        store.load(shuffle=shuffle, rank=rank, world_size=RANKS * share)
        made, received = store.counts()
        requests, overread = requests + made * share, max(overread, received * RANKS * share / (WINDOWS * WINDOW_BYTES))
    return requests, overread


def orders(store: Store) -> None:
    print(f"\nAn epoch of {WINDOWS:,} windows on {RANKS} ranks (the full shuffle's traffic is scaled up from 1/32)")
    print(f"  {'':<42}{'requests':>10}{'bytes/used':>12}{'skew, 1':>10}{'skew, 32':>10}{'neighbours':>12}")
    results = []
    for shuffle in (True, BlockShuffle(), BlockShuffle(64, 768), BlockShuffle(1024, 48)):
        results.append(traffic(store, shuffle, 32 if shuffle is True else 1))
        (requests, overread), (one, many, paired) = results[-1], mixing(shuffle)
        name = "full shuffle" if shuffle is True else repr(shuffle)
        print(f"  {name:<42}{requests:>10,}{overread:>12.2f}{one:>10.1%}{many:>10.1%}{paired:>12.1%}", flush=True)
    target("block shuffle, % of the full shuffle's requests", 100 * results[1][0] / results[0][0], at_most=1)
    target("block shuffle, bytes for each used, worst rank", results[1][1], at_most=1.2)


def checks(store: Store) -> None:
    """Count what checking adds to one rank's requests."""
    runs = {
        "full shuffle, 100 batches": (100, True),
        "block shuffle": (None, BlockShuffle()),
        "in order": (None, False),
    }
    for name, (steps, shuffle) in runs.items():
        requests = {}
        for check in True, False:
            store.storage = open_storage(store.url, storage_options=store.options, check=check)
            store.counts()
            store.load(steps, shuffle=shuffle)
            requests[f"check={check}"] = store.counts()[0]
        table(f"Requests: {name}", requests, "")
        target("more with checks, in percent", 100 * (requests["check=True"] / requests["check=False"] - 1), at_most=10)


def mix(store: Store, root: Path) -> None:
    """Count the traffic of a mix of five sources, of 1 GiB each, of which a run reads 100,000 windows."""
    weights, samples = {"a": 50, "b": 25, "c": 15, "d": 8, "e": 2}, 100_000
    for seed, name in enumerate(weights, 1):
        write(root / "bucket" / name, seed=seed)
    sources = {
        name: CausalLMDataset(open_storage(f"{store.host}/bucket/{name}"), LENGTH, shift_labels=True)
        for name in weights
    }
    print(f"\nA mix of five sources, {samples:,} windows (the full shuffle's traffic is scaled up from 40 steps)")
    print(f"  {'':<52}{'requests':>10}{'bytes/used':>12}{'windows/s':>12}")
    results = []
    for shuffle, ranks, steps in (None, RANKS, 40), (BlockShuffle(), RANKS, None), (BlockShuffle(), 3, None):
        view, requests, overread, rates = MixedDataset(sources, weights, num_samples=samples, shuffle=shuffle), 0, 0, []
        for rank in range(ranks):
            with BatchLoader(view, local_batch_size=BATCH, rank=rank, world_size=ranks) as loader:
                if steps:  # The end of the epoch, so that nothing is read ahead and then left unused.
                    loader.load_state_dict(
                        loader.state_dict() | {"observation_offset": samples - steps * BATCH * ranks}
                    )
                store.counts()
                used = BATCH * (steps or len(loader))
                rates.append(used / seconds(partial(sum, (1 for _ in loader))))
            made, received = store.counts()
            requests += made * samples // (used * ranks)
            overread = max(overread, received / (used * WINDOW_BYTES))
        results.append((requests, overread))
        name = f"{shuffle or 'full shuffle'} on {ranks} ranks"
        print(f"  {name:<52}{requests:>10,}{overread:>12.2f}{np.median(rates):>12,.0f}", flush=True)
    target("block shuffle, % of the full shuffle's requests", 100 * results[1][0] / results[0][0], at_most=5)
    target("block shuffle, bytes for each used, worst rank", results[1][1], at_most=1.5)


if __name__ == "__main__":
    with scratch() as root, server(root) as host:
        write(root / "bucket/data")
        for part in sys.argv[1:] or ["http", "s3", "mixing", "checks", "mix"]:
            store = Store(host, "s3" if part == "s3" else "http", root / "bucket/data")
            if part in ("http", "s3"):
                speed(store, f"Over {part.upper()}, in one process")
            elif part == "mix":
                mix(store, root)
            else:
                {"mixing": orders, "checks": checks}[part](store)
