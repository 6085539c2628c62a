"""Conditions, saved selections, `dedup` and `overlap`.

Name parts to run only those: where, opening, batches, dedup, overlap. Memory is measured in a process of its own, as
the peak of its anonymous memory. Mapped files do not count.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash
from _harness import in_memory, interleaved, scratch, seconds, table, target

import guideloom as gl
from guideloom.storage.writing import JoinedRecords

CONDITION = "score > 0.7 AND language = 'en'"
TOKENIZER = "openai-community/gpt2"


def write(folder: Path, shards: int, documents: int, mean: int, copies: float = 0) -> gl.StreamStorage:
    """Write random tokens in documents of log-normal lengths. A share of them are copies of others, of shard 0."""
    rng, storage = np.random.default_rng(0), gl.StreamStorage(folder, gl.StreamNumpyFormat([("tokens", "u2")]))
    with storage.sync_writer() as writer:
        for shard in range(shards):
            lengths = np.ceil(rng.lognormal(np.log(mean) - 0.5, 1, documents)).astype(np.int64)
            rows = rng.integers(2**16, size=lengths.sum(), dtype="u2").view([("tokens", "u2")])
            if copies:
                records = np.split(rows, lengths.cumsum()[:-1])
                if not shard:
                    originals = records.copy()
                for at in (rng.random(documents) < copies).nonzero()[0]:
                    records[at] = originals[rng.integers(documents)]
                rows, lengths = np.concatenate(records), np.array(list(map(len, records)))
            writer.extend(shard, JoinedRecords(rows, lengths))
            writer.commit(shard)
    storage.seal()
    return storage


def anonymous_megabytes() -> float:
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) / 1000


def peak_megabytes(job: str, *paths: Path) -> float:
    return float(subprocess.check_output([sys.executable, __file__, "--memory", job, *paths]))


def print_peak(job: Callable[..., object], *paths: str) -> None:
    """Print by how much the job raises this process's memory at most."""
    readings = [anonymous_megabytes()]

    def watch() -> None:
        while True:
            readings.append(anonymous_megabytes())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    job(*paths)
    print(max(*readings, anonymous_megabytes()) - readings[0])


def masked_rate(storage: gl.Storage, steps: int = 3000) -> float:
    view = gl.CausalLMDataset(storage, 2048, shift_labels=True, document_masking=True)
    with gl.BatchLoader(view, local_batch_size=32, shuffle=True) as loader:
        steps = min(steps, len(loader))
        return 32 * steps / seconds(lambda: sum(1 for _ in islice(loader, steps)))


def first_batch(path: str) -> None:
    with gl.CausalLMDataset(
        gl.open_storage(path), 2048, shift_labels=True, document_masking=True
    ).sync_reader() as reader:
        reader.read_batch(np.random.default_rng(0).integers(len(reader), size=32))


JOBS = {
    "open": first_batch,
    "load": lambda path: masked_rate(gl.open_storage(path), 100),
    "dedup": lambda path: gl.corpus.dedup(path, workers=1),
    "overlap": lambda path, texts: gl.corpus.overlap(path, texts, column="leak", short="skip", workers=1),
}


def where(root: Path) -> None:
    """DuckDB reads the same values from one Parquet file, on all cores, and gives the matching records' numbers."""
    import duckdb
    import pyarrow as pa
    import pyarrow.parquet as pq

    storage, rng, count = write(root / "data", 40, 250_000, 8), np.random.default_rng(0), 10**7
    languages = pa.array(["en", "de", "fr", "zh"]).take(rng.choice(4, count, p=[0.7, 0.1, 0.1, 0.1]))
    columns = {"score": rng.random(count), "language": languages}
    for name, values in columns.items():
        storage.add_column(name, values)
    pq.write_table(pa.table(columns), root / "all.parquet")
    query = f"SELECT file_row_number FROM read_parquet('{root}/all.parquet') WHERE {CONDITION}"

    def alone() -> np.ndarray:
        return duckdb.connect().sql(query).fetchnumpy()["file_row_number"]

    assert np.array_equal(alone(), storage.where(CONDITION).column("record"))
    times = interleaved(
        {"where": lambda: seconds(lambda: storage.where(CONDITION)), "DuckDB": lambda: seconds(alone)}, 7
    )
    table("A condition over 10 million documents", times, "s")
    target("against DuckDB alone", times["where"] / times["DuckDB"], at_most=3)


