import traceback

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from remote.samples import epoch, numbered_windows, random_storage
from remote.servers import KEY, SECRET, Front, free_ports
from support import counting_storage

from guideloom import BatchLoader, BlockShuffle, DocumentDataset, FsspecIO, StreamDataset, open_storage, verify
from guideloom.errors import DatasetNotFoundError, ReadError, ShardCorruptError


@pytest.fixture
def local(site, tmp_path):
    storage = random_storage(tmp_path / "data", shards=1)
    site.upload(tmp_path / "data")
    return storage


def told(failure):
    return "".join(traceback.format_exception(failure.value))


@pytest.mark.parametrize("fault", ["503", "500", "429", "reset", "silence", "expired", "401", "short", "cut"])
def test_a_passing_fault_changes_nothing(site, local, fault):
    view = StreamDataset(site.open(FsspecIO(timeout=0.5)), 16)
    site.front.play(fault, r"\.rows", times=2)
    assert epoch(view, local_batch_size=500) == epoch(StreamDataset(local, 16), local_batch_size=500)
    assert site.front.played == 2


@pytest.mark.parametrize("fault", ["503", "reset", "cut"])
def test_opening_outlasts_a_passing_fault(site, local, fault):
    site.front.play(fault, "manifest", times=2)
    assert epoch(DocumentDataset(site.open())) == epoch(DocumentDataset(local))
    assert site.front.played == 2


def test_expired_credentials_are_looked_up_again(moto, tmp_path, monkeypatch):
    with Front(upstream=moto.port) as front:
        options = {"endpoint_url": f"http://127.0.0.1:{front.port}"}
        local = random_storage(tmp_path / "data")
        for path in (tmp_path / "data").iterdir():
            moto.client.put_object(Bucket="bucket", Key=f"renewed/{path.name}", Body=path.read_bytes())
        view = DocumentDataset(open_storage("s3://bucket/renewed", storage_options=options))
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "renewed")
        front.fault_for = lambda seen: None if "Credential=renewed" in repr(seen) else "expired"
        assert epoch(view) == epoch(DocumentDataset(local))


@pytest.mark.parametrize(
    ("fault", "error", "message", "requests"),
    [
        ("403", ReadError, "answered 403.*credentials", 3),
        ("404", ShardCorruptError, "is missing", 1),
        ("503", ReadError, "in 4 tries: the server answered 503", 4),
        ("short", ReadError, "1,023 bytes came for the 1,024", 4),
        ("cut", ReadError, "in 4 tries.*the network", 4),
    ],
)
def test_a_lasting_fault_names_the_object_and_no_secret(site, local, fault, error, message, requests):
    site.front.play(fault, r"\.rows")
    with pytest.raises(error, match=rf"{site.url}/0000000\.\w+\.rows.*{message}") as failure:
        StreamDataset(site.open(FsspecIO(retries=3)), 16)[0]
    assert site.front.played == requests
    assert SECRET not in told(failure) and KEY not in told(failure)


@pytest.mark.parametrize("fault", ["403", "404", "reset", "cut"])
def test_secrets_in_a_url_stay_out_of_errors(web, tmp_path, fault):
    random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    web.front.play(fault, r"\.rows")
    url = web.url.replace("://", f"://reader:{SECRET}@") + f"?signature={SECRET}"
    with pytest.raises((ReadError, ShardCorruptError), match=web.url) as failure:
        StreamDataset(open_storage(url, read_interface=FsspecIO(retries=0)), 16)[0]
    assert SECRET not in told(failure)


@pytest.mark.parametrize("fault", ["503", "reset", "cut", "expired", "403"])
def test_faults_of_presigned_requests_change_nothing(bucket, tmp_path, fault):
    numbered_windows(tmp_path / "data", 10, shards=1)
    bucket.upload(tmp_path / "data")
    view = StreamDataset(bucket.open(), 512)
    assert [view[index]["tokens"][0] for index in range(3)] == [0, 1, 2]
    assert ["X-Amz-Signature" in seen.path for seen in bucket.front.data_requests()] == [False, True, True]
    bucket.front.play(fault, "X-Amz-Signature", times=2)
    assert [view[index]["tokens"][0] for index in range(10)] == list(range(10))
    assert bucket.front.played == (1 if fault in ("expired", "403") else 2)


def test_a_presigned_url_stays_out_of_errors(bucket, tmp_path):
    numbered_windows(tmp_path / "data", 10, shards=1)
    bucket.upload(tmp_path / "data")
    view = StreamDataset(bucket.open(FsspecIO(retries=0)), 512)
    view[0]
    bucket.front.play("reset")
    with pytest.raises(ReadError, match=bucket.url) as failure:
        view[1]
    assert "X-Amz" not in told(failure) and KEY not in told(failure)


def test_a_wrong_secret_is_refused_by_a_real_server(seaweedfs):
    options = {"endpoint_url": f"http://127.0.0.1:{seaweedfs.port}", "key": KEY, "secret": "mistyped"}
    with pytest.raises(ReadError, match="s3://bucket/data/manifest.json.*403 SignatureDoesNotMatch"):
        open_storage("s3://bucket/data", storage_options=options)


