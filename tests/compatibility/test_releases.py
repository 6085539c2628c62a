"""What each release stored and offered must work in every later one. Never write the files under fixtures/ anew."""

import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest
from compatibility import runs, runs_0_2, surface

import guideloom as gl

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def frozen(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each_entry(name):
    entries = [(release, key) for release in RELEASES for key in frozen(release, name)]
    return pytest.mark.parametrize(("release", "key"), entries, ids=lambda value: getattr(value, "name", value))


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """A copy of each release's folder, with its data in the newest format."""
    copies = {release: shutil.copytree(release, tmp_path_factory.mktemp("upgraded") / "data") for release in RELEASES}
    for folder in copies.values():
        for name in (*runs.NAMES, "spans", "notes"):
            gl.upgrade(folder / name)
            assert len(list((folder / name).glob("*.checksums"))) == 2
    return copies


def as_saved_today(state, view):
    """Return a state of version 1 as version 2 has it: `view` is a tree, which also takes in a recipe's sources."""
    if state.get("view", "stream") == "stream":
        return state | {"version": 2}
    assert json.loads(view).keys() == {"checksum", "notes", "kinds", "views"}
    return state | {"version": 2, "view": view, "data_fingerprint": state["data_fingerprint"].partition(" {")[0]}


@each_entry("checkpoints")
@pytest.mark.parametrize("data", ["as stored", "upgraded"])
def test_a_checkpoint_resumes_with_the_batches_that_followed_it(release, key, data, upgraded):
    if key.startswith("torch"):
        pytest.importorskip("torch")
    expected = frozen(release, "checkpoints")[key]
    make_loader = runs.runs(upgraded[release] if data == "upgraded" else release)[key]
    run = runs.Run(make_loader(), expected["state"])
    restored = run.state()
    assert restored == as_saved_today(expected["state"], restored.get("view"))
    assert run.take(len(expected["batches"])) == expected["batches"]
    assert run.state() == as_saved_today(expected["last state"], restored.get("view"))

    again = runs.Run(make_loader(), restored)
    assert again.take(len(expected["batches"])) == expected["batches"]


@for_each_release
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes(release):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    name = "torch: StatefulDataLoader"
    loader, expected = runs.runs(release)[name](), frozen(release, "checkpoints")[name]["batches"]
    dcp.load({"loader": loader}, checkpoint_id=release / "distributed", no_dist=True)
    assert runs.Run(loader).take(len(expected)) == expected


@for_each_release
def test_a_checkpoint_of_a_mix_resumes_into_an_amendment(release):
    expected = frozen(release, "checkpoints")["torch: StatefulDataLoader"]
    mix = runs.mix(release)
    loader = gl.BatchLoader(mix.amend(expected["state"], skip=3), local_batch_size=3)
    loader.load_state_dict(expected["state"])
    assert next(iter(loader))["input_ids"].tolist() == [mix[at]["input_ids"].tolist() for at in (9, 10, 11)]


@pytest.mark.slow
@for_each_release
def test_a_trainers_checkpoint_resumes(release, tmp_path):
    pytest.importorskip("transformers")
    assert runs.train(release, tmp_path, str(release / "trainer")) == frozen(release, "trainer")["inputs"][4:]


@for_each_release
@pytest.mark.parametrize("kind", ["characters", "bytes", "file", "tokenizers", "tiktoken"])
def test_a_text_file_gives_the_same_ids(release, kind, tmp_path):
    pytest.importorskip("torch")
    expected = frozen(release, "text-tokenizers") | {"characters": frozen(release, "text")["blocks"]}
    dataset = gl.config.TextFileTokenDataset(release / "story.txt", 6, runs.tokenizers_in(tmp_path)[kind])
    assert [block["input_ids"].tolist() for block in dataset] == expected[kind]


def documents(path):
    with gl.DocumentDataset(gl.open_storage(path)).sync_reader() as reader:
        origins = [(trace.file, trace.line) for index in range(len(reader)) for trace in reader.trace(index)]
        return [document["tokens"].tolist() for document in reader], origins


@for_each_release
@pytest.mark.parametrize(("output", "kept"), [("interrupted", 2), ("finished", 7)])
def test_a_build_goes_on_where_it_stopped(release, output, kept, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "corpus", "corpus")
    shutil.copytree(release / output, "built")
    summary = runs.build()
    assert (summary.shards, summary.shards_kept, summary.complete) == (7, kept, True)
    assert gl.verify("built") == []
    for part in (".", "validation"):
        assert documents(Path("built", part)) == documents(release / "finished" / part)


@for_each_release
@pytest.mark.parametrize("output", ["interrupted", "finished"])
def test_a_build_is_kept_after_an_upgrade(release, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "corpus", "corpus")
    shutil.copytree(release / output, "built")
    runs.build()
    gl.upgrade("built")
    assert len(list(Path("built").rglob("*.checksums"))) == 14
    assert (runs.build().shards_kept, gl.verify("built")) == (7, [])


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_write_goes_on_where_it_stopped(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(release / "half-written", "written")
    with pytest.raises(gl.ShardExistsError, match="keep_finished=True"):  # It stored no hash of the function.
        runs_0_2.write()
    summary = runs_0_2.write(keep_finished=True)
    assert (summary.shards, summary.shards_kept, gl.verify("written")) == (4, 2, [])
    records = [{**record, "data": bytes(record["data"])} for record in gl.DocumentDataset(gl.open_storage("written"))]
    assert records == [record for number in range(12) for record in runs_0_2.media(number)]


# CHANGELOG.md gives the step for each of these. Any other default must stay.
CHANGED_DEFAULTS = {
    "shift_labels": ("CausalLMDataset", "PackedDataset", "PaddedDataset"),
    "overflow": ("PackedDataset", "PaddedDataset", "PreferenceDataset"),
    "drop_last": ("BatchLoader", "StatefulDataLoader", "DataConfig"),
}


def with_todays_defaults(name, arguments):
    changed = [argument for argument, owners in CHANGED_DEFAULTS.items() if name.endswith(owners)]
    return [[*argument[:2], "None"] if argument[0] in changed else argument for argument in arguments]


def accepts_every_call(now, then):
    """Say whether arguments kept their places, kinds and defaults, and new ones need not be given."""
    by_place = [argument for argument in then if argument[1].startswith("POSITIONAL")]
    names = {name for name, *_ in then}
    kept = all(any(argument[: len(old)] == old for argument in now) for old in then)
    optional = all(default or kind.startswith("VAR") for name, kind, *default in now if name not in names)
    return kept and optional and [new[0] for new in now[: len(by_place)]] == [old[0] for old in by_place]


@for_each_release
def test_names_and_arguments_stay(release):
    pytest.importorskip("transformers")
    now = surface.names()
    then = {name: taken for name, taken in frozen(release, "names").items() if surface.is_public(name)}
    assert {"guideloom.open_storage", "guideloom.BatchLoader.state_dict", "guideloom.corpus.build"} <= then.keys()
    now |= {name: surface.arguments(resolve_name(name)) for name in then.keys() - now.keys()}  # Inherited methods.
    then = {name: with_todays_defaults(name, taken) for name, taken in then.items() if taken}
    assert [name for name, taken in then.items() if not accepts_every_call(now[name] or [], taken)] == []


@each_entry("flags")
def test_commands_and_flags_stay(release, key):
    assert set(frozen(release, "flags")[key]) <= set(surface.flags(key))
