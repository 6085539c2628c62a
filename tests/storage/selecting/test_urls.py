"""Columns and selections on object stores and web servers."""

import pytest
from support import token_storage

import guideloom as gl

SHARDS = [[[1, 2], [3], [1, 2]], [[4, 5, 6], [3]]]


def tokens(storage):
    return [int(window["tokens"][0]) for window in gl.StreamDataset(storage, 1)]


def upload(site, folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        name = path.relative_to(folder)
        (site.front.folder / site.prefix / name).parent.mkdir(parents=True, exist_ok=True)
        site.put(str(name), path.read_bytes())


def test_a_dataset_and_its_selection_are_uploaded_together(site, tmp_path):
    storage = token_storage(tmp_path / "both" / "data", SHARDS)
    storage.add_column("score", [5, 1, 2, 4, 3])
    storage.where("score > 2").save(tmp_path / "both" / "some")
    upload(site, tmp_path / "both")
    selection = site.open(name="some")
    assert (selection.storage_dir, tokens(selection)) == (f"{site.url}/data", [1, 2, 4, 5, 6, 3])
    assert tokens(selection.where("score < 5")) == [4, 5, 6, 3]
    assert gl.verify(f"{site.url}/some", storage_options=site.options) == []


def test_a_listed_column_that_the_server_lacks_is_an_error(web, tmp_path):
    token_storage(tmp_path / "both" / "data", SHARDS).add_column("score", [5, 1, 2, 4, 3])
    (tmp_path / "both" / "data" / "columns" / "score.json").unlink()
    upload(web, tmp_path / "both")
    with pytest.raises(gl.ShardCorruptError, match=r"score\.json is missing"):
        web.open(name="data").take([0]).save(tmp_path / "copy", copy=True)


def test_all_of_it_in_a_bucket(bucket, tmp_path):
    token_storage(tmp_path / "local" / "data", SHARDS)
    upload(bucket, tmp_path / "local")
    gl.corpus.dedup(f"{bucket.url}/data", storage_options=bucket.options, workers=1)
    for name in ("some", "copy"):
        unique = bucket.open(name="data").where("NOT duplicate")
        unique.save(f"{bucket.url}/{name}", copy=name == "copy", storage_options=bucket.options)
        assert tokens(bucket.open(name=name)) == [1, 2, 3, 4, 5, 6]
        assert not bucket.open(name=name).column("duplicate").any()
    assert not [name for name in bucket.files() if ".work" in name]


def test_read_only_data_takes_local_columns_and_selections(web, tmp_path):
    token_storage(tmp_path / "data", SHARDS)
    web.upload(tmp_path / "data")
    with pytest.raises(gl.ColumnError, match="--columns-dir"):
        web.open().add_column("score", range(5))
    storage = web.open(columns_dir=tmp_path / "notes")
    storage.add_column("score", range(5))
    storage.where("score >= 3").save(tmp_path / "some")
    assert tokens(gl.open_storage(tmp_path / "some", storage_options=web.options).where("score < 4")) == [4, 5, 6]
