"""`BlockShuffle`: its order, and how little each rank downloads with it."""

import re
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from remote.samples import epoch, numbered_windows, random_storage

from guideloom import (
    BatchLoader,
    BlockShuffle,
    CausalLMDataset,
    DocumentDataset,
    MixedDataset,
    PosixPreadIO,
    SequenceDataset,
    StreamDataset,
    Subset,
    open_storage,
)
from guideloom.errors import CheckpointError


def order(length, shuffle, seed=0, epoch=0):
    loader = BatchLoader(range(length), local_batch_size=length, shuffle=shuffle, shuffle_seed=seed)
    loader.set_epoch(epoch)
    return loader.sample_ids(0)


def test_the_order_is_frozen():
    assert order(23, BlockShuffle(4, 3)) == [
        1,
        10,
        11,
        2,
        7,
        13,
        0,
        9,
        12,
        22,
        8,
        14,
        19,
        6,
        16,
        20,
        3,
        15,
        18,
        5,
        17,
        21,
        4,
    ]
    assert order(100_000, BlockShuffle(), seed=5, epoch=2)[::20_000] == [19950, 71215, 81833, 82724, 34754]
    loader = BatchLoader(range(10**15), local_batch_size=3, shuffle=BlockShuffle())
    assert loader.sample_ids(3 * 10**14) == [540864421543231, 974376185532928, 393796497520343]
    assert loader.state_dict()["order"] == "BlockShuffle(block_size=256, lanes=192)"


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 20), st.integers(0, 9))
def test_each_lane_walks_through_whole_blocks(length, block_size, lanes, seed):
    samples = order(length, BlockShuffle(block_size, lanes), seed)
    assert sorted(samples) == list(range(length))
    for lane in range(lanes):
        own = set(samples[lane::lanes])
        runs = sum((index - 1) % length not in own for index in own)
        assert runs <= -(-length // (lanes * block_size))


@pytest.mark.slow
def test_any_sample_can_stand_anywhere():
    counts = np.zeros((13, 13))
    for seed in range(520):
        counts[np.arange(13), order(13, BlockShuffle(3, 2), seed)] += 1
    assert counts.min() > 15 and counts.max() < 70  # Each is 40 on average, give or take 6.


def test_batches_are_mixed_and_epochs_differ():
    first, second = (np.array(order(500_000, BlockShuffle(), epoch=epoch)) for epoch in (0, 1))
    assert (first == second).mean() < 0.001
    assert abs(np.corrcoef(first, np.arange(500_000))[0, 1]) < 0.1
    batches = first[:499_968].reshape(-1, 128)
    assert min(len(set(batch // 50_000)) for batch in batches) >= 9
    assert (np.abs(np.diff(first[::192])) == 1).mean() < 0.02  # A block is not read in order.


@pytest.mark.filterwarnings("ignore:With BlockShuffle")
@pytest.mark.parametrize("world_size", [1, 2, 3, 8])
def test_resuming_on_another_world_size(web, tmp_path, world_size):
    numbered_windows(tmp_path / "data", 1003, length=4)
    web.upload(tmp_path / "data")
    view, shuffle = StreamDataset(web.open(), 4), BlockShuffle(16, 8)
    before = BatchLoader(view, local_batch_size=6, shuffle=shuffle, drop_last=False, rank=0, world_size=4)
    for _ in zip(range(10), before, strict=False):
        pass
    expected = order(1003, shuffle)[240:]
    for rank in range(world_size):
        options = {"shuffle": shuffle, "drop_last": False, "rank": rank, "world_size": world_size}
        after = BatchLoader(view, local_batch_size=24 // world_size, **options)
        after.load_state_dict(before.state_dict())
        batches = [batch["tokens"][:, 0].tolist() for batch in after]
        assert (len(batches), [index for batch in batches for index in batch]) == (32, expected[rank::world_size])


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    return numbered_windows(tmp_path_factory.mktemp("numbered"), 97, length=2)


@pytest.mark.filterwarnings("ignore:With BlockShuffle")
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 12), st.integers(1, 4), st.integers(0, 90), st.booleans())
def test_reading_in_rounds_gives_the_samples_of_each_step(numbered, block_size, lanes, batch, ranks, offset, drop_last):
    options = {"local_batch_size": batch, "shuffle": BlockShuffle(block_size, lanes), "drop_last": drop_last}
    results = []
    for dataset in (StreamDataset(numbered, 2), [{"tokens": np.array([n, n])} for n in range(97)]):
        loader = BatchLoader(dataset, rank=ranks - 1, world_size=ranks, **options)
        loader.load_state_dict({**loader.state_dict(), "observation_offset": offset})
        results.append([batch["tokens"].tolist() for batch in loader])
    assert results[0] == results[1]


def test_other_settings_do_not_resume():
    state = BatchLoader(range(100), shuffle=BlockShuffle(8, 4)).state_dict()
    for shuffle in (True, BlockShuffle(8, 8)):
        with pytest.raises(CheckpointError, match="block_size=8, lanes=4"):
            BatchLoader(range(100), shuffle=shuffle).load_state_dict(state)


@pytest.mark.parametrize(
    "view", [StreamDataset, partial(CausalLMDataset, shift_labels=True)], ids=["plain", "next tokens"]
)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "parallel_method": "process", "collate_fn": len}], ids=str)
def test_each_rank_downloads_only_its_own_blocks(web, tmp_path, view, workers):
    numbered_windows(tmp_path / "data", 12_000)
    web.upload(tmp_path / "data")
    for rank in range(4):
        web.front.seen.clear()
        options = {"local_batch_size": 4, "shuffle": BlockShuffle(256, 8), "rank": rank, "world_size": 4, **workers}
        used = 4 * sum(1 for _ in BatchLoader(view(web.open(), 512), **options))
        requests = web.front.data_requests()
        assert used * 1024 <= sum(seen.size for seen in requests) <= 1.05 * used * 1024
        assert len(requests) < used / 100


