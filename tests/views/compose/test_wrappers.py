"""Users' classes and functions around views hide nothing that matters from a checkpoint, a split or a mix."""

import pytest
from states_support import version_1_state
from support import token_storage
from views_support import answer_storage, restored

import guideloom as gl


class Wrapper:
    def __init__(self, view):
        self.views = {"only": view}

    def __len__(self):
        return len(self.views["only"])

    def __getitem__(self, index):
        return self.views["only"][index]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return token_storage(tmp_path_factory.mktemp("data"), [[[n] * 4 for n in range(20)]])


def windows(storage):
    return gl.CausalLMDataset(storage, 4, shift_labels=False)


def state_of(view):
    return gl.BatchLoader(Wrapper(view)).state_dict()


def old_state_of(view):
    """As release 0.2.0 stored it."""
    return version_1_state(Wrapper(view))


def test_a_checkpoint_knows_the_settings_of_a_wrapped_view(storage):
    one, other = (gl.train_validation_split(windows(storage), 4, seed=seed, by="sample")[0] for seed in (1, 2))
    assert len(restored(Wrapper(one), state_of(one))) == 16
    with pytest.raises(gl.CheckpointError, match="other rows"):
        restored(Wrapper(other), state_of(one))


PARTS = {
    "of windows": lambda storage, by: gl.train_validation_split(windows(storage), 4, by=by)[0].map(dict),
    "of a storage": lambda storage, by: windows(gl.train_validation_split(storage, 4, by=by)[0]),
    "of a subset": lambda storage, by: gl.ConcatDataset(
        [gl.train_validation_split(gl.Subset(gl.DocumentDataset(storage), range(20)), 4, by=by)[0]]
    ),
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_a_state_that_knows_only_a_wrappers_length_notices_a_split_by_document(storage, part):
    state = old_state_of(part(storage, "sample"))
    assert len(restored(Wrapper(part(storage, "sample")), state)) == len(part(storage, "document")) == 16
    with pytest.raises(gl.CheckpointError, match="goes on with by='sample'"):
        restored(Wrapper(part(storage, "document")), state)


@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_such_a_state_notices_that_truncation_leaves_records_out(tmp_path):
    answers = answer_storage(tmp_path).take([2, 1, 0])
    kept, less = (
        gl.Subset(gl.PaddedDataset(answers, 8, shift_labels=False, overflow=overflow), range(2))
        for overflow in ("truncate_all", "truncate")
    )
    assert len(restored(Wrapper(kept), old_state_of(kept))) == 2
    with pytest.raises(gl.CheckpointError):
        restored(Wrapper(less), old_state_of(kept))


def test_a_wrapped_view_is_not_split_by_sample_unasked(storage):
    with pytest.raises(TypeError, match="Split its view instead, or pass by='sample'"):
        gl.train_validation_split(Wrapper(windows(storage)), 4)
    assert list(map(len, gl.train_validation_split(Wrapper(windows(storage)), 4, by="sample"))) == [16, 4]


def test_a_stored_run_over_a_wrapped_view_is_told_how_to_go_on(tmp_path):
    refused = windows(answer_storage(tmp_path))
    state = gl.BatchLoader(Wrapper(refused.sync_reader().open())).state_dict()
    with pytest.raises(ValueError, match=r"under way.*view.sync_reader\(\).open\(\)"):
        restored(Wrapper(refused), state)
    assert len(restored(Wrapper(refused.sync_reader().open()), state)) == len(refused)


@pytest.mark.filterwarnings("error")
def test_one_function_on_two_sources_does_not_renumber_their_classes(tmp_path):
    views = []
    for second in "dog", "owl":
        storage = gl.StreamStorage(tmp_path / second, gl.StreamNumpyFormat([("label", "u2")]))
        with storage.sync_writer(attributes={"classes": {"label": ["cat", second]}}) as writer:
            writer.append(0, {"label": [1]})
        views.append(gl.DocumentDataset(storage))
    pets, birds = views
    with pytest.raises(ValueError, match="means 'dog' in the first and 'owl' in the second. Renumber"):
        gl.ConcatDataset([pets.map(dict), birds.map(dict)])[0]
    renumbered = birds.map(lambda record: {"label": 2 * record["label"]})
    assert [each["label"].item() for each in gl.ConcatDataset([pets.map(dict), renumbered.map(dict)])] == [1, 2]
