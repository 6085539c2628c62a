"""Shuffled reading of JPEGs of about 100 KB, against LitData, WebDataset and a folder of files.

Every contender gives batches of 64 records to the same function, in its workers if it has any. That function either
hashes every byte or decodes with Pillow, and an epoch counts only if its results add up to those of all the images.
Each contender is credited with its best setting. GuideLoom and the folder shuffle all images. LitData shuffles chunks
and within them, and WebDataset shuffles tars and a buffer of 1,000. Only GuideLoom checks what it reads.
"""

import argparse
import gc
import io
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import litdata
import numpy as np
import torch
import webdataset
import xxhash
from _harness import bytes_from_disk, evict, in_memory, interleaved, scratch, seconds, table, target
from _images import jpegs
from litdata.streaming import Cache
from PIL import Image

import guideloom as gl

BATCH, SHARDS, CORES = 64, 16, len(os.sched_getaffinity(0))
OURS, LOOP = "GuideLoom", "A folder, in a bare loop"
Work = Callable[[list[dict[str, Any]]], int]


def hashed(records: list[dict[str, Any]]) -> int:
    return sum(xxhash.xxh3_64_intdigest(record["jpg"]) + int(record["cls"]) for record in records)


def decoded(records: list[dict[str, Any]]) -> int:
    pixels = (np.asarray(Image.open(io.BytesIO(record["jpg"]))) for record in records)
    return sum(int(image[-1].sum()) + int(record["cls"]) for image, record in zip(pixels, records, strict=True))