def test_a_users_backend_gets_large_reads_too(tmp_path):
    class Counting(PosixPreadIO):
        def read(self, paths, starts, sizes):
            asked.extend(sizes)
            return super().read(paths, starts, sizes)

    local, asked = random_storage(tmp_path / "data", shards=1, records=2000), []
    options = {"shuffle": BlockShuffle(250, 4)}
    slow = open_storage(tmp_path / "data", read_interface=Counting())
    assert epoch(DocumentDataset(slow), **options) == epoch(DocumentDataset(local), **options)
    assert len(asked) < 20


def test_lanes_that_do_not_suit_the_world_size_are_pointed_out(numbered):
    with pytest.warns(UserWarning, match="5 ranks read each block"):
        epoch(StreamDataset(numbered, 2), shuffle=BlockShuffle(), rank=0, world_size=10)


@pytest.mark.parametrize("arguments", [{"block_size": 0}, {"lanes": 2**21}, {"lanes": 1.5}], ids=str)
def test_bad_settings_are_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        BlockShuffle(**arguments)


def test_a_mixs_order_is_frozen():
    sources = {"a": SequenceDataset(range(100)), "b": SequenceDataset(range(100, 130))}
    mix = MixedDataset(sources, {"a": 2, "b": 1}, num_samples=90, shuffle=BlockShuffle(4, 2))
    later = mix.amend(5, append={"b": SequenceDataset(range(200, 209))})
    assert [[view[at] for at in range(12)] for view in (mix, later)] == [
        [101, 8, 9, 103, 10, 11, 102, 96, 97, 52, 104, 99],
        [101, 8, 9, 103, 10, 11, 102, 96, 97, 54, 201, 52],
    ]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "parallel_method": "process", "collate_fn": len}], ids=str)
