import json
import random
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from support import counting_storage

from guideloom import StreamDataset
from guideloom.data import (
    Batch,
    BatchMap,
    DataLoader,
    Filter,
    FlatMap,
    IndexMap,
    Map,
    Pack,
    RandomMap,
    train_validation_split,
)
from guideloom.errors import CheckpointError


def random_operations(rng):
    """Each takes and gives an integer, and depends on all that it is told, so that any slip shows."""
    size, drop = rng.randint(1, 4), rng.random() < 0.3
    pack = Pack(size + 2, keys="x", position_key="p", overflow=rng.choice(["split", "truncate"]), drop_remainder=drop)
    return rng.choice(
        [
            [Map(lambda n: 3 * n + 1)],
            [Filter(lambda n: n % (size + 1))],
            [IndexMap(lambda index, n: 7 * index + n)],
            [RandomMap(lambda n, generator: n + int(generator.integers(1000)))],
            [FlatMap(lambda n: range(n, n + n % 4), max_fan_out=3)],
            [BatchMap(lambda rows: [n + 5 * sum(rows) for n in rows], size, drop_remainder=drop)],
            [Batch(size, drop_remainder=drop, collate_fn=lambda rows: hash(tuple(rows)) % 9973)],
            [Map(lambda n: {"x": np.arange(n, n + n % 9)}), pack, Map(lambda p: int(p["x"] @ (p["p"] + 1)) % 9973)],
        ]
    )


def resumed(loader, state):
    iterator = iter(loader)
    iterator.set_state(json.dumps(json.loads(state)).encode())
    return iterator


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_random_pipelines_resume_at_every_step_under_other_workers(seed):
    rng = random.Random(seed)
    shards = rng.randint(1, 3)
    options = {
        "operations": [operation for _ in range(rng.randint(1, 5)) for operation in random_operations(rng)],
        "shuffle": rng.random() < 0.5,
        "seed": seed,
        "num_epochs": rng.randint(1, 2),
        "shard_count": shards,
        "shard_index": rng.randrange(shards),
    }
    source = range(rng.randint(5, 30))
    # Threads divide the work as processes do, and start faster.
    workers = {"worker_count": 2} if seed % 50 == 3 else {"read_options": SimpleNamespace(num_threads=3)}
    loaders = DataLoader(source, **options), DataLoader(source, **options, **workers)
    expected = list(loaders[0])
    for saver, restorer in (loaders, loaders[::-1]):
        iterator = iter(saver)
        for step in range(len(expected) + 1):
            again = resumed(restorer, iterator.get_state())
            assert list(islice(again, 1)) == list(islice(iterator, 1)) == expected[step : step + 1]
            assert list(resumed(saver, again.get_state())) == list(again) == expected[step + 1 :]


def test_restoring_rewinds_a_live_iterator_and_reads_nothing_twice():
    read = []
    iterator = iter(DataLoader(range(10**15), operations=[Map(lambda n: read.append(n) or n)], num_epochs=None))
    start = iterator.get_state()
    iterator.set_state(json.dumps({**json.loads(start), "offset": 10**15 + 4}))
    assert next(iterator) == 4
    iterator.set_state(start)
    assert (next(iterator), read) == (0, [4, 0])


@pytest.mark.parametrize("length", [17, 19, 24])
@pytest.mark.parametrize(("shards", "batch_size"), [(1, 6), (2, 3), (5, 1)])
def test_shards_in_step_resume_under_another_count(length, shards, batch_size):
    def loader(index, count, size):
        noise = RandomMap(lambda n, rng: n + rng.random())
        options = {"shard_index": index, "shard_count": count, "batch_size": size}
        return DataLoader(range(length), operations=[noise], shuffle=True, **options)

    for steps in range(6):
        before = [iter(loader(index, 3, 2)) for index in range(3)]
        seen = [batch for iterator in before for batch in islice(iterator, steps)]
        for saver in before:
            after = [resumed(loader(index, shards, batch_size), saver.get_state()) for index in range(shards)]
            rest = [batch for iterator in after for batch in iterator]
            if len(seen) == 3 * steps or saver is before[0]:  # A shard that ran out early took fewer steps.
                assert sorted(np.concatenate(seen + rest)) == sorted(np.concatenate(list(loader(0, 1, 1))))


