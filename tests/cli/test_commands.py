"""`guideloom build`, `inspect` and `show`, as a user runs them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from corpus_support import jsonl, prose, word_tokenizer
from remote.servers import Front
from support import cli, python

import guideloom as gl
from guideloom.corpus import build

NASTY = "\x1b[2J[bold]x[/bold]\u202e\r"


def as_json(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def failure(*arguments):
    result = cli(*arguments, check=False)
    assert (result.returncode, result.stdout) == (1, "") and "Traceback" not in result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shown")
    documents = [{"text": text.encode("ascii", "ignore").decode(), "id": n} for n, text in enumerate(prose(80))]
    build(jsonl(folder / "a.jsonl", documents), folder / "out", shard_bytes=3000)
    return folder / "out"


@pytest.mark.slow
def test_the_summary(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", ["abc", "", {NASTY: 1}])
    assert "a.jsonl, line 3: it has no 'text'" in failure("build", file, "-o", tmp_path / "out", "--shard-bytes", 9)
    result = cli("build", file, "-o", tmp_path / "out", "--on-error", "skip")
    assert "line 3" in result.stdout and "\x1b" not in result.stdout and result.stderr == ""
    assert " ".join(result.stdout.split()).endswith("documents 1 tokens 4 skipped 1 empty 1 shards 1")
    summary = as_json("build", file, "-o", tmp_path / "out", "--on-error", "skip")
    assert (summary["tokens"], summary["shards_kept"], summary["bad_records"][0]["line"]) == (4, 1, 3)


@pytest.mark.slow
def test_a_build_with_bytes_loads_no_extra(tmp_path):
    code = """
        import sys
        extras = "tokenizers tiktoken jinja2 pyarrow zstandard torch huggingface_hub distributed"
        sys.modules.update(dict.fromkeys(extras.split()))
        from guideloom.cli import main
        main()
    """
    python(code, "build", Path(json.__file__).parent / "*.py", "-o", tmp_path)
    assert "JSON" in python(code, "show", tmp_path).stdout
    refused = python(code, "build", __file__, "-o", tmp_path, "--tokenizer", "some/name", check=False)
    assert "pip install '.[text]'" in refused.stderr


def test_inspect(tmp_path):
    build(iter(["a", "ab", "abc", "a" * 20]), tmp_path, shard_bytes=50)
    facts = as_json("inspect", tmp_path)
    assert (facts["documents"], facts["rows"], facts["dtype"]) == (4, 30, {"tokens": "uint16"})
    assert facts["bytes"] == sum(file.stat().st_size for file in tmp_path.glob("*.*.*"))
    assert [facts["lengths"][name] for name in ("min", "mean", "max")] == [2, 7.5, 21]
    histogram = [tuple(bucket.values()) for bucket in facts["lengths"]["histogram"]]
    assert histogram == [(2, 3, 2), (4, 7, 1), (8, 15, 0), (16, 31, 1)]
    text = " ".join(cli("inspect", tmp_path).stdout.split())
    assert "tokenizer bytes (257 ids, end-of-text 256)" in text and "16 - 31 1 #" in text
    assert "does not exist" in failure("inspect", tmp_path / "absent")


def test_users_text_stays_text(tmp_path):
    build(jsonl(tmp_path / "a\x1b.jsonl", [{"text": f"{NASTY}\ndocument 9", "id": f"{NASTY}\n"}]), tmp_path / "out")
    shown = cli("show", tmp_path / "out", 0).stdout
    spelled = r"\x1b[2J[bold]x[/bold]\u202e\r"
    assert shown.splitlines() == [
        rf"document 0, rows 0 to 34: {tmp_path}/a\x1b.jsonl, line 1, id {spelled}\n",
        f"  | {spelled}",
        "  | document 9<|endoftext|>",
    ]
    assert as_json("show", tmp_path / "out")["samples"][0]["documents"][0]["text"].startswith(NASTY)


@pytest.mark.slow
def test_a_terminal_without_unicode(tmp_path):
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    cli("build", jsonl(tmp_path / "é.jsonl", ["Café"]), "-o", tmp_path / "out", env=plain)
    assert r"| Caf\xe9" in cli("show", tmp_path / "out", env=plain).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("view", "order", "flags"),
    [
        (gl.DocumentDataset, False, ""),
        (lambda s: gl.StreamDataset(s, 64), True, "--sequence-length 64 --shuffle --seed 5"),
        (
            lambda s: gl.CausalLMDataset(s, 64, shift_labels=True),
            gl.BlockShuffle(4, 2),
            "--view causal --sequence-length 64 --block-shuffle 4,2 --seed 5",
        ),
        (
            lambda s: gl.PackedDataset(s, 64, shift_labels=True, overflow="truncate"),
            True,
            "--view packed --sequence-length 64 --overflow truncate --shuffle --seed 5",
        ),
        (
            lambda s: gl.PaddedDataset(s, 64, shift_labels=False),
            True,
            "--view padded --sequence-length 64 --shuffle --seed 5",
        ),
    ],
)
def test_a_step_is_what_the_loader_delivered(dataset, view, order, flags):
    shown = as_json("show", dataset, "--step", 33, "--batch-size", 3, "--world-size", 2, *flags.split())
    assert shown["epoch"] > 0 and len(shown["samples"]) == 6
    for rank in range(2):
        settings = {"local_batch_size": 3, "shuffle": order, "shuffle_seed": 5, "rank": rank, "world_size": 2}
        with gl.BatchLoader(view(gl.open_storage(dataset)), list, **settings) as loader:
            batch = [batch for _ in range(34) for batch in loader][33]
        for row, sample in zip(batch, shown["samples"][3 * rank : 3 * rank + 3], strict=True):
            ids = [id for document in sample["documents"] for id in document["fields"]["tokens"]]
            delivered = row.get("input_ids", row.get("tokens")).tolist()
            common = len(ids) - ("input_ids" in row)
            assert ids[:common] == delivered[:common] and common > 0
            for document in sample["documents"]:
                assert document["line"] - 1 == document["id"] == document["record"]
                assert (
                    document["text"].removesuffix("<|endoftext|>")
                    == bytes(i for i in document["fields"]["tokens"] if i < 256).decode()
                )


def test_show_explains_wrong_arguments(dataset):
    assert "out of range for a length of 80" in failure("show", dataset, 80)
    assert "need --sequence-length" in failure("show", dataset, "--step", 0, "--view", "packed")
    assert "too few for one step" in failure("show", dataset, "--step", 0, "--batch-size", 81, "--drop-last")
    assert "without --shuffle" in failure("show", dataset, "--step", 0, "--seed", 1)
    assert "more. Raise the limit" in cli("show", dataset, "--limit", 2).stdout


def test_show_marks_what_is_learned(tmp_path):
    file = jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "assistant", "content": "Yes"}]}])
    (tmp_path / "t.jinja").write_text("Says {{ messages[0].content }}.")
    cli("build", file, "-o", tmp_path / "out", "--chat", "--chat-template", tmp_path / "t.jinja")
    assert cli("show", tmp_path / "out").stdout.splitlines()[1:] == ["  | Says ", "  + Yes.<|endoftext|>"]


def test_show_finds_the_tokenizer_beside_the_data_or_shows_ids(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", ["warp", "weft"])
    spellings = (f"warp{' ' * spaces}weft" for spaces in range(1, 20))  # Some go to each side, with the same ids.
    build(spellings, tmp_path / "out", tokenizer=tokenizer, validation=0.5)
    moved = tokenizer.rename(tmp_path / "moved.json")
    assert "| warp weft </s>" in cli("show", tmp_path / "out/validation").stdout
    shutil.rmtree(tmp_path / "out/build")
    result = cli("show", tmp_path / "out/validation")
    assert "[3, 4, 2]" in result.stdout and "--tokenizer" in result.stderr
    assert "| warp weft </s>" in cli("show", tmp_path / "out/validation", "--tokenizer", moved).stdout
    assert "not the tokenizer that made" in cli("show", tmp_path / "out/validation", "--tokenizer", "bytes").stderr


def stored(storage, record):
    with storage.sync_writer() as writer:
        writer.append(0, record)
    return storage.storage_dir


def test_nothing_is_unpickled_unasked(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = stored(gl.DocumentStorage(tmp_path / "data", gl.DocumentPickleFormat()), MakesFolder())
    assert as_json("inspect", path)["format"] == "pickle"
    assert "--allow-pickle" in failure("show", path)
    assert not (tmp_path / "ran").exists()
    cli("show", path, "--allow-pickle")
    assert (tmp_path / "ran").exists()


def test_the_other_storages(tmp_path):
    class Own(gl.DocumentJsonFormat):
        pass

    documents = stored(gl.DocumentStorage(tmp_path / "json", gl.DocumentJsonFormat()), {"a": [1]})
    assert "| {'a': [1]}" in cli("show", documents).stdout
    assert as_json("inspect", stored(gl.DocumentStorage(tmp_path / "own", Own()), 1))["format"] == "custom"
    record = {"tokens": [104, 105, 999], "spans": [(3, {"by": "loom"})]}
    spans = stored(gl.StreamWithMetaStorage(tmp_path / "spans", gl.StreamSpanFormat([("tokens", "u2")])), record)
    shown = cli("show", spans, "--tokenizer", "bytes").stdout
    assert "| hi<unknown id 999>" in shown and "loom" in shown
    assert "stream with meta" in cli("inspect", spans).stdout
    floats = stored(gl.StreamStorage(tmp_path / "floats", gl.StreamNumpyFormat("f4")), [0.5, np.nan])
    assert as_json("show", floats)["samples"][0]["documents"][0]["fields"] == {"values": ["0.5", "nan"]}


def test_another_tools_files(tmp_path):
    np.array(list(b"warp and weft"), "<u2").tofile(file := tmp_path / "train.bin")
    facts = as_json("inspect", file, "--dtype", "uint16")
    assert (facts["rows"], facts["documents"], facts["lengths"]) == (13, None, None)
    flags = ["--dtype", "uint16", "--layout", "raw", "--tokenizer", "bytes"]
    assert cli("show", file, 1, "--sequence-length", 4, *flags).stdout == "file 0, rows 4 to 8\n  |  and\n"
    assert "where its documents end" in failure("show", file, *flags)


@pytest.mark.slow
def test_commands_take_the_same_dtype(tmp_path):
    np.ones(64, [("tokens", "u2"), ("loss_mask", "u1")]).tofile(file := tmp_path / "train.bin")
    settings = ["--sequence-length", 4, "--batch-size", 2, "--seconds", 0]
    assert as_json("bench", file, "--dtype", "[('tokens', 'u2'), ('loss_mask', 'u1')]", *settings)
    for command in (["bench"], ["inspect"], ["show"], ["convert", "-o", tmp_path / "out"]):
        assert "--dtype must be a NumPy type" in failure(*command, file, "--dtype", "uint17")


def test_an_empty_argument_is_named(tmp_path):
    for arguments in (["inspect", ""], ["build", __file__, "-o", ""], ["merge", "", "-o", tmp_path]):
        result = cli(*arguments, check=False)
        assert result.returncode == 2 and "it is empty" in result.stderr
    assert "text_field" in failure("build", __file__, "-o", tmp_path, "--text-field", "")


@pytest.mark.parametrize("output", ["taken", "taken/below"])
def test_an_output_that_is_a_file_is_named_and_kept(tmp_path, output):
    (tmp_path / "taken").write_text("mine")
    message = failure("build", jsonl(tmp_path / "a.jsonl", ["a"]), "-o", tmp_path / output, "--overwrite")
    assert f"{tmp_path / 'taken'} is a file, but the output needs a directory" in message
    assert (tmp_path / "taken").read_text() == "mine"


def test_verify_reads_the_manifest_once_and_says_when_there_are_no_checksums(dataset, tmp_path):
    with Front(folder=dataset.parent) as front:
        assert cli("verify", f"http://127.0.0.1:{front.port}/out").stdout == "No problems found.\n"
    assert sum("out/manifest" in seen.path for seen in front.seen) == 1
    np.save(tmp_path / "tokens.npy", np.arange(9, dtype="u2"))
    for path in (tmp_path, tmp_path / "tokens.npy", tmp_path / "*.npy"):
        assert "have no checksums" in cli("verify", path).stdout


def test_a_readme_that_the_shell_put_among_the_inputs_gets_one_line(tmp_path):
    (tmp_path / "README.md").write_text("About")
    result = cli("build", tmp_path / "README.md", jsonl(tmp_path / "a.jsonl", ["a"]), "-o", tmp_path / "out")
    assert result.stderr.startswith("Warning: ") and "README.md" in result.stderr and result.stderr.count("\n") == 1


def test_verify_checks_the_held_out_documents_too(tmp_path):
    build(map(str, range(50)), tmp_path / "out", validation=0.5)
    assert cli("verify", tmp_path / "out").stdout == "No problems found.\n"
    (rows,) = (tmp_path / "out/validation").glob("*.rows")
    rows.write_bytes(bytes(rows.stat().st_size))
    result = cli("verify", tmp_path / "out", check=False)
    assert result.returncode == 1 and f"{rows} does not match" in result.stdout
