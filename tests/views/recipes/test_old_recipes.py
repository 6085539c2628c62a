"""A recipe without `version: 2` means what it meant in release 0.2.0."""

import json

import pytest
from support import cli, token_storage
from views_support import answer_storage, as_lists, restored

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.*(are dropped|may then have no target)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    token_storage(folder / "web", [[[n] * 5 for n in range(12)]])
    answer_storage(folder / "chat")
    return folder


def loaded(folder, text):
    (folder / "run.yaml").write_text(text)
    return gl.load_recipe(folder / "run.yaml")


CASES = {
    "path: web, sequence_length: 4": (
        lambda web, chat: gl.CausalLMDataset(web, 4, shift_labels=True),
        "`shift_labels: false`",
    ),
    "concat: [web], view: padded, max_length: 4": (
        lambda web, chat: gl.ConcatDataset([gl.PaddedDataset(web, 4, shift_labels=True)]),
        "`shift_labels: false`",
    ),
    "path: chat, view: packed, sequence_length: 8, shift_labels: no": (
        lambda web, chat: gl.PackedDataset(chat, 8, shift_labels=False, overflow="split"),
        "too long: 2 of 3",
    ),
    "path: chat, view: padded, max_length: 8, shift_labels: no": (
        lambda web, chat: gl.PaddedDataset(chat, 8, shift_labels=False, overflow="truncate_all"),
        "too long: 2 of 3",
    ),
    "path: chat, view: packed, sequence_length: 8, shift_labels: no, overflow: truncate": (
        lambda web, chat: gl.PackedDataset(chat, 8, shift_labels=False, overflow="truncate_all"),
        "nothing left to learn",
    ),
    "path: web, view: windows, sequence_length: 4, then: [{split: 0.2, part: train}]": (
        lambda web, chat: gl.train_validation_split(gl.StreamDataset(web, 4), 0.2, by="sample")[0],
        "a document may be on both sides",
    ),
}


@pytest.mark.parametrize("keys", CASES)
def test_a_changed_default_stops_a_new_run_and_no_restored_one(folder, keys):
    make, reason = CASES[keys]
    view, old = loaded(folder, f"{{{keys}}}"), make(*(gl.open_storage(folder / name) for name in ("web", "chat")))
    for start in view, gl.BatchLoader(view):
        with pytest.raises(ValueError, match=f"run.yaml, write `version: 2`.*{reason}"):
            next(iter(start))
    next(iter(loader := gl.BatchLoader(old)))
    state = loader.state_dict()
    assert restored(view, state) == restored(old, state) != []
    gl.save_recipe(view, folder / "saved.yaml")
    assert restored(gl.load_recipe(folder / "saved.yaml"), state) == restored(old, state)


@pytest.mark.parametrize(
    "keys",
    [
        "path: web, view: packed, sequence_length: 4, shift_labels: true",
        "path: chat, view: packed, sequence_length: 20, shift_labels: true",
        "path: chat, view: padded, max_length: 9, shift_labels: true, overflow: truncate",
        "path: web, view: documents",
    ],
)
def test_a_file_that_relies_on_no_changed_default_starts_runs(folder, keys):
    old, new = (list(map(as_lists, loaded(folder, f"{{{version}{keys}}}"))) for version in ("", "version: 2, "))
    assert old == new != []


@pytest.mark.slow
def test_the_commands_work_on_an_old_file(folder):
    loaded(folder, "{sequence_length: 4, num_samples: 8, sources: {a: web}, weights: {a: 1}}")
    assert json.loads(cli("show", folder / "run.yaml", "--step", 1, "--json").stdout)["steps_per_epoch"] == 8
    cli("inspect", folder / "run.yaml")
    cli("verify", folder / "run.yaml")
    assert "Fastest" in cli("bench", folder / "run.yaml", "--seconds", 0, "--batch-size", 2).stdout


@pytest.mark.parametrize(
    ("written", "then", "now"),
    [("0700", 700, 700), ("0_700", 448, 700), ("+0700", 448, 700), ("1:30", 90, None), ("1_000", 1000, 1000)],
)
def test_numbers_keep_the_meaning_of_their_version(folder, written, then, now):
    text = f"view: documents\nsources: {{a: web}}\nweights: {{a: 1}}\nnum_samples: {written}\n"
    assert len(loaded(folder, text)) == then
    if now:
        assert len(loaded(folder, text + "version: 2")) == now
    else:
        with pytest.raises(gl.RecipeError, match="num_samples must be an integer, not '1:30'"):
            loaded(folder, text + "version: 2")


def test_yes_and_off_are_booleans_only_in_an_old_file(folder):
    text = "path: web\nsequence_length: 4\nshift_labels: Off\ndocument_masking: yes\n"
    view = loaded(folder, text)
    assert (view.shift_labels, view.document_masking) == (False, True)
    with pytest.raises(gl.RecipeError, match="shift_labels must be True or False, not 'Off'"):
        loaded(folder, text + "version: 2")
