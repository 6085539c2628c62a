"""Recipes: reading, writing, and what they refuse."""

import json
import pickle
import shutil
from functools import partial
from itertools import islice

import numpy as np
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
    mix = mix.amend(4, skip=2, exclude={"yes": iter([5])}).amend(4, append={"yes": windows(b).map(dict)})
    mix = mix.amend(
        12,
        add={"part": gl.train_validation_split(windows(b), 2, by="sample")[0]},
        weights={"yes": 1, "part": 2},
        allow_repeats=True,
    )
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
        version: 2
        shift_labels: true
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
    steps = [{"split": 2, "part": "validation", "by": "sample"}]
    recipe.write_text(
        json.dumps({"version": 2, "path": "a", "sequence_length": 3, "shift_labels": True, "then": steps})
    )
    batches = gl.build_dataloader(gl.DataConfig(recipe=recipe, micro_batch_size=2))
    assert [batch["input_ids"].tolist() for batch in batches] == [
        rows(gl.train_validation_split(gl.CausalLMDataset(data[0], 3, shift_labels=True), 2, by="sample")[1])
    ]
    assert len(gl.build_dataloader(gl.DataConfig(recipe=recipe, block_size=3))) == 2
    with pytest.raises(ValueError, match=r"block_size is 4, but the samples of .*one\.json have 3 tokens"):
        gl.build_dataloader(gl.DataConfig(recipe=recipe, block_size=4))


def test_leading_zeros_do_not_make_a_number_octal(data, tmp_path):
    recipe = tmp_path / "run" / "zeros.yaml"
    recipe.write_text(
        "sequence_length: 2\nnum_samples: 0700\nsources: {a: a}\nweights: {a: 1}\namendments: [{at: 0500, skip: 1}]"
    )
    mix = gl.load_recipe(recipe)
    assert (len(mix), mix.stages[-1][0]) == (700, 500)


MIX = {
    "version": 2,
    "shift_labels": True,
    "sequence_length": 2,
    "num_samples": 8,
    "sources": {"a": "a"},
    "weights": {"a": 1},
}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (MIX | {"ammendments": []}, "Did you mean 'amendments'"),
        (MIX | {"sources": {"a": {"path": "a", "were": "true"}}}, "at sources.a: .*Did you mean 'where'"),
        (MIX | {"sources": {"a": {"path": "a", "pad_id": 1}}}, "'pad_id' is unknown here"),
        (MIX | {"sources": {"a": {"path": "a", "overflow": "drop"}}}, "overflow must be 'split'"),
        ({"version": 2, "path": "a", "sequence_length": 2}, "lacks 'shift_labels'.*`shift_labels: false`"),
        (MIX | {"version": 3}, "version 3, but this release reads up to 2"),
        (MIX | {"then": [{"subset": {}}] * 2000}, "More than 128 views and `then` steps"),
        (MIX | {"then": [{"subset": {"step": 1e25}}]}, "at then.0: step must be at most"),
        (MIX | {"then": [{"subset": {"step": 0}}]}, "at then.0: step must not be 0"),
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
        ({"a": "a", "b": {"path": "b", "view": "packed"}}, "source 'b' was a CausalLMDataset and is now a Packed"),
        ({"a": "a", "c": "c"}, "source 'b' is gone .*; source 'c' is new"),
        ({"a": "a", "c": "b", "d": "c"}, "source 'b' was renamed to 'c'; source 'd' is new"),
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


def test_the_most_steps_can_be_read_and_sent_to_workers(data, tmp_path):
    (tmp_path / "run" / "deep.json").write_text(json.dumps(MIX | {"then": [{"map": "builtins:dict"}] * 126}))
    view = pickle.loads(pickle.dumps(gl.load_recipe(tmp_path / "run" / "deep.json", trust=True)))
    assert len(list(gl.BatchLoader(view, local_batch_size=4))) == 2
    gl.save_recipe(view, tmp_path / "again.json")
    with pytest.raises(gl.RecipeError, match="fewer than 128 steps"):
        gl.save_recipe(view.map(dict).map(dict), tmp_path / "again.json")


