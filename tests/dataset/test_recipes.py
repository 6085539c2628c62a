"""Recipes: reading, writing, and what they refuse."""

import json
from itertools import islice

import pytest
from support import token_storage

import guideloom as gl


def with_noise(sample, rng):
    return {**sample, "input_ids": sample["input_ids"] + rng.integers(9)}


@pytest.fixture
def data(tmp_path):
    return [
        token_storage(tmp_path / "run" / name, [[[n + 10 * at] * (n + 2) for n in range(8)]])
        for at, name in enumerate("abc")
    ]


def rows(view):
    return [sample["input_ids"].tolist() for sample in view]


@pytest.mark.parametrize(("name", "shuffle"), [("recipe.yaml", None), ("recipe.json", gl.BlockShuffle(3, 2))])
def test_a_saved_tree_gives_the_same_samples_and_checkpoints_after_a_move(data, tmp_path, name, shuffle):
    def windows(storage):
        return gl.CausalLMDataset(storage, 4, shift_labels=True, document_masking=True)

    a, b, c = data
    joined = gl.ConcatDataset(
        [gl.Subset(windows(c), slice(None, None, -2)), gl.Subset(gl.PackedDataset(a, 4, shift_labels=True), [3, 1])]
    )
    sources = {"yes": windows(a.take([5, 2, 7])).random_map(with_noise, seed=3, name="v1"), "1": joined}
    mix = gl.MixedDataset(
        sources,
        [(0, {"yes": 0.7, "1": 0.3}), (9, {"yes": 1})],
        num_samples=20,
        seed=2,
        max_sequence_length=8,
        shuffle=shuffle,
    )
    mix = mix.amend(4, skip=2, append={"yes": windows(b)}, exclude={"yes": iter([5])})
    mix = mix.amend(12, add={"part": gl.train_validation_split(windows(b), 2)[0]}, weights={"yes": 1, "part": 2})
    mix = mix.amend(
        16, exclude={"yes": b.take([7, 6])}, num_samples=30, weights=[(16, {"yes": 1, "part": 1}), (20, {"yes": 1})]
    )
    expected, loader = rows(mix), gl.BatchLoader(mix, local_batch_size=2)
    list(islice(loader, 11))
    gl.save_recipe(mix, tmp_path / "run" / name)
    (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(gl.UnsafeDataError, match="with_noise"):
        gl.load_recipe(tmp_path / "moved" / name)
    loaded = gl.load_recipe(tmp_path / "moved" / name, trust=True)
    assert rows(loaded) == expected
    gl.BatchLoader(loaded).load_state_dict(loader.state_dict())


def test_settings_pass_down_and_follow_an_amendment(data, tmp_path):
    (tmp_path / "run" / "recipe.yml").write_text("""
        sequence_length: 2
        max_sequence_length: 4
        document_masking: true
        num_samples: 1.2e1
        sources: {a: {path: a, where: length > 4}}
        weights: {a: 1}
        amendments:
          - {at: 6, sequence_length: 4, add: {b: {path: b, view: packed}}, weights: {a: 1, b: 1}}
    """)
    mix = gl.MixedDataset(
        {"a": gl.CausalLMDataset(data[0].take(range(3, 8)), 2, shift_labels=True, document_masking=True)},
        {"a": 1},
        num_samples=12,
        max_sequence_length=4,
    )
    expected = mix.amend(
        6, sequence_length=4, add={"b": gl.PackedDataset(data[1], 4, shift_labels=True)}, weights={"a": 1, "b": 1}
    )
    assert rows(gl.load_recipe(tmp_path / "run" / "recipe.yml")) == rows(expected)


def test_a_config_names_a_recipe(data, tmp_path):
    recipe = tmp_path / "run" / "one.json"
    recipe.write_text(json.dumps({"path": "a", "sequence_length": 3, "then": [{"split": 2, "part": "validation"}]}))
    batches = gl.build_dataloader(gl.DataConfig(recipe=recipe, micro_batch_size=2))
    assert [batch["input_ids"].tolist() for batch in batches] == [
        rows(gl.train_validation_split(gl.CausalLMDataset(data[0], 3, shift_labels=True), 2)[1])
    ]
    assert len(gl.build_dataloader(gl.DataConfig(recipe=recipe, block_size=3))) == 2
    with pytest.raises(ValueError, match=r"block_size is 4, but the samples of .*one\.json have 3 tokens"):
        gl.build_dataloader(gl.DataConfig(recipe=recipe, block_size=4))


def test_leading_zeros_do_not_make_a_number_octal(data, tmp_path):
    pytest.importorskip("yaml")
    recipe = tmp_path / "run" / "zeros.yaml"
    recipe.write_text(
        "sequence_length: 2\nnum_samples: 0700\nsources: {a: a}\nweights: {a: 1}\namendments: [{at: 0500, skip: 1}]"
    )
    mix = gl.load_recipe(recipe)
    assert (len(mix), mix.stages[-1][0]) == (700, 500)


MIX = {"sequence_length": 2, "num_samples": 8, "sources": {"a": "a"}, "weights": {"a": 1}}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (MIX | {"ammendments": []}, "Did you mean 'amendments'"),
        (MIX | {"sources": {"a": {"path": "a", "were": "true"}}}, "at sources.a: .*Did you mean 'where'"),
        (MIX | {"sources": {"a": {"path": "a", "overflow": "drop"}}}, "'overflow' is unknown here"),
        (MIX | {"amendments": [{"at": 2, "weights": {"b": 1}}]}, "at amendments.0: weights has"),
        (MIX | {"amendments": [{"skip": 1}]}, "lacks 'at'"),
        (MIX | {"sources": ["a"]}, "mapping by name"),
        (MIX | {"num_samples": "many"}, "num_samples must be an integer"),
        ({"path": "a"}, "lacks 'sequence_length'"),
        (None, "must be a mapping"),
    ],
)
def test_errors_name_the_file_and_the_place(data, tmp_path, recipe, message):
    (tmp_path / "run" / "bad.json").write_text(json.dumps(recipe))
    with pytest.raises(gl.RecipeError, match=f"bad.json.*{message}"):
        gl.load_recipe(tmp_path / "run" / "bad.json")


