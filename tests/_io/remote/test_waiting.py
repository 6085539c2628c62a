"""Servers that ask for a wait, and servers that are too slow."""

import asyncio
import time
from email.utils import formatdate

import numpy as np
import pytest
from remote.samples import numbered_windows
from remote.servers import Answer

from guideloom import DocumentDataset, FsspecIO, StreamDataset, open_storage
from guideloom.errors import ReadError


@pytest.fixture
def waits(monkeypatch):
    """Record the long pauses, and skip them."""
    sleep, waits = asyncio.sleep, []

    async def skipping(seconds, *arguments):
        if seconds > 20:
            waits.append(seconds)
        return await sleep(0 if seconds > 20 else seconds, *arguments)

    monkeypatch.setattr(asyncio, "sleep", skipping)
    return waits


@pytest.fixture
def windows(site, tmp_path):
    numbered_windows(tmp_path / "data", 10, shards=1)
    site.upload(tmp_path / "data")


ASKING = {
    "seconds": {"Retry-After": "60"},
    "date": {"Date": formatdate(10**9, usegmt=True), "Retry-After": formatdate(10**9 + 60, usegmt=True)},
    "hub": {"RateLimit": '"resolvers";r=0;t=60', "RateLimit-Policy": '"fixed window";"resolvers";q=3000;w=300'},
    "two limits": {"RateLimit": '"day";r=900;t=80000, "minute";r=0;t=60'},
}


@pytest.mark.parametrize("headers", ASKING.values(), ids=ASKING)
def test_a_read_waits_as_long_as_the_server_asks(site, windows, waits, headers):
    view = StreamDataset(site.open(), 512)
    for index in range(2):  # On S3, the second read is presigned.
        site.front.play(Answer(429, headers), r"\.rows", times=1)
        assert view[index]["tokens"][0] == index
    assert waits == pytest.approx([60, 60], abs=1)


@pytest.mark.parametrize(("seconds", "requests"), [(86400, 1), (250, 3)])
def test_waits_are_capped(site, windows, waits, seconds, requests):
    site.front.play(Answer(503, {"Retry-After": seconds}), r"\.rows")
    with pytest.raises(ReadError, match=r"\.rows.*answered 503.*over the limit of 600 s"):
        StreamDataset(site.open(), 512)[0]
    assert (site.front.played, len(waits)) == (requests, requests - 1)


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "inf", "", formatdate(0, usegmt=True)])
def test_a_wait_that_makes_no_sense_is_an_ordinary_retry(web, tmp_path, waits, value):
    web.put("train.bin", bytes(1024))
    web.front.play(Answer(429, {"Retry-After": value, "RateLimit": value}), times=1)
    assert len(StreamDataset(web.open(name="train.bin", dtype="u2"), 512)) == 1
    assert (web.front.played, waits) == (1, [])


@pytest.mark.parametrize("fault", ["drip", "drip headers"])
def test_a_dripping_server_times_out(site, windows, fault):
    view = StreamDataset(site.open(FsspecIO(timeout=0.5, retries=3)), 512)
    for index in range(2):
        site.front.seen.clear()
        site.front.play(fault, r"\.rows", times=1)
        assert view[index]["tokens"][0] == index
        assert len(site.front.data_requests()) >= 2


def test_a_manifest_that_always_drips_is_an_error(site, windows):
    site.front.play("drip", "manifest")
    with pytest.raises(ReadError, match=r"manifest.json in 2 tries.*less than 32 KiB came in 0.3 s"):
        site.open(FsspecIO(timeout=0.3, retries=1))


def test_a_steady_download_may_outlast_the_time_out(site, tmp_path):
    numbered_windows(tmp_path / "data", 1, length=600_000, shards=1)
    site.upload(tmp_path / "data")
    view = StreamDataset(site.open(FsspecIO(timeout=1)), 600_000)
    site.front.play("slow", r"\.rows")  # 30 pieces, and so at least 1.5 s.
    assert np.array_equal(view[0]["tokens"], np.zeros(600_000))
    assert site.front.played == 1


def test_a_file_system_that_hangs_times_out(tmp_path, monkeypatch):
    from fsspec.implementations.local import LocalFileSystem

    numbered_windows(tmp_path, 10, shards=1)
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_, **__: time.sleep(3) or bytes(1024))
    with pytest.raises(ReadError, match=r"\.(rows|checksums).*less than 32 KiB"):
        StreamDataset(open_storage(tmp_path, read_interface=FsspecIO(timeout=0.3, retries=0)), 512)[0]


def texts_built_from(web, folder, **options):
    from guideloom.corpus import build

    build(f"{web.url}/a.jsonl", folder, workers=1, **options)
    return len(DocumentDataset(open_storage(folder)))


def test_a_build_waits_as_long_as_the_server_asks(web, tmp_path, waits):
    web.put("a.jsonl", b'{"text": "warp"}\n' * 3)
    for method in ("HEAD", "GET"):
        web.front.play(Answer(429, {"Retry-After": "60"}), method, times=1)
        assert texts_built_from(web, tmp_path / method) == 3
    assert waits == pytest.approx([60, 60], abs=1)


def test_a_build_gets_past_a_dripping_reply(web, tmp_path):
    import aiohttp

    web.put("a.jsonl", b'{"text": "warp"}\n' * 10)
    web.front.play("drip", "GET", times=1)
    options = {"client_kwargs": {"timeout": aiohttp.ClientTimeout(sock_read=0.5)}}
    assert texts_built_from(web, tmp_path / "out", storage_options=options) == 10
    assert sum(seen.method == "GET" for seen in web.front.seen) >= 2