@pytest.mark.parametrize("other", [{"shard_count": 3}, {"shard_count": 2, "shard_index": 1}])
@pytest.mark.parametrize("operation", [Filter(bool), FlatMap(range, max_fan_out=9), Pack(2, keys="x")])
def test_shards_out_of_step_refuse_each_others_states(operation, other):
    state = iter(DataLoader(range(9), operations=[operation], shard_count=2)).get_state()
    with pytest.raises(CheckpointError, match=f"another shard.*After {type(operation).__name__}"):
        resumed(DataLoader(range(9), operations=[operation], **other), state)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"source": [1, 2]}, "num_samples"),
        ({"source": [1, 2, 4]}, "data_fingerprint"),
        ({"shuffle": True}, "order"),
        ({"sampler": [0, 1, 2]}, "order"),
        ({"seed": 1}, "seed"),
        ({"num_epochs": None}, "num_epochs"),
        ({"operations": [BatchMap(list, 3)]}, "operations"),
    ],
)
def test_other_data_or_settings_are_named(change, named):
    options = {"source": [1, 2, 3], "operations": [BatchMap(list, 2)]}
    with pytest.raises(ValueError, match=f"{named} was"):
        resumed(DataLoader(**options | change), iter(DataLoader(**options)).get_state())


def test_views_and_splits_are_recognised(tmp_path):
    first, copy, other = (
        counting_storage(tmp_path / name, [size]) for name, size in zip("abc", (8, 8, 9), strict=True)
    )
    splits = [train_validation_split(list(range(9)), 2, seed=seed)[0] for seed in (1, 1, 2)]
    for saved, same, changed in ([StreamDataset(storage, 2) for storage in (first, copy, other)], splits):
        state = iter(DataLoader(saved)).get_state()
        assert len(list(resumed(DataLoader(same), state))) == len(saved)
        with pytest.raises(CheckpointError, match="data_fingerprint"):
            resumed(DataLoader(changed), state)


def test_a_function_that_now_gives_less_is_noticed():
    iterator = iter(DataLoader([4], operations=[FlatMap(range, max_fan_out=4)]))
    list(islice(iterator, 3))
    with pytest.raises(CheckpointError, match="what they gave before"):
        next(resumed(DataLoader([4], operations=[FlatMap(lambda n: [n], max_fan_out=4)]), iterator.get_state()))


def test_malformed_states_are_refused():
    iterator = iter(DataLoader([1], operations=[BatchMap(list, 2)]))
    good = json.loads(iterator.get_state())
    edits = [{"offset": -1}, {"offset": "1"}, {"skips": []}, {"skips": [None]}, {"version": 3}]
    for state in [None, good, b"", b"\xff", b"[]", b"[" * 10**5, *(json.dumps(good | edit) for edit in edits)]:
        with pytest.raises(CheckpointError):
            iterator.set_state(state)
    assert list(iterator) == [1]


def test_a_stored_state_stays_valid():
    state = json.dumps(
        {
            "version": 1,
            "offset": 2,
            "skips": [2],
            "shard_index": 0,
            "shard_count": 1,
            "view": "sequence",
            "data_fingerprint": "7f0508a32d7ecc6041d90f77b3c8d819",
            "num_samples": 6,
            "order": "full shuffle",
            "seed": 5,
            "num_epochs": "1",
            "operations": "RandomMap, Pack(4, {'x': 0}, None, split)",
        }
    )
    noise = RandomMap(lambda n, rng: {"x": [n, int(rng.bit_generator.random_raw()) % 100, n]})
    loader = DataLoader(range(6), operations=[noise, Pack(4, keys="x")], shuffle=True, seed=5)
    assert [pack["x"].tolist() for pack in resumed(loader, state)] == [[3, 2, 27, 2], [0, 17, 0, 4], [5, 4, 0, 0]]
