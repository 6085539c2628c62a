"""Peers that bring their own order and their own mix."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import lance  # noqa: F401 (Zephon would import it while being timed.)
import litdata
import zephon
from litdata.streaming import Cache
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from _peers.batches import from_samples
from _peers.contenders.arrow import LanceDB
from _peers.contenders.base import WORKERS, Contender, Setting
from _peers.data import SHARD_BYTES, Shard
from _peers.workloads import WEIGHTS, Workload


class LitData(Contender):
    """Shuffles its chunks, and then the samples within each: a source's consecutive samples come from one chunk."""

    name, is_global, settings = "LitData", False, WORKERS[:2]

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        cache = Cache(str(folder), chunk_bytes=SHARD_BYTES, item_loader=self._item_loader(work))
        for index, sample in enumerate(chain.from_iterable(shard.samples(work) for shard in shards)):
            cache[index] = sample
        cache.done()
        cache.merge()

    @staticmethod
    def _item_loader(work: Workload) -> Any:
        return None if work.kind == "documents" else litdata.TokensLoader(block_size=work.width)

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        sources = [
            litdata.StreamingDataset(str(folder), item_loader=self._item_loader(work), shuffle=True, drop_last=True)
            for folder in folders
        ]
        dataset = sources[0]
        if work.kind == "mix":
            dataset = litdata.CombinedStreamingDataset(sources, weights=WEIGHTS.tolist(), iterate_over_all=False)
        options = {"batch_size": work.batch, "collate_fn": partial(from_samples, work), "drop_last": True, **setting}
        loader = litdata.StreamingDataLoader(dataset, **options)
        if resume:
            state, done = loader.state_dict(), int(0.9 * len(loader)) * work.batch
            state["num_samples_yielded"] = state["dataset"]["num_samples_yielded"] = done
            loader.load_state_dict(state)
        while True:
            yield from loader


class Zephon(Contender):
    """Has no format of its own, and reads LitData's files or LanceDB's, with its global shuffle.

    It can pack while reading, but packs that were made when writing are faster. Its process runner is slower here.
    Its queues are shortened, which is no slower warm, and leaves it room for the page cache when cold.
    """

    name, resumes = "Zephon", False
    settings = (
        {"files": "litdata", "runner": "inline", "fetch": (1, 1024)},  # Fetches at once, and the samples in each.
        {"files": "lance", "runner": "inline", "fetch": (1, 256)},
        {"files": "lance", "runner": "threads", "fetch": (4, 128)},
    )

    def writer(self, setting: Setting) -> Contender:
        return LanceDB() if setting["files"] == "lance" else LitData()

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        is_lance = setting["files"] == "lance"
        notes = str(folders[0].parents[1] / "zephon")  # By default, its own files stay behind after the run.
        os.environ["ZEPHON_CATALOG_DIR"] = f"{notes}/catalog"
        sources = [Dataset.from_path(each.name, str(each / "data.lance" if is_lance else each)) for each in folders]
        source = StaticMixtureWorkSource(
            sources,
            {source.name: weight for source, weight in zip(sources, WEIGHTS.tolist(), strict=False)},
            chunk_size=min(16_384, sources[0].total()),  # Its default, unless a source is too small for that.
            shuffle_block_size="global",
            exhausted_policy="repeat",
        )
        pipeline = zephon.Pipeline(source).fetch(*setting["fetch"]).batch(work.batch)
        queues = {"op_queue_capacity": 2, "prefetch_batches": 4, "default_stage_prefetch": 2}
        for batch in pipeline.options(runner=setting["runner"], aggregate_dir=f"{notes}/{os.getpid()}", **queues):
            yield from_samples(work, [each.payload["tokens"] if is_lance else each.payload for each in batch.records])
