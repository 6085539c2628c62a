"""What peers lack and their users must write: an order, a mix, and the step from stored tokens to a batch."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from _peers.workloads import PAD, WEIGHTS, Workload


def shuffled(count: int, batch: int, resume: bool, seed: int = 0) -> Iterator[np.ndarray]:
    """Yield batches of indices without end. Resuming is a slice."""
    rng, skip = np.random.default_rng(seed), int(0.9 * count // batch) if resume else 0
    while True:
        yield from rng.permutation(count)[: count // batch * batch].reshape(-1, batch)[skip:]
        skip = 0


def order(work: Workload, count: int, resume: bool) -> Iterator[np.ndarray]:
    """Yield batches of indices into all sources, laid end to end. A mix is drawn an epoch ahead."""
    if work.kind != "mix":
        yield from shuffled(count, work.batch, resume)
        return
    rng, each = np.random.default_rng(0), count // work.sources
    while True:
        sources = rng.choice(work.sources, count // work.batch * work.batch, p=WEIGHTS)
        indices = sources * each
        for source, drawn in enumerate(np.bincount(sources)):
            indices[sources == source] += np.resize(rng.permutation(each), drawn)
        yield from indices.reshape(-1, work.batch)


def from_streams(work: Workload, streams: list[Iterator[np.ndarray]]) -> Iterator[Any]:
    """Make batches from an endless stream of samples for each source. A mix's sources are drawn ahead."""
    while work.kind != "mix":
        yield from_samples(work, list(islice(streams[0], work.batch)))
    rng = np.random.default_rng(0)
    while True:
        for sources in rng.choice(work.sources, (1024, work.batch), p=WEIGHTS).tolist():
            yield from_samples(work, [next(streams[source]) for source in sources])


def joined(documents: list[np.ndarray]) -> tuple[torch.Tensor, list[int]]:
    return torch.from_numpy(np.concatenate(documents).astype(np.int64)), list(map(len, documents))


def from_rows(work: Workload, rows: np.ndarray) -> Any:
    """Finish a batch of stacked rows. No peer stores document edges in windows or packs, so they are found by EOS."""
    if not work.has_labels:
        return torch.from_numpy(rows.astype(np.int64))
    ends = rows[:, :-1] == work.eos
    labels = rows[:, 1:].astype(np.int64)
    labels.ravel()[np.flatnonzero(ends)] = -100
    if work.kind == "packed":
        labels[rows[:, 1:] == PAD] = -100
    ends[:, -1] = True
    edges = np.concatenate([[0], np.flatnonzero(ends) + 1])
    starts = (edges[:-1] % work.length).astype(np.uint16).repeat(edges[1:] - edges[:-1]).reshape(ends.shape)
    positions = np.arange(work.length, dtype=np.uint16) - starts  # In 16 bits, this is much faster than in 64.
    arrays = {"input_ids": rows[:, :-1].astype(np.int64), "labels": labels, "position_ids": positions.astype(np.int64)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def from_samples(work: Workload, samples: list[np.ndarray]) -> Any:
    return joined(samples) if work.kind == "documents" else from_rows(work, np.stack(samples))


def with_spans(rows: np.ndarray, lengths: list[list[int]], spans: list[Any]) -> dict[str, Any]:
    numbers = [number for row in lengths for number in range(len(row))]
    index = np.repeat(numbers, [length for row in lengths for length in row]).reshape(rows.shape)
    return {"tokens": torch.from_numpy(rows.astype(np.int64)), "span_index": torch.from_numpy(index), "spans": spans}
