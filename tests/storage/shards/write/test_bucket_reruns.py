"""Interrupted and repeated writes in a bucket, where there are no locks and no folders."""

import pytest
from remote.writing import records, storage_at, write
from support import token_storage

from guideloom import convert, merge, verify
from guideloom.errors import UnfinishedError


def test_half_an_overwrite_is_told_from_a_marker_that_outlived_its_commit(bucket):
    storage = storage_at(bucket)
    write(storage, 0, [1])
    with pytest.raises(KeyError), storage.sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": [2]})
        raise KeyError
    left = {name: data for name, data in bucket.files().items() if name.endswith((".unfinished", ".replacing"))}
    with pytest.raises(UnfinishedError, match="shard 0"):
        records(storage)
    with pytest.raises(UnfinishedError, match="shard 0"):
        storage.seal()
    write(storage, 0, [2], overwrite=True)
    for name, data in left.items():  # As if this writer had been killed just after its commit.
        bucket.put(name, data)
    assert verify(bucket.url, storage_options=bucket.options) == []
    storage.seal()
    assert (records(storage), len(bucket.files())) == ([[2]], 5)


def test_finished_jobs_succeed_again(bucket, tmp_path):
    token_storage(tmp_path, [[[1, 2]], [[3]]])
    token_storage(tmp_path / "validation", [[[4]]])
    states = []
    for _ in range(2):
        merge([tmp_path], f"{bucket.url}/merged", storage_options=bucket.options)
        convert(f"{bucket.url}/merged", f"{bucket.url}/web", to="megatron", storage_options=bucket.options)
        convert(f"{bucket.url}/web", f"{bucket.url}/back", storage_options=bucket.options)
        states.append(bucket.files())
    assert states[0] == states[1]
    assert records(bucket.open(name="back")) == [[1, 2], [3]]
    assert records(bucket.open(name="merged/validation")) == [[4]]
