import json
import multiprocessing
import os
import threading
from collections import namedtuple
from itertools import islice

import numpy as np
import pytest
from support import counting_storage, python, token_storage

from guideloom import BatchLoader, CausalLMDataset, MixedDataset, StreamDataset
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
from guideloom.errors import WorkerError


def lists(batches):
    return [batch.tolist() for batch in batches]


class Squares:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index * index


def test_by_default_one_pass_in_order_in_this_thread():
    loader = DataLoader(["loom", "warp", "weft"], operations=[Map(lambda word: (word, threading.get_ident()))])
    assert list(loader) == list(loader) == [(word, threading.get_ident()) for word in ("loom", "warp", "weft")]
    assert list(DataLoader([], num_epochs=None, shuffle=True, batch_size=2)) == []


def test_records_are_read_only_as_they_are_needed():
    source = Squares(10**12)
    batches = iter(DataLoader(source, batch_size=3))
    assert source.read == []
    assert next(batches).tolist() == [0, 1, 4]
    assert source.read == [0, 1, 2]


@pytest.mark.parametrize("source", ["owner/corpus", b"path", {"x": [1]}, (n for n in range(2)), {1}, 7])
def test_sources_without_random_access_are_refused(source):
    with pytest.raises(TypeError, match="source must be"):
        DataLoader(source)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        *[({name: bad}, ValueError) for name in ("batch_size", "num_epochs", "shard_count") for bad in (0, True, 1.5)],
        *[(options, ValueError) for options in ({"collate_fn": list}, {"drop_remainder": True}, {"shard_index": 1})],
        *[(options, ValueError) for options in ({"seed": -1}, {"seed": 2**32}, {"worker_count": -1})],
        ({"worker_buffer_size": 0}, ValueError),
        ({"axis_names": "data"}, ValueError),
        *[(options, TypeError) for options in ({"shuffle": 1}, {"seed": 0.5}, {"drop_remainder": "no"})],
        *[({"operations": bad}, TypeError) for bad in ([3], [Map], Map(abs))],
        ({"batch_size": 1, "collate_fn": 3}, TypeError),
        ({"sampler": iter([0])}, TypeError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=list(options)[-1]):
        DataLoader([1], **options)


def test_leaves_are_stacked_into_numpy_arrays():
    Point = namedtuple("Point", "x y")
    rows = [
        {"n": n, "at": Point(n / 2, True), "grid": np.eye(2, dtype="u1"), "ids": [n, 7], "name": "ab"[: n + 1]}
        | {"raw": b"\0", "none": None, "pair": [np.ones(3), "s"], "big": 2**63 if n else -1}
        for n in range(2)
    ]
    (batch,) = DataLoader(rows, batch_size=2)
    assert (batch["n"].dtype, batch["grid"].dtype, batch["grid"].shape) == (np.int64, np.uint8, (2, 2, 2))
    assert (batch["at"].x.tolist(), batch["ids"].tolist()) == ([0, 0.5], [[0, 7], [1, 7]])
    assert lists([batch["name"], batch["raw"], batch["big"]]) == [["a", "ab"], [b"\0", b"\0"], [-1, 2**63]]
    assert batch["none"] is None
    assert batch["pair"][0].shape == (2, 3)


@pytest.mark.parametrize("other", [{"wave": np.ones(3)}, {"wave": [1.0]}, {"pulse": np.ones(2)}, 4])
def test_ragged_records_need_a_collate_fn(other):
    rows = [{"wave": np.ones(2)}, other]
    with pytest.raises(ValueError, match=r"(?s)wave.*collate_fn"):
        list(DataLoader(rows, batch_size=2))
    (kept,) = DataLoader(rows, batch_size=2, collate_fn=list)
    assert kept[0] is rows[0] and kept[1] is other


