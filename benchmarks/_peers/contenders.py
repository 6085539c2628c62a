"""Each loader, used as well as we know how. `batches` opens the data and yields without end; `resume` starts at 90%."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import datasets
import grain
import litdata
import loaderx
import msgspec
import numpy as np
import pyarrow as pa
import torch
from array_record.python.array_record_module import ArrayRecordWriter
from litdata.streaming import Cache
from loaderx import zrecord
from loaderx.sampler import Sampler
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from torch.utils.data import DataLoader

import guideloom as gl
from _peers.workloads import SHARD_TOKENS, Shard, Workload, from_rows, from_samples, joined, shuffled, with_spans


class Contender:
    name: str
    kinds = ("windows", "documents", "masked")
    settings: tuple[Any, ...] = (None,)  # Each is tried, warm and cold, and the best is measured.
    is_peer = True
    is_global = True  # Whether any sample can follow any other.

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        raise NotImplementedError

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        raise NotImplementedError


class GuideLoom(Contender):
    name, is_peer = "GuideLoom", False
    kinds = (*Contender.kinds, "spans")
    settings = ({}, {"prefetch": 32}, {"num_workers": 2, "prefetch": 32})

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        dtype, spans = [("tokens", "u2")], work.kind == "spans"
        plain = gl.StreamStorage(folder, gl.StreamNumpyFormat(dtype))
        storage = gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(dtype)) if spans else plain
        with storage.sync_writer() as writer:
            for number, shard in enumerate(shards):
                for place, tokens in enumerate(shard.documents()):
                    writer.append(
                        number, {"tokens": tokens, **({"spans": [(len(tokens), {"id": place})]} if spans else {})}
                    )
        storage.seal()

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        storage, collate = gl.open_storage(folder), None
        if work.kind == "documents":
            view, collate = (
                gl.DocumentDataset(storage),
                lambda samples: joined([sample["tokens"] for sample in samples]),
            )
        elif work.kind == "masked":
            view = gl.CausalLMDataset(storage, work.length, document_masking=True)
        else:
            view = gl.StreamDataset(storage, work.length)
        loader = gl.StatefulDataLoader(
            view, collate, local_batch_size=work.batch, shuffle=True, device="cpu", **setting
        )
        if resume:
            loader.load_state_dict({**loader.state_dict(), "observation_offset": int(0.9 * len(loader)) * work.batch})
        while True:
            yield from (batch["tokens"] for batch in loader) if work.kind == "windows" else loader


class MemmapLoop(Contender):
    name = "np.memmap loop"
    kinds = (*Contender.kinds, "spans")

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        offsets, payloads = [[0]], []
        with (folder / "tokens").open("wb") as stream:
            for number, shard in enumerate(shards):
                shard.tokens.tofile(stream)
                offsets.append(shard.offsets[1:] + number * SHARD_TOKENS)
                payloads += [msgspec.msgpack.encode({"id": place}) for place in range(len(shard.offsets) - 1)]
        np.concatenate(offsets).tofile(folder / "offsets")
        np.cumsum([0, *map(len, payloads)]).tofile(folder / "payload_offsets")
        (folder / "payloads").write_bytes(b"".join(payloads))

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        tokens, offsets = np.memmap(folder / "tokens", "u2", "r"), np.memmap(folder / "offsets", "i8", "r")
        payloads, edges = (
            np.memmap(folder / "payloads", "u1", "r").data,
            np.memmap(folder / "payload_offsets", "i8", "r"),
        )
        count = len(offsets) - 1 if work.kind == "documents" else (len(tokens) - 1) // work.length
        for indices in shuffled(count, work.batch, resume):
            starts = offsets[indices] if work.kind == "documents" else indices * work.length
            ends = offsets[indices + 1] if work.kind == "documents" else starts + work.width
            samples = [tokens[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
            if work.kind != "spans":
                yield from_samples(work, samples)
                continue
            lengths, spans = [], []
            for start, end, first, last in zip(
                starts, ends, *offsets.searchsorted([starts + 1, ends]).tolist(), strict=True
            ):
                cuts, places = [start, *offsets[first:last].tolist(), end], edges[first - 1 : last + 1].tolist()
                lengths.append([b - a for a, b in pairwise(cuts)])
                spans.append([msgspec.msgpack.decode(payloads[a:b]) for a, b in pairwise(places)])
            yield with_spans(np.stack(samples), lengths, spans)


class RamGather(Contender):
    name, is_peer, kinds = "Limit: NumPy gather from RAM", False, ("windows",)

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        np.concatenate([shard.tokens for shard in shards]).tofile(folder / "tokens")

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        windows = np.fromfile(folder / "tokens", "u2").reshape(-1, work.length)
        for indices in shuffled(len(windows), work.batch, resume):
            yield from_rows(work, windows[indices])


def samples_of(shard: Shard, work: Workload) -> Any:
    return shard.documents() if work.kind == "documents" else shard.windows(work.width)


class Megatron(Contender):
    """`IndexedDataset` under torch's `DataLoader`, with each sample stored as one sequence."""

    name, settings = "Megatron IndexedDataset", ({"num_workers": 0}, {"num_workers": 2}, {"num_workers": 8})

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        builder = IndexedDatasetBuilder(str(folder / "data.bin"), np.uint16)
        for shard in shards:
            samples = samples_of(shard, work)
            builder.add_document(np.concatenate(samples), list(map(len, samples)))
        builder.finalize(str(folder / "data.idx"))

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        dataset = IndexedDataset(str(folder / "data"))
        order = (indices.tolist() for indices in shuffled(len(dataset), work.batch, resume))
        yield from DataLoader(dataset, batch_sampler=order, collate_fn=partial(from_samples, work), **setting)


