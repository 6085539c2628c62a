import fcntl
import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import numpy as np
import pytest
from remote.samples import epoch, numbered_windows, random_storage

from guideloom import BatchLoader, BlockShuffle, DocumentDataset, FsspecIO, StreamDataset, open_storage

MIB = 2**20


def cached(tmp_path, size="100MB"):
    return FsspecIO(cache_dir=tmp_path / "cache", cache_size=size)


def chunks(tmp_path):
    return sorted((tmp_path / "cache").rglob("*.chunk"))


def indices(storage, **options):
    """Read an epoch of numbered windows, checking each to its last token."""
    with BatchLoader.from_storage(storage, sequence_length=512, local_batch_size=50, **options) as loader:
        windows = np.concatenate([batch["tokens"] for batch in loader])
    assert (windows == windows[:, :1]).all()
    return windows[:, 0].tolist()


@pytest.mark.parametrize("shuffle", [True, BlockShuffle(64, 8)], ids=str)
def test_each_byte_is_downloaded_once_over_two_epochs(site, tmp_path, shuffle):
    local = numbered_windows(tmp_path / "data", 5000, shards=2)
    site.upload(tmp_path / "data")
    for seed in (0, 1):
        order = {"shuffle": shuffle, "shuffle_seed": seed}
        assert indices(site.open(cached(tmp_path)), **order) == indices(local, **order)
        assert sum(seen.size for seen in site.front.data_requests()) == 5000 * 1024


def test_a_loaders_second_epoch_makes_no_request_at_all(site, tmp_path):
    random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    with BatchLoader(DocumentDataset(site.open(cached(tmp_path))), local_batch_size=7, shuffle=True) as loader:
        list(loader)
        site.front.seen.clear()
        assert (len(list(loader)), site.front.seen) == (8, [])


def test_a_copy_elsewhere_shares_the_cache(site, tmp_path):
    random_storage(tmp_path / "data")
    site.upload(tmp_path / "data")
    expected = epoch(DocumentDataset(site.open(cached(tmp_path))))
    site.prefix, site.url = f"{site.prefix}-copy", f"{site.url}-copy"
    site.upload(tmp_path / "data")
    assert epoch(DocumentDataset(site.open(cached(tmp_path)))) == expected
    assert site.front.data_requests("-copy/") == []


def test_a_shard_replaced_under_the_same_name_and_size(site, tmp_path):
    numbered_windows(tmp_path / "data", 10, shards=1)
    site.upload(tmp_path / "data")
    (rows,) = (tmp_path / "data").glob("*.rows")
    for value in (7, 8):
        site.put(rows.name, np.full(5120, value, "u2").tobytes())
        assert StreamDataset(site.open(cached(tmp_path), check=False), 512)[3]["tokens"][0] == value


def test_another_tools_file_replaced_under_the_same_name_and_size(site, tmp_path):
    for value in (7, 8, 7):
        site.put("train.bin", np.full(5120, value, "u2").tobytes())
        assert StreamDataset(site.open(cached(tmp_path), "train.bin", dtype="u2"), 512)[3]["tokens"][0] == value
    assert chunks(tmp_path)


def test_a_file_whose_changes_would_not_show_is_not_cached(web, tmp_path):
    web.front.has_etags = False
    for value in (7, 8):
        web.put("train.bin", np.full(5120, value, "u2").tobytes())
        with pytest.warns(UserWarning, match="train.bin is not cached"):
            assert StreamDataset(web.open(cached(tmp_path), "train.bin", dtype="u2"), 512)[3]["tokens"][0] == value


def test_a_slow_local_disk_can_be_cached(tmp_path):
    for value in (7, 8):
        np.full(5120, value, "u2").tofile(tmp_path / "train.bin")
        storage = open_storage(tmp_path / "train.bin", dtype="u2", read_interface=cached(tmp_path))
        assert StreamDataset(storage, 512)[3]["tokens"][0] == value
    assert len(chunks(tmp_path)) == 2


