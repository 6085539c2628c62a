"""Several writers and readers of one column, writers that stop, and datasets that change under their columns."""

import multiprocessing
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from unittest import mock

import fsspec
import pytest
from support import cli, token_storage

import guideloom as gl
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards.directory import BucketDirectory, LocalDirectory

SHARDS = [[[1], [2]], [[3], [4]]]


@pytest.fixture
def storage(tmp_path):
    return token_storage(tmp_path / "data", SHARDS)


def in_a_bucket():
    return token_storage(f"memory://{uuid.uuid4().hex}/data", SHARDS)


def rewrite(storage, shard, records):
    with storage.sync_writer(overwrite=True) as writer:
        writer.extend(shard, [{"tokens": record} for record in records])
    storage.seal()


@contextmanager
def before_call(owner, names, number, action):
    """Run an action just before the call with this number to any of some methods. Gives a list that it then is in."""
    calls, happened = count(), []

    def interrupted(method):
        def call(*arguments, **options):
            if next(calls) == number:
                happened.append(action)
                action()
            return method(*arguments, **options)

        return call

    with mock.patch.multiple(owner, **{name: interrupted(getattr(owner, name)) for name in names}):
        yield happened


def at_every_request(action):
    """Yield a storage with a column, and a context in which the action comes between two requests to its bucket."""
    storage, files = in_a_bucket(), fsspec.filesystem("memory")
    storage.add_column("score", [0, 0, 0, 0])
    columns = f"{storage.storage_dir}/columns"
    start = files.cat(columns, recursive=True, on_error="omit")
    for number in count():
        files.rm(columns, recursive=True)
        files.pipe(start)
        reached = []

        def act(reached=reached):
            reached.append(True)
            action(storage)

        yield storage, before_call(BucketDirectory, ["publish", "delete", "names", "read"], number, act)
        if not reached:
            assert number > 10
            return


def all_succeed(function, calls):
    """Run each call in a process of its own, with a barrier as its last argument."""
    barrier = multiprocessing.Barrier(len(calls))
    ranks = [multiprocessing.Process(target=function, args=(*arguments, barrier)) for arguments in calls]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return not any(rank.exitcode for rank in ranks)


def score_a_quarter(path, rank, barrier):
    quarter = gl.open_storage(path).take(range(rank, 24, 4))
    barrier.wait(60)
    quarter.add_column("old", [rank] * 6, overwrite=True)
    quarter.add_column("new", [rank] * 6)


def test_ranks_that_each_score_a_part_all_succeed(tmp_path):
    storage = token_storage(tmp_path, [[[n], [n], [n]] for n in range(8)])
    storage.add_column("old", [-1] * 24)
    assert all_succeed(score_a_quarter, [(tmp_path, rank) for rank in range(4)])
    assert storage.column("old").tolist() == storage.column("new").tolist() == [0, 1, 2, 3] * 6
    assert len(list(tmp_path.rglob("*.parquet"))) == 16


@pytest.mark.slow
def test_without_locks_a_writer_may_come_between_any_two_requests_of_another():
    def rival(storage):
        storage.take([1, 2]).add_column("score", [2, 2], overwrite=True)

    for storage, meanwhile in at_every_request(rival):
        with meanwhile as happened:
            storage.take([0, 3]).add_column("score", [1, 1], overwrite=True)
        assert storage.column("score").tolist() == ([1, 2, 2, 1] if happened else [1, 0, 0, 1])
        assert len(fsspec.filesystem("memory").ls(f"{storage.storage_dir}/columns/score")) == 2


@pytest.mark.slow
def test_without_locks_a_column_may_be_dropped_during_a_write():
    for storage, meanwhile in at_every_request(lambda storage: storage.drop_column("score")):
        with meanwhile:
            storage.take([0]).add_column("score", [1], overwrite=True)
        if "score" in storage.column_names:
            assert storage.column("score").tolist() in ([1, None, None, None], [1, 0, 0, 0])
        assert gl.verify(storage.storage_dir) == []


@pytest.mark.slow
def test_a_writer_that_dies_at_any_request_blocks_nobody():
    class Killed(BaseException):
        pass

    def die(storage):
        raise Killed

    for storage, meanwhile in at_every_request(die):
        with meanwhile, suppress(Killed):
            storage.add_column("score", [1, 1, 1, 1], overwrite=True)
        assert storage.column("score").tolist() in ([0] * 4, [1] * 4)
        storage.take([0]).add_column("score", [2], overwrite=True)
        assert storage.column("score").tolist() in ([2, 0, 0, 0], [2, 1, 1, 1])


