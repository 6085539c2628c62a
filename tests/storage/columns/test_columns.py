"""Storing columns, and keeping them true to their shards."""

import datetime
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, token_storage

import guideloom as gl


def small(path, first=1):
    return token_storage(path, [[[first], [2, 3]], [], [[4, 5, 6], [7]]])


@pytest.fixture
def storage(tmp_path):
    return small(tmp_path / "data")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([1, 2, 3, 4], np.uint8), [1, 2, 3, 4]),
        (np.array([0.5, 1, 2, 3], np.float16), [0.5, 1, 2, 3]),
        ([1, None, 3, 2**62], [1, None, 3, 2**62]),
        ([True, None, False, True], [True, None, False, True]),
        (["a", None, "", "é"], ["a", None, "", "é"]),
        (pd.Series(["a", "b", "a", None], dtype="category", index=[9, 8, 7, 6]), ["a", "b", "a", None]),
        (np.ma.array([1, 2, 3, 4], mask=[0, 1, 0, 0]), [1, None, 3, 4]),
        ([{"a": 1}, {}, None, {"b": [True]}], ['{"a": 1}', "{}", None, '{"b": [true]}']),
        ([2**64 - 1, 1, None, 3], [2**64 - 1, 1, None, 3]),
        ([datetime.date(2020, 1, day) for day in (1, 2, 3, 4)], [datetime.date(2020, 1, day) for day in (1, 2, 3, 4)]),
        ((n for n in range(4)), [0, 1, 2, 3]),
        ([None] * 4, [None] * 4),
    ],
)
def test_values_come_back(storage, values, expected):
    storage.add_column("x", values)
    assert storage.column("x").tolist() == expected
    assert storage.take([3, 0, 3]).column("x").tolist() == [expected[3], expected[0], expected[3]]
    assert storage.column_names == ["record", "length", "file", "line", "id", "x"]


def test_nan_is_missing_and_mixed_kinds_are_text_with_a_warning(storage):
    storage.add_column("score", [0.9, float("nan"), None, 0.1])
    assert np.isnan(storage.column("score")).tolist() == [False, True, True, False]
    with pytest.warns(UserWarning, match="2 of 4 records lack a value"):
        selection = storage.where("score > 0.5")
    assert (selection.column("record").tolist(), selection.missing) == ([0], 2)
    with pytest.warns(UserWarning, match="several kinds"):
        storage.add_column("mixed", [1, "high", True, None])
    assert storage.column("mixed").tolist() == ["1", "high", "true", None]


def test_a_column_changes_no_checkpoint_and_other_tools_read_it(storage):
    state = gl.BatchLoader(gl.DocumentDataset(storage), local_batch_size=1).state_dict()
    storage.add_column("score", [9, 9, 9, 9])
    storage.add_column("score", [4, 3, 2, 1], overwrite=True)
    storage.seal()
    assert gl.BatchLoader(gl.DocumentDataset(storage), local_batch_size=1).state_dict() == state
    files = f"{storage.storage_dir}/columns/score/*.parquet"
    assert duckdb.execute("FROM read_parquet(?) ORDER BY 1", [files]).fetchall() == [(0, 4), (1, 3), (2, 2), (3, 1)]
    assert pd.read_parquet(f"{storage.storage_dir}/columns/score")["score"].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("name", ['a"; DROP TABLE documents; --', "../../up", "größe", "select", "a.b", "x" * 200, "*"])
def test_any_name_stays_a_name(storage, tmp_path, name):
    values = ["it's", "'); --", "x", "x"]
    storage.add_column(name, values)
    quoted = '"' + name.replace('"', '""') + '"'
    assert storage.where(f"{quoted} = 'x'").num_records == 2
    assert list(storage.group_by(name)) == sorted(set(values))
    storage.join_columns({name: ["x", "it's", "'); --"], "n": [1, 2, 3]}, on=f"{name}={name}")
    assert storage.column("n").tolist() == [2, 3, 1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


def test_bad_arguments_change_nothing(storage):
    storage.add_column("score", [1, 2, 3, 4])
    for name, values, message in [
        ("Score", [0] * 4, "--overwrite"),
        ("ID", [0] * 4, "every dataset has"),
        ("", [0] * 4, "printable"),
        ("x", [0] * 3, "3 values of 'x' for 4 records"),
        ("x", np.zeros((4, 2)), "shape"),
    ]:
        with pytest.raises(gl.ColumnError, match=message):
            storage.add_column(name, values)
    assert (storage.column_names[5:], storage.column("score").tolist()) == (["score"], [1, 2, 3, 4])
    storage.drop_column("score")
    with pytest.raises(gl.ColumnError, match="no column 'score'"):
        storage.column("score")


def test_writing_through_a_selection_keeps_the_other_values(storage):
    storage.take([3, 0]).add_column("n", [30, 0])
    assert storage.column("n").tolist() == [0, None, None, 30]
    storage.take([1, 0]).add_column("N", [1.5, 7], overwrite=True)
    assert np.array_equal(storage.column("n"), [7, 1.5, np.nan, 30], equal_nan=True)
    with pytest.raises(gl.ColumnError, match="repeats"):
        storage.take([0, 0]).add_column("m", [1, 2])


@pytest.mark.parametrize("shard", [0, 3])
def test_a_stale_column_is_an_error(storage, shard):
    storage.add_column("score", [1, 2, 3, 4])
    with storage.sync_writer(overwrite=True) as writer:
        writer.extend(shard, [{"tokens": [8]}, {"tokens": [2, 3]}])
        writer.commit(shard)
    storage.seal()
    for use in (storage.column, storage.group_by, lambda name: storage.where(f"{name} > 0")):
        with pytest.raises(gl.ColumnError, match="is stale"):
            use("score")
    assert "is stale" in gl.verify(storage.storage_dir)[0].message
    assert "is stale" in cli("inspect", storage.storage_dir).stdout
    assert storage.where("length = 3").num_records == 1


def test_other_ids_for_the_same_tokens_make_a_column_stale(tmp_path):
    for ids in ("ab", "ba"):
        gl.corpus.build(({"text": "same", "id": id} for id in ids), tmp_path, overwrite=True)
        if ids == "ab":
            gl.open_storage(tmp_path).join_columns({"id": ["a", "b"], "score": [1, 2]})
    assert "is stale" in gl.verify(tmp_path)[0].message
    cli("annotate", tmp_path, "--drop", "score")
    assert gl.verify(tmp_path) == []


def test_tensors_of_bfloat16(storage):
    import torch

    storage.add_column("loss", torch.arange(4.0, requires_grad=True).bfloat16())
    assert storage.column("loss").tolist() == [0, 1, 2, 3]


def test_an_interrupted_write_leaves_the_old_column(storage, monkeypatch):
    storage.add_column("score", [1, 2, 3, 4])
    rename = gl.storage.shards.directory._disk.rename

    def stop_at_the_record(source, target):
        if target.endswith("score.json"):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gl.storage.shards.directory._disk, "rename", stop_at_the_record)
        storage.add_column("score", [5, 6, 7, 8], overwrite=True)
    assert storage.column("score").tolist() == [1, 2, 3, 4]
    assert gl.verify(storage.storage_dir) == []


