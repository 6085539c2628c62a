"""The jobs that corpus/test_any_sequence_of_jobs.py runs on a dataset, in its own process or in two others at once."""

from pathlib import Path

from corpus_support import jsonl

import guideloom as gl

_barrier = None


def among(data, ids):
    return gl.open_storage(data).where(f"id IN {sorted(ids)}")


def grow(data, shard, documents):
    storage = gl.open_storage(data)
    with storage.sync_writer() as writer:
        for id, text in documents.items():
            writer.append(shard, {"tokens": [*text.encode(), 256]}, origin={"id": id})
    storage.seal()


def rebuild(data, documents):
    """Build the dataset from these documents, and return how many shards it has."""
    corpus = jsonl(Path(data).with_name("corpus.jsonl"), [{"id": id, "text": text} for id, text in documents.items()])
    return gl.corpus.build(corpus, data, shard_bytes=100, overwrite=True, workers=1).shards


def annotate(data, ids, score):
    chosen = among(data, ids)
    chosen.add_column("score", [score] * chosen.num_records, overwrite=True)


def dedup(data):
    gl.corpus.dedup(data, overwrite=True, workers=1)


def select(data, ids, output, copy):
    among(data, ids).save(output, copy=copy)


def attempt(job, *arguments):
    """Return None if the job reports success, and else its refusal. Any other error is raised."""
    try:
        job(*arguments)
    except gl.GuideLoomError as error:
        return f"{type(error).__name__}: {error}"
    return None


def join_race(barrier):
    global _barrier
    _barrier = barrier


def attempt_in_race(job, *arguments):
    _barrier.wait(60)
    return attempt(job, *arguments)
