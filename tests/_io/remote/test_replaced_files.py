"""A file that is replaced under an open reader by one of the same size, wherever it lies."""

import errno
import os
import shutil
import uuid
from email.utils import formatdate

import fsspec
import numpy as np
import pytest
from remote.samples import numbered_windows

from guideloom import BatchLoader, FsspecIO, MmapIO, PosixPreadIO, SeekIO, open_storage
from guideloom.errors import ReadError, ShardCorruptError

COUNT = 3 * 2**19  # Tokens: three chunks of the cache.
OLD, NEW = (np.full(COUNT, value, "u2").tobytes() for value in (1, 2))
LOCAL = [MmapIO(), PosixPreadIO(), SeekIO(), FsspecIO()]


def refused(name):
    return pytest.raises(ShardCorruptError, match=f"{name} was replaced")


def token(reader, place=0):
    return reader.read(place, 1)["tokens"][0]


def rewrite(path, data):
    path.write_bytes(data)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # The clock of a file system can be coarse.


def rename(path, data):
    """Replace a file as `rsync` does."""
    rewrite(path.with_name("copy"), data)
    os.replace(path.with_name("copy"), path)


@pytest.fixture
def rows(tmp_path):
    numbered_windows(tmp_path / "data", COUNT // 512, shards=1)
    return next((tmp_path / "data").glob("*.rows"))


@pytest.fixture(params=[False, True], ids=["direct", "cached"])
def backend(request, tmp_path):
    return FsspecIO(cache_dir=tmp_path / "cache", cache_size="9MB") if request.param else FsspecIO()


@pytest.mark.parametrize("reads_before", [0, 1])
def test_another_tools_file_in_a_store(tmp_path, site, backend, reads_before):
    site.put("train.bin", OLD)
    storage = site.open(backend, "train.bin", dtype="u2")
    with storage.sync_reader() as reader:
        assert [token(reader) for _ in range(reads_before)] == [1] * reads_before
        site.put("train.bin", NEW)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # It would go on giving the old content.
        with refused("train.bin"):
            token(reader, COUNT // 2)
    with storage.sync_reader() as reader:
        assert token(reader) == 2


def test_one_of_our_files_in_a_store(site, backend, rows):
    site.upload(rows.parent)
    with site.open(backend).sync_reader() as reader:
        assert token(reader) == 0
        site.put(rows.name, NEW)
        with refused(rows.name):
            token(reader, COUNT - 1)
        site.put(rows.name, rows.read_bytes())
        assert token(reader, COUNT - 1) == COUNT // 512 - 1


def with_headers(front, headers):
    fetch = front.fetch

    def changed(*request):
        status, own, data = fetch(*request)
        return status, {**own, **headers()}, data

    front.fetch = changed


def test_one_of_our_files_may_be_uploaded_again(web, rows):
    web.upload(rows.parent)
    with web.open().sync_reader() as reader:
        token(reader)
        with_headers(web.front, lambda: {"ETag": '"again"'})
        assert [token(reader, 512 * window) for window in range(20)] == list(range(20))
    assert [seen.size for seen in web.front.data_requests()].count(len(OLD)) == 1


def test_a_server_whose_etags_never_repeat_still_serves_our_files(web, rows):
    web.upload(rows.parent)
    with_headers(web.front, lambda: {"ETag": uuid.uuid4().hex})
    with web.open().sync_reader() as reader:
        assert [token(reader, 512 * window) for window in range(20)] == list(range(20))
    assert [seen.size for seen in web.front.data_requests()].count(len(OLD)) <= 8


def test_a_server_that_gives_only_dates(web):
    web.front.has_etags, modified = False, [formatdate(10**9, usegmt=True)]
    with_headers(web.front, lambda: {"Last-Modified": modified[-1]})
    web.put("train.bin", OLD)
    with web.open(name="train.bin", dtype="u2").sync_reader() as reader:
        assert token(reader) == 1
        web.put("train.bin", NEW)
        modified.append(formatdate(usegmt=True))
        with refused("train.bin"):
            token(reader)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_store_whose_replies_give_no_version(tmp_path, rows, backend, is_ours):
    store, folder = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    store.put(str(rows.parent), folder, recursive=True)
    store.pipe(f"{folder}/train.bin", OLD)
    name = rows.name if is_ours else "train.bin"
    storage = open_storage(folder if is_ours else f"{folder}/{name}", dtype="u2", read_interface=backend)
    with storage.sync_reader() as reader:
        token(reader)
        store.pipe(f"{folder}/{name}", NEW)
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # It would go on giving the old content.
        with refused(name):
            token(reader, COUNT // 2)
    store.rm(folder, recursive=True)


@pytest.mark.parametrize("backend", LOCAL, ids=lambda backend: type(backend).__name__)
@pytest.mark.parametrize("replace", [rewrite, rename])
@pytest.mark.parametrize("reads_before", [0, 1])
def test_another_tools_local_file(tmp_path, backend, replace, reads_before):
    (tmp_path / "train.bin").write_bytes(OLD)
    with open_storage(tmp_path / "train.bin", dtype="u2", read_interface=backend).sync_reader() as reader:
        assert [token(reader) for _ in range(reads_before)] == [1] * reads_before
        replace(tmp_path / "train.bin", NEW)
        with refused("train.bin"):
            token(reader)


def test_a_loader_gives_no_batch_of_the_new_file(tmp_path):
    (tmp_path / "train.bin").write_bytes(OLD * 8)
    storage, seen = open_storage(tmp_path / "train.bin", dtype="u2"), set()
    with BatchLoader.from_storage(storage, sequence_length=512, local_batch_size=8, shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        rewrite(tmp_path / "train.bin", NEW * 8)
        with refused("train.bin"):
            for batch in batches:
                seen.add(int(batch["tokens"].max()))
    assert seen <= {1}


@pytest.mark.parametrize("backend", LOCAL[:2], ids=lambda backend: type(backend).__name__)
def test_what_leaves_the_content_alone_is_no_replacement(tmp_path, backend):
    path = tmp_path / "train.bin"
    path.write_bytes(OLD)
    with open_storage(path, dtype="u2", read_interface=backend).sync_reader() as reader:
        for change in (lambda: path.chmod(0o400), lambda: os.link(path, tmp_path / "link"), path.unlink):
            change()
            assert token(reader) == 1


@pytest.fixture
def stale(monkeypatch):
    """Fail the next calls of `pread` with the errors in this list, as NFS would."""
    pread, errors = os.pread, []

    def failing(*arguments):
        if errors:
            raise OSError(errors[0], os.strerror(errors.pop(0)))
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", failing)
    return errors


@pytest.mark.parametrize("backend", LOCAL[1:3], ids=lambda backend: type(backend).__name__)
def test_one_of_our_local_files_is_checked_when_it_is_opened_again(rows, backend, stale):
    with open_storage(rows.parent, read_interface=backend).sync_reader() as reader:
        token(reader)
        rename(rows, rows.read_bytes())
        stale.append(errno.ESTALE)
        assert token(reader, 512) == 1
        rename(rows, NEW)
        stale.append(errno.ESTALE)
        with refused(rows.name):
            token(reader)


@pytest.mark.parametrize(
    ("errors", "kind", "message"),
    [([errno.ESTALE] * 2, ShardCorruptError, "from another machine"), ([errno.EIO], ReadError, "Input/output error")],
)
def test_a_failed_local_read_names_the_file(rows, stale, errors, kind, message):
    with open_storage(rows.parent, read_interface=PosixPreadIO()).sync_reader() as reader:
        stale += errors
        with pytest.raises(kind, match=f"{rows.name}.*{message}"):
            token(reader)
        assert token(reader, 512) == 1


def test_a_stale_handle_at_opening_is_our_error(rows, monkeypatch):
    def fstat(descriptor):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    for backend in LOCAL[:3]:
        with open_storage(rows.parent, read_interface=backend).sync_reader() as reader, monkeypatch.context() as patch:
            patch.setattr(os, "fstat", fstat)
            with pytest.raises(ShardCorruptError, match=f"{rows.name}.*from another machine"):
                token(reader)


@pytest.mark.parametrize("shard_bytes", [None, 500])
def test_an_input_of_a_build(web, tmp_path, shard_bytes):
    from guideloom.corpus import build

    web.put("a.jsonl", b'{"text": "warp"}\n' * 100)
    web.front.on_request = lambda seen: seen.method == "GET" and web.put("a.jsonl", b'{"text": "weft"}\n' * 100)
    with pytest.raises(ReadError, match="a.jsonl was replaced"):
        build(f"{web.url}/a.jsonl", tmp_path / "out", shard_bytes=shard_bytes, workers=1)
