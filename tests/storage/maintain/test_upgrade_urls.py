"""`upgrade` in a bucket, where there are no locks, and on a web server, which can only be read."""

import pytest
from remote.writing import files, records
from shards import by_hand
from support import token_storage

from guideloom import upgrade, verify

SHARDS = [[[1, 2], list(range(600))], [[3]]]


def upload_version_1(site, folder):
    """Put a dataset with held-out data on the site, and return the files that it has in version 2."""
    token_storage(folder, SHARDS)
    token_storage(folder / "validation", [[[4]]])
    upgraded = files(folder)
    for name, data in files(by_hand.to_version_1(folder)).items():
        site.put(name, data)
    return upgraded


def test_a_bucket_is_upgraded_and_repaired_under_an_open_reader(bucket, tmp_path):
    upgraded = upload_version_1(bucket, tmp_path / "data")
    with bucket.open().sync_reader() as reader:
        assert reader.read(0, 2)["tokens"].tolist() == [1, 2]
        assert upgrade(bucket.url, storage_options=bucket.options) == 3
        assert reader.read(601, 2)["tokens"].tolist() == [599, 3]
    assert bucket.files() == upgraded
    assert [seen.method for seen in bucket.front.seen if seen.method not in ("GET", "HEAD")] == ["PUT"] * 8
    lost, damaged, _ = sorted(name for name in upgraded if name.endswith(".checksums"))
    bucket.delete(lost)
    bucket.put(damaged, bytes(len(upgraded[damaged])))
    assert [upgrade(bucket.url, storage_options=bucket.options) for _ in range(2)] == [2, 0]
    assert bucket.files() == upgraded


def test_a_seal_keeps_a_checksums_file_that_is_not_listed_yet(bucket, tmp_path):
    upgraded = upload_version_1(bucket, tmp_path / "data")
    name = min(name for name in upgraded if name.endswith(".checksums"))
    bucket.put(name, upgraded[name])
    bucket.open().seal()
    assert name in bucket.files()
    assert (records(bucket.open()), verify(bucket.url, storage_options=bucket.options)) == (sum(SHARDS, []), [])


def test_a_bucket_that_denies_writes_names_the_way_out(bucket, tmp_path):
    upload_version_1(bucket, tmp_path / "data")
    bucket.front.play("403", "^PUT")
    with pytest.raises(PermissionError, match="cannot be written to.*guideloom merge"):
        upgrade(bucket.url, storage_options=bucket.options)


def test_a_web_server_is_refused_before_any_data_is_read(web, tmp_path):
    token_storage(tmp_path / "data", SHARDS)
    web.upload(by_hand.to_version_1(tmp_path / "data"))
    with pytest.raises(PermissionError, match="cannot be written to.*guideloom merge"):
        upgrade(web.url, storage_options=web.options)
    assert not any(seen.path.endswith(".rows") for seen in web.front.seen)
