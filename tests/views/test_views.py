import pickle
from collections.abc import Sequence

import numpy as np
import pytest
from support import counting_storage, token_storage

from guideloom import (
    BatchLoader,
    DocumentDataset,
    DocumentNumpyFormat,
    DocumentPickleFormat,
    DocumentStorage,
    StreamDataset,
    Trace,
)
from guideloom.errors import ClosedError


def documents(path, records, storage_format=None):
    storage = DocumentStorage(path, storage_format or DocumentPickleFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, records)
    return storage


def test_a_reader_is_a_sequence(tmp_path):
    with DocumentDataset(documents(tmp_path, list("abcde"))).sync_reader() as reader:
        assert isinstance(reader, Sequence)
        assert (len(reader), reader[np.uint8(1)], reader[-1], reader[-5]) == (5, "b", "e", "a")
        assert (reader[1:3], reader[::-2], reader[9:]) == (["b", "c"], ["e", "c", "a"], [])
        assert reader.__getitems__(np.array([4, -5, 4])) == reader.read_batch([4, 0, 4]) == ["e", "a", "e"]
        assert ("".join(reader), "".join(reversed(reader)), reader.index("c")) == ("abcde", "edcba", 2)
        for index in (5, -6, 2**64):
            with pytest.raises(IndexError, match="length of 5"):
                reader[index]
        for index in (1.0, "1", True, [1], None):
            with pytest.raises(TypeError):
                reader[index]
    with pytest.raises(ClosedError, match="open"):
        len(reader)


def test_a_large_batch_finds_its_samples_in_shards_of_very_different_sizes(tmp_path):
    sizes = [0, 1, 0, 0, 9000, 2, 1, 3, 0, 500, 1, 0]
    parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    storage = token_storage(tmp_path, [part.reshape(-1, 1) if len(part) else [[]] for part in parts])
    indices = np.random.default_rng(0).permutation(sum(sizes))
    with StreamDataset(storage, 1).sync_reader() as windows, DocumentDataset(storage).sync_reader() as records:
        assert windows.read_batch(indices)["tokens"].ravel().tolist() == indices.tolist()
        assert [token for record in records.read_batch(range(len(records))) for token in record["tokens"]] == sorted(
            indices
        )


def test_windows_are_complete_and_cross_records_and_shards(tmp_path):
    view = StreamDataset(token_storage(tmp_path, [[[0, 1], [2, 3, 4]], [[], [5, 6, 7, 8, 9, 10]]]), sequence_length=4)
    assert [window["tokens"].tolist() for window in view] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with view.sync_reader() as reader:
        assert reader.trace(-1) == [Trace(str(tmp_path), 0, 1, 2, 1), Trace(str(tmp_path), 1, 3, 0, 3)]


def test_a_view_is_small_when_pickled_even_after_use(tmp_path):
    view = StreamDataset(counting_storage(tmp_path, [50] * 60), 10)
    assert view[7]["tokens"][0] == 70
    assert len(pickle.dumps(view)) < 2000
    with view.sync_reader() as reader:
        assert pickle.loads(pickle.dumps(reader))[8]["tokens"][0] == 80


def test_the_wrong_storage_or_length_is_refused(tmp_path):
    with pytest.raises(TypeError, match="DocumentDataset"):
        StreamDataset(documents(tmp_path / "documents", [1]), 4)
    with pytest.raises(ValueError, match="sequence_length"):
        StreamDataset(counting_storage(tmp_path / "stream", [4]), 0)
    with pytest.raises(TypeError, match="open_storage"):
        DocumentDataset(str(tmp_path))


def test_ragged_data_is_a_list_even_when_a_batch_happens_to_be_even(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2], [3, 4], [5], [6, 7, 8]]])
    batches = list(BatchLoader.from_storage(storage, local_batch_size=2))
    assert [[sample["tokens"].tolist() for sample in batch] for batch in batches] == [
        [[1, 2], [3, 4]],
        [[5], [6, 7, 8]],
    ]


def test_documents_of_one_shape_are_stacked(tmp_path):
    records = [{"image": np.full((2, 3), label, "f4"), "label": label} for label in range(5)]
    storage = documents(tmp_path, records, DocumentNumpyFormat())
    loader = BatchLoader.from_storage(storage, local_batch_size=2, drop_last=False, rank=1, world_size=2)
    full, empty = loader
    assert (full["image"][:, 0, 0].tolist(), full["label"].tolist(), full["image"].flags.writeable) == (
        [1, 3],
        [1, 3],
        True,
    )
    assert (empty["image"].shape, empty["label"].shape) == ((0, 2, 3), (0,))
