"""On random trees of views, a tree accepts what the text of version 1 accepts, and names just the one change."""

import random
import re

import pytest
from states_support import RandomTrees, make_view, outcome, version_1_state, write_datasets

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.*(dropped|truncated|cut)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trees")
    write_datasets(folder)
    return folder


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 100), marks=pytest.mark.slow)], ids=str)
def test_one_change_to_a_random_tree(folder, seeds):
    for seed in seeds:
        check_one_change(folder, seed)


def check_one_change(folder, seed):
    rng = random.Random(seed)
    trees = RandomTrees(rng)
    plan = trees.plan(2)
    edit = trees.edit(plan)
    saved, current = make_view(plan, folder), make_view(edit.plan, folder)
    state, old_state = gl.BatchLoader(saved).state_dict(), version_1_state(saved)

    early = {"observation_offset": min(len(saved), rng.choice([0, 100, 101, 200, 251]))}
    assert outcome(state | early, current)[0] == outcome(old_state | early, current)[0], seed

    result, message = outcome(state | {"epoch": 1}, current)  # Every amendment lies in the past.
    assert result == outcome(old_state | {"epoch": 1}, current)[0], seed
    if edit.words is None:
        assert (result, gl.BatchLoader(current).state_dict()) == ("restored", state), seed
        return
    assert result == "refused", seed
    assert all(words in message for words in edit.words), (seed, edit.words, message)
    assert set(re.findall(r"'(s\d+)'", message)) <= edit.sources, (seed, message)
    assert ";" not in message or "weight" in edit.words[-1], (seed, message)
