"""`locate`, and what loaders show of themselves."""

from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import counting_storage, token_storage

import guideloom as gl
from guideloom import data


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Each document is filled with its number, and the lengths are uneven."""
    return token_storage(tmp_path_factory.mktemp("documents"), [[[n] * (1 + n * 7 % 5) for n in range(40)]])


@given(
    st.integers(1, 40),
    st.integers(1, 5),
    st.integers(1, 3),
    st.sampled_from([None, False, True]),
    st.sampled_from([False, True, gl.BlockShuffle(3, 6), gl.LengthGrouped()]),
    st.booleans(),
)
@settings(max_examples=100)
def test_each_sample_is_located_where_it_is_delivered(documents, length, size, world_size, drop_last, shuffle, is_mix):
    view = gl.DocumentDataset(documents.take(range(length)))
    if is_mix:
        view = gl.MixedDataset({"all": view}, {"all": 1}, num_samples=length + 2)
    options = {"local_batch_size": size, "world_size": world_size, "drop_last": drop_last, "shuffle": shuffle}
    loaders = [gl.BatchLoader(view, list, rank=rank, **options) for rank in range(world_size)]
    delivered = {}
    for rank, loader in enumerate(loaders if len(loaders[0]) else []):
        steps = [(epoch, step, loader.last_sample_ids) for epoch in range(2) for step, _ in enumerate(loader)]
        for step, (epoch, step_in_epoch, samples) in enumerate(steps):
            for row, sample in enumerate(samples):
                delivered[epoch, sample] = epoch, step, step_in_epoch, rank, row

    for epoch in range(2):
        samples = [is_mix * epoch * len(view) + index for index in [*range(len(view)), 0]]
        (places,) = {tuple(loader.locate(samples, epoch=None if is_mix else epoch)) for loader in loaders}
        for sample, place in zip(samples, places, strict=True):
            if (epoch, sample) in delivered:
                assert astuple(place) == delivered[epoch, sample]
            else:
                assert astuple(place)[:3] == (epoch, None, None) and drop_last is not False


def test_a_full_shuffle_is_undone_at_any_length():
    loader = gl.BatchLoader(range(10**12), local_batch_size=8, shuffle=True)
    assert astuple(loader.locate(loader.sample_ids(10**10)[5])) == (0, 10**10, 10**10, 0, 5)
    assert loader.locate([]) == []


def test_a_long_block_shuffle_is_undone_in_parts():
    loader = gl.BatchLoader(range(600_000), local_batch_size=2, shuffle=gl.BlockShuffle())
    steps = [299_999, 0, 131_072]
    assert [place.step for place in loader.locate([loader.sample_ids(step)[0] for step in steps])] == steps


def test_locate_undoes_sample_ids_in_a_later_epoch():
    loader = gl.BatchLoader(range(40), local_batch_size=2, shuffle=True)
    loader.set_epoch(3)
    assert astuple(loader.locate(loader.sample_ids(7)[1])) == (3, 67, 7, 0, 1)


def test_a_mix_is_located_as_it_drops_by_default_or_as_its_state_says():
    mix = gl.MixedDataset({"a": gl.SequenceDataset(range(9))}, {"a": 1}, num_samples=10)
    loader = gl.BatchLoader(mix, local_batch_size=4)
    assert loader.locate(9).step is None
    place = loader.locate(15)
    loader.set_epoch(place.epoch)
    assert place.step == 3 and loader.sample_ids(place.step_in_epoch)[place.row] == 15
    loader.load_state_dict(gl.BatchLoader(mix, local_batch_size=4, drop_last=False).state_dict())
    assert (loader.locate(9).step, loader.locate(15).step) == (2, 4)


def test_what_is_no_sample_is_refused():
    with pytest.raises(IndexError, match="out of range"):
        gl.BatchLoader(range(4)).locate(4)
    mix = gl.MixedDataset({"a": gl.SequenceDataset(range(9))}, {"a": 1}, num_samples=10)
    with pytest.raises(ValueError, match="Leave epoch out"):
        gl.BatchLoader(mix).locate(3, epoch=1)


def test_a_repr_shows_a_view_and_the_settings_but_no_records(tmp_path):
    view = gl.StreamDataset(counting_storage(tmp_path, [8]), 2)
    blocks = gl.BatchLoader(view, local_batch_size=2, shuffle=gl.BlockShuffle(4, 2), shuffle_seed=0, world_size=1)
    assert repr(blocks) == (
        f"BatchLoader({view!r}, local_batch_size=2, shuffle=BlockShuffle(block_size=4, lanes=2), shuffle_seed=0, "
        "world_size=1)"
    )
    assert repr(gl.BatchLoader(["secret"], shuffle=True)) == "BatchLoader(<list>, local_batch_size=1, shuffle=True)"
    assert repr(data.DataLoader(["secret"], operations=[data.Map(len)], batch_size=2)) == (
        "DataLoader(<list>, operations=[Map, Batch], shuffle=False, num_epochs=1)"
    )
    assert repr(gl.DataPipeline(["secret"])) == "DataPipeline(<list>, batch_size=8, max_length=512, shuffle_buffer=0)"
