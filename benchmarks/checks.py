"""What checked reads and the C kernels give and cost. Arguments choose the parts: kernels, overread and memory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from _harness import bytes_from_disk, evict, in_memory, interleaved, scratch, table, target
from _tokens import write_tokens

import guideloom as gl
from guideloom.storage.shards._catalog import Catalog, decode_catalog, encode_catalog

# Answers each name of a view with its samples a second.
SPEEDS = """
import json, os, sys, time, guideloom as gl
if "MAPPED_BYTES" in os.environ:
    gl._io.local._libc._MAX_MAPPED_BYTES = int(os.environ["MAPPED_BYTES"])
storage = gl.open_storage(sys.argv[1], **json.loads(sys.argv[2]))
views = {
    "windows": (gl.StreamDataset(storage, 2048), 32),
    "short windows": (gl.StreamDataset(storage, 512), 256),
    "documents": (gl.DocumentDataset(storage), 32),
    "masked": (gl.CausalLMDataset(storage, 2048, shift_labels=True, document_masking=True), 32),
    "packs": (gl.PackedDataset(storage, 2048, shift_labels=True), 32),
}
def forever(view, size):
    loader = gl.StatefulDataLoader(view, local_batch_size=size, shuffle=True, device="cpu")
    while True:
        yield from loader
loaders = {name: forever(*view) for name, view in views.items()}
for name in map(str.strip, sys.stdin):
    steps, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 0.3:
        next(loaders[name])
        steps += 1
    print(steps * views[name][1] / elapsed, flush=True)
"""
VIEWS = ("windows", "short windows", "documents", "masked", "packs")


@contextmanager
def speeds(data: Path, options: str, **environment: str) -> Iterator[Callable[[str], float]]:
    command = [sys.executable, "-P", "-c", SPEEDS, str(data), options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})  # Cores of a virtual machine can differ.

        def measure(view: str) -> float:
            print(view, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure


def kernels(root: Path) -> None:
    """Compare warm, shuffled tensors from 960 MiB."""
    data = root / "data"
    write_tokens(data, 40, 12 * 2**20)
    with in_memory(data), ExitStack() as running:
        contenders = {
            "C, checked": speeds(data, "{}"),
            "C, check=False": speeds(data, '{"check": false}'),
            "C, checked, as if too large to map": speeds(data, "{}", MAPPED_BYTES=str(2**27)),
            "NumPy, checked": speeds(data, "{}", GUIDELOOM_NO_KERNELS="1"),
            "NumPy, check=False": speeds(data, '{"check": false}', GUIDELOOM_NO_KERNELS="1"),
        }
        measures = {name: running.enter_context(contender) for name, contender in contenders.items()}
        for view in VIEWS:
            trials = {name: partial(measure, view) for name, measure in measures.items()}
            interleaved(trials, 3)
            rates = interleaved(trials, 7)
            table(view.capitalize(), rates, "samples/s")


def overread(root: Path) -> None:
    """Read 5% of a shuffled epoch of 8 GiB from the disk, as rank 0 of 20. Windows of next tokens straddle pages."""
    write_tokens(root, 32, 2**27)
    for backend in gl.MmapIO(), gl.PosixPreadIO():
        for name, kind in (
            ("aligned", gl.StreamDataset),
            ("next tokens", partial(gl.CausalLMDataset, shift_labels=True)),
        ):
            print(f"\nBytes from the disk for each one used: {backend}, {name}")
            for size in 16, 64, 256, 1024:
                view = kind(gl.open_storage(root, read_interface=backend), size * 512)
                evict(root)
                before, start = bytes_from_disk(), time.perf_counter()
                with gl.BatchLoader(view, local_batch_size=8, shuffle=True, rank=0, world_size=20) as loader:
                    used = 8 * size * 1024 * sum(1 for _ in loader)
                speed = used / 2**20 / (time.perf_counter() - start)
                target(
                    f"windows of {size} KiB, at {speed:,.0f} MiB/s", (bytes_from_disk() - before) / used, at_most=1.3
                )


MEMORY = """
import sys, time, guideloom as gl
def megabytes(field):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) * 1024 / 1e6
view = gl.CausalLMDataset(gl.open_storage(sys.argv[1]), 2048, shift_labels=True, document_masking=True)
peak, start = (0, 0), time.perf_counter()
for step, _ in zip(range(10**6 // 32), gl.BatchLoader(view, local_batch_size=32, shuffle=True)):
    if step % 50 == 0:
        peak = max(peak, (megabytes("VmPTE"), megabytes("RssAnon")), key=sum)
print(*peak, 10**6 / (time.perf_counter() - start))
"""


def memory(root: Path) -> None:
    """Take a million masked samples. The shards are hard links to one of 2 GiB, whose rows are a sparse file."""
    storage, zeros = gl.StreamStorage(root / "one", gl.StreamNumpyFormat("u2")), np.zeros(2**12, "u2")
    with storage.sync_writer() as writer:
        writer.extend(0, [zeros] * 2**18)
    storage.seal()
    catalog = decode_catalog((root / "one" / "manifest.json").read_bytes(), "manifest.json")
    (shard,) = catalog.shards
    for size in 0, shard.files["rows"].size:
        os.truncate(root / "one" / shard.name("rows"), size)
    for title, count in ("62 GiB, which is mapped", 31), ("15 trillion tokens", 14_000):
        folder, shards = root / str(count), [msgspec.structs.replace(shard, number=number) for number in range(count)]
        folder.mkdir()
        for each in shards:
            for part in shard.files:
                os.link(root / "one" / shard.name(part), folder / each.name(part))
        (folder / "manifest.json").write_bytes(encode_catalog(Catalog(catalog.schema, shards)))
        tables, private, rate = map(float, subprocess.check_output([sys.executable, "-c", MEMORY, folder]).split())
        table(f"{title}, at {rate:,.0f} samples/s", {"page tables": tables, "private memory": private}, "MB")
        target("both", tables + private, at_most=300)


if __name__ == "__main__":
    parts = {"kernels": kernels, "overread": overread, "memory": memory}
    for part in sys.argv[1:] or parts:
        with scratch() as root:
            parts[part](root)
