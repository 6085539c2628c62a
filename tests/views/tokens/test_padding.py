"""`PaddedDataset` and `PreferenceDataset`, alone and in all that takes a view."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, token_storage
from views_support import as_lists, masked_storage

import guideloom as gl
from guideloom.corpus import build

LENGTHS = [[3, 7, 1], [5, 2, 9, 4]]
PAIRS = [("ab", "c", "defg"), ("hijk", "lmnop", "q"), ("r", "s", "t"), ("uvwxyz", "1", "2")]
SIDES = ("chosen_", "rejected_")


def padded(samples, pad_id=0):
    """Do by hand what a batch must be."""
    batch = {}
    for key in samples[0]:
        fill = pad_id if key.endswith("input_ids") else -100 if key.endswith("labels") else 0
        width = max(1, *(len(sample[key]) for sample in samples))
        batch[key] = [[*sample[key], *[fill] * (width - len(sample[key]))] for sample in samples]
    return batch


def row_of(tokens, learned, shifted=False):
    labels = [token if on else -100 for token, on in zip(tokens, learned, strict=False)]
    labels = [*labels[1:], -100][: len(tokens)] if shifted else labels
    return {"input_ids": tokens, "labels": labels, "attention_mask": [1] * len(tokens)}


def pair_of(prompt, *answers, limit):
    sample = {}
    for side, answer in zip(SIDES, answers, strict=True):
        tokens = [*(prompt + answer).encode(), 256]
        row = row_of(tokens[:limit], [at >= len(prompt) for at in range(len(tokens))])
        sample |= {side + key: values for key, values in row.items()}
    return sample


def pair_storage(path, pairs=PAIRS):
    records = (dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs)
    build(records, path, schema="preference", workers=1)
    return gl.open_storage(path)


def assert_gives(view, samples, pad_id=0):
    assert list(map(as_lists, view)) == samples
    batches = map(as_lists, gl.BatchLoader(view, local_batch_size=3, drop_last=False))
    assert list(batches) == [padded(samples[at : at + 3], pad_id) for at in range(0, len(samples), 3)]


@pytest.mark.filterwarnings("ignore:.*are dropped")
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=4), max_size=3),
    st.integers(1, 8),
    st.booleans(),
    st.sampled_from(["truncate_all", "drop"]),
    st.data(),
)
def test_a_record_is_a_row(shards, limit, shifted, overflow, data):
    with tempfile.TemporaryDirectory() as folder:
        storage, records = masked_storage(Path(folder), [[1], *shards])
        if data.draw(st.booleans()):
            chosen = [0, *data.draw(st.lists(st.integers(0, len(records) - 1), max_size=8))]
            storage, records = storage.take(chosen), [records[at] for at in chosen]
        records = [record[:limit] for record in records if overflow != "drop" or len(record) <= limit]
        view = gl.PaddedDataset(storage, limit, shift_labels=shifted, overflow=overflow, pad_id=999)
        assert_gives(view, [row_of(ids, [id % 3 for id in ids], shifted) for ids in records], 999)


@pytest.mark.filterwarnings("ignore:.*are dropped")
@pytest.mark.parametrize("overflow", ["truncate_all", "drop"])
def test_a_pair_is_two_rows(tmp_path, overflow):
    storage = pair_storage(tmp_path)
    for limit in range(3, 12):
        for data, pairs in (storage, PAIRS), (storage.take([3, 2, 2, 0]), [PAIRS[at] for at in (3, 2, 2, 0)]):
            kept = [pair for pair in pairs if overflow != "drop" or len(pair[0]) + max(map(len, pair[1:])) < limit]
            view = gl.PreferenceDataset(data, limit, overflow=overflow, pad_id=7)
            assert_gives(view, [pair_of(*pair, limit=limit) for pair in kept], 7)


@pytest.fixture(params=["padded", "pairs"])
def views(request, tmp_path):
    """Three views of one kind, which differ in their limits and in the type of their rows."""
    if request.param == "pairs":
        one, other = pair_storage(tmp_path / "one"), pair_storage(tmp_path / "other", [("A", "B" * 20, "C")] * 2)
        return [
            gl.PreferenceDataset(data, limit, overflow="truncate", pad_id=7)
            for data, limit in ((one, 20), (one, 7), (other, 15))
        ]
    one, other = masked_storage(tmp_path / "one", LENGTHS)[0], token_storage(tmp_path / "other", [[[5] * 20, [6]]])
    return [
        gl.PaddedDataset(data, limit, shift_labels=True, overflow="truncate", pad_id=7)
        for data, limit in ((one, 20), (one, 4), (other, 15))
    ]


def mix_of(views, **options):
    return gl.MixedDataset(dict(zip("abc", views, strict=True)), {"a": 2, "b": 1, "c": 1}, num_samples=20, **options)


def test_batches_of_joined_and_mapped_views_are_padded_to_their_longest(views):
    whole = [as_lists(sample) for view in views for sample in view]
    assert_gives(gl.ConcatDataset(views), whole, 7)
    assert_gives(gl.ConcatDataset(views).map(dict), whole, 7)
    assert_gives(gl.ConcatDataset([views[0].map(dict), *views[1:]]), whole, 7)
    mixed = list(map(as_lists, mix_of(views)))
    assert all(sample in whole for sample in mixed)
    assert_gives(mix_of(views), mixed, 7)
    train, validation = gl.train_validation_split(views[0], 2, shuffle=False)
    assert_gives(validation, whole[:2], 7)
    assert_gives(train, whole[2 : len(views[0])], 7)


@pytest.mark.parametrize("method", ["thread", "process"])
@pytest.mark.parametrize("shuffle", [None, gl.BlockShuffle(2, 2)])
def test_workers_give_the_same_batches(views, method, shuffle):
    for view in mix_of(views, shuffle=shuffle), mix_of(views, shuffle=shuffle).map(dict):
        loader = gl.BatchLoader(view, local_batch_size=3, num_workers=2, parallel_method=method)
        assert list(map(as_lists, loader)) == list(map(as_lists, gl.BatchLoader(view, local_batch_size=3)))


def test_a_run_resumes_on_another_world_size(views):
    def loader(size, rank, world_size):
        options = {"rank": rank, "world_size": world_size, "shuffle": gl.LengthGrouped(), "drop_last": False}
        return gl.BatchLoader(mix_of(views), list, local_batch_size=size, **options)

    expected = [as_lists(sample) for batch in loader(4, 0, 1) for sample in batch]
    next(iter(first := loader(2, 0, 2)))
    for rank in range(3):
        (resumed := loader(1, rank, 3)).load_state_dict(first.state_dict())
        assert [as_lists(sample) for batch in resumed for sample in batch] == expected[4 + rank :: 3]


def test_a_rank_without_samples_gets_an_empty_batch_with_all_keys(views):
    for view in views[0], views[0].map(dict), mix_of(views):
        *_, last = gl.BatchLoader(view, rank=len(view) - 2, world_size=len(view) - 1, drop_last=False)
        assert last.keys() == views[0][0].keys()
        assert all(values.ndim == 2 and not len(values) for values in last.values())


def test_a_recipe_gives_the_same_samples_and_checkpoints(tmp_path, views):
    gl.save_recipe(mix_of(views), tmp_path / "run.json")
    again = gl.load_recipe(tmp_path / "run.json")
    assert_gives(again, list(map(as_lists, mix_of(views))), 7)
    gl.BatchLoader(again).load_state_dict(gl.BatchLoader(mix_of(views)).state_dict())


def test_a_mix_knows_where_its_records_are(views):
    with (mix := mix_of(views)).sync_reader() as reader:
        ids = next(iter(gl.BatchLoader(mix, local_batch_size=20, with_ids=True)))["source_id"]
        traced = [at for at in range(20) if ids[at] == 0 and reader.trace(at)[0].record == 1]
    assert traced and mix.positions_of("a", 1) == traced


@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_traces_and_find_leave_out_what_was_cut(tmp_path):
    storage = pair_storage(tmp_path / "pairs")

    def parts(view, index):
        with view.sync_reader() as reader:
            return [(part.record, part.start, part.length) for part in reader.trace(index)]

    assert parts(gl.PaddedDataset(storage, 5, shift_labels=True, overflow="truncate_all"), 1) == [(1, 0, 5)]
    assert parts(gl.PaddedDataset(storage, 6, shift_labels=True, overflow="drop"), 0) == [(2, 0, 6)]
    assert parts(gl.PreferenceDataset(storage, 5, overflow="truncate_all"), 0) == [(0, 0, 4 + 5)]
    assert parts(gl.PreferenceDataset(storage, 5, overflow="truncate_all"), 1) == [(1, 0, 5), (1, 10, 5)]

    def seen(text, **recipe):
        (tmp_path / "run.json").write_text(json.dumps({"path": "pairs", "view": "preference", **recipe}))
        (found,) = json.loads(cli("find", tmp_path / "run.json", text, "--json").stdout)["documents"]
        return [each["position"] for each in found["seen"]]

    assert (seen("nop", max_length=5), seen("nop", max_length=10)) == ([], [1])
    assert seen("rs", max_length=7, overflow="drop") == [1]
    assert "the loss leaves out 1 of its 3 tokens" in cli("find", tmp_path / "run.json", "bde").stdout
    assert "+ s" in cli("show", tmp_path / "run.json", 1).stdout


def test_columns_give_a_value_for_each_record(tmp_path):
    storage = token_storage(tmp_path / "data", [[[1, 2], [3] * 9, [4], [5, 6, 7]]])
    storage = gl.open_storage(tmp_path / "data", columns_dir=tmp_path / "columns")
    storage.add_column("stars", [10, 11, 12, 13])
    storage.add_column("name", list("abcd"))
    view = gl.PaddedDataset(
        storage.take([3, 1, 0, 2]), 3, shift_labels=True, overflow="drop", columns=["stars", "name"]
    )
    for each in view, view.map(dict), gl.ConcatDataset([gl.Subset(view, [0]), gl.Subset(view, [1, 2])]):
        batch = as_lists(next(iter(gl.BatchLoader(each, local_batch_size=3))))
        assert (batch["stars"], batch["name"], len(batch["labels"][0])) == ([13, 10, 12], list("dac"), 3)

    view = gl.PaddedDataset(storage, 3, shift_labels=True, columns={"labels": "stars"})
    gl.save_recipe(view, tmp_path / "run.json")
    loader = gl.BatchLoader(gl.load_recipe(tmp_path / "run.json"), local_batch_size=4)
    assert next(iter(loader))["labels"].tolist() == [10, 11, 12, 13] and view[1]["labels"] == 11
    storage.add_column("stars", [0, 1, 2, 3], overwrite=True)
    with pytest.raises(gl.CheckpointError, match="data_fingerprint"):
        gl.BatchLoader(view).load_state_dict(loader.state_dict())

    for values in [1, None, 2, 3], [1.0, None, 2.0, 3.0], ["a", None, "b", "c"]:
        storage.add_column("stars", values, overwrite=True)
        with pytest.raises(gl.ColumnError, match="no value for 1 records"):
            len(gl.PaddedDataset(storage, 3, shift_labels=True, columns=["stars"]))


def test_mistakes(tmp_path):
    storage, pairs = masked_storage(tmp_path / "data", LENGTHS)[0], pair_storage(tmp_path / "pairs")
    with pytest.raises(gl.RecordError, match=r"Record 1 .* 2 of 7\)"):
        len(gl.PaddedDataset(storage, 5, shift_labels=True, overflow="error"))
    with pytest.raises(gl.RecordError, match=r"Record 1 .* 1 of 4\)"):
        len(gl.PreferenceDataset(pairs, 8, overflow="error"))
    with pytest.raises(gl.RecordError, match="4 of the 4"):
        len(gl.PreferenceDataset(pairs, 2, overflow="drop"))
    with pytest.raises(ValueError, match="overflow"):
        gl.PaddedDataset(storage, 5, shift_labels=True, overflow="split")
    with pytest.raises(ValueError, match="'input_ids' already"):
        gl.PaddedDataset(storage, 5, shift_labels=True, columns=["input_ids"])
    with pytest.raises(gl.SchemaError, match="--schema preference"):
        len(gl.PreferenceDataset(storage, 5))
    with pytest.raises(gl.SchemaError, match="same settings"):
        len(
            gl.ConcatDataset(
                [gl.PaddedDataset(pairs, 20, shift_labels=True), gl.PackedDataset(pairs, 20, shift_labels=True)]
            )
        )
    with pytest.raises(gl.SchemaError, match="cannot share a padded batch"):
        views = [gl.PaddedDataset(pairs, 20, shift_labels=False).map(dict), gl.PreferenceDataset(pairs, 20)]
        next(iter(gl.BatchLoader(gl.ConcatDataset(views), local_batch_size=8)))
    (tmp_path / "run.json").write_text(json.dumps({"path": "data", "view": "padded"}))
    with pytest.raises(gl.RecipeError, match="lacks 'max_length'"):
        gl.load_recipe(tmp_path / "run.json")


@pytest.mark.parametrize("rejected", [[0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0]])
def test_a_record_that_is_no_pair_is_refused(tmp_path, rejected):
    rows = np.ones(4, [(name, "u1") for name in ("tokens", "loss_mask", "rejected", "rejected_mask")])
    rows["rejected"] = rejected
    with (storage := gl.StreamStorage(tmp_path, gl.StreamNumpyFormat(rows.dtype))).sync_writer() as writer:
        writer.append(0, rows)
        writer.commit(0)
    with pytest.raises(gl.RecordError, match="is no pair"):
        gl.PreferenceDataset(storage, 9)[0]


def test_dropping_many_records_is_warned_of(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2], [3, 4, 5, 6], [7]]])
    with pytest.warns(UserWarning, match="1 of the 3 records .* are dropped"):
        assert len(gl.PaddedDataset(storage, 3, shift_labels=True, overflow="drop")) == 2
