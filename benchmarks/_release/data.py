"""The data of the cases, by the name of its folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from build import write_corpus
from huggingface_hub import hf_hub_download

import guideloom as gl

TOKENS = [("tokens", "u2")]


def documents(seed: int, tokens: int) -> Iterator[np.ndarray]:
    """Yield random documents of about 500 tokens."""
    rng = np.random.default_rng(seed)
    ends = np.cumsum(rng.lognormal(5.7, 1, tokens // 400).astype(int) + 2)
    yield from np.split(rng.integers(50_257, size=tokens, dtype="u2"), ends[ends < tokens])


def write_tokens(folder: Path, shards: int = 40, tokens: int = 12 * 2**20, seed: int = 0) -> None:
    storage = gl.StreamStorage(folder, gl.StreamNumpyFormat(TOKENS))
    with storage.sync_writer() as writer:
        for shard in range(shards):
            writer.extend(shard, [document.view(TOKENS) for document in documents(seed + shard, tokens)])
    storage.seal()


def write_spans(folder: Path) -> None:
    storage = gl.StreamWithMetaStorage(folder, gl.StreamSpanFormat(TOKENS))
    with storage.sync_writer() as writer:
        for shard in range(40):
            numbered = enumerate(documents(shard, 12 * 2**20))
            writer.extend(shard, [{"tokens": rows, "spans": [(len(rows), {"id": place})]} for place, rows in numbered])
    storage.seal()


def write_sources(folder: Path) -> None:
    for number in range(100):
        write_tokens(folder / f"source-{number}", 1, 2_500_000, number)


def write_many(folder: Path) -> None:
    storage = gl.StreamStorage(folder, gl.StreamNumpyFormat("u4"))
    with storage.sync_writer() as writer:
        for shard, rows in enumerate(np.arange(10_000 * 4096, dtype="u4").reshape(10_000, -1)):
            writer.append(shard, rows)
    storage.seal()


def write_foreign(folder: Path) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    ends = np.cumsum(rng.lognormal(3.7, 1, 2_000_000).astype(np.int64) + 1)
    rng.integers(0, 50_000, ends[-1], "<u2").tofile(folder / "web.ds")
    ends.tofile(folder / "web.ds.index")
    gl.convert(folder / "web.ds", folder / "ours")
    gl.convert(folder / "ours", folder / "export", to="megatron")


def write_text(folder: Path) -> None:
    folder.mkdir()
    write_corpus(folder / "corpus", 12)
    shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder / "tokenizer.json")


WRITERS = {
    "tokens": write_tokens,
    "spans": write_spans,
    "sources": write_sources,
    "many": write_many,
    "foreign": write_foreign,
    "text": write_text,
}
