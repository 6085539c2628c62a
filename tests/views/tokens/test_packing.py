import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from states_support import version_1_state
from support import token_storage
from views_support import as_lists, masked_storage, numbered_documents

from guideloom import PackedDataset, PackingReport, segment_ids
from guideloom.errors import RecordError

SHARDS = st.lists(st.lists(st.integers(0, 40), max_size=25), min_size=1, max_size=3)


def runs_of(sample):
    """Cut a pack's inputs where the positions start again."""
    segments = segment_ids(sample)
    return [sample["input_ids"][segments == number].tolist() for number in range(segments[-1] + 1)]


def one_by_one_best_fit(lengths, capacity):
    rooms = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in rooms if room >= length), default=capacity)
        if room < capacity:
            rooms.remove(room)
        rooms.append(room - length)
    return sorted(rooms)


def test_the_packs_are_frozen(tmp_path):
    storage = token_storage(tmp_path, numbered_documents([[2, 5, 0, 3], [10, 3, 1]]))
    view = PackedDataset(storage, 8, shift_labels=True, pad_id=77)
    assert list(map(runs_of, view)) == [
        [[3, 4, 5, 6, 7], [8, 9, 10]],
        [[11, 12, 13, 14, 15, 16, 17, 18]],
        [[21, 22, 23], [1, 2], [19, 20], [24]],
    ]
    assert as_lists(PackedDataset(storage, 9, shift_labels=True, overflow="drop", pad_id=77)[1]) == {
        "input_ids": [21, 22, 23, 1, 2, 77, 77, 77, 77],
        "labels": [22, 23, -100, 2, -100, -100, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 2, 3],
    }
    description = "PackedDataset(sequence_length=8, shift_labels=True, overflow='split', pad_id=77)"
    assert version_1_state(view)["view"] == description


def test_ties_are_frozen(tmp_path):
    storage = token_storage(tmp_path, [[[number] * (1 + number * number % 13) for number in range(1, 21)]])
    packs = [[run[0] for run in runs_of(sample)] for sample in PackedDataset(storage, 16, shift_labels=True)]
    assert packs == [
        [3, 9, 1],
        [5, 14, 13],
        [6, 2],
        [7, 11],
        [8, 0],
        [10, 17, 12],
        [16, 0],
        [18, 0],
        [19, 15],
        [20, 4, 0],
    ]


@pytest.mark.filterwarnings("ignore:.*may then have no target")
@given(
    SHARDS,
    st.integers(1, 32),
    st.sampled_from(["split", "truncate", "truncate_all", "drop"]),
    st.booleans(),
    st.booleans(),
)
def test_every_kept_token_appears_once(tmp_path_factory, shards, length, overflow, shift, stored_mask):
    folder = tmp_path_factory.mktemp("data")
    storage, documents = masked_storage(folder / "masked", shards)
    if not stored_mask:
        storage = token_storage(folder / "plain", numbered_documents(shards))

    def keeps_its_start(tokens):
        has_target = not stored_mask or any(token % 3 for token in tokens[1:length])
        return overflow == "truncate_all" or (overflow == "truncate" and has_target)

    pieces = [
        tokens[start : start + length]
        for tokens in documents
        for start in range(0, len(tokens), length)
        if overflow == "split" or len(tokens) <= length or (keeps_its_start(tokens) and not start)
    ]
    view = PackedDataset(storage, length, shift_labels=shift, overflow=overflow, pad_id=70_000)
    found, rooms = [], []
    with view.sync_reader() as reader:
        for index, sample in enumerate(reader):
            runs = runs_of(sample)
            rooms.append(len(runs.pop()) if runs[-1][0] == 70_000 else 0)
            found += runs
            labels = [t if place and (t % 3 or not stored_mask) else -100 for r in runs for place, t in enumerate(r)]
            assert sample["labels"].tolist() == labels[shift:] + [-100] * (rooms[-1] + shift)
            assert [documents[t.record][t.start : t.start + t.length] for t in reader.trace(index)] == runs
        assert reader.read_batch([])["labels"].shape == (0, length)
    assert sorted(found) == pieces
    assert sorted(rooms) == one_by_one_best_fit(map(len, pieces), length)

    kept, long = sum(map(len, pieces)), sum(len(tokens) > length for tokens in documents)
    fill = kept / (len(rooms) * length) if rooms else 0
    assert view.report() == PackingReport(len(rooms), fill, kept, sum(map(len, documents)) - kept, len(documents), long)


def test_overflow_error_names_the_document(tmp_path):
    storage = token_storage(tmp_path, numbered_documents([[4], [2, 9]]))
    assert len(PackedDataset(storage, 9, shift_labels=True, overflow="error")) == 2
    with pytest.raises(RecordError, match="Document 2 of .* has 9 tokens, but sequence_length is 8"):
        len(PackedDataset(storage, 8, shift_labels=True, overflow="error"))
    with pytest.raises(ValueError, match="overflow must be"):
        PackedDataset(storage, 8, shift_labels=True, overflow="wrap")


def test_typical_lengths_fill_the_packs_and_nothing_is_written(tmp_path):
    lengths = np.random.default_rng(0).lognormal(3.5, 1, 5000).astype(int)
    storage = token_storage(tmp_path, [[np.ones(length, "u2") for length in lengths]])
    files = sorted(tmp_path.iterdir())
    view = PackedDataset(storage, 256, shift_labels=True)
    assert view.report().fill > 0.99
    assert sum(int(sample["input_ids"].sum()) for sample in view) == lengths.sum()
    assert len(pickle.dumps(view)) < 2000 and sorted(tmp_path.iterdir()) == files


def test_replaced_data_is_packed_anew(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2], [3, 4]]])
    with PackedDataset(storage, 4, shift_labels=True).sync_reader() as old:
        with storage.sync_writer(overwrite=True) as writer:
            writer.extend(0, [{"tokens": [5]}, {"tokens": [6, 7, 8]}])
        assert len(old) == 1 and runs_of(PackedDataset(storage, 4, shift_labels=True)[0]) == [[6, 7, 8], [5]]


@pytest.mark.filterwarnings("error")
def test_splitting_masked_documents_gives_a_warning(tmp_path):
    storage, _ = masked_storage(tmp_path, [[3, 9, 4]])
    assert PackedDataset(storage, 9, shift_labels=True, overflow="split").report().long_documents == 0
    with pytest.warns(UserWarning, match="1 of 3 documents.*NaN"):
        PackedDataset(storage, 8, shift_labels=True, overflow="split").report()