def test_a_server_that_is_not_there_is_given_up_on_quickly():
    with pytest.raises(ReadError, match="manifest.json in 4 tries.*Check the URL"):
        open_storage(f"http://127.0.0.1:{free_ports(1)[0]}/data")


@pytest.mark.parametrize("kind", ["http", "s3"])
def test_a_server_that_ignores_range_or_sends_another(web, tmp_path, kind):
    numbered_windows(tmp_path / "served/bucket/small", 100, shards=1)
    numbered_windows(tmp_path / "served/bucket/medium", 2000, shards=1)
    numbered_windows(tmp_path / "served/bucket/large", 17_000, shards=1)
    host = f"http://127.0.0.1:{web.front.port}"
    root, options = (f"{host}/bucket", {}) if kind == "http" else ("s3://bucket", {"endpoint_url": host})
    small, medium, large = (
        StreamDataset(open_storage(f"{root}/{n}", storage_options=options), 512) for n in ("small", "medium", "large")
    )
    web.front.play("no range")
    assert small[7]["tokens"].tolist() == [7] * 512
    with pytest.warns(UserWarning, match="downloads a whole file"):
        assert medium[7]["tokens"].tolist() == [7] * 512
    with pytest.raises(ReadError, match=r"large/0000000.*ignores Range"):
        large[7]
    web.front.play("other range", r"\.rows", times=2)
    assert small[8]["tokens"].tolist() == [8] * 512
    assert web.front.played == 2


def test_a_compressed_range_is_refused(web, tmp_path):
    random_storage(tmp_path / "data")
    web.upload(tmp_path / "data")
    web.front.play("gzip", r"\.rows")
    with pytest.raises(ReadError, match=r"\.rows"):
        StreamDataset(web.open(FsspecIO(retries=0)), 16)[0]
    assert web.front.data_requests()[0].headers["Accept-Encoding"] == "identity"


class Flaky(MemoryFileSystem):
    protocol, store, pseudo_dirs, replies = "flaky", {}, [""], []

    def cat_file(self, path, start=None, end=None, **options):
        return self.replies.pop() if self.replies else super().cat_file(path, start, end)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))


def test_an_exception_that_is_returned_counts_as_raised(tmp_path):
    fsspec.register_implementation("flaky", Flaky)
    counting_storage(tmp_path / "data", [100])
    Flaky().pipe({f"/data/{path.name}": path.read_bytes() for path in (tmp_path / "data").iterdir()})
    with open_storage("flaky://data").sync_reader() as reader:
        Flaky.replies += [ConnectionResetError(), b"short"]
        assert reader.read(5, 3)["tokens"].tolist() == [5, 6, 7]
        Flaky.replies += [ValueError("no such range")]
        with pytest.raises(ReadError, match=r"flaky://data/0000000.*no such range"):
            reader.read(5, 3)


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_shard_cut_short_is_named_at_its_first_read(site, local, tmp_path, index, kept):
    (rows,) = (tmp_path / "data").glob("*.rows")
    site.put(rows.name, rows.read_bytes()[:kept])
    with pytest.raises(ShardCorruptError, match=f"{rows.name} has {kept} bytes"):
        StreamDataset(site.open(), 16)[index]


def test_verify_finds_a_flipped_byte_and_a_missing_file(site, local, tmp_path):
    assert verify(site.url, storage_options=site.options) == []
    (rows,), (offsets,) = ((tmp_path / "data").glob(pattern) for pattern in ("*.rows", "*.offsets"))
    site.put(rows.name, bytes([rows.read_bytes()[0] ^ 1]) + rows.read_bytes()[1:])
    site.delete(offsets.name)
    problems = verify(site.url, storage_options=site.options)
    assert {problem.path for problem in problems} == {f"{site.url}/{file.name}" for file in (rows, offsets)}


def test_another_tools_file_that_is_replaced_while_open_is_refused(site):
    site.put("train.bin", np.arange(1000, dtype="u2").tobytes())
    with site.open(name="train.bin", dtype="u2").sync_reader() as reader:
        assert reader.read(5, 1)["tokens"].tolist() == [5]
        site.put("train.bin", np.arange(1000, 2000, dtype="u2").tobytes())
        with pytest.raises(ShardCorruptError, match="train.bin was replaced"):
            reader.read(5, 1)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "parallel_method": "process"}], ids=str)
def test_a_loader_goes_on_from_its_state_after_an_outage(web, tmp_path, workers):
    numbered_windows(tmp_path / "data", 400)
    web.upload(tmp_path / "data")
    options = {"local_batch_size": 4, "shuffle": BlockShuffle(10, 4), **workers}
    loader, seen = BatchLoader(StreamDataset(web.open(), 512), list, **options), []
    expected = [index for step in range(100) for index in loader.sample_ids(step)]
    # A process that is slow to start meets the outage when it opens the dataset.
    with pytest.raises((ShardCorruptError, DatasetNotFoundError), match=r"is missing|does not exist"):
        for batch in loader:
            seen += [sample["tokens"][0] for sample in batch]
            web.front.play("404")
    assert 0 < len(seen) == loader.state_dict()["observation_offset"] < 400
    web.front.play(None)
    loader.load_state_dict(loader.state_dict())
    assert seen + [sample["tokens"][0] for batch in loader for sample in batch] == expected
