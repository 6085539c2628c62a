"""Every view is one frozen value, whose fields give its equality, its repr and its description."""

import copy
import dataclasses
import importlib
import inspect
import json
import multiprocessing
import pickle
import pkgutil
import shutil
from dataclasses import MISSING, FrozenInstanceError, replace

import numpy as np
import pytest
from support import token_storage

import guideloom as gl
from guideloom.views import shared_view
from guideloom.views.tokens import ExcludedRecords


def all_view_classes(base=gl.View):
    found = {kind for direct in base.__subclasses__() for kind in (direct, *all_view_classes(direct))}
    return {kind for kind in found if kind.__module__.startswith("guideloom.")}


for module in pkgutil.walk_packages(gl.views.__path__, "guideloom.views."):
    importlib.import_module(module.name)

CLASSES = sorted((kind for kind in all_view_classes() if not inspect.isabstract(kind)), key=lambda kind: kind.__name__)
CLASSES = [kind for kind in CLASSES if kind.__name__ != "_Flawed"]  # Only a base of other classes.
SEQUENCE = (1, 2, 3)
EXCLUDED = ExcludedRecords({0: np.array([1])})
BY_IDENTITY = {"SequenceDataset", "Blanked"}  # A copy has another sequence, or another table of excluded records.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    token_storage(folder / "data", [[[n] * (n + 2) for n in range(8)]]).add_column("label", range(8))
    return folder


@pytest.fixture
def storage(folder):
    return gl.open_storage(folder / "data")


def windows(storage, length=4):
    return gl.CausalLMDataset(storage, length, shift_labels=False)


def example(kind, folder):
    """Make a view from new, changeable arguments. A required field that is not listed here gets the number 4."""
    storage = gl.open_storage(folder / "data")
    arguments = {
        "storage": storage,
        "view": windows(storage),
        "views": [windows(storage), windows(storage.take([1, 5]))],
        "sources": {"a": windows(storage), "b": windows(storage.take([1, 5]))},
        "weights": {"a": 1, "b": 2},
        "indices": np.array([2, 0, 1]),
        "fields": {"tokens": "input"},
        "columns": ["label"],
        "shift_labels": True,
        "function": max,
        "sequence": SEQUENCE,
        "excluded": EXCLUDED,
        "recipe_flaws": ["A flaw."],
    }
    required = {field.name: 4 for field in dataclasses.fields(kind) if field.init and field.default is MISSING}
    given = required | {
        field.name: arguments[field.name] for field in dataclasses.fields(kind) if field.name in arguments
    }
    return kind(**given), given


def assert_frozen(value):
    if isinstance(value, np.ndarray):
        with pytest.raises(ValueError, match="WRITEABLE"):
            value.flags.writeable = True
    elif isinstance(value, dict):
        for change in (lambda: value.update(a=1), value.clear, value.popitem, lambda: value.__setitem__("a", 1)):
            with pytest.raises(TypeError, match="cannot be changed"):
                change()
        assert_frozen(tuple(value.values()))
    elif isinstance(value, tuple):
        for item in value:
            assert_frozen(item)
    elif dataclasses.is_dataclass(value):
        for name in ["anything", *(field.name for field in dataclasses.fields(value))]:
            with pytest.raises(FrozenInstanceError):
                setattr(value, name, 1)
            with pytest.raises(FrozenInstanceError):
                delattr(value, name)
        assert_frozen(tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.init))
    else:
        assert not isinstance(value, list | set)


def test_the_walk_finds_public_and_private_views():
    assert {"MixedDataset", "PreferenceDataset", "RandomMapped", "Shuffled", "_FlawedSubset"} <= {
        kind.__name__ for kind in CLASSES
    }


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_view_is_a_frozen_value(kind, folder):
    (view, given), (twin, _) = example(kind, folder), example(kind, folder)
    for argument in given.values():
        if isinstance(argument, np.ndarray):
            argument[:] = 0
        elif isinstance(argument, dict | list):
            argument.clear()
    assert view == twin == replace(view) == copy.copy(view)
    assert len({view, twin, replace(view)}) == 1
    assert_frozen(view)
    assert_frozen(view.children)
    for other in pickle.loads(pickle.dumps(view)), pickle.loads(pickle.dumps(view, 5)), copy.deepcopy(view):
        assert_frozen(other)
        assert repr(other) == repr(view) or kind.__name__ == "Blanked"
        assert other == view or kind.__name__ in BY_IDENTITY
    for name in (name for name, value in given.items() if type(value) is int):
        assert replace(view, **{name: 2}) != view
    assert all(view != example(other, folder)[0] for other in CLASSES if other is not kind)


