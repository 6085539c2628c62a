import asyncio
import base64
import datetime
import gc
import ipaddress
import json
import pickle
import shutil
import ssl
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from remote.samples import epoch, numbered_windows, plain, random_storage
from remote.servers import SECRET, Front
from support import python

from guideloom import (
    BatchLoader,
    BlockShuffle,
    CausalLMDataset,
    DocumentDataset,
    FsspecIO,
    MixedDataset,
    MmapIO,
    PackedDataset,
    StreamDataset,
    StreamSpanFormat,
    StreamWithMetaStorage,
    open_storage,
    verify,
)
from guideloom.errors import DatasetNotFoundError, MissingExtraError

VIEWS = {
    "windows": lambda storage: StreamDataset(storage, 16),
    "documents": DocumentDataset,
    "masked": lambda storage: CausalLMDataset(storage, 16, shift_labels=True, document_masking=True),
    "packed": lambda storage: PackedDataset(storage, 64, shift_labels=True),
    "mixed": lambda storage: MixedDataset(
        {name: StreamDataset(storage, 16) for name in "ab"}, {"a": 1, "b": 2}, num_samples=100
    ),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_view_gives_the_batches_that_it_gives_from_disk(site, tmp_path, view):
    local = random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    for shuffle in (True, BlockShuffle(8, 4)):
        assert epoch(view(site.open()), shuffle=shuffle) == epoch(view(local), shuffle=shuffle) != []


@pytest.mark.parametrize("shuffle", [False, True, BlockShuffle(8, 4)], ids=str)
@pytest.mark.parametrize("collate_fn", [None, list])
@pytest.mark.parametrize(
    "workers", [{"prefetch": 3}, {"num_workers": 3}, {"num_workers": 2, "parallel_method": "process"}], ids=str
)
def test_workers_change_nothing(web, tmp_path, shuffle, collate_fn, workers):
    local = random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    options = {"shuffle": shuffle, "collate_fn": collate_fn, "rank": 1, "world_size": 2}
    assert epoch(StreamDataset(web.open(), 16), **options, **workers) == epoch(StreamDataset(local, 16), **options)


def test_metadata_comes_in_three_rounds_for_all_steps(site, tmp_path):
    local = StreamWithMetaStorage(tmp_path / "data", StreamSpanFormat([("tokens", "u2")]))
    with local.sync_writer() as writer:
        writer.extend(0, ({"tokens": [n] * 7, "spans": [(3, {"n": n}), (4, None)]} for n in range(300)))
    site.upload(tmp_path / "data")
    options = {"shuffle": BlockShuffle(128, 4), "local_batch_size": 2}
    assert epoch(StreamDataset(site.open(), 5), **options) == epoch(StreamDataset(local, 5), **options)
    assert len(site.front.data_requests(".payloads")) == len(site.front.data_requests(".rows")) == 1


def test_opening_a_sealed_dataset_is_one_request(site, tmp_path):
    local = random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    with type(local)(site.url, local.storage_format, storage_options=site.options).sync_reader() as reader:
        assert (reader.num_shards, len(site.front.seen)) == (3, 1)


def test_near_ranges_are_merged_and_far_ones_are_not(site, tmp_path):
    numbered_windows(tmp_path / "data", 1000, shards=1)
    site.upload(tmp_path / "data")
    indices = [900, 3, 0, 3, 902, 10]
    assert StreamDataset(site.open(), 512).sync_reader().open().read_batch(indices)["tokens"][:, 9].tolist() == indices
    assert sorted((seen.start, seen.size) for seen in site.front.data_requests()) == [(0, 11264), (921600, 3072)]


@pytest.mark.parametrize("concurrency", [3, 24])
def test_as_many_requests_as_allowed_are_in_flight(site, tmp_path, concurrency):
    numbered_windows(tmp_path / "data", 48, length=40_000, shards=2)
    site.upload(tmp_path / "data")
    with StreamDataset(site.open(FsspecIO(concurrency=concurrency, retries=0)), 512).sync_reader() as reader:
        reader.read_batch([0, -1])  # This fetches the checksums.
        meeting, arrived = threading.Barrier(concurrency, lambda: arrived.append(len(site.front.seen))), []
        site.front.seen.clear()
        site.front.on_request = lambda seen: meeting.wait(20)
        reader.read_batch(np.arange(24) * 150)
    assert arrived == list(range(concurrency, 25, concurrency))


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("prefetch", [0, 1])
def test_future_batches_are_requested_while_the_caller_is_busy(web, tmp_path, prefetch):
    numbered_windows(tmp_path / "data", 4000)
    web.upload(tmp_path / "data")
    options = {"sequence_length": 512, "local_batch_size": 4, "shuffle": True, "prefetch": prefetch}
    with BatchLoader.from_storage(web.open(), **options) as loader:
        batches = iter(loader)
        next(batches)
        shard, window = divmod(loader.sample_ids(12)[0], 1000)
        requests = lambda: web.front.data_requests(f"/{shard:07d}.")  # noqa: E731
        wait_for(lambda: any(seen.start <= window * 1024 < seen.start + seen.size for seen in requests()))


def test_closing_a_loader_cancels_what_it_has_requested(web, tmp_path):
    numbered_windows(tmp_path / "data", 4000)
    web.upload(tmp_path / "data")
    storage, release = web.open(FsspecIO(concurrency=1), check=False), threading.Event()
    web.front.on_request = lambda seen: len(web.front.data_requests()) >= 2 and seen.size and release.wait(20)
    gc.disable()
    try:
        with BatchLoader.from_storage(storage, sequence_length=512, shuffle=True) as loader:
            batches = iter(loader)
            next(batches)
            wait_for(lambda: len(web.front.data_requests()) == 2)
        storage.sync_reader().open()  # Its request would come after all that is still queued.
    finally:
        gc.enable()
        release.set()
    # Two windows of 15 samples in all were under way. Cancelling the first can let one request of the second out.
    assert len(web.front.data_requests()) in (2, 3)


def test_async_reads_overlap_and_leave_the_loop_free(site, tmp_path):
    numbered_windows(tmp_path / "data", 100)
    site.upload(tmp_path / "data")
    release = threading.Event()

    async def main():
        async with StreamDataset(site.open(), 512).async_reader() as reader:
            site.front.on_request = lambda seen: release.wait(20)
            reads = asyncio.gather(*(reader[index] for index in range(50)))  # More than asyncio has threads.
            while len(site.front.data_requests()) < 50:
                await asyncio.sleep(0.01)
            release.set()
            return [int(sample["tokens"][0]) for sample in await reads]

    assert asyncio.run(asyncio.wait_for(main(), 15)) == list(range(50))


def test_reading_survives_fork_spawn_and_forkserver(site, tmp_path):
    local = random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    program = """
        import json, multiprocessing, os, sys, warnings
        from guideloom import BatchLoader, StreamDataset, open_storage
        warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning, "__main__")  # From Python 3.12.
        view = StreamDataset(open_storage(sys.argv[1], storage_options=json.loads(sys.argv[2])), 16)
        def load(**options):
            loader = BatchLoader(view, local_batch_size=8, shuffle=True, drop_last=False, **options)
            return [{"tokens": batch["tokens"].tolist()} for batch in loader]
        results, reader = [load()], view.sync_reader().open()
        last = reader[-1]["tokens"].tolist()
        if not os.fork():
            sys.exit(reader[-1]["tokens"].tolist() != last)
        assert os.wait()[1] == 0
        for method in ("fork", "spawn", "forkserver"):
            multiprocessing.set_start_method(method, force=True)
            results += [load(num_workers=1, parallel_method="process"), load()]
        print(json.dumps(results))
    """
    result = python(program, site.url, json.dumps(site.options), timeout=120)
    assert json.loads(result.stdout) == [epoch(StreamDataset(local, 16))] * 7
    assert result.stderr == ""


def test_a_checkpoint_moves_between_disk_and_a_store(site, tmp_path):
    local = random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    here, there = (BatchLoader(StreamDataset(s, 16), local_batch_size=8, shuffle=True) for s in (local, site.open()))
    batches = iter(here)
    next(batches)
    there.load_state_dict(here.state_dict())
    assert plain(list(there)) == plain(list(batches))


def test_a_login_and_a_query_reach_the_server_and_nothing_else(web, tmp_path):
    random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    url = web.url.replace("://", f"://reader:{SECRET}@") + f"/?token={SECRET}"
    storage = open_storage(url, read_interface=FsspecIO())
    view = pickle.loads(pickle.dumps(StreamDataset(storage, 16)))
    loader = BatchLoader(view)
    next(iter(loader))
    assert verify(url) == []
    shown = [storage, storage.read_interface, view, loader.state_dict(), view.sync_reader().open().trace(0)]
    assert storage.storage_dir == web.url and SECRET not in repr(shown)
    login = "Basic " + base64.b64encode(f"reader:{SECRET}".encode()).decode()
    assert all(s.path.endswith(f"?token={SECRET}") and s.headers["Authorization"] == login for s in web.front.seen)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://bucket/a/", "s3://bucket/a"),
        ("s3://id:se/cr+et@bucket/a", "s3://bucket/a"),
        ("sftp://me:p@ss@host:22/a", "sftp://host:22/a"),
        ("https://token@host/a?sig=x/y&b=2", "https://host/a"),
        ("http://host:8080/a@b", "http://host:8080/a@b"),
        ("http://[::1]:8080/a@b", "http://[::1]:8080/a@b"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("hf://datasets/a@main/b", "hf://datasets/a@main/b"),
        ("zip://a::https://me:pw@host/a.zip?sig=x", "zip://a::https://host/a.zip"),
    ],
)
def test_a_storage_shows_its_url_without_secrets(url, shown):
    assert StreamWithMetaStorage(url, StreamSpanFormat([("tokens", "u2")])).storage_dir == shown


