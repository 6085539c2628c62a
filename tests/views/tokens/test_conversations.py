"""What the training views refuse, or must be told, so that they teach the right thing."""

import json
from functools import partial

import numpy as np
import pytest
from states_support import version_1_state
from support import cli, token_storage
from views_support import MASKED, answer_storage, as_lists, restored

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.*(are dropped|may then have no target)")

PACKED, PADDED = (partial(view, shift_labels=False) for view in (gl.PackedDataset, gl.PaddedDataset))


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return answer_storage(tmp_path_factory.mktemp("answers"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """At 8 tokens, the first fits, the second still differs, the third does not, and the last has no answers."""
    texts = [("q", "y", "n"), ("r", "yyyyyyyyy", "nnnnnnnnn"), ("s", "aaaaaaaay", "aaaaaaaan"), ("t" * 8, "y", "n")]
    records = (dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in texts)
    gl.corpus.build(records, path := tmp_path_factory.mktemp("pairs"), schema="preference", workers=1)
    return gl.open_storage(path)


def first_letters(view, key="input_ids"):
    return "".join(sorted(chr(sample[key][0]) for sample in view))


@pytest.mark.parametrize("view", [gl.CausalLMDataset, gl.PackedDataset, gl.PaddedDataset])
def test_shift_labels_must_be_given(answers, view):
    with pytest.raises(TypeError, match="shift_labels=False for a model of transformers.*shift_labels=True"):
        view(answers, 64)


@pytest.mark.parametrize("view", [PACKED, PADDED], ids=["packed", "padded"])
def test_long_conversations_are_refused_with_their_count_and_the_choices(answers, view):
    with pytest.raises(gl.RecordError, match="too long: 2 of 3.*overflow='drop'.*overflow='truncate'"):
        len(view(answers, 8))
    assert first_letters(view(answers, 8, overflow="drop")) == "a"
    assert first_letters(view(answers, 8, overflow="truncate")) == "ab"
    assert first_letters(view(answers, 8, overflow="truncate_all")) == "abc"


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize("view", [gl.PackedDataset, gl.PaddedDataset])
def test_truncating_keeps_a_record_as_long_as_one_target_is_left(answers, view, shifted):
    rows = list(view(answers.take([2]), 9, shift_labels=shifted, overflow="truncate"))
    assert [row["labels"][row["labels"] != -100].tolist() for row in rows] == [[ord("!")]]
    assert first_letters(view(answers.take([2, 1]), 8, shift_labels=shifted, overflow="truncate")) == "b"


def test_long_pairs_are_refused_and_truncating_leaves_a_preference(pairs):
    with pytest.raises(gl.RecordError, match="too long: 3 of 4.*overflow='drop'"):
        len(gl.PreferenceDataset(pairs, 8))
    for overflow, kept in ("drop", "q"), ("truncate", "qr"), ("truncate_all", "qrst"):
        assert first_letters(gl.PreferenceDataset(pairs, 8, overflow=overflow), "chosen_input_ids") == kept
    with pytest.raises(gl.RecordError, match="2 of the 2 records .* nothing to learn in their first 8"):
        len(gl.PreferenceDataset(pairs.take([2, 3]), 8, overflow="truncate"))


def test_a_pair_that_was_stored_with_equal_sides_is_not_trained_on(tmp_path):
    sides = {"loss_mask": [0, 1, 0, 0], "rejected": [0, 0, 1, 1], "rejected_mask": [0, 0, 0, 1]}
    storage = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat([(name, "u2") for name in ("tokens", *sides)]))
    with storage.sync_writer() as writer:
        writer.extend(0, [{"tokens": list(text), **sides} for text in (b"qyqn", b"ryry")])
    assert first_letters(gl.PreferenceDataset(storage, 8, overflow="truncate"), "chosen_input_ids") == "q"
    dropping = gl.PreferenceDataset(storage, 8, overflow="drop")
    with pytest.raises(ValueError, match="1 pairs .* record 1, have equal sides.*overflow='truncate'"):
        next(iter(gl.BatchLoader(dropping)))
    assert len(restored(dropping, gl.BatchLoader(dropping).state_dict())) == 2


def test_a_pipeline_does_not_lose_a_loss_mask(answers, pairs):
    for source in answers, pairs, PADDED(answers, 16), gl.Subset(PACKED(answers, 16), [0]):
        with pytest.raises(ValueError, match="has a loss_mask.*label_column='labels'"):
            next(iter(gl.DataPipeline(source)))
    (batch,) = gl.DataPipeline(PADDED(answers.take([0]), 16), max_length=4, label_column="labels")
    assert batch["labels"].tolist() == [[-100, -100, ord("!"), ord("!")]]
    (batch,) = gl.DataPipeline(gl.DocumentDataset(answers).map(lambda record: record["tokens"]), max_length=1)
    assert bytes(batch.ravel().tolist()) == b"abc"


def test_a_record_whose_label_is_a_column_loses_no_target(tmp_path):
    (storage := answer_storage(tmp_path)).add_column("stars", [1, 2, 3])
    assert [row["labels"] for row in PADDED(storage, 8, overflow="truncate", columns={"labels": "stars"})] == [1, 2, 3]


def test_plain_text_is_still_cut_by_default(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, 3, 4]]])
    assert [row["input_ids"].tolist() for row in PACKED(storage, 2)] == [[1, 2], [3, 4]]
    assert [row["input_ids"].tolist() for row in PADDED(storage, 2)] == [[1, 2]]


