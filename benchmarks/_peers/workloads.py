"""The data, and what each contender must deliver from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

EOS = 50_256
SHARD_TOKENS = 12 * 2**20


@dataclass(frozen=True)
class Workload:
    """What a batch is.

    - windows: an int64 tensor of (batch, length).
    - documents: whole documents joined into one int64 tensor, and their lengths.
    - masked: input_ids, labels and position_ids, with documents kept apart.
    - spans: tokens, each token's span number, and each span's metadata.
    """

    title: str
    kind: Literal["windows", "documents", "masked", "spans"]
    batch: int
    length: int = 0

    @property
    def width(self) -> int:
        """The tokens of one sample in a peer's store. Next-token samples need one more."""
        return self.length + (self.kind == "masked")


WORKLOADS = {
    "windows": Workload("Windows of 32 x 2048", "windows", 32, 2048),
    "short": Workload("Windows of 256 x 512", "windows", 256, 512),
    "documents": Workload("Ragged documents, 32 a batch", "documents", 32),
    "masked": Workload("Masked next-token batches of 32 x 2048", "masked", 32, 2048),
    "spans": Workload("Windows of 32 x 2048 with spans", "spans", 32, 2048),
}


@dataclass(frozen=True)
class Shard:
    """Random tokens in documents of log-normal length, about 500 on average, each ending in EOS."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def make(cls, number: int) -> "Shard":
        rng = np.random.default_rng(number)
        ends = np.cumsum(rng.lognormal(5.7, 1, SHARD_TOKENS // 400).astype(int) + 2)
        offsets = np.concatenate([[0], ends[ends < SHARD_TOKENS], [SHARD_TOKENS]])
        tokens = rng.integers(EOS, size=SHARD_TOKENS, dtype=np.uint16)
        tokens[offsets[1:] - 1] = EOS
        return cls(tokens, offsets)

    def documents(self) -> list[np.ndarray]:
        return [self.tokens[start:end] for start, end in pairwise(self.offsets.tolist())]

    def windows(self, width: int) -> np.ndarray:
        return self.tokens[: SHARD_TOKENS // width * width].reshape(-1, width)

    def spans(self, width: int) -> Iterator[tuple[list[int], list[dict[str, int]]]]:
        """Yield each window's span lengths and metadata, for stores that cut windows when writing."""
        for start in range(0, SHARD_TOKENS - width + 1, width):
            first, last = self.offsets.searchsorted([start, start + width - 1], "right") - 1
            lengths = np.diff(self.offsets[first : last + 2].clip(start, start + width))
            yield lengths.tolist(), [{"id": number} for number in range(first, last + 1)]


def shuffled(count: int, batch: int, resume: bool) -> Iterator[np.ndarray]:
    """Yield batches of indices without end, for peers that bring no order of their own. Resuming is a slice."""
    rng, skip = np.random.default_rng(0), int(0.9 * count // batch) if resume else 0
    while True:
        yield from rng.permutation(count)[: count // batch * batch].reshape(-1, batch)[skip:]
        skip = 0


def joined(documents: list[np.ndarray]) -> tuple[torch.Tensor, list[int]]:
    return torch.from_numpy(np.concatenate(documents).astype(np.int64)), list(map(len, documents))


def from_rows(work: Workload, rows: np.ndarray) -> Any:
    """Finish a batch of stacked uint16 rows. No peer stores document edges in windows, so they are found by EOS."""
    if work.kind != "masked":
        return torch.from_numpy(rows.astype(np.int64))
    ends = rows[:, :-1] == EOS
    labels = rows[:, 1:].astype(np.int64)
    labels[ends] = -100
    ends[:, -1] = True
    edges = np.concatenate([[0], np.flatnonzero(ends) + 1])
    positions = np.arange(ends.size) - np.repeat(edges[:-1], np.diff(edges))
    arrays = {
        "input_ids": rows[:, :-1].astype(np.int64),
        "labels": labels,
        "position_ids": positions.reshape(ends.shape),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def from_samples(work: Workload, samples: list[np.ndarray]) -> Any:
    return joined(samples) if work.kind == "documents" else from_rows(work, np.stack(samples))


def with_spans(rows: np.ndarray, lengths: list[list[int]], spans: list[Any]) -> dict[str, Any]:
    numbers = [number for row in lengths for number in range(len(row))]
    index = np.repeat(numbers, [length for row in lengths for length in row]).reshape(rows.shape)
    return {"tokens": torch.from_numpy(rows.astype(np.int64)), "span_index": torch.from_numpy(index), "spans": spans}


def check(work: Workload, batch: Any) -> None:
    """Make sure that a contender really does the work."""
    if work.kind == "documents":
        tokens, lengths = batch
        assert tokens.dtype == torch.int64 and len(lengths) == work.batch
        assert torch.nonzero(tokens == EOS).flatten().tolist() == (np.cumsum(lengths) - 1).tolist()
        return
    tensors = [batch] if work.kind == "windows" else [value for key, value in batch.items() if key != "spans"]
    assert all((tensor.shape, tensor.dtype) == ((work.batch, work.length), torch.int64) for tensor in tensors)
    if work.kind == "masked":
        assert torch.equal(batch["labels"] == -100, batch["input_ids"] == EOS)
        assert torch.equal(batch["position_ids"][:, 1:] == 0, batch["input_ids"][:, :-1] == EOS)
    if work.kind == "spans":
        assert torch.equal(batch["span_index"].diff() == 1, batch["tokens"][:, :-1] == EOS)
        assert list(map(len, batch["spans"])) == (batch["span_index"][:, -1] + 1).tolist()