def test_https_is_read_and_its_certificate_is_checked(tmp_path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now, day = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(), datetime.timedelta(2)
    name = x509.Name.from_rfc4514_string("CN=loopback")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (tmp_path / "both.pem").write_bytes(
        builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    local = random_storage(tmp_path / "data")
    with Front(folder=tmp_path, certificate=tmp_path / "both.pem") as front:
        url, trust = f"https://127.0.0.1:{front.port}/data", ssl.create_default_context(cafile=tmp_path / "both.pem")
        assert epoch(DocumentDataset(open_storage(url, storage_options={"ssl": trust}))) == epoch(
            DocumentDataset(local)
        )
        with pytest.raises(OSError, match="certificate"):
            open_storage(url)


def test_a_web_server_without_listings_serves_sealed_data(web, tmp_path):
    local = random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    web.front.lists = False
    assert epoch(DocumentDataset(web.open())) == epoch(DocumentDataset(local))
    assert verify(web.url) == []
    web.delete("0000001.json")
    assert [problem.path for problem in verify(web.url)] == [f"{web.url}/0000001.json"]


def test_an_archive_is_read_through_a_chained_url(web, tmp_path):
    local = random_storage(tmp_path / "data", seal=False)
    archive = Path(shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "data"))
    web.put("archive.zip", archive.read_bytes())
    for url in (
        f"zip://data::{web.url}/archive.zip",
        f"zip://data::file://{archive}",
        f"simplecache::file://{tmp_path}/data",
    ):
        assert epoch(DocumentDataset(open_storage(url))) == epoch(DocumentDataset(local))


def test_a_mistyped_url_is_not_found(site):
    site.put("notes.txt", b"hello")
    for name in (None, "typo"):
        with pytest.raises(DatasetNotFoundError, match=site.prefix):
            site.open(name=name)


@given(st.data())
def test_any_ranges_come_back_as_they_are(tmp_path_factory, data):
    folder, size = tmp_path_factory.getbasetemp(), 20_000_000
    paths = [folder / "ranges-a", folder / "ranges-b"]
    for seed, path in enumerate(paths):
        if not path.exists():
            path.write_bytes(np.random.default_rng(seed).bytes(size))
    starts = st.integers(0, size) | st.sampled_from([0, 65536, 65537, 2**23, size - 1])
    sizes = st.integers(0, 70_000) | st.sampled_from([1, 2**23])
    wanted = data.draw(st.lists(st.tuples(st.sampled_from(paths), starts, sizes), min_size=1, max_size=8))
    wanted = [(str(path), start, min(length, size - start)) for path, start, length in wanted]
    columns = list(zip(*wanted, strict=True))
    assert list(map(bytes, FsspecIO().read(*columns))) == list(map(bytes, MmapIO().read(*columns)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"concurrency": 0}, "concurrency must be at least 1"),
        ({"retries": -1}, "retries must be at least 0"),
        ({"timeout": float("nan")}, "timeout must be a positive"),
        ({"cache_dir": "cache"}, "together"),
        ({"cache_dir": "cache", "cache_size": "lots"}, "such as '50GB'"),
        ({"cache_dir": "cache", "cache_size": 50}, "cache_size must be at least"),
        ({"cache_dir": "s3://cache", "cache_size": "1GB"}, "local folder"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        FsspecIO(**arguments)


def test_mistakes_with_urls_are_named(web, tmp_path):
    random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    with pytest.raises(ValueError, match="MmapIO.. reads local files"):
        web.open(MmapIO()).sync_reader().open()
    with pytest.raises(ValueError, match="Give it as a string"):
        open_storage(Path("s3://bucket/data"))
    with pytest.raises(OSError, match="Protocol not known"):
        open_storage("nonesuch://data")
    with pytest.raises(MissingExtraError, match="ocifs"):
        open_storage("oci://bucket/data")


def test_importing_loads_no_remote_library():
    loaded = python("import sys, guideloom; guideloom.FsspecIO(); print(*sys.modules)").stdout.split()
    assert not {"fsspec", "asyncio", "aiohttp", "s3fs"} & set(loaded)


def test_the_test_servers_listen_on_loopback_only(bucket):
    sockets = psutil.Process(bucket.server.pid).net_connections()
    assert {entry.laddr.ip for entry in sockets} == {"127.0.0.1"}