def test_where_batching_happens():
    assert lists(DataLoader(range(5), batch_size=2)) == [[0, 1], [2, 3], [4]]
    assert lists(DataLoader(range(5), batch_size=2, drop_remainder=True)) == [[0, 1], [2, 3]]
    assert list(DataLoader(range(5), operations=[Batch(2, drop_remainder=True), Map(sum)])) == [1, 5]
    assert list(DataLoader(range(5), batch_size=3, collate_fn=max)) == [2, 4]
    assert lists(DataLoader(range(4), operations=[Batch(2)], batch_size=2)) == [[[0, 1], [2, 3]]]


def test_epochs_form_one_sequence_that_shards_divide():
    assert lists(DataLoader(range(3), num_epochs=2, batch_size=4)) == [[0, 1, 2, 0], [1, 2]]
    assert list(islice(DataLoader(range(2), num_epochs=None), 7)) == [0, 1, 0, 1, 0, 1, 0]
    options = {"shuffle": True, "seed": 3, "num_epochs": 3}
    whole = list(DataLoader(range(20), **options))
    epochs = [whole[:20], whole[20:40], whole[40:]]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert len({tuple(epoch) for epoch in epochs}) == 3
    for count in (2, 7, 33):
        for index in range(count):
            assert list(DataLoader(range(20), shard_index=index, shard_count=count, **options)) == whole[index::count]


def test_the_order_is_that_of_batch_loader():
    other = BatchLoader(range(700), local_batch_size=700, shuffle=True, shuffle_seed=9)
    ours = DataLoader(range(700), shuffle=True, seed=9, num_epochs=2, batch_size=700)
    assert lists(ours) == lists([*other, *other])


def test_index_map_counts_this_shards_reads_through_all_epochs():
    operations = [Filter(lambda letter: letter != "a"), IndexMap(lambda index, letter: f"{letter}{index}")]
    loader = DataLoader(list("abc"), operations=operations, num_epochs=3, shard_index=1, shard_count=2)
    assert list(loader) == ["b0", "c2", "b3"]


def test_random_numbers_follow_from_the_seed_and_are_never_shared():
    def draws(**options):
        draw = RandomMap(lambda seen, rng: (*seen, rng.random()))
        operations = [draw, FlatMap(lambda seen: [seen, seen], max_fan_out=2), draw, draw]
        return list(DataLoader([()] * 4, operations=operations, num_epochs=2, **options))

    assert draws(seed=1) == draws(seed=1)
    assert len({number for row in draws(seed=1) + draws(seed=2) for number in row}) == 2 * (8 + 16 + 16)
    assert draws(seed=1, shard_index=1, shard_count=8) == draws(seed=1)[2:4]


def test_a_list_of_indices_is_a_sampler():
    assert list(DataLoader(list("abc"), sampler=[2, 2, 0], shuffle=True, num_epochs=5)) == ["c", "c", "a"]


@pytest.mark.slow
def test_workers_run_the_leading_operations_and_the_collate_fn():
    def pids(*operations):
        return set(DataLoader(range(40), operations=operations, worker_count=2, worker_buffer_size=3))

    def here(_):
        return os.getpid()

    for leading in ([Map(here)], [Batch(4, collate_fn=here)], [BatchMap(lambda rows: map(here, rows), 3)]):
        assert os.getpid() not in pids(*leading)
    assert pids(Filter(bool), Batch(4, collate_fn=here)) == {os.getpid()}
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_failure_comes_in_its_turn_and_keeps_the_position(workers, raised, seen):
    def fragile(number):
        if number == 11:
            raise raised
        return number

    batches = iter(DataLoader(range(30), operations=[Map(fragile)], batch_size=2, worker_count=workers))
    assert lists(islice(batches, 5))[-1] == [8, 9]
    for _ in range(2):
        with pytest.raises(seen):
            next(batches)
        assert json.loads(batches.get_state())["offset"] == 10
        assert not multiprocessing.active_children()


def test_a_dead_worker_is_reported():
    with pytest.raises(WorkerError, match="exit code 3"):
        list(DataLoader(range(4), operations=[Map(lambda _: os._exit(3))], worker_count=1))


