"""Peers that store Arrow tables."""

from collections.abc import Iterator
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import datasets
import lancedb
import numpy as np
import pyarrow as pa
import torch
from lancedb.permutation import Permutation
from lancedb.streaming import StreamingDataset
from torch.utils.data import DataLoader

from _peers.batches import from_rows, from_streams, order, shuffled, with_spans
from _peers.contenders.base import WORKERS, Contender, Setting
from _peers.data import Shard
from _peers.workloads import Workload


def _table(shard: Shard, work: Workload) -> pa.Table:
    if work.kind == "documents":
        return pa.table({"tokens": pa.ListArray.from_arrays(shard.offsets.astype("i4"), shard.tokens)})
    columns = {"tokens": pa.FixedSizeListArray.from_arrays(shard.rows(work).ravel(), work.width)}
    if work.kind == "spans":
        columns["lengths"], columns["spans"] = zip(*shard.spans(work.width), strict=True)
    return pa.table(columns)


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
    """Memory-mapped Arrow files, read a batch at a time without conversion to Python lists.

    A mix is indices, drawn ahead, into the joined sources. Its `interleave_datasets` does that with one more look-up.
    """

    name, kinds, settings = "Hugging Face datasets", (*Contender.kinds, "spans"), WORKERS

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        for number, shard in enumerate(shards):
            table = _table(shard, work)
            with pa.ipc.new_stream(folder / f"{number:03}.arrow", table.schema) as stream:
                stream.write_table(table)

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        paths = [path for folder in folders for path in sorted(folder.iterdir())]
        dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(str(path)) for path in paths])
        sampler = order(work, len(dataset), resume)
        yield from DataLoader(
            _ArrowBatches(dataset, work), batch_size=None, sampler=sampler, collate_fn=lambda b: b, **setting
        )


def _samples(work: Workload, records: pa.RecordBatch) -> list[np.ndarray]:
    column = records["tokens"]
    tokens = column.flatten().to_numpy()
    if work.kind != "documents":
        return list(tokens.reshape(-1, work.width))
    offsets = column.offsets.to_numpy()
    return [tokens[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]


class LanceDB(Contender):
    """A table for each source, read many batches at a time: by `Permutation`, or by the threaded `StreamingDataset`.

    Its own packing is not used, because that cuts documents at the end of each row.
    """

    name = "LanceDB"
    settings = ({"streaming": False, "tokens": 2**20}, {"streaming": True, "tokens": 2**20})  # Tokens in one read.

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        lancedb.connect(folder).create_table("data", pa.concat_tables(_table(shard, work) for shard in shards))

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        return from_streams(work, [self._stream(folder, work, setting, resume) for folder in folders])

    def _stream(self, folder: Path, work: Workload, setting: Setting, resume: bool) -> Iterator[np.ndarray]:
        table, transform = lancedb.connect(folder).open_table("data"), partial(_samples, work)
        size = setting["tokens"] // (work.length or 512) // (4 if work.kind == "mix" else 1)
        if setting["streaming"]:
            options = {"read_batch_size": size, "transform": transform, "io_queue_depth": 2, "transform_queue_depth": 2}
            for epoch in count():
                yield from StreamingDataset(table, epoch=epoch, **options)
        rows = Permutation.identity(table).with_transform(transform)
        for indices in shuffled(len(rows), size, resume):
            yield from rows.take_offsets(indices.tolist())
