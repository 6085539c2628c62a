"""What the tests of corpus builds share."""

import json
import random
import sys
import time
from pathlib import Path

from guideloom import DocumentDataset, open_storage

GPT2 = "openai-community/gpt2"
TOKENIZERS_1 = Path(sys.prefix) / "tokenizers-1"
WORDS = ["warp", "weft", "shuttle", "Café", "織機", "🧵", "3.14", "\n", "\t", '"quoted"', "a,b;c", "don't"]


def prose(count, seed=0, longest=40):
    rng = random.Random(seed)
    return [f"{number} " + " ".join(rng.choices(WORDS, k=rng.randint(1, longest))) for number in range(count)]


def jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode())
    return path


def records(path, **options):
    with DocumentDataset(open_storage(path, **options)).sync_reader() as reader:
        return list(reader)


def column(path, name="tokens", **options):
    return [document[name].tolist() for document in records(path, **options)]


def texts(path, **options):
    """Read back a dataset that was built with the `bytes` tokenizer."""
    documents = column(path, **options)
    assert all(document[-1] == 256 for document in documents)
    return [bytes(document[:-1]).decode() for document in documents]


def origins(path, **options):
    with DocumentDataset(open_storage(path, **options)).sync_reader() as reader:
        return [(trace.file, trace.line, trace.id) for index in range(len(reader)) for trace in reader.trace(index)]


def tree(path):
    """Every entry under a folder, with its bytes."""
    return {str(entry.relative_to(path)): entry.is_file() and entry.read_bytes() for entry in path.rglob("*")}


def finished(path):
    """The reports of a build's shards, with their times."""
    return {report: report.stat().st_mtime_ns for report in path.glob("build/shard-*.json")}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def word_tokenizer(path, words, added=(), **settings):
    """Write a tokenizer.json whose ids are 0 <unk>, 1 <s>, 2 </s>, then the words, then the added tokens."""
    vocabulary = {word: id for id, word in enumerate(["<unk>", "<s>", "</s>", *words])}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specials = [(1, "<s>"), (2, "</s>"), *enumerate(added, len(vocabulary))]
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": token, **flags} for id, token in specials],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    path.write_text(json.dumps(spec | settings))
    return path