def test_a_variant_is_checked_and_has_its_own_reader(storage):
    view = windows(storage)
    assert len(view[0]["input_ids"]) == 4
    assert (len(replace(view, sequence_length=8)[0]["input_ids"]), len(view[0]["input_ids"])) == (8, 4)
    with pytest.raises(ValueError, match="sequence_length must be at least 1"):
        replace(view, sequence_length=0)
    with pytest.raises(ValueError, match="The batch has 'label' already"):
        replace(gl.PaddedDataset(storage, 4, shift_labels=False, columns="label"), fields={"label": "input"})


def test_an_assignment_names_the_way_out(storage):
    with pytest.raises(FrozenInstanceError, match=r"dataclasses.replace\(view, sequence_length=\.\.\.\)"):
        windows(storage).sequence_length = 32


def test_a_users_subclass_may_have_attributes_and_then_compares_by_identity(storage):
    class Named(gl.DocumentDataset):
        def __init__(self, storage, name):
            super().__init__(storage)
            self.name = name

    gl.DocumentDataset(storage)
    one, other = Named(storage, "one"), Named(storage, "other")
    assert one != other and len(one) == 8 and list(inspect.signature(Named).parameters) == ["storage", "name"]
    with pytest.raises(FrozenInstanceError):
        one.storage = storage


def test_help_shows_plain_arguments():
    assert "sequence_length: int, *, shift_labels: bool | None = None" in str(inspect.signature(gl.CausalLMDataset))
    assert not [name for name in inspect.signature(gl.MixedDataset).parameters if name.startswith("_")]


def test_a_variant_keeps_the_flaws_of_its_recipe(folder):
    (folder / "old.yaml").write_text("{path: data, sequence_length: 4}")
    view = replace(gl.load_recipe(folder / "old.yaml"), sequence_length=2)
    assert isinstance(view, gl.CausalLMDataset) and repr(view).startswith("CausalLMDataset(")
    with pytest.raises(ValueError, match="write `version: 2`"):
        view[0]


def test_what_counts_as_equal(storage):
    view, items = windows(storage), [1, 2]
    assert gl.Subset(view, [1, 2]) == gl.Subset(view, np.array([1, 2], "u1")) != gl.Subset(view, [2, 1])
    assert gl.Subset(view, slice(2)) == gl.Subset(view, slice(2)) != gl.Subset(view, slice(3))
    assert windows(storage.take([1, 2])) == windows(storage.take([1, 2])) != windows(storage.take([2, 1]))
    assert gl.SequenceDataset(items) == gl.SequenceDataset(items) != gl.SequenceDataset([1, 2])
    assert view.map(items.count) == view.map(items.count) != view.map([1, 2].count)
    assert view.map(dict) != view.map(dict, name="v2") != view.random_map(dict, name="v2")
    for source, by in (view, "document"), (view, "sample"), (items, "sample"):
        one, same, other = (gl.train_validation_split(source, 1, by=by, shuffle=flag) for flag in (True, True, False))
        assert one == same and hash(one) == hash(same) and (one != other or source is items)
        assert_frozen(one if source is not items else ())


def test_weights_are_equal_as_the_mix_reads_them(storage):
    def mix(weight):
        return gl.MixedDataset(dict.fromkeys("ab", gl.DocumentDataset(storage)), {"a": weight, "b": 1}, num_samples=9)

    assert mix(0.1) == mix(np.float32(0.1)) != mix(float(np.float32(0.1)))


def test_children(storage):
    view = windows(storage)
    assert (view.children, view.map(dict).children) == ({}, {"": view})
    assert gl.ConcatDataset([view, view]).children == {"views[0]": view, "views[1]": view}
    assert gl.MixedDataset({"a": view}, {"a": 1}, num_samples=3).children == {"a": view}


def first_tokens(view):
    return view, view[0]["input_ids"].tolist()


@pytest.mark.slow
def test_a_view_in_use_reaches_a_spawned_process(storage):
    view = gl.Subset(gl.ConcatDataset([windows(storage.take([3, 4])).map(dict)]), [1, 0])
    expected = first_tokens(view)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(first_tokens, [view]) == expected


