import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from states_support import version_1_state
from support import token_storage
from views_support import MASKED, as_lists, masked_storage

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    DocumentDataset,
    PackedDataset,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorage,
    StreamWithMetaStorage,
    block_causal_mask,
    flash_attention_arguments,
    open_storage,
    segment_ids,
)
from guideloom.errors import CheckpointError, SchemaError

EOS = 99
SHARDS = st.lists(st.lists(st.integers(0, 30), max_size=6), min_size=1, max_size=4)


def test_boundaries_come_from_offsets_and_never_from_token_values(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, EOS], [3, EOS, 4, EOS], [5], [6, 7]]])
    assert as_lists(CausalLMDataset(storage, 8, shift_labels=True, document_masking=True)[0]) == {
        "input_ids": [1, 2, EOS, 3, EOS, 4, EOS, 5],
        "labels": [2, EOS, -100, EOS, 4, EOS, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 2, 3, 0],
    }
    unshifted = CausalLMDataset(storage, 8, shift_labels=False, document_masking=True)[0]
    assert unshifted["labels"].tolist() == [-100, 2, EOS, -100, EOS, 4, EOS, -100]


@given(SHARDS, st.integers(1, 20), st.booleans(), st.booleans(), st.integers(1, 5))
def test_windows_equal_a_token_by_token_model(tmp_path_factory, shards, length, shift, masking, batch_size):
    storage, documents = masked_storage(tmp_path_factory.mktemp("data"), shards)
    stream = [(token, token % 3 > 0, number) for number, tokens in enumerate(documents) for token in tokens]
    expected = []
    for start in range(0, len(stream) - length - shift + 1, length):
        rows = stream[start : start + length + shift]
        positions = [sum(other[2] == row[2] for other in rows[:place]) for place, row in enumerate(rows)]
        labels = [t if keep and (p or not masking) else -100 for (t, keep, _), p in zip(rows, positions, strict=True)]
        sample = {"input_ids": [row[0] for row in rows[:length]], "labels": labels[shift:]}
        expected.append({**sample, "position_ids": positions[:length]} if masking else sample)

    view = CausalLMDataset(storage, length, shift_labels=shift, document_masking=masking)
    assert list(map(as_lists, view)) == expected
    if expected:
        loader = BatchLoader(view, local_batch_size=batch_size, shuffle=True, drop_last=False)
        ids = [loader.sample_ids(step) for step in range(len(loader))]
        for indices, batch in zip(ids, loader, strict=True):
            assert as_lists(batch) == {key: [expected[index][key] for index in indices] for key in expected[0]}
            assert all(a.dtype == np.int64 and a.flags.writeable and a.flags.c_contiguous for a in batch.values())


@pytest.mark.parametrize("length", [255, 256, 65_535, 65_536, 70_000])
def test_positions_do_not_wrap_around(tmp_path, length):
    storage = token_storage(tmp_path, [[np.ones(length - 1, "u2"), np.ones(length + 2, "u2")]])
    first, second = CausalLMDataset(storage, length, shift_labels=True, document_masking=True)
    assert first["position_ids"].tolist() == [*range(length - 1), 0]
    assert (first["labels"] == -100).nonzero()[0].tolist() == [length - 2]
    assert second["position_ids"].tolist() == list(range(length))


@pytest.mark.parametrize("make", [CausalLMDataset, PackedDataset])
@pytest.mark.parametrize("dtype", ["u1", "i8", [("ids", "u4")], [("score", "f4"), ("tokens", "i2")], MASKED])
def test_any_stream_of_integers_is_tokens(tmp_path, make, dtype):
    rows = np.ones(5, dtype)
    (rows[next(n for n in rows.dtype.names if n in ("ids", "tokens"))] if rows.dtype.names else rows)[:] = range(5)
    with StreamStorage(tmp_path, StreamNumpyFormat(dtype)).sync_writer() as writer:
        writer.append(0, rows)
    assert make(open_storage(tmp_path), 4, shift_labels=True, overflow="split")[0]["input_ids"].tolist() == [0, 1, 2, 3]


