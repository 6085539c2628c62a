"""Shuffled reading of JPEGs of about 100 KB, against LitData, WebDataset and a folder of files.

Every contender gives batches of 64 records to the same function, in its workers if it has any. That function either
hashes every byte or decodes with Pillow, and an epoch counts only if its results add up to those of all the images.
Each contender is credited with its best setting. GuideLoom and the folder shuffle all images. LitData shuffles chunks
and within them, and WebDataset shuffles tars and a buffer of 1,000. Only GuideLoom checks what it reads.
"""

import argparse
import io
import json
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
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

BATCH, SHARD_BYTES = 64, 64 * 2**20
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
    chunks, size = Cache(str(root / "litdata"), chunk_bytes=SHARD_BYTES), 0
    tars = webdataset.ShardWriter(str(root / "webdataset/%04d.tar"), maxsize=SHARD_BYTES, verbose=0)
    with storage.sync_writer() as writer, tars:
        for number, (jpeg, label) in enumerate(jpegs(count)):
            record = chunks[number] = {"jpg": jpeg, "cls": label}
            writer.append(size // SHARD_BYTES, record)
            tars.write({"__key__": f"{number:07d}", **record})
            (root / f"folder/{label}").mkdir(exist_ok=True)
            (root / f"folder/{label}/{number:07d}.jpg").write_bytes(jpeg)
            size += len(jpeg)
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


def ours(folder: Path, work: Work, **options: Any) -> Iterable[int]:
    options |= {"local_batch_size": BATCH, "shuffle": True, "drop_last": False}
    return gl.BatchLoader.from_storage(gl.open_storage(folder), work, **options)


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


WORKERS = [{"num_workers": number} for number in (0, 2, 8)]
OUR_WORKERS = [{}, {"num_workers": 2, "prefetch": 8}, {"num_workers": 2, "prefetch": 8, "parallel_method": "process"}]
CONTENDERS: dict[str, tuple[str, Callable[..., Iterable[int]], list[dict[str, Any]]]] = {
    OURS: ("ours", ours, OUR_WORKERS),
    "LitData": ("litdata", from_litdata, WORKERS),
    "WebDataset": ("webdataset", from_webdataset, WORKERS),
    "A folder, in torch's DataLoader": ("folder", from_folder, WORKERS),
    LOOP: ("folder", BareLoop, [{}]),
}


def trials(root: Path, work: Work, *, cold: bool) -> dict[str, Callable[[], float]]:
    """Give a function for each contender and setting, which returns the images a second of a whole epoch."""
    files = Folder(root / "folder")
    expected, size = sum(BareLoop(root / "folder", work)), sum(Path(path).stat().st_size for path, _ in files.files)

    def epoch(folder: Path, make: Callable[..., Iterable[int]], setting: dict[str, Any]) -> float:
        loader, results = make(folder, work, **setting), []
        if cold:
            evict(folder)
        else:
            sum(loader)  # This starts the workers.
        before, time = bytes_from_disk(), seconds(lambda: results.extend(loader))
        assert sum(results) == expected
        assert not cold or setting.get("num_workers") or bytes_from_disk() - before > 0.95 * size
        if isinstance(loader, gl.BatchLoader):
            loader.close()
        return len(files) / time

    return {
        f"{name}: {', '.join(map(str, setting.values())) or 0}": partial(epoch, root / folder, make, setting)
        for name, (folder, make, settings) in CONTENDERS.items()
        for setting in settings
    }


def best(title: str, rates: dict[str, float]) -> dict[str, float]:
    table(f"{title} (after the colon: workers, and our prefetch)", rates, "images/s")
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


def warm(root: Path, work: Work, title: str, at_least: float, rounds: int) -> None:
    with in_memory(root):
        lead(best(title, interleaved(trials(root, work, cold=False), rounds)), at_least)


def cold(root: Path, count: int, rounds: int) -> None:
    limit = {"fio": partial(fio, root / "ours", count)} if shutil.which("fio") else {}
    rates = interleaved(trials(root, hashed, cold=True) | limit, rounds)
    found = best("Cold, hashing every byte", rates)
    if limit:
        target("share of fio", found[OURS] / rates["fio"], at_least=0.8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["warm", "cold", "decoded"], help="Run one part.")
    parser.add_argument("--images", type=int, default=8192, help="How many to read. An eighth as many are decoded.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="Keep the data here, and use it again.")
    arguments = parser.parse_args()
    with nullcontext(arguments.folder) if arguments.folder else scratch() as root:
        for part in [arguments.only] if arguments.only else ["warm", "cold", "decoded"]:
            count = arguments.images // 8 if part == "decoded" else arguments.images
            if not (data := root / str(count)).exists():
                data.mkdir(parents=True)
                write(data, count)
            if part == "warm":
                warm(data, hashed, "Warm, hashing every byte", 3, arguments.rounds)
            elif part == "cold":
                cold(data, count, arguments.rounds)
            else:
                warm(data, decoded, "Warm, decoding with Pillow", 1, arguments.rounds)


if __name__ == "__main__":
    main()