def test_what_cannot_be_written_leaves_no_file(data, tmp_path):
    for view in (gl.SequenceDataset([1]), gl.DocumentDataset(data[0].take([1])).map(lambda sample: sample)):
        with pytest.raises(gl.RecipeError):
            gl.save_recipe(view, tmp_path / "recipe.yaml")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"a": "a", "b": {"path": "b", "where": "length > 2"}}, "source 'b' has other data: 21 samples then, and 20"),
        ({"a": "a", "b": "c"}, "source 'b' has other data"),
        ({"a": "a", "b": {"path": "b", "view": "packed"}}, r"source 'b' was CausalLMDataset\(.* is now PackedDataset"),
        ({"a": "a", "c": "b", "d": "c"}, "source 'b' is gone .*; source 'c' is new"),
    ],
)
def test_a_refused_restore_names_the_source(data, tmp_path, sources, message):
    def loader(sources):
        recipe = MIX | {"document_masking": True, "sources": sources, "weights": dict.fromkeys(sources, 1)}
        (tmp_path / "run" / "mix.json").write_text(json.dumps(recipe))
        return gl.BatchLoader(gl.load_recipe(tmp_path / "run" / "mix.json"))

    state = loader({"a": "a", "b": "b"}).state_dict()
    with pytest.raises(gl.CheckpointError, match=message) as refusal:
        loader(sources).load_state_dict(state)
    assert "'a'" not in str(refusal.value)
    same = {
        name: gl.CausalLMDataset(data[at], 2, shift_labels=True, document_masking=True) for at, name in enumerate("ab")
    }
    gl.BatchLoader(gl.MixedDataset(same, {"a": 1, "b": 1}, num_samples=8)).load_state_dict(state)
