import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from support import TOKENS, cli, counting_storage, python, token_storage

from guideloom import (
    DocumentDataset,
    DocumentJsonFormat,
    DocumentPickleFormat,
    DocumentStorage,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorage,
    StreamWithMetaStorage,
    open_storage,
    verify,
)
from guideloom.errors import (
    ClosedError,
    FormatVersionError,
    SchemaError,
    ShardCorruptError,
    ShardExistsError,
    UnfinishedError,
    UnsafeDataError,
)


def records(storage):
    return [record["tokens"].tolist() for record in DocumentDataset(storage)]


def test_lengths_and_empty_records_and_shards(tmp_path):
    storage = StreamStorage(tmp_path / "new" / "folder", StreamNumpyFormat(TOKENS))
    with storage.sync_writer() as writer:
        writer.commit(0)
        writer.extend(np.int64(1), [{"tokens": []}, {"tokens": [1, 2]}, {"tokens": []}])
        writer.append(2, {"tokens": []})
        assert [writer.length(shard) for shard in range(4)] == [0, 2, 0, 0]
    with storage.sync_reader() as reader:
        assert (reader.num_shards, reader.total_length, reader.num_records) == (3, 2, 4)
        assert [reader.length(shard) for shard in range(3)] == [0, 2, 0]
        assert reader.read(1, 4)["tokens"].tolist() == [2, 1, 2, 1]
        for start in (-1, 2):
            with pytest.raises(IndexError):
                reader.read(start, 1)
    assert records(storage) == [[], [1, 2], [], []]
    assert verify(storage.storage_dir) == []


def test_documents_are_counted_and_read_by_number(tmp_path):
    storage = DocumentStorage(tmp_path, DocumentJsonFormat())
    writer = storage.sync_writer().open()
    writer.extend(0, ["a", "b"])
    writer.append(1, "c")
    assert writer.length(0) == 2
    with pytest.raises(TypeError, match="append"):
        writer.extend(1, "text")
    writer.close()
    reader = storage.sync_reader().open()
    assert (reader.total_length, reader.length(1), reader.read(1)) == (3, 1, "b")
    assert (reader.read_many([2, 0, 2]), reader.read_many(iter([]))) == (["c", "a", "c"], [])
    with pytest.raises(IndexError, match="3"):
        reader.read(3)
    reader.close()
    with pytest.raises(ClosedError):
        reader.read(0)


def test_append_after_close_or_commit_is_an_error(tmp_path):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(TOKENS))
    with storage.sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": [1]})
        writer.commit(0)
        with pytest.raises(ClosedError, match="shard 0"):
            writer.append(0, {"tokens": [2]})
    with pytest.raises(ClosedError):
        writer.append(0, {"tokens": [3]})
    assert records(storage) == [[1]]


def test_a_second_run_into_a_used_directory_changes_nothing(tmp_path):
    storage = token_storage(tmp_path, [[[1]]])
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ShardExistsError, match="overwrite=True"):
        token_storage(tmp_path, [[[2]]])
    with pytest.raises(SchemaError, match="<u2.*<i4"):
        StreamStorage(tmp_path, StreamNumpyFormat([("tokens", "i4")])).sync_writer().open()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert records(storage) == [[1]]


@pytest.mark.parametrize("size", [1, 500_000])
@pytest.mark.parametrize("same", [False, True])
def test_of_two_writers_on_one_shard_one_wins(tmp_path, size, same):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(TOKENS))
    winner, loser = storage.sync_writer().open(), storage.sync_writer().open()
    loser.append(0, {"tokens": np.full(size, 1 if same else 2)})
    winner.append(0, {"tokens": np.full(size, 1)})
    winner.close()
    with pytest.raises(ShardExistsError, match="Another writer"):
        loser.close()
    assert records(storage) == [[1] * size]
    assert verify(tmp_path) == []


CONTESTED = 60


