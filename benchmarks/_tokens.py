"""Random tokens in documents of realistic lengths."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import guideloom as gl

TOKENS = [("tokens", "u2")]


def documents(seed: int, tokens: int) -> Iterator[np.ndarray]:
    """Yield random documents of about 500 tokens."""
    rng = np.random.default_rng(seed)
    ends = np.cumsum(rng.lognormal(5.7, 1, tokens // 400).astype(int) + 2)
    yield from np.split(rng.integers(50_257, size=tokens, dtype="u2"), ends[ends < tokens])


def write_tokens(folder: Path, shards: int, tokens: int) -> None:
    storage = gl.StreamStorage(folder, gl.StreamNumpyFormat(TOKENS))
    with storage.sync_writer() as writer:
        for shard in range(shards):
            writer.extend(shard, [document.view(TOKENS) for document in documents(shard, tokens)])
    storage.seal()
