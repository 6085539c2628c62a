"""Order, ranks, epochs and resuming. Windows are one token long and tokens count up, so a batch shows its ids."""

import json
import shutil
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from shards.by_hand import sparse_dataset
from support import counting_storage, token_storage

from guideloom import BatchLoader, DocumentDataset, PosixPreadIO, StreamDataset, open_storage
from guideloom.errors import CheckpointError, ClosedError, ShardCorruptError


@pytest.fixture
def make(tmp_path):
    def make(sizes=(103,), **options):
        path = tmp_path / str(sizes)
        storage = open_storage(path) if path.exists() else counting_storage(path, sizes)
        options = {"sequence_length": 1, "local_batch_size": 10, "shuffle": True, **options}
        return BatchLoader.from_storage(storage, **options)

    return make


def ids(batches):
    return [batch["tokens"].ravel().tolist() for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def restored(loader, state):
    loader.load_state_dict(state)
    return loader


def global_batches(loaders, steps=None):
    """Interleave the ranks' batches into the order of global positions."""
    ranks = [ids(islice(loader, steps)) for loader in loaders]
    return [
        [rank[row] for row in range(len(step[0])) for rank in step if row < len(rank)]
        for step in zip(*ranks, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["thread", "process"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_saving_after_every_step_with_workers_and_deep_prefetch(make, method, drop_last):
    plain = make(drop_last=drop_last)
    unbroken = ids(plain) + ids(plain)
    busy = {
        "num_workers": 4 if method == "thread" else 2,
        "prefetch": 64,
        "parallel_method": method,
        "drop_last": drop_last,
    }
    loader = make(**busy)
    states = [saved(loader)] + [saved(loader) for _ in range(2) for _ in loader]
    for step, state in enumerate(states[:-1]):
        resumed = restored(make(**busy), state)
        after = [batch for _ in range(resumed.epoch, 2) for batch in ids(resumed)]
        assert after == unbroken[step:]


def test_saving_before_the_first_batch_inside_the_last_step_and_after_the_loop(make):
    plain = make()
    first, second = ids(plain), ids(plain)
    loader = make()
    before = saved(loader)
    batches = iter(loader)
    assert saved(loader) == before
    assert ids(islice(batches, len(loader))) == first
    inside = saved(loader)
    assert list(batches) == list(batches) == []
    assert saved(loader) == inside
    assert (inside["epoch"], inside["observation_offset"], loader.epoch) == (1, 0, 1)
    assert (ids(restored(make(), before)), ids(restored(make(), inside))) == (first, second)


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_resuming_on_another_number_of_ranks(make, world_size):
    def ranks(count):
        return [make([500], local_batch_size=24 // count, rank=rank, world_size=count) for rank in range(count)]

    unbroken, four = global_batches(ranks(1)), ranks(4)
    assert global_batches(four, 10) == unbroken[:10]
    assert all(saved(loader) == saved(four[0]) for loader in four)
    assert global_batches([restored(loader, saved(four[0])) for loader in ranks(world_size)]) == unbroken[10:]


SETTINGS = st.tuples(st.integers(1, 5), st.integers(1, 4), st.integers(1, 6))


@given(st.integers(1, 120), st.integers(0, 99), st.lists(SETTINGS, min_size=1, max_size=4))
def test_any_chain_of_restarts_delivers_each_sample_once_in_one_order(length, seed, restarts):
    samples = [{"tokens": np.array([index])} for index in range(length)]
    options = {"shuffle": True, "shuffle_seed": seed, "drop_last": False}
    whole = BatchLoader(samples, local_batch_size=length, **options)
    state, seen = saved(whole), []
    for size, world, steps in [*restarts, (2, 3, None)]:
        if state["epoch"] == 0:
            loaders = [
                BatchLoader(samples, local_batch_size=size, rank=r, world_size=world, **options) for r in range(world)
            ]
            seen += sum(global_batches([restored(loader, state) for loader in loaders], steps), [])
            state = saved(loaders[-1])
    assert seen == whole.sample_ids(0)


def test_a_rest_too_small_for_the_new_batch_ends_the_epoch(make):
    loader = make()
    list(islice(loader, 9))
    resumed, expected = restored(make(local_batch_size=20), saved(loader)), make(local_batch_size=20)
    expected.set_epoch(1)
    assert resumed.epoch == 1
    resumed.set_epoch(1)
    assert (ids(resumed), resumed.epoch) == (ids(expected), 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"sequence_length": 2}, "sequence_length was 1 and is now 2"),
        ({"sequence_length": None}, "DocumentDataset"),
        ({"sizes": [104]}, "data_fingerprint.*num_samples was 103 and is now 104"),
        ({"shuffle_seed": 1}, "shuffle_seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"drop_last": False}, "drop_last was True"),
    ],
)
def test_resuming_after_a_change_names_it(make, change, words):
    loader, changed = make(), make(**change)
    next(iter(loader))
    with pytest.raises(CheckpointError, match=words):
        changed.load_state_dict(saved(loader))
    assert saved(changed)["observation_offset"] == 0
    changed.load_state_dict(saved(loader), strict=False)
    assert saved(changed)["observation_offset"] == 10


def test_a_copy_is_the_same_data_and_one_changed_token_is_not(tmp_path):
    original = BatchLoader.from_storage(token_storage(tmp_path / "a", [[[1, 2]]]), sequence_length=1)
    next(iter(original))
    (shutil.copytree(tmp_path / "a", tmp_path / "b") / "manifest.json").unlink()
    copy = BatchLoader.from_storage(open_storage(tmp_path / "b", read_interface=PosixPreadIO()), sequence_length=1)
    assert ids(restored(copy, saved(original))) == [[2]]
    with pytest.raises(CheckpointError, match="data_fingerprint"):
        restored(
            BatchLoader.from_storage(token_storage(tmp_path / "c", [[[1, 3]]]), sequence_length=1), saved(original)
        )
    with pytest.raises(CheckpointError, match="data_fingerprint"):
        restored(BatchLoader(["a", "b"]), saved(BatchLoader(["b", "a"])))


def test_data_that_changes_under_a_loader_is_noticed(make):
    with make() as loader:
        pass
    with loader.dataset.storage.sync_writer(overwrite=True) as writer:
        writer.append(0, {"tokens": np.zeros(103, int)})
    with pytest.raises(ShardCorruptError, match="changed"):
        list(loader)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "version 3.*up to 2"),
        ({"epoch": -1}, "epoch"),
        ({"observation_offset": "10"}, "observation_offset"),
        ({"observation_offset": 104}, "observation_offset"),
    ],
)
def test_a_malformed_state_is_refused(make, change, words):
    with pytest.raises(CheckpointError, match=words):
        make().load_state_dict({**saved(make()), **change})
    with pytest.raises(CheckpointError, match="lacks"):
        make().load_state_dict({})


def test_uneven_shards_give_every_rank_the_same_steps(make):
    loaders = [make([50, 30, 20, 1], local_batch_size=2, rank=rank, world_size=4) for rank in range(4)]
    batches = list(map(ids, loaders))
    assert list(map(len, loaders)) == list(map(len, batches)) == [12] * 4
    assert len(np.unique(batches)) == 96


def test_without_drop_last_each_sample_comes_once(make):
    first, second = (ids(make([21], local_batch_size=4, drop_last=False, rank=rank, world_size=2)) for rank in range(2))
    assert (list(map(len, first)), list(map(len, second))) == ([4, 4, 3], [4, 4, 2])
    assert sorted(sum(first + second, [])) == list(range(21))


def test_data_smaller_than_a_global_batch(make):
    batches = [list(make([2], shuffle=False, drop_last=False, rank=rank, world_size=3)) for rank in range(3)]
    assert [batch["tokens"].shape for (batch,) in batches] == [(1, 1), (1, 1), (0, 1)]
    for rank in range(3):
        with pytest.raises(ValueError, match="2 samples, fewer than one global batch of 10 x 3.*drop_last=False"):
            list(make([2], rank=rank, world_size=3))
    with pytest.raises(ValueError, match="sequence_length"):
        list(make([2], sequence_length=3, drop_last=False))


def test_ranks_come_from_the_environment_at_use(make, monkeypatch):
    loader = make([8], shuffle=False, local_batch_size=2)
    assert len(loader) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK=None"):
        list(loader)
    monkeypatch.setenv("RANK", "1")
    assert ids(loader) == [[1, 3], [5, 7]]
    assert len(make([8], local_batch_size=2, world_size=1)) == 4


def test_a_drawn_seed_is_recorded_and_needs_one_rank(make):
    loader = make(shuffle_seed=None)
    assert ids(restored(make(shuffle_seed=None), saved(loader))) == ids(loader) != ids(make(shuffle_seed=None))
    with pytest.raises(ValueError, match="shuffle_seed=None"):
        make(shuffle_seed=None, rank=0, world_size=2)


def test_epochs_differ_without_set_epoch(make):
    loader, other = make(drop_last=False), make(drop_last=False)
    epochs = [sum(ids(loader), []) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    assert all(sorted(epoch) == list(range(103)) for epoch in epochs)
    other.set_epoch(2)
    assert sum(ids(other), []) == epochs[2]


def test_a_peek_or_break_loses_nothing(make):
    unbroken, loader = ids(make()), make()
    old = iter(loader)
    assert ids(islice(old, 3)) == unbroken[:3]
    loader.close()
    resumed = restored(make(), saved(loader))
    resumed.set_epoch(0)
    assert ids([next(iter(resumed))]) == unbroken[3:4]
    assert (ids(resumed), ids(loader)) == (unbroken[3:], unbroken[3:])
    with pytest.raises(ClosedError, match="retired"):
        next(old)


def test_sample_ids_match_the_batches(make):
    loader = make(rank=1, world_size=3, drop_last=False)
    assert [loader.sample_ids(step) for step in range(len(loader))] == ids(loader)
    with pytest.raises(IndexError, match="step"):
        loader.sample_ids(len(loader))


def test_a_long_epoch_matches_its_sample_ids_across_planning_chunks(make):
    loader = make([40_000], local_batch_size=7, rank=1, world_size=2, drop_last=False)
    whole = make([40_000], local_batch_size=40_000).sample_ids(0)
    assert sum(ids(loader), []) == whole[1::2]


@pytest.mark.slow
def test_ten_billion_samples_start_and_resume_in_constant_memory(tmp_path):
    view = StreamDataset(open_storage(sparse_dataset(tmp_path, 10**10, tail=[7])), 1)
    tracemalloc.start()
    loader = BatchLoader(view, local_batch_size=32, shuffle=True)
    assert next(iter(loader)).shape == (32, 1)
    loader.load_state_dict({**saved(loader), "observation_offset": 9 * 10**9})
    assert next(iter(loader)).shape == (32, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    assert saved(loader)["observation_offset"] == 9 * 10**9 + 32


def test_plain_sequences_and_collate_fn(tmp_path):
    samples = [{"x": np.full(2, n), "pair": (n, 0.5), "name": str(n)} for n in range(2)]
    (batch,) = BatchLoader(samples, local_batch_size=2)
    assert (batch["x"].tolist(), batch["pair"][0].tolist(), batch["name"]) == ([[0, 0], [1, 1]], [0, 1], ["0", "1"])
    (ragged,) = BatchLoader([np.zeros(1), np.zeros(2)], local_batch_size=2)
    assert list(map(len, ragged)) == [1, 2]
    with DocumentDataset(token_storage(tmp_path, [[[1], [2, 3]]])).sync_reader() as reader:
        assert list(BatchLoader(reader, lambda samples: [len(s["tokens"]) for s in samples], local_batch_size=2)) == [
            [1, 2]
        ]


@pytest.mark.parametrize(
    "options",
    [
        {"local_batch_size": 0},
        {"local_batch_size": 2.0},
        {"shuffle": "false"},
        {"shuffle_seed": -1},
        {"rank": 2, "world_size": 2},
        {"num_workers": True},
        {"parallel_method": "fiber"},
        {"prefetch": -1},
        {"collate_fn": 8},
        {"dataset": "some/path"},
        {"dataset": iter([])},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        BatchLoader(**{"dataset": [1], **options})