@pytest.mark.slow
@given(st.data())
def test_a_flipped_bit_is_found(data):
    with tempfile.TemporaryDirectory() as folder:
        storage = small(folder)
        storage.add_column("score", [1, 2, 3, 4])
        files = [path for path in Path(folder, "columns").rglob("*.*") if path.name != "names.txt"]
        file = data.draw(st.sampled_from(sorted(files)))
        content = bytearray(file.read_bytes())
        content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        file.write_bytes(content)
        try:
            assert [problem.path for problem in gl.verify(folder)] == [str(file)]
            assert storage.where("score > 2").column("record").tolist() == [2, 3]  # It was the empty shard's file.
        except gl.GuideLoomError as error:
            assert file.name in str(error)


def test_merge_and_copy_carry_columns(storage, tmp_path):
    other = small(tmp_path / "other", first=9)
    storage.add_column("score", [1, 2, 3, 4])
    other.add_column("Score", [0.5] * 4)
    other.add_column("tag", list("abcd"))
    with pytest.warns(UserWarning, match=r"data lacks the columns \['tag'\]"):
        gl.merge([storage.storage_dir, other.storage_dir], tmp_path / "both")
    both = gl.open_storage(tmp_path / "both")
    assert both.column("score").tolist() == [1, 2, 3, 4, 0.5, 0.5, 0.5, 0.5]
    both.take([7, 0, 7]).save(tmp_path / "copy", copy=True)
    assert gl.open_storage(tmp_path / "copy").column("tag").tolist() == ["d", None, "d"]
    both.add_column("tag", list("stuvwxyz"), overwrite=True)
    both.take([7, 0, 7]).save(tmp_path / "copy", copy=True)
    assert gl.open_storage(tmp_path / "copy").column("tag").tolist() == ["z", "s", "z"]
    assert gl.verify(tmp_path / "both") == gl.verify(tmp_path / "copy") == []


def test_other_tools_files_keep_columns_in_a_folder_of_the_users(storage, tmp_path):
    gl.convert(storage.storage_dir, tmp_path / "theirs" / "corpus", to="megatron")
    path, before = tmp_path / "theirs" / "corpus", sorted((tmp_path / "theirs").iterdir())
    with pytest.raises(gl.ColumnError, match="--columns-dir"):
        gl.open_storage(path).add_column("score", [1, 2, 3, 4])
    theirs = gl.open_storage(path, columns_dir=tmp_path / "notes")
    theirs.add_column("score", [1, 2, 3, 4])
    theirs.where("score > 2").save(tmp_path / "some")
    some = gl.open_storage(tmp_path / "some")
    assert [document["tokens"].tolist() for document in gl.DocumentDataset(some)] == [[4, 5, 6], [7]]
    assert some.where("score = 4").num_rows == 1
    assert sorted((tmp_path / "theirs").iterdir()) == before
    assert gl.verify(tmp_path / "some") == []
    next((tmp_path / "notes" / "score").iterdir()).unlink()
    assert len(gl.verify(path, columns_dir=tmp_path / "notes")) == 1


def test_a_join_reports_each_file_and_each_shard(tmp_path):
    storage = token_storage(tmp_path / "data", [[[1]], [[2]], [[3]]])
    (tmp_path / "a.csv").write_text("record,score\n0,5\n1,6\n")
    (tmp_path / "b.csv").write_text("record,score\n2,7\n")
    for _ in range(2):  # The second join goes through the shards twice, to compare the values first.
        steps = []
        storage.join_columns(tmp_path / "*.csv", on="record", progress=lambda *step: steps.append(step))  # noqa: B023
        assert steps == sorted(steps) and set(steps) == {(done, 5) for done in range(6)}
