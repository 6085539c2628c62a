"""Other tools' files in a bucket and on a web server, both on loopback."""

import numpy as np
import pytest
from foreign import files, make_mds
from foreign.files import DOCUMENTS, LAYOUTS, WITH_BOUNDARIES, documents_in, flat, tokens_in

from guideloom import (
    BatchLoader,
    BlockShuffle,
    CausalLMDataset,
    StreamNumpyFormat,
    StreamStorage,
    convert,
    open_storage,
)
from guideloom.errors import ReadError, ShardExistsError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "local").mkdir()
    return tmp_path / "local"


def epoch(storage, shuffle, masking):
    view = CausalLMDataset(storage, 16, shift_labels=True, document_masking=masking, overflow="split")
    with BatchLoader(view, local_batch_size=8, shuffle=shuffle) as loader:
        return list(loader), loader.state_dict()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_or_a_prefix_by_url(site, folder, layout):
    write, needs = LAYOUTS[layout]
    path = write(folder, "web", files.random_documents(40), **{"loss": True} if layout == "datatrove" else {})
    site.upload(folder)
    for name, shuffle in ((path.name, True), ("web", BlockShuffle())):
        local, masking = open_storage(path, **needs), layout in WITH_BOUNDARIES
        np.testing.assert_equal(epoch(site.open(name=name, **needs), shuffle, masking), epoch(local, shuffle, masking))
    with pytest.raises(FileNotFoundError, match="typo"):
        site.open(name="typo", **needs)


def test_a_directory_or_a_glob_in_a_bucket(bucket, folder):
    for number in (10, 2):
        files.megatron(folder, f"part-{number}", [[number]])
    for path in folder.iterdir():
        bucket.put(f"web/{path.name}", path.read_bytes())
    for name in ("web", "web/part-*", "**/*.idx"):
        assert tokens_in(bucket.open(name=name)) == [2, 10]


def test_a_directory_of_guideloom_1_by_url(site, folder):
    if not site.server:
        site.front.play("404", f"/{site.prefix}/?$")  # Without a listing, it has to be asked for each number.
    site.upload(files.old_stream(folder, np.split(np.arange(70, dtype="<u2"), 35)))
    storage = StreamStorage(site.url, StreamNumpyFormat([("tokens", "u2")]), storage_options=site.options)
    assert tokens_in(storage) == list(range(70))
    assert site.server or any("0000035" in seen.path for seen in site.front.seen)
    with pytest.raises(ShardExistsError, match="read-only"):
        storage.sync_writer()


def test_a_sidecar_that_may_be_forbidden_is_not_taken_to_be_absent(web, folder):
    files.datatrove(folder, "a", DOCUMENTS, loss=True)
    web.upload(folder)
    web.front.play("403", r"\.loss")
    with pytest.raises(ReadError, match=r"a\.ds\.loss.*403"):
        web.open(name="a.ds")


def test_converting_from_a_url(site, tmp_path):
    site.upload(make_mds.FOLDER / "zstd")
    convert(site.url, tmp_path / "out", storage_options=site.options)
    assert tokens_in(open_storage(tmp_path / "out")) == flat(make_mds.DOCUMENTS)


def test_converting_into_a_bucket_and_exporting_there(bucket, folder):
    options = {"storage_options": bucket.options}
    convert(files.datatrove(folder, "a", DOCUMENTS), f"{bucket.url}/ours", **options)
    convert(f"{bucket.url}/ours", f"{bucket.url}/web", to="megatron", **options)
    assert documents_in(bucket.open(name="ours")) == documents_in(bucket.open(name="web")) == DOCUMENTS
    assert {name for name in bucket.files() if "/" not in name} == {"web.bin", "web.idx"}
