"""Grain's transforms and samplers in our loader, against the same ones in Grain's."""

from itertools import islice

import grain.python as grain
import numpy as np
import pytest
from grain import experimental, transforms

from guideloom.data import Compose, DataLoader, Map
from guideloom.errors import CheckpointError


class Describe(transforms.Map):
    def map(self, n):
        return {"n": n, "pair": [n, -n], "name": f"r{n}"}


class Jitter(transforms.RandomMap):
    def random_map(self, record, rng):
        return {**record, "noise": rng.random()}


class NoFives(transforms.Filter):
    def filter(self, record):
        return record["n"] % 5 > 0


class Number(transforms.MapWithIndex):
    def map_with_index(self, index, n):
        return index, n


class Twice(experimental.FlatMapTransform):
    max_fan_out = 2

    def flat_map(self, n):
        return [n, n]


def theirs(source, sampler, operations):
    options = grain.ReadOptions(0, 0)
    return list(grain.DataLoader(data_source=source, sampler=sampler, operations=operations, read_options=options))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("shard", [grain.NoSharding(), grain.ShardOptions(1, 3), grain.ShardOptions(2, 3, True)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_same_batches_as_in_grain(shuffle, shard, workers):
    source, operations = list(range(23)), [Describe(), Jitter(), NoFives(), transforms.Batch(3)]
    sampler = grain.IndexSampler(23, shard, shuffle=shuffle, num_epochs=2, seed=8)
    ignored = {"shuffle": True, "seed": 1, "num_epochs": 7, "shard_index": 4, "shard_count": 5}
    loader = DataLoader(source, sampler=sampler, operations=operations, worker_count=workers, **ignored)
    expected = theirs(source, sampler, operations)
    np.testing.assert_equal(list(loader), expected)
    first, second = iter(loader), iter(loader)
    next(first)
    second.set_state(first.get_state())
    first.close()
    np.testing.assert_equal(list(second), expected[1:])


@pytest.mark.slow
def test_a_state_belongs_to_its_sampler():
    first, second = (iter(DataLoader(range(4), sampler=grain.IndexSampler(4, shuffle=True, seed=n))) for n in (1, 2))
    assert len(list(islice(first, 9))) == 9
    with pytest.raises(CheckpointError, match=r"seed=1.*seed=2"):
        second.set_state(first.get_state())


def test_grains_operations_stand_among_ours():
    operations = [Twice(), Map(abs), Number(), transforms.Batch(3, drop_remainder=True, batch_fn=list)]
    sampler = grain.SequentialSampler(4, grain.ShardOptions(1, 2))
    assert list(DataLoader([0, -1, -2, -3], sampler=sampler, operations=operations)) == [[(0, 1), (0, 1), (1, 3)]]
    assert Compose(abs, Describe())(-2)["name"] == "r2"
    for unfit in (Jitter(), NoFives(), Number()):
        with pytest.raises(TypeError, match="Compose"):
            Compose(unfit)


def running_sum(records):
    total = 0
    for record in records:
        total += record.data
        yield grain.Record(record.metadata.remove_record_key(), total)


def test_iterator_operations_run_and_resume():
    operations = [grain.MapOperation(abs), grain.FilterOperation(bool), running_sum, grain.BatchOperation(2)]
    source, sampler = list(range(-3, 5)), grain.SequentialSampler(8)
    loader = DataLoader(source, sampler=sampler, operations=operations, read_options=grain.ReadOptions(2))
    expected = theirs(source, sampler, operations)
    iterator = iter(loader)
    for step in range(len(expected)):
        again = iter(loader)
        again.set_state(iterator.get_state())
        np.testing.assert_equal(list(again), expected[step:])
        next(iterator)


def test_a_bare_function_of_one_record_gets_a_hint():
    with pytest.raises(TypeError, match="use Map"):
        list(DataLoader([1], operations=[abs]))
