"""`train_validation_split` keeps a document, its copies and a pair's prompt on one side."""

from functools import partial

import numpy as np
import pytest
from support import token_storage

import guideloom as gl
from guideloom import train_validation_split

WINDOWS = partial(gl.CausalLMDataset, sequence_length=4, shift_labels=True)
FROZEN = [13, 21, 24, 29, 34, 38, 134, 137, 144, 145, 147, 160, 177, 182]  # Users' splits depend on the hash.


def documents(numbers, length=10):
    """Each document is its number, repeated."""
    return [[number] * length for number in numbers]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """200 documents, and in a second shard copies of 50."""
    return token_storage(tmp_path_factory.mktemp("data"), [documents(range(1, 201)), documents(range(1, 51))])


def held(part):
    """Return the documents that a part's samples have tokens of."""
    return {int(token) for sample in part for token in sample.get("input_ids", sample.get("tokens"))} - {0}


VIEWS = {
    "storage": lambda storage: storage,
    "windows": WINDOWS,
    "plain windows": lambda storage: gl.StreamDataset(storage, 4),
    "packs": lambda storage: gl.PackedDataset(storage, 24, shift_labels=False),
    "padded": lambda storage: gl.PaddedDataset(storage, 8, shift_labels=False),
    "mapped": lambda storage: WINDOWS(storage).map(dict),
    "joined": lambda storage: gl.ConcatDataset([WINDOWS(storage.take(range(220))), WINDOWS(storage.take([0, 230]))]),
    "subset": lambda storage: gl.Subset(gl.DocumentDataset(storage), slice(None, None, -1)),
    "mix": lambda storage: gl.MixedDataset({"a": gl.DocumentDataset(storage)}, {"a": 1}, num_samples=250),
}


@pytest.mark.parametrize("name", VIEWS)
def test_every_view_holds_out_the_same_whole_documents(storage, name, tmp_path):
    train, validation = train_validation_split(VIEWS[name](storage), 0.05, seed=3)
    assert sorted(held(validation)) == FROZEN
    assert held(train) == set(range(1, 201)) - held(validation)
    gl.save_recipe(train, tmp_path / "train.json")
    again = gl.load_recipe(tmp_path / "train.json", trust=True)
    gl.BatchLoader(again).load_state_dict(gl.BatchLoader(train).state_dict())


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_count_is_one_of_samples(storage, name, shuffle):
    train, validation = train_validation_split(VIEWS[name](storage), 12, shuffle=shuffle)
    assert 12 <= len(validation) <= 19 and not held(train) & held(validation)


def test_without_shuffling_the_first_documents_are_held_out_with_their_copies(storage):
    train, validation = train_validation_split(storage, 4, shuffle=False)
    assert [record["tokens"][0] for record in validation] == [1, 2, 1, 2]
    assert [record["tokens"][0] for record in train[:3]] == [3, 4, 5]
    shuffled = [record["tokens"][0] for record in train_validation_split(storage.take(range(200)), 4)[0]]
    assert len(shuffled) == 196 and shuffled != sorted(shuffled)


def test_a_document_keeps_its_side_when_the_dataset_grows(storage, tmp_path):
    grown = gl.StreamStorage(tmp_path, gl.StreamNumpyFormat([("tokens", "u4")]))
    with grown.sync_writer() as writer:
        writer.extend(0, ({"tokens": tokens} for tokens in documents(range(400, 0, -1))))
    before, after = (held(train_validation_split(each, 0.1)[1]) for each in (storage, grown))
    assert before == {number for number in after if number <= 200} != after
    assert before != held(train_validation_split(storage, 0.1, seed=1)[1])
    assert not held(train_validation_split(storage, 20)[0]) & held(train_validation_split(grown, 20)[1])


@pytest.mark.parametrize(("side", "fraction"), [(0, 0.5), (0, 0.55), (1, 0.5), (1, 0.4)])
def test_a_part_can_be_split_again(storage, side, fraction):
    part = train_validation_split(storage.take(range(200)), 0.5)[side]
    assert len(train_validation_split(part, fraction)[1]) == round(fraction * len(part))


def test_a_few_documents_still_give_two_parts(storage):
    for seed in range(8):
        assert sorted(map(len, train_validation_split(storage.take(range(3)), 0.2, seed=seed))) == [1, 2]