NAMES = ["no", "2024", "1e5", "007", "0o17", "true", "1.10", "2024-01-02", "1:30", "add", "path"]


@pytest.mark.parametrize("version", ["", "version: 2"])
def test_names_and_paths_are_text_whatever_they_look_like(tmp_path, version):
    for name in NAMES:
        token_storage(tmp_path / name, [[range(5)]])
    lines = [version, "shift_labels: true", "sequence_length: 2", "num_samples: 1.1e+2", "sources:"]
    lines += [f"  {name}: {name}" for name in NAMES[::2]] + [f"  {name}: {{path: {name}}}" for name in NAMES[1::2]]
    (tmp_path / "run.yaml").write_text("\n".join([*lines, "weights:", *(f"  {name}: 1" for name in NAMES)]))
    mix = gl.load_recipe(tmp_path / "run.yaml")
    assert {name: report.samples for name, report in mix.report().items()} == dict.fromkeys(NAMES, 10)
    assert all(view.storage.storage_dir == str(tmp_path / name) for name, view in mix.sources.items())


def test_any_name_survives_saving(tmp_path):
    names = [*NAMES, "null", "~", "<<", "=", "? a", "a: b", "#", " é\xa0", "a\x85b\n", "x " * 90]
    sources = {name: gl.DocumentDataset(token_storage(tmp_path / name, [[[1]]])).map(dict, name=name) for name in names}
    mix = gl.MixedDataset(sources, dict.fromkeys(names, 1), num_samples=len(names))
    gl.save_recipe(mix, tmp_path / "run.yaml")
    loaded = gl.load_recipe(tmp_path / "run.yaml", trust=True)
    assert loaded.source_names == sorted(names)
    gl.BatchLoader(loaded).load_state_dict(gl.BatchLoader(mix).state_dict())


