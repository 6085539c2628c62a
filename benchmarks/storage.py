"""Writing small records and large arrays, and opening a dataset of 10,000 shards."""

import json
import os
import resource
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from _harness import interleaved, scratch, seconds, table, target

import guideloom as gl

TOKENS = [("tokens", "u2")]


def fresh(folder: Path, write: Callable[[Path], None]) -> Callable[[], float]:
    def measure() -> float:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()
        return seconds(lambda: write(folder))

    return measure


def small_records(root: Path) -> None:
    records = list(np.random.default_rng(0).integers(50_257, size=(20_000, 500), dtype=np.uint16))

    def extend(folder: Path) -> None:
        with gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(TOKENS)).sync_writer() as writer:
            for first in range(0, len(records), 200):
                numbered = enumerate(records[first : first + 200], first)
                writer.extend(0, [{"tokens": tokens, "spans": [(500, {"id": number})]} for number, tokens in numbered])

    def append(folder: Path) -> None:
        with gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(TOKENS)).sync_writer() as writer:
            for number, tokens in enumerate(records):
                writer.append(0, {"tokens": tokens, "spans": [(500, {"id": number})]})

    def per_token(folder: Path) -> None:
        """Store each row with its span's number, one element at a time. It neither checks nor syncs."""
        with (folder / "rows").open("wb") as stream:
            for number, tokens in enumerate(records):
                rows = np.empty(len(tokens), [("span", "<i4"), ("token", "<u2")])
                spans, rows["token"] = rows["span"], tokens
                for place in range(len(tokens)):
                    spans[place] = number
                stream.write(rows)

    times = interleaved({write.__name__: fresh(root / write.__name__, write) for write in (extend, append, per_token)})
    table("Writing 20,000 records of 500 tokens, one span each", {n: 10 / t for n, t in times.items()}, "M tokens/s")
    target("extend with lists of 200, against the loop", times["per_token"] / times["extend"], at_least=10)
    target("append, against the loop", times["per_token"] / times["append"], at_least=10)
    target("bytes a token", sum(path.stat().st_size for path in (root / "extend").iterdir()) / 1e7, at_most=2.1)


def large_arrays(root: Path) -> None:
    array = np.random.default_rng(0).integers(50_257, size=2**25, dtype=np.uint16)

    def ours(folder: Path) -> None:
        with gl.StreamStorage(folder, gl.StreamNumpyFormat(TOKENS)).sync_writer() as writer:
            writer.extend(0, [{"tokens": array}] * 8)

    def to_file(folder: Path) -> None:
        with (folder / "rows").open("wb") as stream:
            for _ in range(8):
                array.tofile(stream)
            os.fsync(stream)

    times = interleaved({"GuideLoom": fresh(root / "ours", ours), "tofile and fsync": fresh(root / "raw", to_file)})
    table("Writing 8 arrays of 64 MiB", {name: 512 / time for name, time in times.items()}, "MiB/s")
    target("share of tofile and fsync", times["tofile and fsync"] / times["GuideLoom"], at_least=0.5)


def many_shards(folder: Path) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    storage = gl.StreamStorage(folder, gl.StreamNumpyFormat("u4"))
    with storage.sync_writer() as writer:
        for shard, rows in enumerate(np.arange(10_000 * 4096, dtype="u4").reshape(10_000, -1)):
            writer.append(shard, rows)
    storage.seal()
    manifest = (folder / "manifest.json").read_bytes()
    opening = {
        "open_storage and a reader": lambda: gl.open_storage(folder).sync_reader().open().close(),
        "json.loads of the manifest": lambda: json.loads(manifest),
    }
    times = interleaved({name: lambda work=work: 1000 * seconds(work) for name, work in opening.items()}, 9)
    table("Opening 10,000 shards", times, "ms")
    target("against json.loads", times["open_storage and a reader"] / times["json.loads of the manifest"], at_most=10)

    def epoch(backend: gl.Backend) -> float:
        options = {"sequence_length": 512, "local_batch_size": 32, "shuffle": True}
        firsts: list[np.ndarray] = []
        with gl.BatchLoader.from_storage(gl.open_storage(folder, read_interface=backend), **options) as loader:
            time = seconds(lambda: firsts.extend(batch[:, 0].copy() for batch in loader))
        assert np.array_equal(np.sort(np.concatenate(firsts)), 512 * np.arange(80_000))
        return 80_000 / time

    backends = (gl.MmapIO(), gl.PosixPreadIO(), gl.SeekIO())
    rates = interleaved({repr(backend): lambda backend=backend: epoch(backend) for backend in backends}, 3)
    table("A shuffled epoch over them with 256 descriptors, each sample once", rates, "windows/s")


if __name__ == "__main__":
    with scratch() as root:
        small_records(root)
        large_arrays(root)
        many_shards(root / "many")
