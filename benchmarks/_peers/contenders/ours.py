"""GuideLoom, with and without its checks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import guideloom as gl
from _peers.batches import joined
from _peers.contenders.base import Contender, Setting
from _peers.data import Shard
from _peers.workloads import WEIGHTS, Workload


class GuideLoom(Contender):
    """Stores documents. Windows, packs and the mix are made while reading."""

    name, is_peer = "GuideLoom", False
    kinds = (*Contender.kinds, "spans")
    settings = ({}, {"prefetch": 32}, {"num_workers": 2, "prefetch": 32})

    def layout(self, work: Workload) -> str:
        return f"{work.dtype}-{work.kind if work.kind in ('mix', 'spans') else 'documents'}"

    def write(self, folder: Path, work: Workload, shards: list[Shard]) -> None:
        dtype, spans = [("tokens", work.dtype)], work.kind == "spans"
        plain = gl.StreamStorage(folder, gl.StreamNumpyFormat(dtype))
        storage = gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(dtype)) if spans else plain
        with storage.sync_writer() as writer:
            for number, shard in enumerate(shards):
                for place, tokens in enumerate(shard.documents()):
                    writer.append(
                        number, {"tokens": tokens, **({"spans": [(len(tokens), {"id": place})]} if spans else {})}
                    )
        storage.seal()

    def _open(self, folder: Path) -> Any:
        return gl.open_storage(folder)

    def _view(self, folder: Path, work: Workload) -> gl.View[Any]:
        storage = self._open(folder)
        if work.kind == "documents":
            return gl.DocumentDataset(storage)
        if work.kind == "packed":
            return gl.PackedDataset(storage, work.length, shift_labels=True)
        if work.has_labels:
            return gl.CausalLMDataset(storage, work.length, shift_labels=True, document_masking=True)
        return gl.StreamDataset(storage, work.length)

    def batches(self, folders: list[Path], work: Workload, setting: Setting, resume: bool) -> Iterator[Any]:
        views = {folder.name: self._view(folder, work) for folder in folders}
        if work.kind == "mix":
            view = gl.MixedDataset(views, dict(zip(views, WEIGHTS.tolist(), strict=True)), num_samples=10**9)
        else:
            (view,) = views.values()
        collate = (lambda samples: joined([each["tokens"] for each in samples])) if work.kind == "documents" else None
        loader = gl.StatefulDataLoader(
            view, collate, local_batch_size=work.batch, shuffle=True, device="cpu", **setting
        )
        if resume:
            loader.load_state_dict({**loader.state_dict(), "observation_offset": int(0.9 * len(loader)) * work.batch})
        while True:
            yield from (batch["tokens"] for batch in loader) if work.kind == "windows" else loader


class Unchecked(GuideLoom):
    name, kinds = "GuideLoom, check=False", ("windows",)

    def writer(self, setting: Setting) -> Contender:
        return GuideLoom()

    def _open(self, folder: Path) -> Any:
        return gl.open_storage(folder, check=False)
