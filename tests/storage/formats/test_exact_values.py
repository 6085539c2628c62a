"""Values that NumPy would change without a word when it makes an array of them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from guideloom import DocumentDataset, DocumentNumpyFormat, DocumentStorage, StreamNumpyFormat, StreamStorage
from guideloom.errors import RecordError


def round_trip(storage, record):
    with storage.sync_writer() as writer:
        writer.append(0, record)
    return DocumentDataset(storage)[0]


@pytest.mark.parametrize(
    "value", [b"\x89PNG\0\0", b"\0", "text\0", [b"a\0", b"bc"], [[1, "a"]], [b"a", "b"], [-1, 2**63 + 1]]
)
def test_a_document_refuses_what_would_come_back_changed(tmp_path, value):
    with pytest.raises(RecordError, match="'blob'"):
        round_trip(DocumentStorage(tmp_path, DocumentNumpyFormat()), {"blob": value})


@pytest.mark.parametrize("value", [b"", b"\0a", "text", ["a", "bc"], [1, 2.5], [2**60, 0.5], [1e300, float("inf")], []])
def test_a_document_keeps_what_comes_back_equal(tmp_path, value):
    assert round_trip(DocumentStorage(tmp_path, DocumentNumpyFormat()), {"blob": value})["blob"].tolist() == value


@given(st.lists(st.sampled_from([0, 1, 255]), max_size=4).map(bytes))
def test_bytes_come_back_whole_or_the_error_gives_a_way_that_works(data):
    stored = DocumentNumpyFormat()
    try:
        assert stored.unpack(memoryview(stored.pack({"x": data})), 0)["x"].item() == data
    except RecordError as error:
        assert "np.frombuffer" in str(error)
        assert stored.unpack(memoryview(stored.pack({"x": np.frombuffer(data, "uint8")})), 0)["x"].tobytes() == data


def test_a_stream_keeps_trailing_zeros_only_in_values_that_fill_their_field(tmp_path):
    row = StreamNumpyFormat([("digest", "S4")])
    assert round_trip(StreamStorage(tmp_path / "a", row), {"digest": [b"abc\0"]})["digest"].tobytes() == b"abc\0"
    for values in ([b"ab\0"], [b"ab", 1]):
        with pytest.raises(RecordError, match="'digest'"):
            round_trip(StreamStorage(tmp_path / "b", row), {"digest": values})