class LitData(Contender):
    """Shuffles its chunks, and then the samples within each: consecutive samples come from one chunk."""

    name, is_global, settings = "LitData", False, ({"num_workers": 0}, {"num_workers": 2})

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        cache = Cache(str(folder), chunk_bytes=2 * SHARD_TOKENS, item_loader=self._item_loader(work))
        for index, document in enumerate(chain.from_iterable(shard.documents() for shard in shards)):
            cache[index] = document
        cache.done()
        cache.merge()

    @staticmethod
    def _item_loader(work: Workload) -> Any:
        return None if work.kind == "documents" else litdata.TokensLoader(block_size=work.width)

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        dataset = litdata.StreamingDataset(
            str(folder), item_loader=self._item_loader(work), shuffle=True, drop_last=True
        )
        options = {"batch_size": work.batch, "collate_fn": partial(from_samples, work), "drop_last": True, **setting}
        loader = litdata.StreamingDataLoader(dataset, **options)
        if resume:
            state, done = loader.state_dict(), int(0.9 * len(loader)) * work.batch
            state["num_samples_yielded"] = state["dataset"]["num_samples_yielded"] = done
            loader.load_state_dict(state)
        while True:
            yield from loader


def _from_records(work: Workload, records: list[bytes]) -> Any:
    if work.kind != "spans":
        return from_samples(work, [np.frombuffer(record, "u2") for record in records])
    tokens, lengths, spans = zip(*map(msgspec.msgpack.decode, records), strict=True)
    return with_spans(np.frombuffer(b"".join(tokens), "u2").reshape(work.batch, -1), list(lengths), list(spans))