@pytest.mark.parametrize("kind", ["packed", "padded", "pairs"])
def test_a_run_that_kept_rows_without_targets_goes_on_only_with_them(answers, pairs, kind):
    make = {"packed": partial(PACKED, answers), "padded": partial(PADDED, answers)}.get(kind)
    make = make or partial(gl.PreferenceDataset, pairs)
    kept = make(8, overflow="truncate_all")
    assert "overflow='truncate'," in version_1_state(kept)["view"]  # As release 0.2.0 stored it.
    for state in version_1_state(kept), gl.BatchLoader(kept).state_dict():
        with pytest.raises(gl.CheckpointError, match="truncate_all"):
            gl.BatchLoader(make(8, overflow="truncate")).load_state_dict(state)
    for overflow in None, "truncate":  # Where nothing is too long, nothing has changed.
        old_default = "split" if overflow is None and kind == "packed" else "truncate_all"
        state = gl.BatchLoader(make(30, overflow=old_default)).state_dict()
        assert gl.BatchLoader(make(30, overflow=overflow)).state_dict() == state


def test_windows_over_conversations_start_no_run(answers, pairs):
    windows = partial(gl.CausalLMDataset, sequence_length=4, shift_labels=True)
    mix = gl.MixedDataset({"chat": windows(answers)}, {"chat": 1}, num_samples=4)
    for view in windows(answers), windows(answers.take([2, 0])).map(dict), windows(pairs), mix:
        for start in view, gl.BatchLoader(view):
            with pytest.raises(ValueError, match="PackedDataset.*overflow='split'"):
                next(iter(start))
    allowed = gl.BatchLoader(windows(answers, overflow="split"))
    assert restored(windows(answers), allowed.state_dict()) == list(map(as_lists, allowed))
    assert "!" in cli("show", answers.storage_dir, 0, "--view", "causal", "--sequence-length", 4).stdout


def test_a_configs_shards_are_refused_for_conversations(answers):
    pytest.importorskip("torch")
    with pytest.raises(ValueError, match="`view: packed`"):
        next(iter(gl.build_dataloader(gl.DataConfig(shards=answers.storage_dir, block_size=4))))


@pytest.mark.parametrize(("hidden", "length", "is_refused"), [(3, 4, True), (3, 12, False), (1, 4, False)])
def test_a_mask_of_ones_own_is_refused_only_if_windows_cut_its_prompts(tmp_path, hidden, length, is_refused):
    with (storage := gl.StreamStorage(tmp_path, gl.StreamNumpyFormat(MASKED))).sync_writer() as writer:
        writer.extend(0, [{"tokens": np.arange(6), "loss_mask": np.arange(6) >= hidden}] * 4)
    view = gl.CausalLMDataset(storage, length, shift_labels=False)
    if is_refused:
        with pytest.raises(ValueError, match="PackedDataset"):
            view[0]
    else:
        assert len(list(view)) == 24 // length


def test_show_asks_for_shift_labels_where_it_changes_the_order(tmp_path):
    token_storage(tmp_path, [[range(12)]])
    command = ["show", tmp_path, "--view", "causal", "--step", 0, "--json", "--sequence-length"]
    assert "--no-shift-labels" in cli(*command, 4, check=False).stderr
    assert json.loads(cli(*command, 4, "--no-shift-labels").stdout)["steps_per_epoch"] == 3
    assert json.loads(cli(*command, 5).stdout)["steps_per_epoch"] == 2