def write_every_shard(path, value, overwrite, barrier):
    won = []
    for shard in range(CONTESTED):
        barrier.wait(60)
        for _ in range(2):  # The second try begins while others are still committing their first.
            with suppress(ShardExistsError):
                with StreamStorage(path, StreamNumpyFormat(TOKENS)).sync_writer(overwrite) as writer:
                    writer.extend(shard, [{"tokens": [value] * (1 + value % 2)}] * 3)
                won.append(shard)
    return won


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_racing_processes_never_blend_or_lose_files(tmp_path, overwrite):
    code = """
        import json, sys
        from multiprocessing import get_context
        from storage.writing.test_writing import write_every_shard
        fork = get_context("fork")
        barrier = fork.Barrier(6)
        def work(value):
            return write_every_shard(sys.argv[1], value, sys.argv[2] == "True", barrier)
        with fork.Pool(6) as pool:
            print(json.dumps(pool.map(work, range(6), chunksize=1)))
    """
    wins = json.loads(python(code, tmp_path, overwrite).stdout)
    found = records(open_storage(tmp_path))
    assert len(found) == 3 * CONTESTED
    for shard in range(CONTESTED):
        value = found[3 * shard][0]
        assert found[3 * shard : 3 * shard + 3] == [[value] * (1 + value % 2)] * 3
        assert shard in wins[value]
    assert overwrite or sum(map(len, wins)) == CONTESTED
    assert verify(tmp_path) == []


def test_threads_can_share_a_writer(tmp_path):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(TOKENS))
    with storage.sync_writer() as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda shard: writer.extend(shard, [{"tokens": np.full(3000, shard)}] * 500), range(4)))
    assert [set(record) for record in records(storage)] == [{shard} for shard in range(4) for _ in range(500)]


def test_an_open_reader_keeps_the_old_shard_through_an_overwrite(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2]], [[3]]])
    with storage.sync_reader() as old:
        with storage.sync_writer(overwrite=True) as writer:
            writer.append(0, {"tokens": [9]})
        storage.seal()
        assert records(storage) == [[9], [3]]
        assert old.read(0, 3)["tokens"].tolist() == [1, 2, 3]
    storage.seal()
    assert len(list(tmp_path.glob("*.rows"))) == 2


def test_an_overwrite_frees_the_old_files_when_nobody_reads(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2]]])
    with storage.sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": [3, 4]})
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".checksums", ".json", ".offsets", ".rows"]
    assert records(storage) == [[3, 4]]


def test_half_of_a_change_of_dtype_is_refused(tmp_path):
    storage = token_storage(tmp_path, [[[1]], [[2]]])
    with StreamStorage(tmp_path, StreamNumpyFormat([("tokens", "i4")])).sync_writer(overwrite=True) as writer:
        writer.append(1, {"tokens": [3]})
    with pytest.raises(SchemaError, match="0000001.json"):
        records(storage)


def test_writing_unseals_and_sealing_waits_for_writers(tmp_path):
    storage = token_storage(tmp_path, [[[1]]])
    with storage.sync_writer() as writer:
        writer.append(1, {"tokens": [2]})
        assert not (tmp_path / "manifest.json").exists()
        with pytest.raises(UnfinishedError, match="Shard 1"):
            storage.seal()
    assert records(storage) == [[1], [2]]


@pytest.mark.parametrize("damage", ["cut", "grown", "deleted"])
@pytest.mark.parametrize("sealed", [False, True])
def test_a_damaged_shard_is_named_at_its_first_read(tmp_path, damage, sealed):
    storage = counting_storage(tmp_path, [5000, 5000, 5000], seal=sealed)
    (path,) = tmp_path.glob("0000001.*.rows")
    with storage.sync_reader() as reader:
        path.unlink() if damage == "deleted" else os.truncate(path, 4096 if damage == "cut" else 10_002)
        with pytest.raises(ShardCorruptError, match=path.name):
            reader.read(9000, 10)
        assert reader.read(10_000, 1)["tokens"].tolist() == [10_000]


def test_a_gap_in_the_numbering_is_named(tmp_path):
    storage = StreamStorage(tmp_path, StreamNumpyFormat(TOKENS))
    with storage.sync_writer() as writer:
        for shard in (0, 2):
            writer.append(shard, {"tokens": [shard]})
    for use in (lambda: records(storage), storage.seal):
        with pytest.raises(ShardCorruptError, match="0000001.json is missing"):
            use()


