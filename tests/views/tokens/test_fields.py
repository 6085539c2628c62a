"""Further stored fields stay with their tokens in every view that takes `fields`."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import token_storage
from views_support import numbered_documents

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.*no target")

FIELDS = {"top": "input", "weight": "label"}
ROWS = [("tokens", "<u2"), ("top", "<f2", (3,)), ("loss_mask", "u1"), ("weight", "<i2")]


def top_of(tokens):
    return (np.asarray(tokens)[..., None] * [1, 2, 3]).astype(np.float16)


def stored(path, shards, rows=ROWS):
    """Tokens count up from 1, and each field is a multiple of its token. So all are 0 on padding."""
    storage = gl.StreamStorage(path, gl.StreamNumpyFormat(rows))
    with storage.sync_writer() as writer:
        for shard, documents in enumerate(numbered_documents(shards)):
            for tokens in map(partial(np.array, dtype=int), documents):
                values = {"top": top_of(tokens), "loss_mask": tokens % 3 > 0, "weight": -tokens}
                writer.append(shard, {"tokens": tokens, **values})
            writer.commit(shard)
    return storage


def assert_aligned(batch, shifted):
    inputs, labels, weights = batch["input_ids"], batch["labels"], batch["weight"]
    assert (batch["top"].dtype, weights.dtype, weights.shape) == (np.float16, np.int16, labels.shape)
    assert np.array_equal(batch["top"], top_of(inputs))
    assert np.array_equal(weights[labels != -100], -labels[labels != -100])
    assert np.array_equal(weights[..., :-1], -inputs[..., 1:]) if shifted else np.array_equal(weights, -inputs)


VIEWS = [
    gl.CausalLMDataset,
    partial(gl.CausalLMDataset, document_masking=True),
    partial(gl.PackedDataset, overflow="split"),
    partial(gl.PackedDataset, overflow="truncate_all"),
    partial(gl.PaddedDataset, overflow="truncate_all"),
]
SHARDS = st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=5), min_size=1, max_size=3)


@pytest.mark.slow
@given(SHARDS, st.sampled_from(VIEWS), st.integers(1, 9), st.booleans(), st.booleans(), st.data())
def test_fields_stay_with_their_tokens(shards, make, length, shifted, selected, data):
    shards = [*shards, [10]]
    with tempfile.TemporaryDirectory() as folder:
        one, other = stored(Path(folder, "one"), shards), stored(Path(folder, "other"), shards[::-1], ROWS[::-1])
        if selected:
            count = sum(map(len, shards))
            one = one.take([*data.draw(st.lists(st.integers(0, count - 1), max_size=6)), count - 1])
        storages = {"a": one, "b": one, "c": other}
        views, plain = (
            {name: make(storage, length, shift_labels=shifted, fields=fields) for name, storage in storages.items()}
            for fields in (FIELDS, None)
        )
        mixes = (gl.MixedDataset(each, dict.fromkeys(each, 1), num_samples=11) for each in (views, plain))
        for view, without in (views["a"], plain["a"]), tuple(mixes):
            loaders = (gl.BatchLoader(each, local_batch_size=3, drop_last=False) for each in (view, without))
            for batch, expected in (*zip(*loaders, strict=True), *zip(view, without, strict=True)):
                assert_aligned(batch, shifted)
                assert batch.keys() == {*expected, *FIELDS}
                assert all(np.array_equal(batch[key], values) for key, values in expected.items())


@pytest.mark.parametrize("shifted", [True, False])
@pytest.mark.parametrize("make", VIEWS[:3])
def test_excluded_records_take_their_fields_with_them(tmp_path, make, shifted):
    view = make(stored(tmp_path, [[3, 5, 2], [7, 4, 4]]), 8, shift_labels=shifted, fields=FIELDS)
    mix = gl.MixedDataset({"a": view, "b": view}, {"a": 1, "b": 1}, num_samples=24)
    batch = next(iter(gl.BatchLoader(mix.amend(0, exclude={"a": [1, 3], "b": [1, 3]}), local_batch_size=24)))
    assert_aligned(batch, shifted)
    excluded = [*range(4, 9), *range(11, 18)]
    assert not np.isin(-batch["weight"], excluded).any() and not np.isin(batch["top"][..., 0], excluded).any()
    assert {1, 9, 18} <= set(batch["input_ids"].flat)


@pytest.mark.parametrize(("before", "after"), [(2, 8), (8, 4)])
def test_fields_follow_a_change_of_sequence_length(tmp_path, before, after):
    view = gl.CausalLMDataset(stored(tmp_path, [[30, 35]]), before, shift_labels=True, fields=FIELDS)
    mix = gl.MixedDataset({"a": view}, {"a": 1}, num_samples=9, max_sequence_length=8).amend(3, sequence_length=after)
    batches = list(gl.BatchLoader(mix, local_batch_size=3))
    assert [batch["top"].shape for batch in batches] == [(3, before, 3), (3, after, 3), (3, after, 3)]
    assert (batches[1]["input_ids"] == 0).any() == (after > before)  # A window that was begun has a blank head.
    for batch in batches:
        assert_aligned(batch, shifted=True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_small_floats_keep_their_type(tmp_path, name):
    torch = pytest.importorskip("torch")
    storage = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat([("tokens", "u2"), ("top", name, (2,))]))
    with storage.sync_writer() as writer:
        writer.extend(0, ({"tokens": ids, "top": np.outer(ids, [1.0, 0.5])} for ids in ([1, 2, 3], [4], [5, 6])))
        writer.commit(0)
    padded, packed = (
        make(storage, 4, shift_labels=True, fields={"top": "input"}) for make in (gl.PaddedDataset, gl.PackedDataset)
    )
    excluded = gl.MixedDataset({"a": packed}, {"a": 1}, num_samples=2).amend(0, exclude={"a": [0]})
    for view in padded, padded.map(dict), packed, excluded:
        batch = next(iter(gl.StatefulDataLoader(view, local_batch_size=2)))
        assert batch["top"].dtype == getattr(torch, name)
        assert torch.equal(batch["top"].float(), batch["input_ids"][..., None] * torch.tensor([1, 0.5]))


def test_a_checkpoint_knows_the_fields_but_not_their_order(tmp_path):
    storage = stored(tmp_path, [[9]])

    def loader(fields):
        return gl.BatchLoader(gl.CausalLMDataset(storage, 2, shift_labels=True, fields=fields))

    assert "fields" not in loader(fields={}).state_dict()["view"]
    state = loader(fields=FIELDS).state_dict()
    loader(fields=dict(reversed(FIELDS.items()))).load_state_dict(state)
    with pytest.raises(gl.CheckpointError, match="fields"):
        loader(fields={**FIELDS, "top": "label"}).load_state_dict(state)


def test_mistakes(tmp_path):
    storage = stored(tmp_path / "data", [[9]])
    with pytest.raises(TypeError, match="must be a dict"):
        gl.PackedDataset(storage, 4, shift_labels=True, fields=["top"])
    with pytest.raises(ValueError, match="'input' or 'label'"):
        gl.PackedDataset(storage, 4, shift_labels=True, fields={"top": "labels"})
    with pytest.raises(ValueError, match="makes itself"):
        gl.PackedDataset(storage, 4, shift_labels=True, fields={"labels": "label"})
    for data in storage, token_storage(tmp_path / "plain", [[[1, 2]]]):
        with pytest.raises(gl.SchemaError, match="has no field 'tops'"):
            len(gl.CausalLMDataset(data, 4, shift_labels=True, fields={"tops": "input"}))
    with pytest.raises(gl.SchemaError, match=r"'top' of .* by input"):
        len(
            gl.ConcatDataset(
                [gl.PackedDataset(storage, 9, shift_labels=True, fields=fields) for fields in (FIELDS, None)]
            )
        )
