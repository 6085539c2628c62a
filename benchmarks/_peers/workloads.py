"""What each contender must deliver, and the check that it does."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch

PAD = 0
WEIGHTS = np.arange(1, 11) / 55  # Of the mix's sources, which are equal in size.


@dataclass(frozen=True)
class Workload:
    """What a batch is.

    - masked: input_ids, labels and position_ids of windows, with documents kept apart.
    - packed: the same three, of whole documents that are packed into rows and padded.
    - mix: masked windows, drawn by weight from ten separate datasets.
    - windows: an int64 tensor of (batch, length).
    - documents: whole documents joined into one int64 tensor, and their lengths.
    - spans: tokens, each token's span number, and each span's metadata.
    """

    title: str
    kind: Literal["masked", "packed", "mix", "windows", "documents", "spans"]
    dtype: Literal["uint16", "uint32"]
    batch: int
    length: int = 0
    lead: float | None = None  # The target, warm, as a multiple of the fastest peer.
    cold: bool = True  # Whether a default run measures it cold.

    @property
    def has_labels(self) -> bool:
        return self.kind in ("masked", "packed", "mix")

    @property
    def width(self) -> int:
        """The tokens of one sample in a peer's store. Next-token samples need one more."""
        return self.length + self.has_labels

    @property
    def eos(self) -> int:
        """The last id of the vocabulary."""
        return 50_256 if self.dtype == "uint16" else 128_000

    @property
    def sources(self) -> int:
        return len(WEIGHTS) if self.kind == "mix" else 1


WORKLOADS = {
    "masked": Workload("Masked batches of 8 x 4096", "masked", "uint32", 8, 4096, lead=2.2),
    "packed": Workload("Packed batches of 8 x 4096", "packed", "uint32", 8, 4096),
    "mix": Workload("A mix of ten sources, 8 x 4096", "mix", "uint32", 8, 4096),
    "windows": Workload("Windows of 32 x 2048", "windows", "uint16", 32, 2048, lead=3),
    "short": Workload("Windows of 256 x 512", "windows", "uint16", 256, 512, lead=3, cold=False),
    "documents": Workload("Ragged documents, 32 a batch", "documents", "uint16", 32, lead=2, cold=False),
    "masked16": Workload("Masked batches of 32 x 2048", "masked", "uint16", 32, 2048, lead=3, cold=False),
    "spans": Workload("Windows of 32 x 2048 with spans", "spans", "uint16", 32, 2048, cold=False),
}


def check(work: Workload, batches: Iterator[Any], *, shares: bool = True) -> None:
    """Make sure that a contender really does the work. The `shares` of a mix take many batches to check."""
    for batch in islice(batches, 4):
        _check_batch(work, batch)
    if work.kind == "mix" and shares:
        sources = torch.cat([batch["input_ids"].amin(1) % work.sources for batch in islice(batches, 256)])
        assert np.allclose(np.bincount(sources) / len(sources), WEIGHTS, atol=0.035)


def _check_batch(work: Workload, batch: Any) -> None:
    if work.kind == "documents":
        tokens, lengths = batch
        assert tokens.dtype == torch.int64 and len(lengths) == work.batch
        assert torch.nonzero(tokens == work.eos).flatten().tolist() == (np.cumsum(lengths) - 1).tolist()
        return
    tensors = [batch] if work.kind == "windows" else [value for key, value in batch.items() if key != "spans"]
    assert all((tensor.shape, tensor.dtype) == ((work.batch, work.length), torch.int64) for tensor in tensors)
    if work.kind == "spans":
        assert torch.equal(batch["span_index"].diff() == 1, batch["tokens"][:, :-1] == work.eos)
        assert list(map(len, batch["spans"])) == (batch["span_index"][:, -1] + 1).tolist()
    if work.has_labels:
        inputs, labels, positions = (batch[key].numpy() for key in ("input_ids", "labels", "position_ids"))
        ends = inputs == work.eos
        ignored = ends | (inputs == PAD)
        assert (labels[ignored] == -100).all() and (positions[:, 0] == 0).all()
        assert np.array_equal(labels[:, :-1], np.where(ignored[:, :-1], -100, inputs[:, 1:]))
        assert np.array_equal(positions[:, 1:], np.where(ends[:, :-1], 0, positions[:, :-1] + 1))
        if work.kind == "packed":  # Only a document that is too long for a pack is cut.
            assert (ignored[:, -1] | ~ends.any(axis=1)).all() and (labels[:, -1] == -100).all()
            assert (inputs != PAD).mean() > 0.85