def opening(root: Path) -> None:
    write(root / "10M", 40, 250_000, 8)
    gl.merge([root / "10M"] * 10, root / "100M")
    print("\nOpening a saved selection of 9 documents in 10, and reading a batch")
    for name in ("10M", "100M"):
        gl.open_storage(root / name).where("record % 10 > 0").save(root / f"{name}-some")
        target(f"of {name} documents, MB", peak_megabytes("open", root / f"{name}-some"), at_most=50)
    peaks = {name: peak_megabytes("load", root / name) for name in ("10M", "10M-some", "100M-some")}
    table("With a loader, whose plans are large here: each sample has 256 documents", peaks, "MB")


def batches(root: Path) -> None:
    whole = write(root / "data", 16, 62_500, 500)
    half = whole.take(np.random.default_rng(0).random(10**6) < 0.5)
    half.save(root / "half")
    storages = {"the whole storage": whole, "a half, in memory": half, "a half, saved": gl.open_storage(root / "half")}
    with in_memory(root):
        rates = interleaved({name: partial(masked_rate, storage) for name, storage in storages.items()}, 7)
    table("Masked batches of 32 x 2048, from documents of 500 tokens on average", rates, "samples/s")
    for name in list(rates)[1:]:
        target(name, rates[name] / rates["the whole storage"], at_least=0.6)


def dedup(root: Path) -> None:
    """A tenth of the documents are copies."""
    write(root / "2GB", 32, 62_500, 500, copies=0.1)
    jobs = {
        "verify": lambda: gl.verify(root / "2GB"),
        "dedup": lambda: gl.corpus.dedup(root / "2GB"),
        "dedup, one worker": lambda: gl.corpus.dedup(root / "2GB", workers=1),
    }
    with in_memory(root):
        times = interleaved({name: partial(seconds, job) for name, job in jobs.items()})
    table("2 million documents in 2 GB", times, "s")
    for name in list(times)[1:]:
        target(f"{name}, against verify's speed", times["verify"] / times[name], at_least=0.3)
    peaks = {}
    for millions in (2, 20, 60):
        write(root / f"{millions}M", 4 * millions, 250_000, 20)
        peaks[f"{millions} million short documents"] = peak_megabytes("dedup", root / f"{millions}M")
    table("Peak memory of dedup", peaks, "MB")


def overlap(root: Path) -> None:
    """Both run on one core. datatrove is given the texts and its finished index. We read, decode, index and write."""
    from build import documents
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text

    texts = list(islice(documents(), 2500))
    tests = [" ".join(text.split()[50:110]) for text in texts[::100] + list(islice(documents(), 2500, 4500))]
    (root / "tests.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in tests))
    gl.corpus.build(iter(texts), root / "1x", tokenizer=TOKENIZER)
    gl.merge([root / "1x"] * 10, root / "10x")
    (root / "index").mkdir()
    peer = NGramsDecontFilter(str(root / "index"), NGramsDecontConfig(n_grams=13))
    peer.hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())  # Its own passes text, which xxhash 4 refuses.
    words = (peer.tokenizer.word_tokenize(simplify_text(text, peer.config.norm_config)) for text in tests)
    hashes = {peer.hash_func(" ".join(run)) for each in words for run in ngrams(each, 13)}
    np.array(list(hashes), np.uint64).tofile(root / "index" / "tests.index.hashes")
    marked = {}

    def ours() -> None:
        marked["overlap"] = JOBS["overlap"](root / "1x", root / "tests.jsonl").marked_documents

    def theirs() -> None:
        marked["datatrove"] = sum(peer.filter(Document(text, "")) is not True for text in texts)

    size = sum(map(len, texts)) / 1e6
    rates = interleaved({"overlap": lambda: size / seconds(ours), "datatrove": lambda: size / seconds(theirs)}, 3)
    table(f"{size:.0f} MB of text against {len(tests):,} tests; documents marked: {marked}", rates, "MB/s")
    target("against datatrove", rates["overlap"] / rates["datatrove"], at_least=2)
    peaks = {name: peak_megabytes("overlap", root / name, root / "tests.jsonl") for name in ("1x", "10x")}
    table("Peak memory of overlap", peaks, "MB")


if __name__ == "__main__":
    os.environ.update(PYTHONWARNINGS="ignore", TOKENIZERS_PARALLELISM="false")
    if sys.argv[1:2] == ["--memory"]:
        print_peak(JOBS[sys.argv[2]], *sys.argv[3:])
    else:
        parts = {part.__name__: part for part in (where, opening, batches, dedup, overlap)}
        for name in sys.argv[1:] or parts:
            with scratch() as root:
                parts[name](root)
