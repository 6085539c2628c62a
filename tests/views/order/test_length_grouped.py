import numpy as np
import pytest
from support import token_storage

import guideloom as gl

LENGTHS = np.random.default_rng(0).integers(1, 100, 1303)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return token_storage(tmp_path_factory.mktemp("data"), [[[1] * length for length in LENGTHS]])


def loader_of(view, size=4, order=None, **options):
    options = {"drop_last": False, "shuffle": order or gl.LengthGrouped(), **options}
    return gl.BatchLoader(view, local_batch_size=size, **options)


def steps_of(loader):
    return [loader.last_sample_ids for _ in loader]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4, 7, 64, 2000])
def test_every_sample_comes_once_in_a_new_order_each_epoch(storage, size):
    loader = loader_of(gl.PaddedDataset(storage, 100, shift_labels=True), size)
    first, second = (
        [id for step in range(len(loader)) for id in loader.sample_ids(step)] for _ in map(loader.set_epoch, (0, 1))
    )
    assert sorted(first) == sorted(second) == list(range(len(LENGTHS))) and first != second


def test_steps_have_little_padding_and_come_in_no_order_of_length(storage):
    view = gl.PaddedDataset(storage, 100, shift_labels=True)
    mix = gl.MixedDataset({"a": gl.Subset(view, range(600)), "b": view}, {"a": 1, "b": 1}, num_samples=1024)
    for each in view, view.map(dict), gl.train_validation_split(view, 0.1)[0], mix:
        masks = [batch["attention_mask"] for batch in loader_of(each, 2, rank=1, world_size=2)]
        assert sum(mask.sum() for mask in masks) > 0.98 * sum(mask.size for mask in masks)
        widths = [mask.shape[1] for mask in masks]
        assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.2
    assert steps_of(loader_of(gl.DocumentDataset(storage), 64)) == steps_of(loader_of(view, 64))
    loader = loader_of(mix, 64)
    assert [sorted(np.ravel(steps_of(loader))) for _ in range(2)] == [[*range(1024)], [*range(1024, 2048)]]


def test_drop_last_drops_samples_of_any_length(storage):
    loader, dropped = (
        loader_of(gl.PaddedDataset(storage, 100, shift_labels=True), 500, drop_last=True),
        set(range(len(LENGTHS))),
    )
    dropped -= {*loader.sample_ids(0), *loader.sample_ids(1)}
    assert 45 < LENGTHS[list(dropped)].mean() < 55


def test_a_restored_run_keeps_its_groups_under_another_batch(storage):
    view = gl.PaddedDataset(storage, 100, shift_labels=True)
    unbroken, first, resumed = loader_of(view, 60), loader_of(view, 30, rank=0, world_size=2), loader_of(view, 77)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    expected, found = ([id for _ in range(2) for step in steps_of(each) for id in step] for each in (unbroken, resumed))
    assert found == expected[60:] and resumed.state_dict()["order"] == "LengthGrouped(group_size=60)"
    for other in gl.LengthGrouped(77), True:
        with pytest.raises(gl.CheckpointError, match="order was"):
            loader_of(view, order=other).load_state_dict(first.state_dict())
    with pytest.raises(gl.CheckpointError, match="order was"):
        resumed.load_state_dict(loader_of(view, order=True).state_dict())


def test_the_order_is_frozen(storage):
    loader = loader_of(gl.PaddedDataset(storage, 100, shift_labels=True), shuffle_seed=3)
    loader.set_epoch(2)
    assert [loader.sample_ids(step) for step in (0, 200, 325)] == [
        [1108, 703, 899, 640],
        [971, 57, 1209, 879],
        [1069, 952, 817],
    ]


def test_what_cannot_be_grouped_is_refused(storage):
    with pytest.raises(TypeError, match="cannot be grouped"):
        next(iter(loader_of([[1], [2, 3]], 1)))
    mix = gl.MixedDataset({"a": gl.PaddedDataset(storage, 100, shift_labels=True)}, {"a": 1}, num_samples=16)
    with pytest.raises(ValueError, match="stages or amendments"):
        next(iter(loader_of(mix.amend(8, skip=1))))
    next(iter(loader := loader_of(mix)))
    for use in lambda state: mix.amend(state, skip=1), mix.report:
        with pytest.raises(gl.CheckpointError, match="grouped by length"):
            use(loader.state_dict())
    with pytest.raises(ValueError, match="group_size"):
        gl.LengthGrouped(0)
