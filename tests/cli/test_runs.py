"""Questions about a recipe's run."""

import json
import tracemalloc
from itertools import islice

import pytest
from support import cli

import guideloom as gl
from guideloom._ingest.tokenizers import load_tokenizer

RECIPE = """
version: 2
shift_labels: true
sequence_length: 16
num_samples: 60
sources:
  web: {path: web, then: [{map: "not.installed:function"}]}
  code: code
weights: {web: 2, code: 1}
amendments:
  - {at: 30, weights: {web: 1, code: 0}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for name in ("web", "code"):
        gl.corpus.build(({"text": f"The {name} page number {n}.", "id": n} for n in range(10)), folder / name)
    (folder / "run.yaml").write_text(RECIPE)
    (folder / "plain.yaml").write_text(RECIPE.replace("not.installed:function", "builtins:dict"))
    return folder


def ask(folder, *arguments):
    return json.loads(cli(*arguments, "--json", cwd=folder).stdout)


@pytest.mark.slow
def test_find_and_show_agree_with_what_a_loader_gives(folder):
    mix, seen = gl.load_recipe(folder / "plain.yaml", trust=True), []
    for rank in range(2):
        with gl.BatchLoader(mix, local_batch_size=2, rank=rank, world_size=2) as loader:
            for step, batch in enumerate(islice(loader, 12)):
                windows = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), strict=True)
                texts = ["".join(map(chr, [*ids, labels[-1]])) for ids, labels in windows]
                seen += [[step, rank, row] for row, text in enumerate(texts) if "ber 4" in text]
            (folder / "state.json").write_text(json.dumps({"loader": loader.state_dict()}))
    found = ask(folder, "find", "run.yaml", "ber 4", "--until", "state.json", "--batch-size", 2, "--world-size", 2)
    sightings = [each for document in found["documents"] for each in document["seen"]]
    assert (found["count"], found["until"], [document["id"] for document in found["documents"]]) == (2, 48, [4, 4])
    assert (
        sorted([each["step"], each["rank"], each["row"]] for each in sightings if each["whole"]) == sorted(seen) != []
    )
    first = sightings[0]
    (sample,) = ask(folder, "show", "run.yaml", "--position", first["position"])["samples"]
    assert sample["source"] == first["source"] and 4 in [document["id"] for document in sample["documents"]]
    step = ask(folder, "show", "run.yaml", "--step", first["step"], "--batch-size", 2, "--world-size", 2)
    assert first["position"] in [sample["index"] for sample in step["samples"]]
    assert "cut by the sample's edge" in cli("find", "run.yaml", "The web page number 3.", cwd=folder).stdout


@pytest.mark.slow
def test_inspect_verify_and_bench(folder):
    facts = ask(folder, "inspect", "run.yaml")
    assert facts["sources"]["web"] == {"samples": 50, "tokens": 800, "passes": 50 / 14}
    assert [(stage["start"], stage["amended"]) for stage in facts["stages"]] == [(0, []), (30, ["weights"])]
    assert "|" + "-" * 12 + " " * 12 + "|" in cli("inspect", "run.yaml", cwd=folder).stdout
    assert ask(folder, "inspect", "run.yaml", "--until", 30)["sources"]["code"]["samples"] == 10
    assert ask(folder, "verify", "run.yaml")["ok"]
    assert "--trust" in cli("bench", "plain.yaml", cwd=folder, check=False).stderr
    assert ask(folder, "bench", "plain.yaml", "--trust", "--seconds", 0.01)[0]["samples_per_second"] > 0


def test_a_state_of_another_run_is_refused(folder):
    loader = gl.BatchLoader(gl.CausalLMDataset(gl.open_storage(folder / "web"), 16, shift_labels=True))
    (folder / "other.json").write_text(json.dumps(loader.state_dict()))
    assert "another run" in cli("inspect", "run.yaml", "--until", "other.json", cwd=folder, check=False).stderr


def test_find_says_what_the_loss_left_out(tmp_path):
    gl.corpus.build(
        iter([{"prompt": "Two and two?", "completion": " Four."}]), tmp_path / "sums", schema="prompt-completion"
    )
    recipe(tmp_path, path="sums", view="packed", sequence_length=32)
    text = cli("find", "run.json", "two? F", cwd=tmp_path).stdout
    assert "leaves out 4 of its 6 tokens" in text and "sample 0" in text


def recipe(folder, **keys):
    (folder / "run.json").write_text(json.dumps({"version": 2, "shift_labels": True, "sequence_length": 8, **keys}))
    return "run.json"


def test_find_lists_what_the_run_saw_first_and_what_it_never_selected_last(tmp_path):
    gl.corpus.build(({"text": f"A needle in page {n}.", "id": n} for n in range(30)), tmp_path / "pages")
    gl.open_storage(tmp_path / "pages").take(range(22, 30)).save(tmp_path / "chosen")
    run = recipe(tmp_path, sources={"a": "chosen"}, weights={"a": 1}, num_samples=3, view="packed", sequence_length=24)
    with gl.load_recipe(tmp_path / run).sync_reader() as reader:
        seen = sorted(part.record for at in range(3) for part in reader.trace(at))
    found = ask(tmp_path, "find", run, "needle")
    assert (found["count"], found["seen"], found["not_selected"]) == (30, 3, 22)
    assert [document["record"] for document in found["documents"][:3]] == seen
    states = [(bool(document["seen"]), document["selected"]) for document in found["documents"]]
    assert states == 3 * [(True, True)] + 5 * [(False, True)] + 12 * [(False, False)]
    text = cli("find", run, "needle", cwd=tmp_path).stdout
    assert "30 documents: 3 seen, 22 not selected" in text
    assert (text.count("  not selected"), text.count("in none of the first")) == (12, 5)


@pytest.mark.parametrize("view", ["causal", "packed"])
def test_find_knows_each_time_that_a_document_has_the_text(tmp_path, view):
    gl.corpus.build(iter(["." * 250 + "needle" + "." * 302 + "needle" + "." * 99 + "needle"]), tmp_path / "page")
    run = recipe(tmp_path, path="page", view=view)
    with gl.load_recipe(tmp_path / run).sync_reader() as reader:
        texts = ["".join(map(chr, sample["input_ids"])) for sample in reader]
    (document,) = ask(tmp_path, "find", run, "needle")["documents"]
    assert (document["start"], document["stop"], document["occurrences"]) == (250, 256, 3)
    expected = {at for at, text in enumerate(texts) if set(text) & set("nedl")}
    assert expected <= {each["position"] for each in document["seen"]} and len(document["seen"]) <= len(expected) + 1


def test_find_decodes_and_traces_only_what_lies_near_the_text(tmp_path, monkeypatch):
    gl.corpus.build(iter(["hay " * 50_000 + "a needle"]), tmp_path / "stack")
    run = recipe(tmp_path, sources={"a": "stack"}, weights={"a": 1}, num_samples=25_001)
    kind, decoded, traced = type(load_tokenizer("bytes")), [], []
    decode, trace = kind.decode, gl.Trace.__init__
    monkeypatch.setattr(kind, "decode", lambda self, ids: decoded.append(len(ids)) or decode(self, ids))
    monkeypatch.setattr(gl.Trace, "__init__", lambda *given: traced.append(1) or trace(*given))
    (document,) = ask(tmp_path, "find", run, "needle")["documents"]
    assert (document["start"], [each["whole"] for each in document["seen"]]) == (200_002, [True])
    assert sum(decoded) < 10_000 and len(traced) < 10


LATE = {"weights": [[0, {"code": 1}], [6 * 10**6, {"web": 1, "code": 1}]]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, LATE, {"shuffle": {"block_size": 4, "lanes": 2}}, {"then": [{"subset": {"start": 10**6}}]}]
)
def test_find_lists_the_first_positions_of_a_long_run_in_little_memory(folder, keys):
    mix = {"sources": {"web": "web", "code": "code"}, "weights": {"web": 1, "code": 1}, "num_samples": 10**7}
    run, start = recipe(folder, **mix | keys), 6 * 10**6 if keys is LATE else 0
    ask(folder, "find", run, "nowhere")  # Imports take memory too.
    tracemalloc.start()
    (document,) = ask(folder, "find", run, "web page number 4", "--times", 5)["documents"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    positions = [each["position"] for each in document["seen"]]
    with gl.load_recipe(folder / run).sync_reader() as reader:
        parts = [(at, part) for at in range(start, positions[-1] + 1) for part in reader.trace(at)]
    own = [(at, part) for at, part in parts if (part.path, part.record) == (document["path"], 4)]
    assert positions == [at for at, part in own if part.start < 21 and part.start + part.length > 4]
    assert (len(positions), document["seen_more"]) == (5, True) and peak < 5 * 2**20


def test_stages_that_repeat_in_many_epochs_are_listed_once(folder):
    stages, late = [[0, {"web": 1}], [5, {"code": 1}]], [{"at": 10**4 + 2, "skip": 1}]
    run = recipe(folder, sources={"web": "web", "code": "code"}, weights=stages, num_samples=10, amendments=late)
    assert [start for start, _ in gl.load_recipe(folder / run).stages] == [0, 5, 10**4 + 2, 10**4 + 4]
    facts = ask(folder, "inspect", run, "--until", 10**12)
    assert [stage["start"] for stage in facts["stages"]] == [0, 5, 10, 10**4 + 2, 10**4 + 4]
    assert facts["sources"]["web"]["samples"] == 5004