def test_sealed_data_notices_a_lost_last_shard(tmp_path):
    storage = token_storage(tmp_path, [[[1]], [[2]]])
    for path in tmp_path.glob("0000001.*"):
        path.unlink()
    for use in (lambda: records(storage), storage.seal, storage.sync_writer().open):
        with pytest.raises(ShardCorruptError, match="0000001"):
            use()


def test_unsealed_data_notices_a_lost_last_record(tmp_path):
    storage = token_storage(tmp_path, [[[1]], [[2]]], seal=False)
    (tmp_path / "0000001.json").unlink()
    with pytest.raises(ShardCorruptError, match="0000001.json"):
        records(storage)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: StreamStorage(path, StreamNumpyFormat([("tokens", "<i2")])), "<u2.*<i2"),
        (lambda path: StreamStorage(path, StreamNumpyFormat([("ids", "<u2")])), "tokens.*ids"),
        (lambda path: StreamWithMetaStorage(path, StreamSpanFormat(TOKENS)), "stream of.*stream with meta"),
        (lambda path: DocumentStorage(path, DocumentJsonFormat()), "stream of.*documents"),
        (lambda path: open_storage(path, dtype="u4"), "<u2.*uint32"),
    ],
)
def test_another_dtype_or_class_shows_both(tmp_path, make, words):
    token_storage(tmp_path, [[[1]]])
    with pytest.raises(SchemaError, match=words):
        make(tmp_path).sync_reader().open()


@pytest.mark.parametrize("name", ["manifest.json", "0000000.json"])
def test_a_newer_format_version_shows_both(tmp_path, name):
    storage = token_storage(tmp_path, [[[1]]], seal=name == "manifest.json")
    (tmp_path / name).write_text('{"guideloom": 3, "anything": []}')
    for use in (lambda: open_storage(tmp_path), lambda: verify(tmp_path), storage.sync_writer(overwrite=True).open):
        with pytest.raises(FormatVersionError, match="version 3.*version 2"):
            use()


@pytest.mark.parametrize("name", ["mistyped", "."])
def test_no_data_is_not_an_empty_dataset(tmp_path, name):
    storage = StreamStorage(tmp_path / name, StreamNumpyFormat(TOKENS))
    for use in (storage.sync_reader().open, storage.seal, lambda: open_storage(tmp_path / name)):
        with pytest.raises(FileNotFoundError, match=str(tmp_path)):
            use()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_read_only_directory_is_read(tmp_path):
    token_storage(tmp_path / "data", [[[1, 2]]], seal=False)
    for path in [*(tmp_path / "data").iterdir(), tmp_path / "data"]:
        path.chmod(0o555)
    code = """
        import ctypes, os, sys
        from guideloom import *
        if os.geteuid() == 0:  # Drop the capabilities with which root writes anywhere.
            assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
        try:
            os.mkdir(sys.argv[1] + "/probe")
        except PermissionError:
            print(DocumentDataset(open_storage(sys.argv[1]))[0]["tokens"], verify(sys.argv[1]))
    """
    assert python(code, tmp_path / "data").stdout == "[1 2] []\n"


def test_a_storage_survives_a_change_of_directory_and_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    storage = token_storage("a b/ü[1]", [[[1]]])
    monkeypatch.chdir("/")
    assert records(pickle.loads(pickle.dumps(storage))) == [[1]]
    assert records(open_storage(shutil.copytree(storage.storage_dir, tmp_path / "copy"))) == [[1]]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled_without_the_opt_in(tmp_path):
    data, sign = tmp_path / "data", tmp_path / "unpickled"
    with DocumentStorage(data, DocumentPickleFormat()).sync_writer() as writer:
        writer.append(0, MakesAFolder(sign))
    with pytest.raises(UnsafeDataError, match="allow_pickle=True"):
        open_storage(data)
    with pytest.raises(SchemaError, match="pickle.*json"):
        DocumentStorage(data, DocumentJsonFormat()).sync_reader().open()
    cli("verify", data)
    cli("merge", data, data, "-o", tmp_path / "merged")
    assert not sign.exists()
    DocumentDataset(open_storage(data, allow_pickle=True))[0]
    assert sign.exists()
