import json
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from remote.samples import random_storage
from remote.servers import Front, s3_options
from remote.writing import files, records, storage_at, write
from support import TOKENS, cli, counting_storage

from guideloom import StreamNumpyFormat, StreamStorage, merge, open_storage, verify
from guideloom.errors import DatasetNotFoundError, ShardExistsError, UnfinishedError


@pytest.fixture
def staging(tmp_path, monkeypatch):
    (tmp_path / "staging").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "staging"))
    return tmp_path / "staging"


def test_a_bucket_gets_the_same_bytes_as_a_disk(bucket, tmp_path, staging):
    for storage in (storage_at(bucket), StreamStorage(tmp_path / "data", StreamNumpyFormat(TOKENS))):
        write(storage, 0, [1, 2, 3])
        write(storage, 1, [])
        assert records(storage) == [[1, 2, 3], []]
        storage.seal()
        write(storage, 2, np.arange(50_000))
        storage.seal()
    assert bucket.files() == files(tmp_path / "data")
    assert list(staging.iterdir()) == []


def test_a_shard_too_large_for_one_upload(bucket):
    bucket.options = s3_options(bucket.server.port)
    write(storage_at(bucket), 0, np.arange(55_000_000, dtype="u4").astype("u2"))
    with bucket.open().sync_reader() as reader:
        assert reader.read(54_999_999, 1)["tokens"].tolist() == [54_999_999 % 2**16]


def test_of_two_writers_that_commit_at_once_one_wins(bucket):
    meeting, turn = threading.Barrier(2), threading.Lock()
    is_commit = lambda seen: seen.method == "PUT" and seen.path.endswith("/0000000.json")  # noqa: E731
    bucket.front.on_request = lambda seen: is_commit(seen) and meeting.wait(20)
    fetch = bucket.front.fetch

    def in_turn(*request):  # moto looks for the object and writes it without a lock.
        with turn:
            return fetch(*request)

    bucket.front.fetch = in_turn
    with ThreadPoolExecutor(2) as pool:
        errors = [job.exception() for job in [pool.submit(write, storage_at(bucket), 0, [n] * 5) for n in (0, 1)]]
    winner = errors.index(None)
    assert isinstance(errors[1 - winner], ShardExistsError)
    assert records(bucket.open()) == [[winner] * 5]
    storage_at(bucket).seal()
    assert len(bucket.files()) == 5


def test_a_second_run_is_refused(bucket):
    write(storage_at(bucket), 0, [1])
    with pytest.raises(ShardExistsError, match="overwrite=True"):
        write(storage_at(bucket), 0, [2])


@pytest.mark.parametrize("pattern", [r"PUT.*\.rows", r"PUT.*/0000000\.json$"])
def test_a_commit_that_fails_midway_is_not_served_and_can_be_repeated(bucket, pattern, staging):
    bucket.front.play("403", pattern)
    with pytest.raises(OSError, match=f"Could not write {bucket.url}/0000000.*403"):
        write(storage_at(bucket), 0, [1])
    assert [path for path in staging.rglob("*") if path.is_file()] == []
    with pytest.raises(UnfinishedError, match="Shard 0 was begun"):
        bucket.open()
    bucket.front.play(None)
    write(storage_at(bucket), 0, [2])
    assert records(bucket.open()) == [[2]]


@pytest.mark.parametrize(("fault", "pattern"), [("lost answer", r"PUT.*/0000000\.json$"), ("503", "PUT|DELETE")])
def test_a_commit_outlasts_passing_faults(bucket, fault, pattern):
    bucket.front.play(fault, pattern, times=2)
    # After a lost answer, aiohttp 3.10 stalls until the time-out.
    options = bucket.options | {"config_kwargs": {"read_timeout": 3}}
    write(StreamStorage(bucket.url, StreamNumpyFormat(TOKENS), storage_options=options), 0, [1])
    assert (records(bucket.open()), bucket.front.played) == ([[1]], 2)


def test_an_open_reader_outlasts_an_overwrite_and_the_seal_clears_up(bucket):
    storage = storage_at(bucket)
    write(storage, 0, [1, 1])
    with storage.sync_reader() as reader:
        write(storage, 0, [2, 2, 2], overwrite=True)
        assert reader.read(0, 2)["tokens"].tolist() == [1, 1]
    assert records(storage) == [[2, 2, 2]]
    storage.seal()
    assert len(bucket.files()) == 5


def test_a_store_that_ignores_conditions_is_refused_before_anything_is_written(moto):
    with Front(upstream=moto.port) as front:
        front.play("no condition")
        storage = StreamStorage("s3://bucket/old", StreamNumpyFormat(TOKENS), storage_options=s3_options(front.port))
        with pytest.raises(OSError, match="ignores If-None-Match"):
            write(storage, 0, [1])
    assert "Contents" not in moto.client.list_objects_v2(Bucket="bucket", Prefix="old/")


def test_a_web_server_is_not_written_to(web):
    with pytest.raises(ValueError, match="can only be read"):
        write(storage_at(web), 0, [1])
    assert {seen.method for seen in web.front.seen} <= {"GET"}


def test_a_missing_bucket_is_named(moto):
    storage = StreamStorage("s3://nonesuch/data", StreamNumpyFormat(TOKENS), storage_options=s3_options(moto.port))
    with pytest.raises(FileNotFoundError, match="s3://nonesuch/data.*no such bucket"):
        write(storage, 0, [1])
    with pytest.raises(DatasetNotFoundError, match="s3://nonesuch/data"):
        storage.sync_reader().open()


def test_memory_urls():
    url = f"memory://{uuid.uuid4().hex}"
    assert records(counting_storage(url, [2, 1])) == records(open_storage(url)) == [[0, 1], [2]]
    assert verify(url) == []


def test_merge_moves_data_between_disks_web_servers_and_buckets(bucket, web, tmp_path):
    first, second = random_storage(tmp_path / "a"), random_storage(tmp_path / "b", seed=1)
    web.upload(tmp_path / "b")
    options = {"s3": bucket.options, "http": web.options}
    merge([tmp_path / "a", web.url], bucket.url, storage_options=options)
    cli("merge", bucket.url, "-o", tmp_path / "back", "--storage-options", json.dumps(bucket.options))
    assert records(open_storage(tmp_path / "back")) == records(first) + records(second)
    assert bucket.files() == files(tmp_path / "back")


def test_build_inspect_show_and_verify_take_urls(bucket, tmp_path):
    (tmp_path / "corpus").mkdir()
    for part in range(3):
        lines = [json.dumps({"text": f"document {part} {n}"}) for n in range(20)]
        (tmp_path / f"corpus/{part}.jsonl").write_text("\n".join(lines))
    options = ["--storage-options", json.dumps(bucket.options)]
    cli("build", tmp_path / "corpus", "-o", tmp_path / "data")
    cli("build", tmp_path / "corpus", "-o", bucket.url, "--workers", 2, *options)
    assert bucket.files() == files(tmp_path / "data")
    here, there = (
        json.loads(cli("inspect", path, "--json", *options).stdout) for path in (tmp_path / "data", bucket.url)
    )
    assert there == {**here, "path": bucket.url}
    assert "document 0 0" in cli("show", bucket.url, *options).stdout
    assert "No problems" in cli("verify", bucket.url, *options).stdout