def test_a_repr_is_the_call_without_the_defaults(storage):
    view = gl.Subset(gl.PackedDataset(storage, 8, shift_labels=True, pad_id=1).random_map(max, seed=3), range(2))
    assert repr(view) == (
        f"Subset(PackedDataset(StreamStorage({storage.storage_dir!r}, StreamNumpyFormat), sequence_length=8, "
        "shift_labels=True, pad_id=1).random_map(max, seed=3), indices=range(0, 2))"
    )
    assert repr(gl.SequenceDataset(["secret"], name="v1")) == "SequenceDataset(<list>, name='v1')"


def test_a_repr_is_short_however_large_the_view(storage):
    view = deep = nested = windows(storage)
    for _ in range(100):
        deep = gl.Subset(deep.map(dict), slice(None))
    for _ in range(6):
        nested = gl.ConcatDataset([nested] * 6)
    names = [f"source {number}" for number in range(2000)]
    mix = gl.MixedDataset(dict.fromkeys(names, view), dict.fromkeys(names, 1), num_samples=2000)
    assert repr(gl.Subset(view, np.arange(10**5))).endswith("indices=[0, 1, 2, 3, 4, ... 99,995 more])")
    assert "1,995 more" in repr(mix)
    for each in deep, nested, mix, view.map(dict, name="x" * 10**5):
        assert len(repr(each)) < 6000 and len(each._repr_html_()) < 30_000


def test_showing_a_view_opens_nothing_and_leaks_nothing(tmp_path, monkeypatch):
    url = "https://me:hunter2@127.0.0.1/data?token=hunter2"
    local = token_storage(tmp_path, [[[1]]])
    remote = gl.StreamStorage(url, gl.StreamNumpyFormat("u2"), storage_options={"password": "hunter2"})
    view = gl.ConcatDataset([windows(remote).map(dict, name=f"<script> {url}"), windows(local)])
    monkeypatch.setattr("guideloom.storage.shards.Location.open", lambda *_, **__: pytest.fail("It was opened."))
    for shown in repr(view), view._repr_html_():
        assert "127.0.0.1" in shown and "hunter2" not in shown
    assert "<script>" not in view._repr_html_()


def released_views(storage):
    view = gl.StreamDataset(storage, 4)
    return [
        view,
        gl.DocumentDataset(storage),
        gl.CausalLMDataset(storage, 4, shift_labels=True, overflow="split"),
        gl.PackedDataset(storage, 4, shift_labels=False, fields={"tokens": "label"}),
        gl.PaddedDataset(storage, 4, shift_labels=False, columns="label"),
        gl.SequenceDataset([1], name="a").map(dict).random_map(max, seed=2, name="b"),
        gl.Subset(gl.Subset(view, slice(None, None, -2)), [-1, 0]),
        gl.train_validation_split(view, 3, by="sample")[1],
        gl.ConcatDataset([view, view]),
    ]


def test_the_texts_of_released_views_never_change(storage):
    """Random maps are seeded from these. A field that is added to one of the views needs `Mark.ADDED_LATER`."""
    assert [shared_view(view).info.description.text for view in released_views(storage)] == [
        "StreamDataset(sequence_length=4)",
        "DocumentDataset()",
        "CausalLMDataset(sequence_length=4, shift_labels=True, document_masking=False)",
        "PackedDataset(sequence_length=4, shift_labels=False, overflow='split', pad_id=0, "
        "fields=(('tokens', 'label'),))",
        "PaddedDataset(max_length=4, shift_labels=False, overflow='truncate', pad_id=0, columns=(('label', 'label'),))",
        "sequence 'a' mapped by 'b' mapped with seed 2",
        "Subset(Subset(StreamDataset(sequence_length=4), 6 from 10 by -2), 2 indices 6fa99e251541a1f6)",
        "Subset(Subset(StreamDataset(sequence_length=4), shuffled by seed 0), 3 from 0 by 1)",
        "ConcatDataset(2 views)",
    ]


def test_a_description_is_json_and_equal_for_moved_data(storage, tmp_path):
    def trees(storage):
        return [dataclasses.asdict(shared_view(view).info.description) for view in released_views(storage)]

    moved = gl.open_storage(shutil.copytree(storage.storage_dir, tmp_path / "moved"))
    assert json.loads(json.dumps(trees(storage))) == trees(moved)
    assert trees(storage)[3]["settings"] == {
        "sequence_length": 4,
        "shift_labels": False,
        "overflow": "split",
        "pad_id": 0,
        "fields": {"tokens": "label"},
    }
