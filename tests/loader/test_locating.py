"""`locate`, and what loaders show of themselves."""

from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import counting_storage

import guideloom as gl
from guideloom import data


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.sampled_from([None, False, True]))
def test_each_position_is_located_where_it_is_delivered(length, batch_size, world_size, drop_last):
    settings = {"local_batch_size": batch_size, "world_size": world_size, "drop_last": drop_last}
    loaders = [gl.BatchLoader(range(length), list, rank=rank, **settings) for rank in range(world_size)]
    delivered = {}
    for rank, loader in enumerate(loaders if len(loaders[0]) else []):
        steps = [(epoch, step, batch) for epoch in range(2) for step, batch in enumerate(loader)]
        for step, (epoch, step_in_epoch, batch) in enumerate(steps):
            for row, sample in enumerate(batch):
                delivered[epoch * length + sample] = epoch, step, step_in_epoch, rank, row

    for position in range(2 * length):
        (place,) = {loader.locate(position) for loader in loaders}
        if position in delivered:
            assert astuple(place) == delivered[position]
        else:
            assert astuple(place)[:3] == (position // length, None, None) and drop_last


def test_a_mix_is_located_as_it_drops_by_default_or_as_its_state_says():
    mix = gl.MixedDataset({"a": gl.SequenceDataset(range(9))}, {"a": 1}, num_samples=10)
    loader = gl.BatchLoader(mix, local_batch_size=4)
    assert loader.locate(9).step is None
    place = loader.locate(15)
    loader.set_epoch(place.epoch)
    assert place.step == 3 and loader.sample_ids(place.step_in_epoch)[place.row] == 15
    loader.load_state_dict(gl.BatchLoader(mix, local_batch_size=4, drop_last=False).state_dict())
    assert (loader.locate(9).step, loader.locate(15).step) == (2, 4)


def test_a_sample_id_of_a_shuffled_view_is_not_taken_for_a_position():
    with pytest.raises(ValueError, match="reorders its view"):
        gl.BatchLoader(range(4), shuffle=True).locate(1)


def test_what_is_no_position_is_refused():
    with pytest.raises(ValueError, match="position"):
        gl.BatchLoader(range(4)).locate(-1)
    with pytest.raises(IndexError, match="no samples"):
        gl.BatchLoader([]).locate(0)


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
