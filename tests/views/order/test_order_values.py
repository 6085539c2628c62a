"""Orders are frozen values, whose reprs checkpoints store."""

import pickle

import numpy as np
import pytest

import guideloom as gl


@pytest.mark.parametrize(
    ("order", "field", "text"),
    [
        (gl.BlockShuffle(np.int32(8), 4), "lanes", "BlockShuffle(block_size=8, lanes=4)"),
        (gl.LengthGrouped(np.int64(6)), "group_size", "LengthGrouped(group_size=6)"),
    ],
)
def test_an_order_is_a_frozen_value_with_a_fixed_text(order, field, text):
    assert gl.BatchLoader(range(9), shuffle=order).state_dict()["order"] == repr(order) == text
    assert type(getattr(order, field)) is int
    assert {order, pickle.loads(pickle.dumps(order))} == {order}
    assert order != type(order)(**{field: 5})
    with pytest.raises(AttributeError):
        setattr(order, field, 5)


def test_only_an_order_that_follows_the_batch_needs_the_ranks_for_a_state(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # As in Lightning's processes, before they have a group.
    assert gl.BatchLoader(range(9), shuffle=gl.BlockShuffle()).state_dict()["epoch"] == 0
    grouped = gl.BatchLoader(range(9), local_batch_size=3, shuffle=gl.LengthGrouped())
    with pytest.raises(ValueError, match="WORLD_SIZE"):
        grouped.state_dict()
    monkeypatch.setenv("RANK", "1")
    assert grouped.state_dict()["order"] == "LengthGrouped(group_size=6)"