def test_a_stream_with_spans_is_masked_by_record(tmp_path):
    storage = StreamWithMetaStorage(tmp_path, StreamSpanFormat([("tokens", "u2")]))
    with storage.sync_writer() as writer:
        writer.extend(0, [{"tokens": [1, 2, 3], "spans": [(1, "a"), (2, "b")]}] * 2)
    assert CausalLMDataset(storage, 5, shift_labels=True, document_masking=True)[0]["position_ids"].tolist() == [
        0,
        1,
        2,
        0,
        1,
    ]


@pytest.mark.parametrize("dtype", ["f4", [("a", "u2"), ("b", "u2")], [("tokens", "u2", (3,))], [("loss_mask", "u1")]])
def test_rows_that_are_not_tokens_are_refused(tmp_path, dtype):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(dtype))
    with storage.sync_writer() as writer:
        writer.append(0, np.zeros(9, dtype))
    with pytest.raises(SchemaError, match="named 'tokens'"):
        len(CausalLMDataset(storage, 4, shift_labels=True))


def test_data_without_boundaries_gives_windows_but_no_documents(tmp_path):
    np.arange(9, dtype="<u2").tofile(tmp_path / "train.bin")
    storage = open_storage(tmp_path / "train.bin", dtype="u2")
    assert CausalLMDataset(storage, 4, shift_labels=True)[1]["labels"].tolist() == [5, 6, 7, 8]
    for view in (
        CausalLMDataset(storage, 4, shift_labels=True, document_masking=True),
        PackedDataset(storage, 4, shift_labels=True),
        DocumentDataset(storage),
    ):
        with pytest.raises(SchemaError, match="--eos-id"):
            len(view)


def test_trace_includes_the_token_that_is_only_a_label(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, 3]], [[4, 5, 6], [7, 8]]])
    with CausalLMDataset(storage, 3, shift_labels=True).sync_reader() as reader:
        assert [(part.record, part.start, part.length) for part in reader.trace(1)] == [(1, 0, 3), (2, 0, 1)]


@pytest.mark.parametrize("change", [{"shift_labels": False}, {"document_masking": True}])
def test_a_checkpoint_knows_the_settings(tmp_path, change):
    storage = token_storage(tmp_path, [[range(50)]])
    view = CausalLMDataset(storage, 4, shift_labels=True)
    old_state = version_1_state(view)
    assert old_state["view"] == "CausalLMDataset(sequence_length=4, shift_labels=True, document_masking=False)"
    for state in old_state, BatchLoader(view).state_dict():
        with pytest.raises(CheckpointError, match=f"{next(iter(change))} was"):
            BatchLoader(CausalLMDataset(storage, 4, **{"shift_labels": True, **change})).load_state_dict(state)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_attention_helpers(library):
    arrays = pytest.importorskip(library)
    batch = {"position_ids": arrays.asarray([[0, 1, 0], [0, 1, 2]])}
    assert segment_ids(batch).tolist() == [[0, 0, 1], [0, 0, 0]]

    mask, added = block_causal_mask(batch), block_causal_mask(batch, arrays.float16)
    assert mask.tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]], [[[1, 0, 0], [1, 1, 0], [1, 1, 1]]]]
    assert (mask.dtype, added.dtype) == (arrays.bool, arrays.float16)
    assert (added[mask] == 0).all() and (added[~mask] == -65504).all()

    flash = flash_attention_arguments(batch)
    assert flash["cu_seq_lens_q"].tolist() == flash["cu_seq_lens_k"].tolist() == [0, 2, 3, 6]
    assert flash["cu_seq_lens_q"].dtype == arrays.int32
    assert flash["max_length_q"] == flash["max_length_k"] == 3 and type(flash["max_length_q"]) is int
    assert flash_attention_arguments({"position_ids": batch["position_ids"][:0]})["cu_seq_lens_q"].tolist() == [0]

    with pytest.raises(ValueError, match="document_masking=True"):
        segment_ids({"input_ids": batch["position_ids"]})


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_row_that_begins_in_mid_document_is_a_segment_of_its_own(library):
    batch = {"position_ids": pytest.importorskip(library).asarray([[0, 1, 2], [3, 4, 0]])}
    assert segment_ids(batch).tolist() == [[0, 0, 0], [0, 0, 1]]
    flash = flash_attention_arguments(batch)
    assert (flash["cu_seq_lens_q"].tolist(), flash["max_length_q"]) == ([0, 3, 5, 6], 3)
