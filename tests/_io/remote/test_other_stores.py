"""Azure on Azurite, and the real clients of GCS and of the Hub before stand-ins for their servers."""

import json
import threading
import uuid
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import psutil
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from remote.samples import epoch, numbered_windows, random_storage
from remote.servers import Answer, Front, azure_options

from guideloom import (
    BlockShuffle,
    CausalLMDataset,
    DocumentDataset,
    FsspecIO,
    StreamDataset,
    StreamNumpyFormat,
    StreamStorage,
    open_storage,
    verify,
)
from guideloom.errors import DatasetNotFoundError, ReadError, ShardCorruptError, ShardExistsError


@pytest.fixture
def azure(azurite):
    return f"az://container/{uuid.uuid4().hex}", {"storage_options": azure_options(azurite.port)}


def test_what_is_written_to_azure_reads_as_from_a_disk(azure, tmp_path):
    url, options = azure
    local = random_storage(tmp_path / "data")
    remote = StreamStorage(url, local.storage_format, **options)
    with remote.sync_writer() as writer:
        for number, record in enumerate(DocumentDataset(local)):
            writer.append(number // 20, record)
    remote.seal()
    assert verify(url, **options) == []
    cache = FsspecIO(cache_dir=tmp_path / "cache", cache_size="9MB")
    for storage in (open_storage(url, **options), open_storage(url, read_interface=cache, **options)):
        assert epoch(DocumentDataset(storage)) == epoch(DocumentDataset(local))
        order = {"shuffle": BlockShuffle(8, 4), "num_workers": 1, "parallel_method": "process"}
        masked = [CausalLMDataset(place, 64, shift_labels=True, document_masking=True) for place in (storage, local)]
        assert epoch(masked[0], **order) == epoch(masked[1], **order)


def test_of_two_writers_on_azure_one_wins(azure):
    url, options = azure
    storage = StreamStorage(url, StreamNumpyFormat([("tokens", "u2")]), **options)
    with pytest.raises(ShardExistsError), storage.sync_writer() as late:
        late.append(0, {"tokens": [1]})
        with storage.sync_writer() as early:
            early.append(0, {"tokens": [2]})
    storage.seal()
    assert [record["tokens"].tolist() for record in DocumentDataset(storage)] == [[2]]


def test_another_tools_file_on_azure_is_read_until_it_is_replaced(azurite, azure):
    url, options = azure
    blob = azurite.client.get_blob_client(url.removeprefix("az://container/") + "/train.bin")
    blob.upload_blob(np.arange(1000, dtype="u2").tobytes())
    with open_storage(f"{url}/train.bin", dtype="u2", **options).sync_reader() as reader:
        assert reader.read(5, 2)["tokens"].tolist() == [5, 6]
        blob.upload_blob(bytes(2000), overwrite=True)
        with pytest.raises(ShardCorruptError, match="train.bin was replaced"):
            reader.read(5, 2)


def test_mistakes_on_azure_are_named(azurite, azure):
    url, options = azure
    with pytest.raises(DatasetNotFoundError, match=url):
        open_storage(url, **options)
    with pytest.raises(ReadError, match=f"{url}.*answered 403.*credentials"):
        open_storage(url, storage_options=azure_options(azurite.port, "mistyped"))


def test_azurite_listens_on_loopback_only(azurite):
    assert {entry.laddr.ip for entry in psutil.Process(azurite.pid).net_connections()} == {"127.0.0.1"}


def test_a_403_from_gcs_is_not_retried_as_a_network_fault(web, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would ask Google's own host, over gRPC.
    gcsfs = pytest.importorskip("gcsfs")
    assert fsspec.get_filesystem_class("gs") is gcsfs.core.GCSFileSystem
    web.front.play(Answer(403, {}, b'{"error": {"code": 403, "message": "The caller has no access."}}'))
    options = {"token": "anon", "project": "tests", "endpoint_url": f"http://127.0.0.1:{web.front.port}"}
    with pytest.raises(ReadError, match=r"gs://bucket/data.* in 3 tries: the server answered 403.*credentials"):
        open_storage("gs://bucket/data", layout="guideloom", storage_options=options)


def far_apart(storage, front, count):
    """Read windows that cannot share a request, from a server that answers only once all have been asked for."""
    indices, meeting = list(range(0, 200 * count, 200)), threading.Barrier(count)
    with StreamDataset(storage, 512).sync_reader() as reader:
        front.on_request = lambda seen: seen.size and ".checksums" not in seen.path and meeting.wait(10)
        assert reader.read_batch(indices)["tokens"][:, 0].tolist() == indices


def test_the_hub_is_asked_for_just_the_ranges_and_for_several_at_once(tmp_path):
    pytest.importorskip("huggingface_hub")
    folder = tmp_path / "datasets/team/corpus/resolve/main"
    numbered_windows(folder, 1200, shards=1)
    files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0" * 40} for p in folder.iterdir()]
    with Front(folder=tmp_path) as front:

        def api(seen):
            path = unquote(urlsplit(seen.path).path)
            body = files if "/tree/" in path or "/paths-info/" in path else {"id": "team/corpus", "sha": "0" * 40}
            return Answer(200, {}, json.dumps(body).encode()) if path.startswith("/api/") else None

        front.fault_for = api
        options = {"endpoint": f"http://127.0.0.1:{front.port}", "token": False}
        backend = FsspecIO(retries=0)
        far_apart(open_storage("hf://datasets/team/corpus", read_interface=backend, storage_options=options), front, 6)
    assert [seen.size for seen in front.data_requests()] == [1024] * 6


class OneAtATime(AbstractFileSystem):
    """Like a client of FTP: an instance has one connection, and the server takes three."""

    protocol, instances = "oneatatime", []

    def __init__(self, **options):
        super().__init__(**options)
        self.instances.append(self)
        if len(self.instances) > 3:
            raise OSError("too many connections")
        self.connection = threading.Lock()

    def info(self, path, **_):
        return fsspec.filesystem("file").info(path)

    def _open(self, path, mode, **options):
        return OneAtATimeFile(self, path, mode, **options)


class OneAtATimeFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        assert self.fs.connection.acquire(blocking=False)
        threading.Event().wait(0.01)
        self.fs.connection.release()
        return fsspec.filesystem("file").cat_file(self.path, start, end)


def test_threads_never_share_a_connection_and_do_with_as_many_as_there_are(tmp_path):
    fsspec.register_implementation("oneatatime", OneAtATime)
    numbered_windows(tmp_path, 4000, shards=1)
    indices = list(range(0, 4000, 100))
    view = StreamDataset(open_storage(f"oneatatime://{tmp_path}", read_interface=FsspecIO(retries=0)), 512)
    assert [sample["tokens"][0] for sample in view.__getitems__(indices)] == indices
    assert len(OneAtATime.instances) > 3