class Grain(Contender):
    """Uncompressed ArrayRecord files with one record a group, as its manual advises for random access."""

    name, kinds = "Grain with ArrayRecord", (*Contender.kinds, "spans")
    settings = ({"num_threads": 0, "prefetch_buffer_size": 0}, {"num_threads": 16, "prefetch_buffer_size": 32})

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        for number, shard in enumerate(shards):
            writer = ArrayRecordWriter(str(folder / f"{number:03}.array_record"), "group_size:1,uncompressed")
            records = (sample.tobytes() for sample in samples_of(shard, work))
            if work.kind == "spans":
                pairs = zip(records, shard.spans(work.width), strict=True)
                records = (msgspec.msgpack.encode((record, *spans)) for record, spans in pairs)
            for record in records:
                writer.write(record)
            writer.close()

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        options = {"index_storage_option": "in_memory"}
        source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.iterdir())), reader_options=options)
        dataset = (
            grain.MapDataset.source(source).shuffle(0).repeat().batch(work.batch, batch_fn=partial(_from_records, work))
        )
        iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(**setting)))
        if resume:
            iterator.set_state({"next_index": int(0.9 * len(source)) // work.batch})
        yield from iterator


class _ArrowBatches:
    def __init__(self, dataset: datasets.Dataset, work: Workload) -> None:
        self._dataset, self._work = dataset.with_format("arrow"), work

    def __getitem__(self, indices: np.ndarray) -> Any:
        table, work = self._dataset[indices.tolist()], self._work
        column = table["tokens"].combine_chunks()
        tokens = column.flatten().to_numpy()
        if work.kind == "documents":
            return torch.from_numpy(tokens.astype(np.int64)), np.diff(column.offsets).tolist()
        if work.kind == "spans":
            return with_spans(tokens.reshape(work.batch, -1), table["lengths"].to_pylist(), table["spans"].to_pylist())
        return from_rows(work, tokens.reshape(work.batch, -1))


class HuggingFace(Contender):
    """Memory-mapped Arrow files, read a batch at a time without conversion to Python lists."""

    name, kinds, settings = "Hugging Face datasets", (*Contender.kinds, "spans"), Megatron.settings

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        for number, shard in enumerate(shards):
            offsets = shard.offsets if work.kind == "documents" else np.arange(0, SHARD_TOKENS + 1, work.width)
            columns = {"tokens": pa.ListArray.from_arrays(offsets.astype("i4"), shard.tokens)}
            if work.kind == "spans":
                columns["lengths"], columns["spans"] = zip(*shard.spans(work.width), strict=True)
            table = pa.table(columns)
            with pa.ipc.new_stream(folder / f"{number:03}.arrow", table.schema) as stream:
                stream.write_table(table)

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(str(p)) for p in sorted(folder.iterdir())])
        order = shuffled(len(dataset), work.batch, resume)
        yield from DataLoader(
            _ArrowBatches(dataset, work), batch_size=None, sampler=order, collate_fn=lambda b: b, **setting
        )


class Loaderx(Contender):
    """A native gather from uncompressed records."""

    name, settings = "loaderx", ({"workers": 0}, {"workers": 2, "prefetch": 4}, {"workers": 16, "prefetch": 16})

    def write(self, folder: Path, work: Workload, shards: Iterable[Shard]) -> None:
        path, ragged = str(folder / "data"), work.kind == "documents"
        if ragged:
            writer = zrecord.RaggedWriter(path, np.uint16, ndim=1, codec="raw")
        else:
            writer = zrecord.DenseWriter(path, np.uint16, (work.width,), codec="raw")
        with writer:
            for shard in shards:
                writer.append(
                    zrecord.RaggedBatch.from_records(shard.documents()) if ragged else shard.windows(work.width)
                )

    def batches(self, folder: Path, work: Workload, setting: Any, resume: bool) -> Iterator[Any]:
        def finish(shards: list[dict[str, Any]]) -> Any:
            data = shards[0]["data"]
            if work.kind != "documents":
                return from_rows(work, np.from_dlpack(data))
            edges = np.from_dlpack(data.cu_seqlens)
            return torch.from_numpy(np.from_dlpack(data.values).astype(np.int64)), (edges[1:] - edges[:-1]).tolist()

        kind = zrecord.RaggedStore if work.kind == "documents" else zrecord.DenseStore
        with kind(str(folder / "data")) as store, loaderx.Allocator("cpu") as allocator:
            view = store.bind(allocator)
            sampler = Sampler(len(view), work.batch, Sampler.Mode.CYCLIC, seed=0)
            sampler.seek(int(0.9 * len(view)) // work.batch if resume else 0)
            with loaderx.Loader({"data": [view]}, sampler, transform=finish, **setting) as loader:
                yield from loader


CONTENDERS = [GuideLoom(), Loaderx(), Megatron(), MemmapLoop(), LitData(), HuggingFace(), Grain(), RamGather()]
