"""The tokens that every contender stores."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from _peers.workloads import PAD, Workload
from guideloom.views.tokens._best_fit import best_fit

SHARD_BYTES = 24 * 2**20


@dataclass(frozen=True)
class Shard:
    """Random tokens in documents of log-normal length, about 500 on average, each ending in EOS."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def make(cls, work: Workload, source: int, number: int, size: int) -> "Shard":
        """No token is PAD. In a mix, a token's last digit is the number of its source."""
        rng = np.random.default_rng([source, number])
        ends = np.cumsum(rng.lognormal(5.7, 1, size // 400).astype(int) + 2)
        offsets = np.concatenate([[0], ends[ends < size], [size]])
        tokens = rng.integers(1, work.eos // work.sources, size, work.dtype) * work.sources + source
        tokens[offsets[1:] - 1] = work.eos
        return cls(tokens, offsets)

    def documents(self) -> list[np.ndarray]:
        return [self.tokens[start:end] for start, end in pairwise(self.offsets.tolist())]

    def samples(self, work: Workload) -> list[np.ndarray] | np.ndarray:
        return self.documents() if work.kind == "documents" else self.rows(work)

    def rows(self, work: Workload) -> np.ndarray:
        """Return windows or packs, for stores that make them when writing."""
        if work.kind == "packed":
            return self._packs(work)
        return self.tokens[: len(self.tokens) // work.width * work.width].reshape(-1, work.width)

    def _packs(self, work: Workload) -> np.ndarray:
        """Split and pack the documents by the rule of `PackedDataset`, so that all packs are equally full."""
        size = work.length
        pieces = [each[start : start + size] for each in self.documents() for start in range(0, len(each), size)]
        order, edges = best_fit(np.array([len(piece) for piece in pieces]), size)
        packs = np.full((len(edges) - 1, work.width), PAD, work.dtype)
        for pack, (first, last) in zip(packs, pairwise(edges.tolist()), strict=True):
            tokens = np.concatenate([pieces[number] for number in order[first:last].tolist()])
            pack[: len(tokens)] = tokens
        return packs

    def spans(self, width: int) -> Iterator[tuple[list[int], list[dict[str, int]]]]:
        """Yield each window's span lengths and metadata, for stores that cut windows when writing."""
        for start in range(0, len(self.tokens) - width + 1, width):
            first, last = self.offsets.searchsorted([start, start + width - 1], "right") - 1
            lengths = np.diff(self.offsets[first : last + 2].clip(start, start + width))
            yield lengths.tolist(), [{"id": number} for number in range(first, last + 1)]


def token_count(work: Workload, shards: int) -> int:
    return shards * SHARD_BYTES // np.dtype(work.dtype).itemsize


def make_sources(work: Workload, shards: int) -> list[list[Shard]]:
    """Return each source's shards. The sources of a mix share the size equally."""
    each = -(-shards // work.sources)
    size = token_count(work, shards) // (each * work.sources)
    return [[Shard.make(work, source, number, size) for number in range(each)] for source in range(work.sources)]


def source_folders(folder: Path, work: Workload) -> list[Path]:
    return [folder / str(source) for source in range(work.sources)]
