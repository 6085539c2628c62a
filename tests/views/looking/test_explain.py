"""`view.explain()`."""

import json
import pickle
import random
from itertools import compress, count, islice

import numpy as np
import pytest
from support import cli, token_storage

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MASKED = np.dtype([("tokens", "<u4"), ("loss_mask", "u1")])
PAIRS = np.dtype([("tokens", "<u4"), ("loss_mask", "u1"), ("rejected", "u1"), ("rejected_mask", "u1")])


def written(path, dtype, records):
    storage = gl.StreamStorage(path, gl.StreamNumpyFormat(dtype))
    with storage.sync_writer() as writer:
        writer.extend(0, records)
    return storage


@pytest.fixture(scope="module")
def storages(tmp_path_factory):
    """Data in which no token comes twice, so that a label names its row."""
    folder, rng, ids = tmp_path_factory.mktemp("explained"), random.Random(0), count(1)

    def rows(length):
        return {"tokens": list(islice(ids, length)), "loss_mask": [rng.random() < 0.6 for _ in range(length)]}

    def pair(chosen, rejected):
        record = rows(chosen + rejected)
        side = np.arange(chosen + rejected) >= chosen
        marks = np.array(record["loss_mask"])
        return record | {"loss_mask": marks & ~side, "rejected": side, "rejected_mask": marks & side}

    return {
        "plain": token_storage(folder / "plain", [[rows(rng.randint(1, 14))["tokens"] for _ in range(12)]]),
        "masked": written(folder / "masked", MASKED, [rows(rng.randint(1, 14)) for _ in range(12)]),
        "pairs": written(folder / "pairs", PAIRS, [pair(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(12)]),
    }


def random_view(rng, storages, kind, shifted):
    storage = storages["pairs" if kind == "pairs" else rng.choice(list(storages))]
    if rng.random() < 0.5:
        storage = storage.take([*range(12), *np.repeat(rng.choices(range(12), k=4), 2)])
    if kind == "windows":
        masking = rng.random() < 0.5
        view = gl.CausalLMDataset(storage, 4, shift_labels=shifted, document_masking=masking, overflow="split")
    elif kind == "packs":
        view = gl.PackedDataset(storage, 8, shift_labels=shifted, overflow=rng.choice(["split", "truncate", "drop"]))
    elif kind == "padded":
        view = gl.PaddedDataset(storage, 8, shift_labels=shifted, overflow=rng.choice(["truncate_all", "drop"]))
    else:
        view = gl.PreferenceDataset(storage, 6, overflow=rng.choice(["truncate", "truncate_all"]))
    return rng.choice([view, view, view.map(dict)])


def wrapped(rng, view, kind):
    mix = gl.MixedDataset({"a": view}, {"a": 1}, num_samples=12, max_sequence_length=16, seed=rng.randrange(99))
    if kind in ("windows", "packs"):
        mix = mix.amend(rng.randrange(3), exclude={"a": np.isin(range(12), rng.choices(range(12), k=3))})
    if kind == "windows":
        mix = mix.amend(rng.randrange(3, 8), sequence_length=rng.choice([8, 16]))
    yield view, range(min(6, len(view)))
    yield gl.ConcatDataset([gl.Subset(view, [-1, 0]), view]), range(3)
    yield mix, range(14)
    yield gl.MixedDataset({"inner": mix.map(dict)}, {"inner": 1}, num_samples=9), range(9)


@pytest.mark.parametrize("kind", ["windows", "packs", "padded", "pairs"])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_what_is_learned_is_what_the_labels_hold(storages, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    shifted = kind != "pairs" and seed % 2 == 0
    for view, indices in wrapped(rng, random_view(rng, storages, kind, shifted), kind):
        with view.sync_reader() as reader:
            for index, explanation in zip(indices, view.explain(indices), strict=True):
                batch = reader.read_batch([index])
                labels = np.asarray(batch["chosen_labels" if kind == "pairs" else "labels"][0])[0 if shifted else 1 :]
                documents = explanation.documents
                learned = [token for each in documents for token in compress(each.fields["tokens"], each.learned)]
                assert learned == labels[labels != -100].tolist()
                places = [(each.record, each.start, each.length) for each in reader.trace(index)]
                assert [(each.record, each.start, each.length) for each in documents] == places


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sums")
    records = [{"prompt": f"<b>{n}+{n}?", "completion": f"{2 * n}\x1b[2J", "id": n} for n in range(6)]
    gl.corpus.build(iter(records), folder, schema="prompt-completion")
    return gl.open_storage(folder)


def test_an_explanation_is_a_value_that_shows_what_show_prints(sums):
    explanation = gl.DocumentDataset(sums).explain(-2)
    (document,) = explanation.documents
    assert (explanation.index, document.id, document.text) == (4, 4, "<b>4+4?8\x1b[2J<|endoftext|>")
    assert [(part.learned, part.text[:4]) for part in document.parts] == [(False, "<b>4"), (True, "8\x1b[2")]
    assert f"{explanation}\n" == cli("show", sums.storage_dir, 4).stdout and "\x1b" not in repr(explanation)
    (printed,) = json.loads(cli("show", sums.storage_dir, 4, "--json").stdout)["samples"]
    assert printed["documents"] == explanation.to_dict()["documents"]
    assert pickle.loads(pickle.dumps(explanation)) == explanation
    html = explanation._repr_html_()
    assert "&lt;b&gt;4+4?" in html and "<b>" not in html and "6 of 13 tokens learned" in html
    (cut,) = gl.DocumentDataset(sums).explain(4, limit=3).documents
    assert (cut.text, cut.cut, cut.learned) == ("<b>", 10, [False] * 3)


def test_a_windows_first_token_is_not_learned_whatever_its_mask(sums):
    (document, _) = gl.CausalLMDataset(sums, 8, shift_labels=True, overflow="split").explain(1).documents
    assert (document.fields["loss_mask"], document.learned) == ([1] * 5, [False] + [True] * 4)


def test_a_class_in_the_place_of_labels_learns_no_tokens(sums):
    pytest.importorskip("pyarrow")
    (document,) = gl.PaddedDataset(sums, 32, shift_labels=False, columns={"labels": "id"}).explain(0).documents
    assert document.learned is None and document.parts is None


def test_a_loaders_sample_ids_in_a_later_epoch_of_a_mix(storages):
    sources = {name: gl.DocumentDataset(storages[name]) for name in ("plain", "masked")}
    sources = {name: view.map(lambda sample: sample["tokens"].tolist()) for name, view in sources.items()}
    mix = gl.MixedDataset(sources, {"plain": 1, "masked": 1}, num_samples=4)
    with gl.BatchLoader(mix, list, local_batch_size=4) as loader:
        loader.set_epoch(3)
        explanations, batch = mix.explain(loader.sample_ids(0)), next(iter(loader))
    assert [each.documents[0].fields["tokens"] for each in explanations] == batch
    assert all(each.documents[0].path.endswith(each.source) for each in explanations)
    assert str(explanations).startswith("== sample 12\nfrom source") and "sample 15" in explanations._repr_html_()
    with pytest.raises(IndexError):
        sources["plain"].explain(12)


def test_it_says_what_it_cannot_show(sums):
    def never(sample):
        raise AssertionError

    packs = gl.PackedDataset(sums, 16, shift_labels=True)
    sources = {"mapped": packs.map(never), "own": gl.SequenceDataset([1, 2]).map(never), "same": packs}
    mix = gl.MixedDataset(sources, dict.fromkeys(sources, 1), num_samples=3)
    notes = {each.source: " ".join(each.notes) for each in mix.explain(range(3))}
    assert "before its map" in notes["mapped"] and "sequence of your own" in notes["own"] and not notes["same"]
    emptied = gl.MixedDataset({"a": packs}, {"a": 1}, num_samples=3).amend(0, exclude={"a": range(6)}).explain(0)
    assert not emptied.documents and "Padding takes the place of 1" in str(emptied)


def test_a_format_of_ones_own_and_files_without_documents(tmp_path):
    class Totals(gl.StreamNumpyFormat):
        def unpack(self, rows, *_):
            return int(rows["tokens"].sum())

    token_storage(tmp_path / "own", [[list(b"warp")]])
    storage = gl.open_storage(tmp_path / "own", storage_format=Totals([("tokens", "<u2")]))
    assert gl.DocumentDataset(storage).explain(0, tokenizer="bytes").documents[0].text == "warp"
    np.array(list(b"warp and weft"), "<u2").tofile(tmp_path / "train.bin")
    windows = gl.CausalLMDataset(gl.open_storage(tmp_path / "train.bin", dtype="uint16"), 4, shift_labels=True)
    assert str(windows.explain(1, tokenizer="bytes")) == "file 0, rows 4 to 9\n  |  and "
