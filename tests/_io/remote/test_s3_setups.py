"""Buckets that are set up in other ways than the simplest, played by a front before a real server."""

import inspect
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest
import s3fs
from aiobotocore.httpsession import AIOHTTPSession
from remote.samples import numbered_windows
from remote.servers import KEY, SECRET, Answer, Front

from guideloom import FsspecIO, StreamDataset, open_storage, verify
from guideloom.errors import ReadError


@pytest.fixture
def windows(bucket, tmp_path):
    numbered_windows(tmp_path / "data", 10, shards=1)
    bucket.upload(tmp_path / "data")


def read_all(storage, times=1):
    view = StreamDataset(storage, 512)
    assert [view[index % 10]["tokens"][0] for index in range(10 * times)] == list(range(10)) * times


def presigned(front):
    return ["X-Amz-Signature" in seen.path for seen in front.data_requests()]


def test_a_bucket_in_another_region_is_read_through_presigned_urls(bucket, windows):
    body = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    elsewhere = Answer(400, {"x-amz-bucket-region": "eu-west-1"}, body)
    bucket.front.fault_for = lambda seen: None if "/eu-west-1/s3/" in unquote(repr(seen)) else elsewhere
    read_all(bucket.open())
    assert presigned(bucket.front)[-9:] == [True] * 9


def test_a_requester_who_pays_reads_through_presigned_urls(bucket, windows):
    def refuse_others(seen):
        agrees = "x-amz-request-payer=requester" in seen.path or seen.headers.get("x-amz-request-payer") == "requester"
        return None if agrees else "403"

    bucket.front.fault_for = refuse_others
    bucket.options["requester_pays"] = True
    read_all(bucket.open())
    assert presigned(bucket.front) == [False] + [True] * 9


@pytest.mark.parametrize("fault", [Answer(400, {}), "expired", "403"], ids=str)
def test_presigned_reads_come_back_after_one_refusal(bucket, windows, fault):
    bucket.front.play(fault, "X-Amz-Signature", times=1)
    read_all(bucket.open(), times=3)
    assert presigned(bucket.front)[-10:] == [True] * 10


def test_a_bucket_that_forbids_presigned_urls_is_seldom_asked(bucket, windows):
    bucket.front.play("403", "X-Amz-Signature")
    read_all(bucket.open(), times=5)
    assert bucket.front.played <= 2


@pytest.fixture(params=["_call_s3", "req_kw"])
def newer_s3fs(request):
    """Put in the place of s3fs a copy in which one name has changed throughout."""
    module = {"__name__": "s3fs.newer", "__package__": "s3fs"}
    exec(inspect.getsource(s3fs.core).replace(request.param, "_renamed"), module)
    fsspec.register_implementation("s3", module["S3FileSystem"], clobber=True)
    yield
    fsspec.register_implementation("s3", s3fs.S3FileSystem, clobber=True)


def test_reads_go_on_when_s3fs_renames_an_attribute(bucket, windows, newer_s3fs):
    read_all(bucket.open(FsspecIO(retries=0)))
    assert verify(bucket.url, storage_options=bucket.options) == []


def test_reads_go_on_when_aiobotocore_changes_its_session(bucket, windows, monkeypatch):
    send = AIOHTTPSession.send

    async def changed(self, request):
        if "X-Amz-Signature" in request.url:
            raise AttributeError("'AWSPreparedRequest' object has no attribute 'novelty'")
        return await send(self, request)

    monkeypatch.setattr(AIOHTTPSession, "send", changed)
    read_all(bucket.open(FsspecIO(retries=0)))
    assert presigned(bucket.front) == [False] * 10


def allow_only_getting(front):
    """Refuse listings and, as S3 then does, answer 403 for a key that is missing."""
    fetch, front.lists = front.fetch, False

    def hiding(method, path, *rest):
        reply = fetch(method, path, *rest)
        is_hidden = reply[0] == 404 or "list-type" in path
        return (403, {}, b"<Error><Code>AccessDenied</Code></Error>") if is_hidden else reply

    front.fetch = hiding


@pytest.mark.parametrize("name", ["train.bin", "train"])
def test_another_tools_file_opens_without_the_right_to_list(site, name):
    site.put("train.bin", np.arange(10, dtype="u2").repeat(512).tobytes())
    allow_only_getting(site.front)
    read_all(site.open(FsspecIO(retries=0), name, dtype="u2"))


def test_another_tools_file_is_verified_without_the_right_to_list(web, tmp_path):
    np.save(tmp_path / "train.npy", np.arange(10, dtype="u2"))
    web.put("train.npy", (tmp_path / "train.npy").read_bytes())
    allow_only_getting(web.front)
    assert verify(f"{web.url}/train.npy") == []


def test_a_glob_never_passes_over_a_folder_that_may_not_be_listed(bucket):
    for folder in ("open", "closed"):
        bucket.put(f"{folder}/train.bin", bytes(1024))
    bucket.front.play("403", "prefix=[^&]*closed")
    with pytest.raises(ReadError, match="closed.*answered 403"):
        bucket.open(FsspecIO(retries=0), "*/train.bin", dtype="u2")


@pytest.mark.parametrize("layout", [None, "raw"])
def test_where_nothing_may_be_read_the_error_says_so(site, layout):
    site.put("train.bin", bytes(1024))
    site.front.play("403")
    with pytest.raises(ReadError, match="train.bin.*answered 403.*credentials"):
        site.open(FsspecIO(retries=0), "train.bin", dtype="u2", layout=layout)


def test_a_forbidden_index_is_not_taken_for_a_missing_one(site):
    site.put("train.bin", bytes(1024))
    site.front.play("403", r"train\.idx$")
    with pytest.raises(ReadError, match="train.idx.*answered 403"):
        site.open(FsspecIO(retries=0), "train.bin", dtype="u2")


@pytest.mark.parametrize("folder", ["data", "data@2"])
def test_an_access_point_is_named_by_its_arn(tmp_path, folder):
    numbered_windows(tmp_path / folder, 10, shards=1)
    # An access point is a host of its own, so the front stands in as a proxy, and no name is looked up.
    with Front(folder=tmp_path) as front:
        address = f"http://127.0.0.1:{front.port}"
        options = {"endpoint_url": f"http://localhost:{front.port}", "key": KEY, "secret": SECRET}
        options["config_kwargs"] = {"proxies": {"http": address}}
        url = f"s3://arn:aws:s3:us-west-2:123456789012:accesspoint/tokens/{folder}"
        read_all(open_storage(url, storage_options=options))
    assert {urlsplit(seen.path).hostname for seen in front.seen} == {"tokens-123456789012.localhost"}
    assert presigned(front) == [False] + [True] * 9
