"""Peers that store one record for each sample."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import grain
import loaderx
import msgspec
import numpy as np
import torch
from array_record.python.array_record_module import ArrayRecordWriter
from loaderx import zrecord
from loaderx.sampler import Sampler
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from torch.utils.data import ConcatDataset, DataLoader

from _peers.batches import from_rows, from_samples, from_streams, order, with_spans
from _peers.contenders.base import WORKERS, Contender, Setting
from _peers.data import Shard
from _peers.workloads import WEIGHTS, Workload


class Megatron(Contender):
    """`IndexedDataset` under torch's `DataLoader`. A mix's indices are drawn ahead, as in its `BlendedDataset`."""

    name, settings = "Megatron IndexedDataset", WORKERS

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        dtype = np.uint16 if work.dtype == "uint16" else np.int32  # It has no uint32.
        builder = IndexedDatasetBuilder(str(folder / "data.bin"), dtype)
        for shard in shards:
            samples = shard.samples(work)
            builder.add_document(np.concatenate(samples), list(map(len, samples)))
        builder.finalize(str(folder / "data.idx"))

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        sources = [IndexedDataset(str(folder / "data")) for folder in folders]
        dataset = ConcatDataset(sources) if work.kind == "mix" else sources[0]
        sampler = (indices.tolist() for indices in order(work, len(dataset), resume))
        yield from DataLoader(dataset, batch_sampler=sampler, collate_fn=partial(from_samples, work), **setting)


def _from_records(work: Workload, records: list[bytes]) -> Any:
    if work.kind != "spans":
        return from_samples(work, [np.frombuffer(record, work.dtype) for record in records])
    tokens, lengths, spans = zip(*map(msgspec.msgpack.decode, records), strict=True)
    return with_spans(np.frombuffer(b"".join(tokens), work.dtype).reshape(work.batch, -1), list(lengths), list(spans))


class Grain(Contender):
    """Uncompressed ArrayRecord files with one record a group, as its manual advises for random access. Its own mix."""

    name, kinds = "Grain with ArrayRecord", (*Contender.kinds, "spans")
    settings = ({"num_threads": 0, "prefetch_buffer_size": 0}, {"num_threads": 16, "prefetch_buffer_size": 32})

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        for number, shard in enumerate(shards):
            writer = ArrayRecordWriter(str(folder / f"{number:03}.array_record"), "group_size:1,uncompressed")
            records = (sample.tobytes() for sample in shard.samples(work))
            if work.kind == "spans":
                pairs = zip(records, shard.spans(work.width), strict=True)
                records = (msgspec.msgpack.encode((record, *spans)) for record, spans in pairs)
            for record in records:
                writer.write(record)
            writer.close()

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        open_files = partial(grain.sources.ArrayRecordDataSource, reader_options={"index_storage_option": "in_memory"})
        sources = [open_files(sorted(map(str, folder.iterdir()))) for folder in folders]
        parts = [grain.MapDataset.source(source).shuffle(seed).repeat() for seed, source in enumerate(sources)]
        samples = grain.MapDataset.mix(parts, WEIGHTS.tolist()) if work.kind == "mix" else parts[0]
        dataset = samples.batch(work.batch, batch_fn=partial(_from_records, work))
        iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(**setting)))
        if resume:
            iterator.set_state({"next_index": int(0.9 * len(sources[0])) // work.batch})
        yield from iterator


class Loaderx(Contender):
    """A native gather from uncompressed records. A mix takes its samples from one loader for each source."""

    name, settings = "loaderx", ({"workers": 0}, {"workers": 2, "prefetch": 4}, {"workers": 16, "prefetch": 16})

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        path, ragged, dtype = str(folder / "data"), work.kind == "documents", np.dtype(work.dtype).type
        if ragged:
            writer = zrecord.RaggedWriter(path, dtype, ndim=1, codec="raw")
        else:
            writer = zrecord.DenseWriter(path, dtype, (work.width,), codec="raw")
        with writer:
            for shard in shards:
                writer.append(zrecord.RaggedBatch.from_records(shard.documents()) if ragged else shard.rows(work))

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        loaders = [self._loader(folder, work, setting, resume) for folder in folders]
        return from_streams(work, list(map(chain.from_iterable, loaders))) if work.kind == "mix" else loaders[0]

    def _loader(self, folder: Path, work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        def finish(shards: list[dict[str, Any]]) -> Any:
            data = shards[0]["data"]
            if work.kind == "mix":
                return np.from_dlpack(data)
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