def test_of_two_new_columns_of_one_name_the_later_is_refused():
    storage = in_a_bucket()
    with (
        before_call(ColumnStore, ["put"], 1, lambda: storage.add_column("score", [5, 6, 7, 8])),
        pytest.raises(gl.ColumnError, match="--overwrite"),
    ):
        storage.add_column("score", [1, 2, 3, 4])
    assert storage.column("score").tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda storage: storage.column("score").tolist(), [9, 9, 9, 1]),
        (lambda storage: storage.where("score > 5").num_records, 3),
        (lambda storage: list(storage.group_by("score")), [1, 9]),
        (lambda storage: storage.join_columns({"score": [1, 9], "x": [0, 0]}, on="score").matched_records, 4),
        (lambda storage: gl.verify(storage.storage_dir), []),
    ],
    ids=["column", "where", "group_by", "join", "verify"],
)
def test_a_reader_starts_again_when_its_column_is_replaced(storage, read, expected):
    storage.add_column("score", [1, 2, 3, 4])
    with before_call(ColumnStore, ["_chunks"], 0, lambda: storage.add_column("score", [9, 9, 9, 1], overwrite=True)):
        assert read(storage) == expected


def test_two_runs_of_dedup_at_once_both_finish(tmp_path):
    storage = token_storage(tmp_path, [[[1], [n]] for n in range(2, 8)])
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(gl.corpus.dedup, storage, workers=1) for _ in range(2)]
    assert [run.result()[0].marked_documents for run in runs] == [5, 5]


def test_values_for_a_dataset_that_has_grown_meanwhile_are_refused(storage):
    with (
        before_call(ColumnStore, ["put"], 0, lambda: rewrite(storage, 2, [[5]])),
        pytest.raises(gl.ColumnError, match="has changed while"),
    ):
        storage.add_column("score", [1, 2, 3, 4])


def test_new_shards_get_values_and_the_old_ones_keep_theirs(storage):
    storage.add_column("score", [1, 2, 3, 4])
    rewrite(storage, 2, [[5]])
    rewrite(storage, 3, [[6]])
    storage.take([0, 5]).add_column("score", [10, 6], overwrite=True)
    with pytest.raises(gl.ColumnError, match="not written for shard 2, with 1 records from number 4 on"):
        storage.where("score > 0")
    storage.take([4]).add_column("score", [5])
    assert storage.column("score").tolist() == [10, 2, 3, 4, 5, 6]
    rewrite(storage, 4, [[7]])
    with pytest.warns(UserWarning, match="No row matches 6"):
        storage.join_columns({"record": [6], "score": [7]}, on="record")
    rewrite(storage, 0, [[8]])
    with pytest.raises(gl.ColumnError, match="--overwrite"):
        storage.take([0]).add_column("score", [8])
    storage.take([0]).add_column("score", [8], overwrite=True)
    assert storage.column("score").tolist() == [8, 3, 4, 5, 6, 7]
    assert gl.verify(storage.storage_dir) == []


def test_a_part_cannot_change_the_kind_of_the_other_values(storage):
    storage.add_column("score", [1, 2, 3, 4])
    with pytest.raises(gl.ColumnError, match="holds int64, and these values are text"):
        storage.take([0]).add_column("score", ["high"], overwrite=True)
    storage.take([0]).add_column("score", [None], overwrite=True)
    assert storage.column("score").tolist() == [None, 2, 3, 4]
    storage.take([0]).add_column("late", [None])
    storage.take([1]).add_column("late", [5])
    assert storage.column("late").tolist() == [None, 5, None, None]


def test_a_join_that_stopped_between_two_columns_is_run_again_as_it_was(storage, monkeypatch):
    table = {"record": range(4), "a": [1, 2, 3, 4], "b": list("wxyz")}
    rename = gl.storage.shards.directory._disk.rename

    def full_disk(source, target):
        if target.endswith("b.json"):
            raise OSError("full")
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(gl.storage.shards.directory._disk, "rename", full_disk)
        storage.join_columns(table, on="record")
    storage.join_columns(table, on="record")
    assert (storage.column("a").tolist(), storage.column("b").tolist()) == (table["a"], table["b"])


