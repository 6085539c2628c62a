"""A mix is a frozen value, with its amendments as values in a field."""

import copy
import pickle
from dataclasses import FrozenInstanceError, replace
from fractions import Fraction

import numpy as np
import pytest
from support import token_storage

import guideloom as gl
from guideloom.views.mix import _mixed


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    records = [np.arange(100 * n, 100 * n + 60).reshape(12, 5) for n in range(4)]
    return [token_storage(folder / str(n), [own]) for n, own in enumerate(records)]


def windows(storage):
    return gl.CausalLMDataset(storage, 2, shift_labels=True)


def amended(data, **options):
    sources = {"b": windows(data[0]), "a": windows(data[1])}
    mix = gl.MixedDataset(sources, {"a": 0.7, "b": 0.3}, num_samples=20, max_sequence_length=4, **options)
    mix = mix.amend(4, add={"c": windows(data[2])}, weights=[(4, {"a": 1, "b": 1, "c": 2}), (10, {"c": 1})])
    mix = mix.amend(8, append={"a": windows(data[3])}, exclude={"b": [3, 1], "c": data[2].take([2])}, num_samples=30)
    return mix.amend(12, sequence_length=4)


def samples(view):
    return [sample["input_ids"].tolist() for sample in view]


def test_nothing_in_a_mix_can_be_changed(data):
    for mix in amended(data), pickle.loads(pickle.dumps(amended(data))), copy.deepcopy(amended(data)):
        assert mix == amended(data) and hash(mix) == hash(amended(data))
        first, second, _ = mix.amendments
        for value, name in (mix, "seed"), (mix, "amendments"), (first, "at"), (second.exclude["b"], "records"):
            with pytest.raises(FrozenInstanceError):
                setattr(value, name, 0)
        for mapping in mix.sources, mix.weights, first.add, first.weights[0][1], second.append, second.exclude:
            with pytest.raises(TypeError, match="cannot be changed"):
                mapping["a"] = 0
        with pytest.raises(ValueError, match="read-only"):
            second.exclude["b"].records[0] = 0


def test_a_mix_keeps_no_reference_to_its_arguments(data):
    sources, weights = {"a": windows(data[0])}, {"a": 1}
    mix = gl.MixedDataset(sources, weights, num_samples=8)
    later = mix.amend(4, weights=weights)
    sources.clear()
    weights.clear()
    assert (list(mix.sources), mix.weights, mix.amendments) == (["a"], {"a": 1}, ())
    assert later.amendments[0].weights == {"a": 1} and later != mix


def test_replace_plays_the_amendments_again(data):
    mix = amended(data)
    assert (mix.num_samples, list(mix.sources)) == (30, ["b", "a", "c"])
    assert samples(replace(mix, seed=5)) == samples(amended(data, seed=5)) != samples(mix)
    assert samples(replace(mix, amendments=mix.amendments[:2]))[:12] == samples(mix)[:12]
    other_source = mix.sources | {"c": windows(data[3])}
    for change in {"num_samples": 40}, {"amendments": mix.amendments[:1]}, {"sources": other_source}:
        with pytest.raises(ValueError, match="Use amend"):
            replace(mix, **change)
    with pytest.raises(TypeError, match="amend"):
        replace(mix, amendments=[{"at": 4, "skip": 1}])


def test_amending_works_out_only_the_new_era(data, monkeypatch):
    mix, calls, next_era = amended(data), [], _mixed.next_era
    monkeypatch.setattr(_mixed, "next_era", lambda *arguments: calls.append(1) or next_era(*arguments))
    mix.amend(20, skip=1)
    assert len(calls) == 1


def test_a_saved_recipe_gives_an_equal_mix(data, tmp_path):
    gl.save_recipe(amended(data), tmp_path / "run.json")
    assert gl.load_recipe(tmp_path / "run.json") == amended(data)
    weights = {"a": Fraction(1, 3), "b": np.float32(0.5)}
    exact = gl.MixedDataset({"a": windows(data[0]), "b": windows(data[1])}, weights, num_samples=9)
    gl.save_recipe(exact, tmp_path / "run.json")
    assert gl.load_recipe(tmp_path / "run.json").weights == {"a": 2, "b": 3}


def test_the_repr_is_the_calls_that_make_it():
    mix = gl.MixedDataset({"<a>": gl.SequenceDataset([1, 2])}, {"<a>": 1}, num_samples=8, seed=2)
    mix = mix.amend(4, num_samples=12, skip=1)
    assert repr(mix) == (
        "MixedDataset({'<a>': SequenceDataset(<list>)}, weights={'<a>': 1}, num_samples=8, seed=2)"
        ".amend(4, skip=1, num_samples=12)"
    )
    html = mix._repr_html_()
    assert "&lt;a&gt;" in html and "<a>" not in html and "100.0%" in html and "at 4: skip, num_samples" in html
    for at in range(5, 12):
        mix = mix.amend(at, skip=1)
    assert repr(mix).endswith(".amend(8, skip=1).amend(... 3 more)")


def test_a_checkpoints_path_is_refused_with_what_to_give():
    mix = gl.MixedDataset({"a": gl.SequenceDataset([1, 2])}, {"a": 1}, num_samples=8)
    with pytest.raises(TypeError, match=r"at must be a position or a state.*trainer_state\.json"):
        mix.amend("run/checkpoint-6", skip=1)