def test_each_rank_downloads_only_its_own_part_of_an_amended_mix(web, tmp_path, workers):
    numbered_windows(tmp_path / "data", 12_000)
    web.upload(tmp_path / "data")
    a, b, more = (
        Subset(CausalLMDataset(web.open(), 512, shift_labels=True), range(n, n + 3999)) for n in (0, 4000, 8000)
    )
    mix = MixedDataset({"a": a, "b": b}, {"a": 3, "b": 1}, num_samples=4096, shuffle=BlockShuffle(256, 8))
    mix = mix.amend(1600, weights={"a": 1, "b": 1}, append={"b": more}).amend(3200, skip=3).map(dict)
    for rank in range(4):
        with BatchLoader(mix, local_batch_size=4, rank=rank, world_size=4, **workers) as loader:
            loader.set_epoch(1)
            web.front.seen.clear()
            used = 4 * sum(1 for _ in loader)
        requests = web.front.data_requests()
        assert used * 1024 <= sum(seen.size for seen in requests) <= 1.2 * used * 1024
        assert len(requests) < used / 20


@pytest.mark.slow
def test_a_mix_by_blocks_keeps_its_schedule_and_mixes_its_batches():
    sources = {name: SequenceDataset(range(n * 10**6, (n + 1) * 10**6)) for n, name in enumerate("ab")}
    full, blocks = (
        np.array(next(iter(BatchLoader(mix, local_batch_size=60_000))))
        for shuffle in (None, BlockShuffle())
        for mix in [MixedDataset(sources, {"a": 3, "b": 1}, num_samples=60_000, shuffle=shuffle)]
    )
    assert (full // 10**6 == blocks // 10**6).all() and len(set(blocks)) == 60_000
    assert min(len(set(batch // 256)) for batch in blocks[:49_152].reshape(-1, 128)) > 90


def test_what_a_mix_by_blocks_refuses(numbered):
    def mix(source, shuffle):
        return MixedDataset({"a": source}, {"a": 1}, num_samples=40, shuffle=shuffle, max_sequence_length=4)

    windows, blocks = CausalLMDataset(numbered, 2, shift_labels=True), BlockShuffle(4, 4)
    with pytest.raises(TypeError, match="must be a BlockShuffle"):
        mix(windows, True)
    with pytest.raises(ValueError, match="Lower block_size"):
        mix(windows, BlockShuffle(2**12, 2**11))
    with pytest.raises(ValueError, match="Mix its sources"):
        len(mix(mix(windows, None), blocks))
    with pytest.raises(ValueError, match="at position 6.*to position 16,"):
        len(mix(windows, blocks).amend(6, sequence_length=4))
    assert len(mix(windows, blocks).amend(16, sequence_length=4)[16]["input_ids"]) == 4
    with pytest.raises(CheckpointError, match="shuffle was 'BlockShuffle"):
        BatchLoader(mix(windows, None)).load_state_dict(BatchLoader(mix(windows, blocks)).state_dict())


@pytest.mark.parametrize("change", [{"skip": 3}, {"weights": {"a": 9, "b": 1}}, {"num_samples": 300}])
def test_a_refused_change_of_length_names_the_next_position_that_takes_it(numbered, change):
    sources = {
        "a": CausalLMDataset(numbered, 2, shift_labels=True),
        "b": CausalLMDataset(numbered, 2, shift_labels=True),
    }
    mix = MixedDataset(sources, {"a": 1, "b": 1}, num_samples=200, shuffle=BlockShuffle(4, 4), max_sequence_length=4)
    mix = mix.amend(21, **change)
    with pytest.raises(ValueError, match="Move the amendment") as refusal:
        len(mix.amend(26, sequence_length=4))
    at = int(re.search(r"to position (\d+),", str(refusal.value))[1])
    assert len(mix.amend(at, sequence_length=4)[at]["input_ids"]) == 4
