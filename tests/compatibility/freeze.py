"""Stores what the installed release writes and offers, for later ones to be tested against. Run it once for a release:

PYTHONPATH=tests python tests/compatibility/freeze.py
"""

import json
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import fsspec
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from compatibility import runs, runs_0_2, surface

import guideloom as gl
from guideloom.config import SyntheticTokenDataset, TextFileTokenDataset

DESTINATION = Path(__file__).absolute().parent / "fixtures" / gl.__version__
FOLDER = Path(tempfile.gettempdir(), f"guideloom-{gl.__version__}")  # A selection stores its absolute path.


def save(name, entries):
    """Write a dict as JSON, with one line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write(storage, records):
    with storage.sync_writer() as writer:
        for number, record in enumerate(records):
            writer.append(number * 2 // len(records), record)
    storage.seal()


def freeze_data():
    rng = np.random.default_rng(0)
    for name in runs.NAMES:
        fields = [("tokens", "u2"), *([("loss_mask", "u1")] if name == "chat" else [])]
        documents = [rng.integers(2, 256, length) for length in rng.integers(1, 12, 40)]
        records = [{"tokens": tokens, "loss_mask": tokens % 4 > 0} for tokens in documents]
        records = [{field: record[field] for field, _ in fields} for record in records]
        write(gl.StreamStorage(name, gl.StreamNumpyFormat(fields)), records)
    spans = [{"tokens": [n, n + 1, n + 2], "spans": [(1, f"a{n}"), (2, n)]} for n in range(12)]
    write(gl.StreamWithMetaStorage("spans", gl.StreamSpanFormat([("tokens", "u2")])), spans)
    write(gl.DocumentStorage("notes", gl.DocumentJsonFormat()), [{"note": "ab" * n} for n in range(14)])
    rng.integers(2, 256, 90).astype("<u2").tofile("raw.bin")
    Path("story.txt").write_text("The shuttle crosses the warp, and the reed beats the weft home.\n" * 3)
    torch.save(SyntheticTokenDataset(20, 6, 50), "synthetic.pt")


def freeze_data_0_2():
    rng = np.random.default_rng(1)
    for name in ("crawl", "math"):
        records = [{"tokens": rng.integers(2, 256, length)} for length in rng.integers(1, 12, 14)]
        write(gl.StreamStorage(name, gl.StreamNumpyFormat([("tokens", "u2")])), records)
    gl.open_storage("web").take(range(39, 0, -2)).save("chosen")
    weighted = gl.StreamNumpyFormat([("tokens", "u2"), ("weight", "bfloat16")])
    write(gl.StreamStorage("weighted", weighted), runs_0_2.weighted_records(rng))
    pairs = ({"prompt": f"{n}?", "chosen": "yes" * (n % 3 + 1), "rejected": "no" * (n % 4 + 1)} for n in range(14))
    gl.corpus.build(pairs, "pairs", schema="preference", workers=1)
    Path("recipe.json").write_text(json.dumps(runs_0_2.RECIPE))
    gl.save_recipe(gl.load_recipe("recipe.json").amend(30, exclude={"code": [2]}), "saved.json")


def freeze_write():
    """Stop a write in its third shard, and finish a copy of it."""

    def failing(number):
        assert number != 7
        return runs_0_2.media(number)

    with suppress(gl.errors.RecordError):
        runs_0_2.write(function=failing)
    shutil.copytree("written", "half-written")
    runs_0_2.write()


def freeze_tokenizers():
    """Store the ids of a text file under each kind of tokenizer, and save one such dataset."""
    fsspec.filesystem("memory").put("story.txt", "story.txt")  # A local file would be saved by its absolute path.
    with tempfile.TemporaryDirectory() as folder:
        tokenizers = runs.tokenizers_in(Path(folder))
        datasets = {kind: TextFileTokenDataset("memory://story.txt", 6, each) for kind, each in tokenizers.items()}
        blocks = {kind: [block["input_ids"].tolist() for block in dataset] for kind, dataset in datasets.items()}
    torch.save(datasets["characters"], "text.pt")
    save("text.json", {"blocks": blocks.pop("characters")})
    save("text-tokenizers.json", blocks)


def freeze_checkpoints():
    frozen = {}
    for name, make in runs.runs(FOLDER).items():
        run = runs.Run(make(), runs.Run(make()).state())  # Restored, since some may not be started anew.
        run.take(2)
        frozen[name] = {"state": run.state(), "batches": run.take(14), "last state": run.state()}
    save("checkpoints.json", frozen)


def freeze_frameworks():
    loader = runs.runs(FOLDER)["torch: StatefulDataLoader"]()
    runs.Run(loader).take(2)
    dcp.save({"loader": loader}, checkpoint_id="distributed", no_dist=True)
    with tempfile.TemporaryDirectory() as output:
        save("trainer.json", {"inputs": runs.train(FOLDER, output)})
        shutil.copytree(f"{output}/checkpoint-2", "trainer", ignore=shutil.ignore_patterns("training_args.bin"))


def freeze_build():
    """Stop a build in its third shard, at a record that is too large for the limit, and finish a copy of it."""
    Path("corpus").mkdir()
    for number in range(6):
        texts = [f"Pattern {number}.{n}" + " over and under" * 12 * ((number, n) == (2, 2)) for n in range(7)]
        Path(f"corpus/{number}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    with suppress(gl.errors.RecordError):
        runs.build(max_record_bytes=100)
    shutil.copytree("built", "interrupted")
    runs.build()
    Path("built").rename("finished")


if __name__ == "__main__":
    assert not DESTINATION.exists(), "This release is frozen already."
    FOLDER.mkdir()
    with chdir(FOLDER):
        freeze_data()
        freeze_data_0_2()
        freeze_write()
        freeze_tokenizers()
        freeze_checkpoints()
        freeze_frameworks()
        freeze_build()
    save("names.json", surface.names())
    save("flags.json", {command: surface.flags(command) for command in surface.commands()})
    shutil.move(FOLDER, DESTINATION)
