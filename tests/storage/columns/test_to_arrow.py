"""`to_arrow`: a storage's columns as one table."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from foreign import files
from support import token_storage

import guideloom as gl

COLUMNS = {
    "flag": pa.array([True, None, False]),
    "hash": pa.array([2**64 - 1, None, 0], pa.uint64()),
    "score": pa.array([0.5, None, 1.5], pa.float32()),
    "tags": pa.array([[1, 2], None, []]),
    "when": pa.array([datetime(2020, 1, 2, tzinfo=UTC), None, None], pa.timestamp("s", "UTC")),
}


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    storage = gl.DocumentStorage(tmp_path_factory.mktemp("data"), gl.DocumentJsonFormat())
    with storage.sync_writer() as writer:
        writer.extend(0, [1, 22])
        writer.append(1, 333, origin={"id": '"line":'})
    for name, values in COLUMNS.items():
        storage.add_column(name, values)
    return storage


def test_columns_keep_their_types_and_their_missing_values(storage):
    built_in = {"record": [0, 1, 2], "length": [1, 2, 3], "id": pa.array([None, None, '"line":'], pa.large_string())}
    table = storage.to_arrow()
    assert table.equals(pa.table(built_in | COLUMNS))
    for chosen in ([2, 0, 2, 1], [0], [0, 1, 2]):
        assert storage.take(chosen).to_arrow().equals(table.take(chosen))


def test_named_columns_come_in_the_order_given(storage):
    assert storage.to_arrow(["SCORE", "line"]).to_pydict() == {"score": [0.5, None, 1.5], "line": [None] * 3}
    assert storage.to_arrow("flag").column_names == ["flag"] and storage.to_arrow([]).column_names == []
    with pytest.raises(gl.ColumnError, match="Did you mean 'score'"):
        storage.to_arrow(["scores"])
    with pytest.raises(gl.ColumnError, match="twice"):
        storage.to_arrow(["score", "Score"])
    with pytest.raises(TypeError, match="list of column names"):
        storage.to_arrow(3)


def test_empty_data_and_other_tools_files(tmp_path):
    assert token_storage(tmp_path / "empty", [[]]).to_arrow().to_pydict() == {"record": [], "length": []}
    foreign = gl.open_storage(files.megatron(tmp_path, "tokens", [[1, 2], [3]]), columns_dir=tmp_path / "columns")
    foreign.add_column("score", [np.nan, 1.0])
    assert foreign.to_arrow().to_pydict() == {"record": [0, 1], "length": [2, 1], "score": [None, 1.0]}


def test_a_stale_column_is_an_error(tmp_path):
    storage = token_storage(tmp_path, [[[1]]])
    storage.add_column("score", [1])
    with storage.sync_writer() as writer:
        writer.append(1, {"tokens": [2]})
    with pytest.raises(gl.ColumnError, match="stale"):
        storage.to_arrow()