def test_views_and_storages_are_sources(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, 3], [4]], [[5, 6]]])
    packs = DataLoader(storage, operations=[Pack(4, keys="tokens")], worker_count=2)
    assert [pack["tokens"].tolist() for pack in packs] == [[1, 2, 3, 4], [5, 6, 0, 0]]
    with StreamDataset(storage, 2).sync_reader() as reader:
        for source in (reader, StreamDataset(storage, 2)):
            assert next(iter(DataLoader(source, batch_size=3)))["tokens"].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_mix_keeps_its_own_order_and_goes_on_in_the_next_epoch(tmp_path):
    views = {
        name: CausalLMDataset(counting_storage(tmp_path / name, [n]), 2, shift_labels=True)
        for name, n in (("a", 90), ("b", 31))
    }
    mix = MixedDataset(views, {"a": 2, "b": 1}, num_samples=9)
    other = BatchLoader(mix, local_batch_size=9)
    ours = DataLoader(mix, shuffle=True, num_epochs=2, batch_size=9)
    assert [batch["labels"].tolist() for batch in ours] == [batch["labels"].tolist() for batch in [*other, *other]]


def test_pandas_is_read_by_position():
    import pandas

    frame = pandas.DataFrame({"n": [5, 6]}, index=[1, 0])
    assert (list(DataLoader(frame)), list(DataLoader(frame["n"]))) == ([{"n": 5}, {"n": 6}], [5, 6])
    to_frame = BatchMap(lambda rows: pandas.DataFrame({"n": rows, "m": 0}), 2)
    assert list(DataLoader([5, 6], operations=[to_frame])) == [{"n": 5, "m": 0}, {"n": 6, "m": 0}]


def test_splitting_a_source():
    source = Squares(25)
    train, validation = train_validation_split(source, 0.1, seed=4)
    assert (len(train), len(validation), source.read) == (23, 2, [])
    order = (np.random.default_rng(4).permutation(25) ** 2).tolist()
    assert (list(DataLoader(validation)), list(DataLoader(train[1:4]))) == (order[:2], order[3:6])
    assert list(map(list, train_validation_split(list("abc"), validation_size=1, shuffle=False))) == [["b", "c"], ["a"]]
    for size, error in [(0, ValueError), (25, ValueError), (0.001, ValueError), (1.0, ValueError), (True, TypeError)]:
        with pytest.raises(error, match="validation_size"):
            train_validation_split(source, size)


@pytest.mark.slow
def test_spawned_workers_and_no_extras(tmp_path):
    (tmp_path / "data.yaml").write_text("data: {block_size: 4}")
    code = """
        import multiprocessing, operator, sys
        sys.modules.update(torch=None, grain=None, tokenizers=None)
        import guideloom
        from guideloom.data import DataLoader, Map
        multiprocessing.set_start_method("spawn")
        print(list(DataLoader(range(4), operations=[Map(operator.neg)], worker_count=1)))
        print(next(iter(guideloom.DataPipeline(["a"], "bytes", max_length=2))).tolist())
        print(guideloom.DataConfig.from_yaml(sys.argv[1]).block_size)
        try:
            guideloom.build_dataloader
        except ImportError as error:
            print(error)
    """
    lines = python(code, tmp_path / "data.yaml").stdout.splitlines()
    assert lines[:3] == ["[0, -1, -2, -3]", "[[97, 0]]", "4"]
    assert "pip install '.[torch]'" in lines[3]


@pytest.mark.slow
def test_batches_go_to_the_active_jax_mesh():
    code = """
        import jax
        from guideloom.data import DataLoader
        with jax.set_mesh(jax.make_mesh((2,), ("data",))):
            for option in ({"axis_names": ("data",)}, {"partition_spec": jax.sharding.PartitionSpec("data")}):
                (batch,) = DataLoader([{"n": n} for n in range(4)], batch_size=4, **option)
                print([shard.data.tolist() for shard in batch["n"].addressable_shards])
    """
    assert python(code, env={"JAX_NUM_CPU_DEVICES": "2"}).stdout == "[[0, 1], [2, 3]]\n" * 2
