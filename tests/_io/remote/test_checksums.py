"""A bad reply is fetched again and never cached, and a damaged cache is never served."""

import numpy as np
import pytest
from remote.samples import epoch, numbered_windows

from guideloom import FsspecIO, ShardCorruptError, StreamDataset


@pytest.fixture
def expected(tmp_path):
    return epoch(StreamDataset(numbered_windows(tmp_path / "data", 64, shards=2), 512))


def cached(tmp_path):
    return FsspecIO(cache_dir=tmp_path / "cache", cache_size="1GB")


@pytest.mark.parametrize("part", ["rows", "checksums", "json"])
@pytest.mark.parametrize("with_cache", [False, True])
def test_a_bad_reply_is_fetched_again(site, tmp_path, expected, part, with_cache):
    site.upload(tmp_path / "data")
    backend = cached(tmp_path) if with_cache else None
    site.front.play("flip", rf"GET .*\.{part}", times=2)
    assert epoch(StreamDataset(site.open(backend), 512)) == expected
    assert site.front.played == 2


def test_a_bad_reply_is_never_cached(site, tmp_path, expected):
    site.upload(tmp_path / "data")
    site.front.play("flip", r"GET .*\.rows")
    with pytest.raises(ShardCorruptError, match=r"byte 16,384 of .*\.rows"):
        epoch(StreamDataset(site.open(cached(tmp_path)), 512))
    assert not list(tmp_path.glob("cache/*/*.chunk"))
    site.front.play(None)
    assert epoch(StreamDataset(site.open(cached(tmp_path)), 512)) == expected


def test_what_an_unchecked_reader_cached_is_not_given_to_a_checking_one(web, tmp_path, expected):
    web.upload(tmp_path / "data")
    web.front.play("flip", r"GET .*\.rows")
    assert epoch(StreamDataset(web.open(cached(tmp_path), check=False), 512)) != expected
    web.front.play(None)
    assert epoch(StreamDataset(web.open(cached(tmp_path)), 512)) == expected


@pytest.mark.parametrize("check", [True, False])
def test_a_bit_that_flips_in_the_cache_is_mended_even_under_an_open_reader(web, tmp_path, expected, check):
    web.upload(tmp_path / "data")
    rng, windows = np.random.default_rng(0), np.arange(64).repeat(512).tolist()
    with StreamDataset(web.open(cached(tmp_path), check=check), 512).sync_reader() as reader:
        reader.read_batch(range(64))
        for chunk in 10 * sorted(tmp_path.glob("cache/*/*.chunk")):
            sound = chunk.read_bytes()
            damaged = bytearray(sound)
            damaged[rng.choice([rng.integers(len(sound)), -1 - rng.integers(100)])] ^= 1 << rng.integers(8)
            chunk.write_bytes(damaged)
            assert reader.read_batch(range(64))["tokens"].ravel().tolist() == windows
            assert chunk.read_bytes() == sound


def test_one_chunk_cannot_pass_for_another(web, tmp_path, expected):
    web.upload(tmp_path / "data")
    epoch(StreamDataset(web.open(cached(tmp_path)), 512))
    first, second = tmp_path.glob("cache/*/*.chunk")
    second.write_bytes(first.read_bytes())
    assert epoch(StreamDataset(web.open(cached(tmp_path)), 512)) == expected


def test_a_shards_checksums_take_one_request_and_none_once_its_data_is_cached(web, tmp_path, expected):
    web.upload(tmp_path / "data")
    for backend, requests in [(None, 2), (cached(tmp_path), 2), (cached(tmp_path), 0)]:
        web.front.seen.clear()
        with StreamDataset(web.open(backend), 512).sync_reader() as reader:
            assert [reader[index]["tokens"][0] for index in range(64)] == list(range(64))
        assert len(web.front.data_requests(".checksums")) == requests


def test_checksums_that_are_too_many_to_keep_are_read_as_needed(web, tmp_path, expected, monkeypatch):
    monkeypatch.setattr("guideloom._io.remote._checksum_pages._KEPT_BYTES", 100)
    web.upload(tmp_path / "data")
    assert StreamDataset(web.open(), 512)[40]["tokens"][0] == 40
    assert [(seen.start, seen.size) for seen in web.front.data_requests(".checksums")] == [(32, 4)]
    assert epoch(StreamDataset(web.open(), 512)) == expected
