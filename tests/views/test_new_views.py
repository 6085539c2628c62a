"""Views that are defined here, as a contributor would define them in one file, work everywhere with no other change."""

import json
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

import msgspec
import numpy as np
import pytest
from views_support import as_lists, restored

import guideloom as gl
from guideloom._core import flag
from guideloom.views._open_view import OpenView
from guideloom.views._plain import OpenWindows
from guideloom.views._settings import Mark, between
from guideloom.views._stored import StorageView
from guideloom.views._view import WrapperView, description_of, open_view
from guideloom.views.compose import OpenJoin, OpenSubset

# A view of a storage.


@dataclass(frozen=True)
class SlidingDataset(StorageView[Any], tag="sliding"):
    """Windows that begin at every `stride` rows."""

    sequence_length: Annotated[int, between(1)]
    stride: Annotated[int, between(1)] = 1

    def _open_on(self, decoder):
        length = max(0, (decoder.source.num_rows - self.sequence_length) // self.stride + 1)
        return OpenSliding(self, decoder, self.sequence_length, length)


class OpenSliding(OpenWindows):
    def rows_of(self, indices):
        return self.source.extents(indices * self.view.stride, self.width)


# A view of another view.


@dataclass(frozen=True)
class Every(WrapperView[Any], tag="every"):
    """Every n-th sample."""

    n: Annotated[int, between(1)]

    def _open_on(self, source):
        return OpenSubset(self, source, source.info.length // self.n, lambda indices: indices * self.n)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    gl.corpus.build(iter(["warp", "and weft", "shuttle"]), folder / "data", workers=1)
    return folder


@pytest.fixture
def storage(folder):
    return gl.open_storage(folder / "data")


@pytest.fixture
def view(storage):
    """Windows of 4 tokens at 0, 6 and 12. A document is its bytes and an end-of-text: 5, 9 and 8 tokens."""
    return Every(SlidingDataset(storage, 4, stride=2), 3)


def samples(view):
    return list(map(as_lists, view))


def saved(view, folder):
    gl.save_recipe(view, folder / "saved.json")
    return json.loads((folder / "saved.json").read_text())


def loaded(folder, text):
    (folder / "run.yaml").write_text(f"version: 2\n{text}")
    return gl.load_recipe(folder / "run.yaml")


def test_it_is_read_checked_and_shown(view, storage):
    tokens = np.concatenate([record["tokens"] for record in gl.DocumentDataset(storage)]).tolist()
    assert samples(view) == [{"tokens": tokens[start : start + 4]} for start in (0, 6, 12)]
    assert repr(view).startswith("Every(SlidingDataset(StreamStorage(")
    assert repr(view).endswith("), sequence_length=4, stride=2), n=3)")
    assert "stride=2" in view._repr_html_()
    with pytest.raises(ValueError, match="stride must be at least 1"):
        replace(view.view, stride=0)
    with pytest.raises(TypeError, match="SlidingDataset needs a StreamStorage"):
        SlidingDataset("data", 4)


def test_it_is_in_recipes(view, folder):
    step = {"then": [{"every": 3}]}
    assert (
        saved(view, folder)
        == {"version": 2, "path": "data", "view": "sliding", "sequence_length": 4, "stride": 2} | step
    )
    assert gl.load_recipe(folder / "saved.json") == view
    inherited = "view: sliding\nstride: 2\nconcat: [{path: data, sequence_length: 4, then: [{every: 3}]}]"
    assert loaded(folder, inherited) == gl.ConcatDataset([view])
    with pytest.raises(gl.RecipeError, match="Did you mean 'stride'"):
        loaded(folder, "view: sliding\npath: data\nsequence_length: 4\nstrid: 2")
    with pytest.raises(gl.RecipeError, match=r"at then\.0: n must be at least 1"):
        loaded(folder, "view: sliding\npath: data\nsequence_length: 4\nthen: [{every: 0}]")


def test_it_is_in_checkpoints(view, storage):
    def mixed(view):
        return gl.MixedDataset({"new": view, "old": gl.StreamDataset(storage, 4)}, {"new": 1, "old": 1}, num_samples=6)

    loader = gl.BatchLoader(mixed(view))
    expected = list(map(as_lists, loader))
    loader = gl.BatchLoader(mixed(view))
    batches = iter(loader)
    next(batches), next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    assert restored(mixed(Every(SlidingDataset(storage, 4, 2), 3)), state) == expected[2:]
    with pytest.raises(gl.CheckpointError, match="'new'.*stride") as refusal:
        restored(mixed(replace(view, view=replace(view.view, stride=1))), state)
    assert "'old'" not in str(refusal.value)


def test_it_is_in_describe_explain_and_find(view):
    text = str(view.describe())
    assert all(word in text for word in ("Every", "SlidingDataset", "stride"))
    assert "nd w" in str(view.explain(1))
    assert [(hit.record, list(hit.positions)) for hit in view.find("nd w")] == [(1, [1])]
    assert [list(hit.positions) for hit in view.view.find("weft")] == [[3, 4, 5, 6]]


def test_it_is_split_by_document(storage):
    train, validation = gl.train_validation_split(SlidingDataset(storage, 2, stride=2), 0.3)
    assert isinstance(train, SlidingDataset) and train.stride == 2
    assert train.storage.num_records + validation.storage.num_records == 3


# What views may also have: a field that came in a later release, a value of its own type, and several children.


@dataclass(frozen=True)
class Offset:
    rows: int
    label: str = ""


@dataclass(frozen=True)
class LaterSliding(SlidingDataset, tag="later_sliding", kind="SlidingDataset"):
    _: KW_ONLY
    backwards: Annotated[bool, flag, Mark.ADDED_LATER] = False
    offset: Annotated[Offset | str | None, Mark.ADDED_LATER] = None


@dataclass(frozen=True)
class Reversed(WrapperView[Any], tag="reversed"):
    def _open_on(self, source):
        return OpenSubset(self, source, source.info.length, lambda indices: source.info.length - 1 - indices)


@dataclass(frozen=True)
class Alternating(gl.View[Any], tag="alternate"):
    views: tuple[gl.View[Any], ...]
    stride: int = 1  # A storage's view has a setting of this name too.

    def _open(self):
        return OpenAlternating(self)


class OpenAlternating(OpenJoin):
    def __init__(self, view):
        super().__init__({name: open_view(child) for name, child in view.children.items()})
        length = len(self.children) * min(child.info.length for child in self.children.values())
        self.set_info(description_of(view, length, sources=self.children))

    def locate(self, indices):
        return indices % len(self.children), indices // len(self.children)


def test_a_field_that_is_added_later_changes_nothing_at_its_default(storage, folder):
    def noisy(view):
        return view.random_map(lambda sample, rng: {"noise": rng.integers(2**40, size=1)})

    released, later = SlidingDataset(storage, 4), LaterSliding(storage, 4)
    state = gl.BatchLoader(released).state_dict()
    assert gl.BatchLoader(later).state_dict() == state
    assert samples(noisy(later)) == samples(noisy(released)) != samples(noisy(replace(later, backwards=True)))
    assert saved(later, folder).keys() == saved(released, folder).keys()
    with pytest.raises(gl.CheckpointError, match="backwards"):
        restored(replace(later, backwards=True), state)


@pytest.mark.parametrize(
    ("offset", "written"), [(Offset(3, "2024"), {"rows": 3, "label": "2024"}), ("1.8T tokens", "1.8T tokens")]
)
def test_a_recipe_holds_a_value_as_it_was_written(storage, folder, offset, written):
    view = LaterSliding(storage, 4, offset=offset)
    assert saved(view, folder)["offset"] == written
    text = json.dumps(written).replace('"', "")
    assert loaded(folder, f"view: later_sliding\npath: data\nsequence_length: 4\noffset: {text}") == view
    with pytest.raises(gl.CheckpointError, match="offset"):
        restored(replace(view, offset=Offset(4)), gl.BatchLoader(view).state_dict())


def test_a_view_of_several_others_and_a_step_without_settings(storage, folder):
    windows = SlidingDataset(storage, 4)
    view = Alternating([windows, Reversed(windows)], stride=5)
    assert samples(view)[:2] == [as_lists(windows[0]), as_lists(windows[-1])]
    text = "view: sliding\nsequence_length: 4\nstride: 5\nalternate: [data, {path: data, then: [{reversed: true}]}]"
    assert loaded(folder, text) == view
    saved(view, folder)
    assert gl.load_recipe(folder / "saved.json") == view
    with pytest.raises(gl.RecipeError, match="Write this step as `reversed: true`"):
        loaded(folder, text.replace("true", "false"))
    with pytest.raises(gl.CheckpointError):
        restored(replace(view, views=view.views[::-1]), gl.BatchLoader(view).state_dict())


@dataclass(frozen=True)
class Twice(WrapperView[Any], tag="twice"):
    """Each sample twice, with other random numbers the second time."""

    def _open_on(self, source):
        return OpenTwice(self, source)


class OpenTwice(OpenView):
    def __init__(self, view, source):
        self.children = {"": source}
        description = description_of(view, 2 * source.info.length, sources=self.children)
        self.info = msgspec.structs.replace(source.info, description=description, endless=False)

    def locate(self, indices):
        return np.zeros_like(indices), indices // 2

    def read(self, indices, draws):
        return self.children[""].read(indices // 2, 2 * draws + indices % 2)


def test_finding_follows_from_locate(storage):
    documents = gl.DocumentDataset(storage)
    assert [list(hit.positions) for hit in Twice(documents).find("warp")] == [[0, 1]]
    assert [list(hit.positions) for hit in Alternating([Reversed(documents), documents]).find("warp")] == [[1, 4]]


def test_a_split_notices_repeats_by_locate(storage):
    with pytest.raises(ValueError, match="come twice"):
        gl.train_validation_split(Twice(gl.DocumentDataset(storage)), 0.5, by="sample")


def test_passes_are_counted_by_locate(storage):
    documents = gl.DocumentDataset(storage)

    def mix(max_passes):
        return gl.MixedDataset({"all": documents}, {"all": 1}, num_samples=3, max_passes=max_passes)

    for wrapped in (Twice, lambda view: Alternating([Twice(view), Twice(documents)])):
        assert len(list(gl.BatchLoader(wrapped(mix(2))))) >= 6
        with pytest.raises(ValueError, match=r"2\.000 passes over source 'all'"):
            list(gl.BatchLoader(wrapped(mix(1.5))))


def test_a_view_of_several_others_checks_that_they_fit(storage):
    shifted, unshifted = (gl.CausalLMDataset(storage, 4, shift_labels=shift) for shift in (True, False))
    with pytest.raises(gl.SchemaError, match="same settings"):
        len(Alternating([shifted, unshifted]))
    with pytest.raises(ValueError, match="differ in shift_labels"):
        Alternating([shifted.map(dict), unshifted])[0]


def test_a_mix_does_not_resize_a_new_view_that_derives_from_windows(storage):
    @dataclass(frozen=True)
    class OtherWindows(gl.CausalLMDataset, tag="other_windows"): ...

    sources = {"new": OtherWindows(storage, 2, shift_labels=False)}
    mix = gl.MixedDataset(sources, {"new": 1}, num_samples=8, max_sequence_length=4)
    with pytest.raises(ValueError, match="'new' cannot go on at another sequence_length"):
        mix.amend(2, sequence_length=4)


def test_a_tag_belongs_to_one_view():
    with pytest.raises(TypeError, match="'packed' belongs to PackedDataset"):

        class Other(StorageView[Any], tag="packed"): ...


def test_finding_by_row_ranges_agrees_with_traces(storage):
    """The new view has no arithmetic of its own for `find`, so its base looks at the rows of every sample."""
    rng = np.random.default_rng(0)
    for _ in range(10):
        chosen = storage.take(rng.integers(3, size=4))
        view = SlidingDataset(chosen, int(rng.integers(1, 6)), int(rng.integers(1, 9)))
        with view.sync_reader() as reader:
            expected = [at for at in range(len(view)) if any(part.record == 1 for part in reader.trace(at))]
        opened = open_view(view)
        assert opened.samples_with_record(1, None).tolist() == expected
        opened.close()
