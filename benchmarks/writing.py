"""Writing JPEGs of about 100 KB, against LitData, WebDataset and a folder of files.

Every contender lists a folder of JPEG files that are in the page cache, and stores each one's bytes and class, with the
same number of forked processes. LitData's writer is called directly, which spares it the seconds that `optimize` takes
to start. GuideLoom alone computes checksums, keeps origins, and syncs what it wrote before it returns. So each run is
timed twice: until the call returns, and until a `sync` after it does, when every contender's data is on the disk.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import litdata
import webdataset
import xxhash
from _harness import in_memory, scratch, seconds, table, target
from _images import jpegs
from litdata.streaming import Cache

import guideloom as gl

SHARD_BYTES = 64 * 2**20
OURS, CEILING = "GuideLoom", "For scale: all bytes into one file a process"


def record(path: Path) -> dict[str, Any]:
    return {"jpg": path.read_bytes(), "cls": int(path.parent.name)}


def one_record(path: Path) -> Iterator[dict[str, Any]]:
    yield record(path)


def ours(source: Path, output: Path, workers: int) -> None:
    gl.corpus.write(source, output, one_record, workers=workers)


def in_processes(write: Callable[[list[Path], Path, int], None], source: Path, output: Path, workers: int) -> None:
    paths = [Path(folder, name) for folder, _, names in sorted(os.walk(source)) for name in sorted(names)]
    output.mkdir()
    shares = [paths[len(paths) * rank // workers : len(paths) * (rank + 1) // workers] for rank in range(workers)]
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=write, args=(share, output, rank)) for rank, share in enumerate(shares)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0


def to_folder(paths: list[Path], output: Path, rank: int) -> None:
    for label in {path.parent.name for path in paths}:
        (output / label).mkdir(exist_ok=True)
    for path in paths:
        sample = record(path)
        with open(f"{output}/{sample['cls']}/{path.name}", "wb") as file:
            file.write(sample["jpg"])


def to_tars(paths: list[Path], output: Path, rank: int) -> None:
    with webdataset.ShardWriter(f"{output}/{rank}-%04d.tar", maxsize=SHARD_BYTES, verbose=0) as tars:
        for path in paths:
            tars.write({"__key__": path.stem, **record(path)})


def to_chunks(paths: list[Path], output: Path, rank: int) -> None:
    chunks = Cache(str(output / str(rank)), chunk_bytes=SHARD_BYTES)
    for number, path in enumerate(paths):
        chunks[number] = record(path)
    chunks.done()
    chunks.merge()


def to_one_file(paths: list[Path], output: Path, rank: int) -> None:
    with open(output / str(rank), "wb") as file:
        for path in paths:
            file.write(record(path)["jpg"])


def from_ours(output: Path) -> Iterator[Any]:
    with gl.DocumentDataset(gl.open_storage(output)).sync_reader() as reader:
        yield from reader


def from_folder(output: Path) -> Iterator[Any]:
    return map(record, output.glob("*/*.jpg"))


def from_tars(output: Path) -> Iterator[Any]:
    return iter(webdataset.WebDataset(sorted(map(str, output.iterdir())), shardshuffle=False))


def from_chunks(output: Path) -> Iterator[Any]:
    for folder in output.iterdir():
        yield from litdata.StreamingDataset(str(folder))


# How each writes, and how that is read back to check it.
CONTENDERS: dict[str, tuple[Callable[[Path, Path, int], None], Any]] = {
    OURS: (ours, from_ours),
    "LitData": (partial(in_processes, to_chunks), from_chunks),
    "WebDataset": (partial(in_processes, to_tars), from_tars),
    "A folder of files": (partial(in_processes, to_folder), from_folder),
    CEILING: (partial(in_processes, to_one_file), None),
}


def checksum(records: Iterator[Any]) -> int:
    return sum(xxhash.xxh3_64_intdigest(each["jpg"]) + int(each["cls"]) for each in records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with scratch() as root:
        source, output, size = root / "source", root / "output", 0
        for number, (jpeg, label) in enumerate(jpegs(arguments.images)):
            (source / str(label)).mkdir(parents=True, exist_ok=True)
            size += (source / f"{label}/{number:07d}.jpg").write_bytes(jpeg)
        expected = checksum(from_folder(source))
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in CONTENDERS}
        with in_memory(source):
            for round in range(arguments.rounds):
                for name, (write, read) in CONTENDERS.items():
                    os.sync()
                    returned = seconds(partial(write, source, output, arguments.workers))
                    times[name].append((returned, returned + seconds(os.sync)))
                    assert round or not read or checksum(read(output)) == expected, name
                    shutil.rmtree(output)
    print(f"{arguments.images:,} JPEGs, {size / 1e6:,.0f} MB, {arguments.workers} processes")
    for at, title in enumerate(["Until the call returns", "Until all is on the disk"]):
        speeds = {name: size / 1e6 / statistics.median(run[at] for run in runs) for name, runs in times.items()}
        table(title, speeds, "MB/s")
        fastest = max(speed for name, speed in speeds.items() if name not in (OURS, CEILING))
        target("GuideLoom over the fastest peer", speeds[OURS] / fastest, at_least=1.5)


if __name__ == "__main__":
    main()