@pytest.mark.filterwarnings("ignore:.*are dropped")
def test_records_that_a_view_drops_count_for_nothing(tmp_path):
    storage = token_storage(tmp_path, [documents(range(1, 30)) + documents(range(30, 40), 3)])
    parts = train_validation_split(gl.PaddedDataset(storage, 3, shift_labels=False, overflow="drop"), 4)
    assert list(map(len, parts)) == [6, 4]


@pytest.mark.parametrize("make", [gl.DocumentDataset, partial(gl.PreferenceDataset, max_length=64)])
def test_pairs_with_one_prompt_stay_together(tmp_path, make):
    pairs = ({"prompt": chr(65 + n // 3), "chosen": f" yes {n}", "rejected": f" no {n}"} for n in range(60))
    gl.corpus.build(pairs, tmp_path, schema="preference", workers=1)
    parts = train_validation_split(make(gl.open_storage(tmp_path)), 0.3)
    train, validation = ({pair.get("chosen_input_ids", pair.get("tokens"))[0] for pair in part} for part in parts)
    assert not train & validation and len(train | validation) == 20


def test_a_prompt_stays_together_if_its_last_space_merges_with_some_answers(tmp_path):
    fields = [(name, "u1") for name in ("tokens", "loss_mask", "rejected", "rejected_mask")]
    space, word, space_and_word = 100, 101, 102
    with (pairs := gl.StreamStorage(tmp_path, gl.StreamNumpyFormat(fields))).sync_writer() as writer:
        for question in range(1, 31):
            for prompt, answer in ([question, space], word), ([question], space_and_word):
                chosen = [*((token, 0, 0, 0) for token in prompt), (answer, 1, 0, 0)]
                writer.append(0, np.array([*chosen, (question, 0, 1, 0), (word, 0, 1, 1)], fields))
    train, validation = ({pair["tokens"][0] for pair in part} for part in train_validation_split(pairs, 0.4))
    assert not train & validation and len(train | validation) == 30


def test_one_image_under_two_names_stays_on_one_side(tmp_path):
    with (images := gl.DocumentStorage(tmp_path, gl.DocumentFieldsFormat())).sync_writer() as writer:
        writer.extend(0, ({"__key__": f"photo {n}", "jpg": bytes([n % 20])} for n in range(60)))
    train, validation = ({bytes(record["jpg"]) for record in part} for part in train_validation_split(images, 0.3))
    assert not train & validation and len(train | validation) == 20


def test_a_recipe_splits_by_document(storage, tmp_path):
    steps = "then: [{split: 0.05, part: validation, seed: 3}]"
    (tmp_path / "run.yaml").write_text(
        f"version: 2\npath: {storage.storage_dir}\nsequence_length: 4\nshift_labels: true\n{steps}"
    )
    assert sorted(held(gl.load_recipe(tmp_path / "run.yaml"))) == FROZEN


def test_a_checkpoint_of_a_split_by_sample_needs_that_split(storage):
    state = gl.BatchLoader(train_validation_split(storage, 10, by="sample")[0]).state_dict()
    with pytest.raises(gl.CheckpointError):
        gl.BatchLoader(train_validation_split(storage, 10)[0]).load_state_dict(state)


def test_what_cannot_be_split_by_document_names_the_way_out(storage, tmp_path):
    np.arange(100, dtype="u2").tofile(tmp_path / "raw.bin")
    with WINDOWS(storage).sync_reader() as reader:
        sources = {
            "does not say where its documents end": WINDOWS(gl.open_storage(tmp_path / "raw.bin", dtype="u2")),
            "too few different documents": WINDOWS(storage.take([0, 200])),
            "Split each source first": gl.MixedDataset({"a": WINDOWS(storage)}, {"a": 1}, num_samples=50),
            "not whole stored records": gl.Subset(WINDOWS(storage), range(50)),
            "Split its view instead": reader,
        }
        for message, source in sources.items():
            with pytest.raises((ValueError, TypeError), match=f"{message}.*by='sample'"):
                train_validation_split(source, 2)
            assert len(train_validation_split(source, 2, by="sample")[1]) == 2
    with pytest.raises(ValueError, match="by must be"):
        train_validation_split(storage, 2, by="record")