def write(root: Path, count: int) -> None:
    for name in ("folder", "webdataset"):
        (root / name).mkdir()
    storage = gl.DocumentStorage(root / "ours", gl.DocumentFieldsFormat())
    per_shard = -(-count // SHARDS)
    chunks = Cache(str(root / "litdata"), chunk_size=per_shard)
    tars = webdataset.ShardWriter(str(root / "webdataset/%04d.tar"), maxcount=per_shard, verbose=0)
    with storage.sync_writer() as writer, tars:
        for number, (jpeg, label) in enumerate(jpegs(count)):
            record = chunks[number] = {"jpg": jpeg, "cls": label}
            writer.append(number // per_shard, record)
            tars.write({"__key__": f"{number:07d}", **record})
            (root / f"folder/{label}").mkdir(exist_ok=True)
            (root / f"folder/{label}/{number:07d}.jpg").write_bytes(jpeg)
    storage.seal()
    chunks.done()
    chunks.merge()


class Folder:
    """As torchvision's ImageFolder, but it gives the bytes."""

    def __init__(self, folder: Path) -> None:
        self.files = [(str(path), int(path.parent.name)) for path in sorted(folder.glob("*/*.jpg"))]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.files[index]
        with open(path, "rb", buffering=0) as file:
            return {"jpg": file.read(), "cls": label}


class BareLoop:
    """The least that can read a folder: no loader, workers or checkpoints."""

    def __init__(self, folder: Path, work: Work) -> None:
        self.files, self.work = Folder(folder), work

    def __iter__(self) -> Iterator[int]:
        order = np.random.default_rng().permutation(len(self.files)).tolist()
        for first in range(0, len(order), BATCH):
            yield self.work([self.files[index] for index in order[first : first + BATCH]])


def ours(
    folder: Path, work: Work, backend: gl.Backend | None = None, check: bool = True, **options: Any
) -> Iterable[int]:
    options |= {"local_batch_size": BATCH, "shuffle": True, "drop_last": False}
    return gl.BatchLoader.from_storage(gl.open_storage(folder, read_interface=backend, check=check), work, **options)


def torch_options(work: Work, num_workers: int) -> dict[str, Any]:
    return {"batch_size": BATCH, "collate_fn": work, "num_workers": num_workers}


def from_folder(folder: Path, work: Work, num_workers: int) -> Iterable[int]:
    options = torch_options(work, num_workers)
    return torch.utils.data.DataLoader(Folder(folder), shuffle=True, persistent_workers=num_workers > 0, **options)


def from_litdata(folder: Path, work: Work, num_workers: int) -> Iterable[int]:
    dataset, options = litdata.StreamingDataset(str(folder), shuffle=True), torch_options(work, num_workers)
    return litdata.StreamingDataLoader(dataset, persistent_workers=num_workers > 0, **options)


def from_webdataset(folder: Path, work: Work, num_workers: int) -> Iterable[int]:
    dataset = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=100).shuffle(1000)
    return torch.utils.data.DataLoader(dataset, persistent_workers=num_workers > 0, **torch_options(work, num_workers))


CONTENDERS: dict[str, tuple[str, Callable[..., Iterable[int]]]] = {
    OURS: ("ours", ours),
    "LitData": ("litdata", from_litdata),
    "WebDataset": ("webdataset", from_webdataset),
    "A folder, in torch's DataLoader": ("folder", from_folder),
    LOOP: ("folder", BareLoop),
}


def settings(name: str, cold: bool) -> dict[str, dict[str, Any]]:
    """Try as many workers as there are cores and, where they wait for the disk, more."""
    counts = [CORES, 4 * CORES] if cold else [CORES]
    if name == LOOP:
        return {"no workers": {}}
    if name != OURS:
        return {"no workers": {"num_workers": 0}} | {f"{n} processes": {"num_workers": n} for n in counts}
    threads = {f"{n} threads": {"num_workers": n, "prefetch": 4 * n} for n in counts}
    processes = {f"{CORES} processes": {**threads[f"{CORES} threads"], "parallel_method": "process"}}
    return {"no workers": {}} | threads | processes


def rate(loader: Iterable[int], count: int, expected: int) -> float:
    results: list[int] = []
    time = seconds(lambda: results.extend(loader))
    assert sum(results) == expected
    return count / time


def from_disk(folder: Path, make: Callable[[], Iterable[int]], measure: Callable[[Iterable[int]], float]) -> float:
    loader = make()
    evict(folder)
    before = bytes_from_disk()
    found = measure(loader)
    del loader
    gc.collect()  # That ends the peers' workers, whose bytes are counted only then.
    share = (bytes_from_disk() - before) / sum(path.stat().st_size for path in folder.rglob("*.*"))
    assert share > 0.9, f"Only {share:.0%} of {folder} came from the disk."
    return found


def in_child(function: Callable[..., float], *arguments: Any) -> float:
    """Leave nothing mapped, since that could not be evicted. LitData keeps its last chunks for the process's life."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def trials(root: Path, work: Work, cold: bool) -> dict[str, Callable[[], float]]:
    """Give a function for each contender and setting, which returns the images a second of a whole epoch."""
    measure = partial(rate, count=len(Folder(root / "folder")), expected=sum(BareLoop(root / "folder", work)))
    found = {}
    for name, (folder, kind) in CONTENDERS.items():
        for label, setting in settings(name, cold).items():
            make = partial(kind, root / folder, work, **setting)
            if cold:
                found[f"{name}: {label}"] = partial(in_child, from_disk, root / folder, make, measure)
            else:
                found[f"{name}: {label}"] = partial(measure, make())
                found[f"{name}: {label}"]()  # The first epoch starts the workers.
    if cold:
        make = partial(ours, root / "ours", work, gl.PosixPreadIO(), num_workers=4 * CORES, prefetch=16 * CORES)
        name = f"GuideLoom by pread, as past 64 GiB: {4 * CORES} threads"
        found[name] = partial(in_child, from_disk, root / "ours", make, measure)
    else:
        found["GuideLoom with check=False: no workers"] = partial(measure, ours(root / "ours", work, check=False))
    return found


def best(title: str, rates: dict[str, float]) -> dict[str, float]:
    table(title, rates, "images/s")
    return {name: max(rate for trial, rate in rates.items() if trial.startswith(f"{name}:")) for name in CONTENDERS}


def lead(rates: dict[str, float], at_least: float) -> None:
    for name, rate in rates.items():
        if name != OURS:
            target(f"against {name}", rates[OURS] / rate, at_least=at_least)


def fio(folder: Path, count: int) -> float:
    """Return the images a second that the bytes of fio's random reads, of an image's size at depth 64, come to."""
    paths = sorted(folder.glob("*.rows"))
    size, files = sum(path.stat().st_size for path in paths) / count, ":".join(path.name for path in paths[:128])
    options = f"--rw=randread --bs={round(size / 4096) * 4}k --iodepth=64 --ioengine=libaio --direct=1 --readonly"
    command = ["fio", "--name=limit", "--output-format=json", *options.split(), f"--filename={files}"]
    return float(json.loads(subprocess.check_output(command, cwd=folder))["jobs"][0]["read"]["bw_bytes"] / size)


def warm(root: Path, rounds: int) -> None:
    with in_memory(root):
        records = list(gl.DocumentDataset(gl.open_storage(root / "ours")))
        random.shuffle(records)
        limit = {
            "Limit: the hashing alone, of bytes in memory": lambda: len(records) / seconds(lambda: hashed(records))
        }
        lead(best("Warm, hashing every byte", interleaved(trials(root, hashed, False) | limit, rounds)), 3)


def cold(root: Path, rounds: int) -> None:
    limit = {"Limit: fio": partial(fio, root / "ours", len(Folder(root / "folder")))} if shutil.which("fio") else {}
    rates = interleaved(trials(root, hashed, True) | limit, rounds)
    found = best("Cold, hashing every byte", rates)
    if limit:
        target("share of fio", found[OURS] / rates["Limit: fio"], at_least=0.8)


def decoding(root: Path, rounds: int) -> None:
    with in_memory(root):
        lead(best("Warm, decoding with Pillow", interleaved(trials(root, decoded, False), rounds)), 1)


PARTS = {"cold": cold, "warm": warm, "decoding": decoding}  # Cold is first, while nothing is mapped.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PARTS), help="Run one part.")
    parser.add_argument("--images", type=int, default=8192, help="How many to read. An eighth as many are decoded.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the data here, and use it again.")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with nullcontext(arguments.folder) if arguments.folder else scratch() as root:
        for part in [arguments.only] if arguments.only else PARTS:
            count = arguments.images // 8 if part == "decoding" else arguments.images
            if not (data := root / str(count)).exists():
                data.mkdir(parents=True)
                write(data, count)
            PARTS[part](data, arguments.rounds)


if __name__ == "__main__":
    main()