def test_damaged_and_deleted_chunks_are_downloaded_again(web, tmp_path):
    numbered_windows(tmp_path / "data", 4000)
    web.upload(tmp_path / "data")
    indices(web.open(cached(tmp_path)))
    zeroed, cut, emptied, deleted = chunks(tmp_path)
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    cut.write_bytes(cut.read_bytes()[:-9])
    emptied.write_bytes(b"")
    deleted.unlink()
    for _ in range(2):
        assert indices(web.open(cached(tmp_path))) == list(range(4000))
        assert len(web.front.data_requests()) == 8
    with StreamDataset(web.open(cached(tmp_path)), 512).sync_reader() as reader:
        reader[5]
        shutil.rmtree(tmp_path / "cache")
        assert reader[6]["tokens"][0] == 6


def test_a_full_cache_keeps_what_it_has_and_does_not_thrash(web, tmp_path):
    numbered_windows(tmp_path / "data", 8000, shards=8)
    web.upload(tmp_path / "data")
    with StreamDataset(web.open(cached(tmp_path, "3MiB")), 512).sync_reader() as reader:
        for index in [*range(0, 8000, 1000)] * 2:
            assert reader[index]["tokens"][0] == index
    assert [seen.size for seen in web.front.data_requests()] == [1_024_000] * 4 + [1024] * 9


def test_old_chunks_make_way_and_other_files_stay(web, tmp_path):
    numbered_windows(tmp_path / "data", 8000, shards=8)
    web.upload(tmp_path / "data")
    others = [tmp_path / "cache" / name for name in (f"{'0' * 32}.chunk", "guideloom-cache/notes.txt")]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(4 * MIB))
    for first, size, downloads in [(0, "5MiB", 2), (2000, "5MiB", 2), (4000, "2MiB", 2), (4000, "2MiB", 0)]:
        web.front.seen.clear()
        StreamDataset(web.open(cached(tmp_path, size)), 512).__getitems__([first, first + 1000])
        assert len(web.front.data_requests()) == downloads
    assert len(set(chunks(tmp_path)) - set(others)) == 2
    assert [path.stat().st_size for path in others] == [4 * MIB] * 2


RANK = """
import json, sys
from guideloom import BatchLoader, FsspecIO, open_storage
url, cache, rank = sys.argv[1:]
for epoch in range(3):
    storage = open_storage(url, read_interface=FsspecIO(cache_dir=cache, cache_size="5MiB"))
    options = dict(local_batch_size=50, shuffle=True, shuffle_seed=epoch, rank=int(rank), world_size=4)
    batches = [batch["tokens"] for batch in BatchLoader.from_storage(storage, sequence_length=512, **options)]
    assert all((batch == batch[:, :1]).all() for batch in batches)
print(json.dumps([index for batch in batches for index in batch[:, 0].tolist()]))
"""


def test_ranks_share_a_cache_that_is_too_small(web, tmp_path):
    numbered_windows(tmp_path / "data", 12_000, shards=12)
    web.upload(tmp_path / "data")
    command, sizes = [sys.executable, "-c", RANK, web.url, tmp_path / "cache"], []
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(4)]
    while any(rank.poll() is None for rank in ranks):
        with suppress(FileNotFoundError), open(tmp_path / "cache/guideloom-cache/used") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # Otherwise a chunk and the one that replaces it might both be counted.
            sizes.append(sum(path.stat().st_size for path in (tmp_path / "cache/guideloom-cache").iterdir()))
        time.sleep(0.005)
    assert sorted(index for rank in ranks for index in json.loads(rank.communicate()[0])) == list(range(12_000))
    assert 4 * MIB < max(sizes) <= 5 * MIB


def test_a_cache_that_cannot_be_written_costs_a_warning(web, tmp_path):
    numbered_windows(tmp_path / "data", 100)
    web.upload(tmp_path / "data")
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(UserWarning, match="Nothing more will be cached"):
        assert indices(web.open(cached(tmp_path))) == list(range(100))