def test_aliases_and_merges_share_settings(data, tmp_path):
    (tmp_path / "run" / "run.yaml").write_text("""
        version: 2
        concat:
          - &first {path: a, sequence_length: 2, shift_labels: false}
          - {path: b, <<: [{sequence_length: 2, path: c}, *first]}
    """)
    views = [gl.CausalLMDataset(storage, 2, shift_labels=False) for storage in data[:2]]
    assert rows(gl.load_recipe(tmp_path / "run" / "run.yaml")) == rows(gl.ConcatDataset(views))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path: [&a0 [x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(20)) + "]", "aliases repeat more"),
        ("columns: [&a " + "x" * 30_000 + ", *a" * 1000 + "]", "aliases repeat more than 200,000"),
        ("concat: &a [{concat: *a}]", "nested more than 64"),
        ("{<<: {path: a}, view: packed, view: padded}", "repeats the key 'view'"),
    ],
    ids=["nested", "long text", "circular", "beside a merge"],
)
def test_a_small_file_cannot_stand_for_a_huge_one(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(gl.RecipeError, match=message):
        gl.load_recipe(tmp_path / "run.yaml")


def test_a_recipe_is_saved_again_after_its_dataset_moved(data, tmp_path):
    gl.save_recipe(gl.DocumentDataset(data[0].take([1, 2])), tmp_path / "run.yaml")
    moved = gl.open_storage((tmp_path / "run" / "a").rename(tmp_path / "moved"))
    gl.save_recipe(gl.DocumentDataset(moved.take([1, 2])), tmp_path / "run.yaml")
    assert [record["tokens"][0] for record in gl.load_recipe(tmp_path / "run.yaml")] == [1, 2]


def test_a_recipe_in_a_linked_folder_names_the_same_data_from_anywhere(data, tmp_path):
    (tmp_path / "scratch/runs").mkdir(parents=True)
    (tmp_path / "run/runs").symlink_to(tmp_path / "scratch/runs")
    shutil.copytree(tmp_path / "run/b", tmp_path / "scratch/a")
    view = gl.CausalLMDataset(data[0], 2, shift_labels=True)
    gl.save_recipe(view, tmp_path / "run/runs/run.json")
    for folder in ("run", "scratch"):
        assert rows(gl.load_recipe(tmp_path / folder / "runs/run.json")) == rows(view)


def test_selections_of_two_copies_keep_their_own_columns(data, tmp_path):
    copies = [data[0], gl.open_storage(shutil.copytree(tmp_path / "run" / "a", tmp_path / "copy"))]
    for label, storage in enumerate(copies):
        storage.add_column("label", [label] * 8)
    views = [gl.PaddedDataset(storage.take([3]), 9, shift_labels=False, columns="label") for storage in copies]
    gl.save_recipe(gl.ConcatDataset(views), tmp_path / "run.yaml")
    assert [sample["label"] for sample in gl.load_recipe(tmp_path / "run.yaml")] == [0, 1]


def test_errors_show_no_credentials(data, tmp_path):
    url = "https://me:hunter2@127.0.0.1/run.yaml?token=hunter2"
    mistakes = [
        lambda: gl.load_recipe(url),
        lambda: gl.save_recipe(gl.DocumentDataset(data[0]), url),
        lambda: gl.DocumentDataset(url),
    ]
    for number, change in enumerate([{"sources": [url]}, {"sources": {url: 1}}, {"weights": {url: 1}}, {url: 1}]):
        (recipe := tmp_path / "run" / f"{number}.json").write_text(json.dumps(MIX | change))
        mistakes.append(partial(gl.load_recipe, recipe))
    for mistake in mistakes:
        with pytest.raises((gl.RecipeError, TypeError), match="127.0.0.1") as refusal:
            mistake()
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("records", [[5], np.arange(8) == 5], ids=["numbers", "mask"])
def test_saved_record_numbers_are_refused_once_their_dataset_has_changed(data, tmp_path, records):
    mix = gl.MixedDataset({"a": gl.CausalLMDataset(data[0], 2, shift_labels=True)}, {"a": 1}, num_samples=21)
    gl.save_recipe(mix := mix.amend(0, exclude={"a": records}), tmp_path / "run.yaml")
    assert rows(gl.load_recipe(tmp_path / "run.yaml")) == rows(mix)
    shutil.rmtree(tmp_path / "run" / "a")
    (tmp_path / "run" / "b").rename(tmp_path / "run" / "a")
    with pytest.raises(gl.RecipeError, match="has changed since the records"):
        gl.load_recipe(tmp_path / "run.yaml")


def test_a_recipe_is_read_without_importing_its_functions(data, tmp_path):
    steps = [{"map": "no_such_module:f", "name": "v1"}, {"random_map": f"{__name__}:with_noise", "seed": 0}]
    recipe = tmp_path / "run" / "mapped.json"
    recipe.write_text(json.dumps(MIX | {"then": steps}))
    view = gl.load_recipe(recipe, import_functions=False)
    assert view == pickle.loads(pickle.dumps(view)) and "no_such_module:f" in repr(view)
    with view.sync_reader() as reader:
        assert len(reader) == 8 and reader.trace(0)
    for read in (lambda: view[0]), (lambda: list(gl.BatchLoader(view, num_workers=2))):
        with pytest.raises(gl.UnsafeDataError, match="import_functions=False.*no_such_module:f"):
            read()
    gl.save_recipe(view, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["then"] == steps


@pytest.mark.parametrize("indices", [slice(-99, None, -1), range(5, -2), range(3, -1, -1), range(9, 2, -3), range(0)])
def test_a_saved_range_has_the_same_samples_also_if_it_is_empty(data, tmp_path, indices):
    view = gl.Subset(gl.CausalLMDataset(data[0], 2, shift_labels=True), indices)
    gl.save_recipe(view, tmp_path / "run.json")
    assert rows(gl.load_recipe(tmp_path / "run.json")) == rows(view)