def test_without_locks_one_of_two_copies_into_a_folder_is_refused(storage, tmp_path):
    with (
        mock.patch("guideloom.storage.shards.directory._disk.lock", return_value=None),
        before_call(LocalDirectory, ["publish"], 0, lambda: storage.take([0]).save(tmp_path / "copy", copy=True)),
        pytest.raises(gl.ShardExistsError),
    ):
        storage.take([1, 2]).save(tmp_path / "copy", copy=True)
    assert gl.open_storage(tmp_path / "copy").column("length").tolist() == [1]


def test_a_part_of_a_replaced_shard_cannot_be_written_alone(storage):
    storage.add_column("score", [1, 2, 3, 4])
    rewrite(storage, 1, [[3], [4], [5]])
    for records in [4], [0]:
        with pytest.raises(gl.ColumnError, match="would lose their values, first among 2 to 4"):
            storage.take(records).add_column("score", [5], overwrite=True)
    storage.take([2, 3, 4]).add_column("score", [3, 4, 5], overwrite=True)
    assert storage.column("score").tolist() == [1, 2, 3, 4, 5]


def save_and_open(dataset, path, barrier):
    selection = gl.open_storage(dataset).take([3, 0])
    barrier.wait(60)
    selection.save(path)
    assert gl.open_storage(path).column("record").tolist() == [3, 0]


def test_all_ranks_may_save_a_selection_again_after_a_move(storage, tmp_path):
    storage.take([3, 0]).save(tmp_path / "some")
    moved = Path(storage.storage_dir).rename(tmp_path / "moved")
    assert all_succeed(save_and_open, [(moved, tmp_path / "some")] * 4)


def make_and_open(job, dataset, path, barrier):
    for attempt in range(5):
        output = path / str(attempt)
        barrier.wait(10)
        if job == "merge":
            gl.merge([dataset], output)
        else:
            gl.open_storage(dataset).take(range(4)).save(output, copy=True)
        assert [record["tokens"].tolist() for record in gl.DocumentDataset(gl.open_storage(output))] == sum(SHARDS, [])


@pytest.mark.slow
@pytest.mark.parametrize("job", ["merge", "copy"])
def test_all_ranks_may_make_the_same_dataset(storage, tmp_path, job):
    assert all_succeed(make_and_open, [(job, storage.storage_dir, tmp_path / "made")] * 4)


def test_inspect_opens_one_database_for_any_number_of_columns(storage):
    import duckdb

    storage.join_columns({"record": range(4), "a": list("aabb"), "b": [True] * 4, "c": [1, None, 3, 8]}, on="record")
    with mock.patch.object(duckdb, "connect", wraps=duckdb.connect) as connect:
        text = cli("inspect", storage.storage_dir).stdout
    assert connect.call_count == 1
    assert "a (2), b (2)" in text and "true (4)" in text and "1  1 to 8, 4 on average" in text


@pytest.mark.parametrize("names", ["", "score.json\nother.json\n", None])
def test_verify_checks_the_list_of_names(storage, names):
    storage.add_column("score", [1, 2, 3, 4])
    file = Path(storage.storage_dir, "columns", "names.txt")
    file.unlink()
    if names is not None:
        file.write_text(names)
    assert [problem.path for problem in gl.verify(storage.storage_dir)] == [str(file)]
    storage.add_column("score", [1, 2, 3, 4])
    assert gl.verify(storage.storage_dir) == []


def test_a_lost_record_is_not_a_column_that_never_was(storage, tmp_path):
    storage.add_column("score", [1, 2, 3, 4])
    record = Path(storage.storage_dir, "columns", "score.json")
    record.unlink()
    storage.add_column("other", [1, 2, 3, 4])
    assert [problem.path for problem in gl.verify(storage.storage_dir)] == [str(record)]
    with pytest.raises(gl.ShardCorruptError, match=r"score\.json is missing"):
        storage.take([0]).save(tmp_path / "copy", copy=True)
    with pytest.raises(gl.ShardCorruptError, match=r"score\.json is missing"):
        gl.merge([storage.storage_dir], tmp_path / "merged")
    cli("annotate", storage.storage_dir, "--drop", "score")
    assert (storage.column_names[5:], gl.verify(storage.storage_dir)) == (["other"], [])


def test_a_column_of_the_first_version_takes_a_write(tmp_path):
    storage = gl.open_storage(shutil.copytree(Path(__file__).parent / "fixtures" / "v1" / "data", tmp_path / "data"))
    before = storage.column("score").tolist()
    storage.take([4]).add_column("score", [9.0], overwrite=True)
    assert storage.column("score").tolist() == [*before[:4], 9.0, *before[5:]]
