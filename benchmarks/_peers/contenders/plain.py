"""NumPy over one file of tokens."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from _peers.batches import from_rows, from_samples, order, with_spans
from _peers.contenders.base import Contender, Setting
from _peers.data import Shard
from _peers.workloads import Workload


class MemmapLoop(Contender):
    """One slice of a map for each sample."""

    name = "np.memmap loop"
    kinds = (*Contender.kinds, "spans")

    def layout(self, work: Workload) -> str:
        return super().layout(work) if work.kind in ("packed", "mix") else work.dtype

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        with (folder / "tokens").open("wb") as stream:
            for shard in shards:
                (shard.rows(work) if work.kind == "packed" else shard.tokens).tofile(stream)
        if work.kind in ("packed", "mix"):
            return
        lengths = [np.diff(shard.offsets) for shard in shards]
        payloads = [msgspec.msgpack.encode({"id": place}) for each in lengths for place in range(len(each))]
        np.concatenate([[0], *lengths]).cumsum().tofile(folder / "offsets")
        np.cumsum([0, *map(len, payloads)]).tofile(folder / "payload_offsets")
        (folder / "payloads").write_bytes(b"".join(payloads))

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        maps = [np.memmap(folder / "tokens", work.dtype, "r") for folder in folders]
        if work.kind == "documents":
            return self._documents(folders[0], maps[0], work, resume)
        if work.kind == "spans":
            return self._spans(folders[0], maps[0], work, resume)
        return self._rows(maps, work, resume)

    def _rows(self, maps: list[np.ndarray], work: Workload, resume: bool) -> Iterator[Any]:
        width = work.width
        step = width if work.kind == "packed" else work.length
        each = (len(maps[0]) - width) // step + 1
        for indices in order(work, each * len(maps), resume):
            places = zip((indices // each).tolist(), (indices % each * step).tolist(), strict=True)
            yield from_samples(work, [maps[source][start : start + width] for source, start in places])

    def _documents(self, folder: Path, tokens: np.ndarray, work: Workload, resume: bool) -> Iterator[Any]:
        offsets = np.memmap(folder / "offsets", "i8", "r")
        for indices in order(work, len(offsets) - 1, resume):
            places = zip(offsets[indices].tolist(), offsets[indices + 1].tolist(), strict=True)
            yield from_samples(work, [tokens[start:end] for start, end in places])

    def _spans(self, folder: Path, tokens: np.ndarray, work: Workload, resume: bool) -> Iterator[Any]:
        offsets, edges = (np.memmap(folder / name, "i8", "r") for name in ("offsets", "payload_offsets"))
        payloads = np.memmap(folder / "payloads", "u1", "r").data
        for indices in order(work, len(tokens) // work.length, resume):
            starts, ends = indices * work.length, (indices + 1) * work.length
            samples, lengths, spans = [], [], []
            for start, end, first, last in zip(
                starts.tolist(), ends.tolist(), *offsets.searchsorted([starts + 1, ends]).tolist(), strict=True
            ):
                cuts, places = [start, *offsets[first:last].tolist(), end], edges[first - 1 : last + 1].tolist()
                samples.append(tokens[start:end])
                lengths.append([b - a for a, b in pairwise(cuts)])
                spans.append([msgspec.msgpack.decode(payloads[a:b]) for a, b in pairwise(places)])
            yield with_spans(np.stack(samples), lengths, spans)


class RamGather(Contender):
    name, is_peer, kinds = "Limit: NumPy gather from RAM", False, ("windows",)

    def writer(self, setting: Setting) -> Contender:
        return MemmapLoop()

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        windows = np.fromfile(folders[0] / "tokens", work.dtype).reshape(-1, work.length)
        for indices in order(work, len(windows), resume):
            yield from_rows(work, windows[indices])
