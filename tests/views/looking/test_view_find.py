"""`view.find()`, and the argument `until`."""

import json
import pickle
import random
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from remote.servers import Front
from support import cli

import guideloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:The map on source")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng, folder = random.Random(0), tmp_path_factory.mktemp("searched")
    texts = {}
    for name in ("one", "two"):
        texts[str(folder / name)] = ["".join(rng.choices("abc", k=rng.randint(2, 20))) for _ in range(10)]
        gl.corpus.build(iter(texts[str(folder / name)]), folder / name)
    return texts, *map(gl.open_storage, texts)


def named(source, sample):
    return {"source": source}


def brute_force(view, texts, documents, stop, is_mix):
    """Go through all samples. In a mix, a map on each source makes its samples say where they come from."""
    expected = {}
    with view.sync_reader() as reader:
        for position in range(stop):
            source = reader.read_batch([position])["source"][0] if is_mix else None
            for part in reader.trace(position):
                for item, text in enumerate(texts):
                    for match in re.finditer(f"(?={text})", documents[part.path][part.record]):
                        held = min(match.start() + len(text), part.start + part.length) - max(match.start(), part.start)
                        if held > 0:
                            seen = expected.setdefault((item, source, part.path, part.record), {})
                            seen[position] = seen.get(position) or held == len(text)
    return {key: list(seen.items()) for key, seen in expected.items()}


def random_views(rng, one, two):
    """Yield views, each with an `until` and whether it has sources."""
    some = one.take(rng.choices(range(10), k=8))
    windows = partial(gl.CausalLMDataset, sequence_length=4, shift_labels=rng.random() < 0.5)
    packs = partial(gl.PackedDataset, sequence_length=8, shift_labels=True, overflow=rng.choice(["split", "truncate"]))
    padded = partial(gl.PaddedDataset, max_length=8, shift_labels=True)
    make = rng.choice([windows, packs, padded, gl.DocumentDataset, partial(gl.StreamDataset, sequence_length=5)])
    yield gl.ConcatDataset([gl.Subset(make(some), [2, 0, 2]), make(two).map(dict)]), None, False
    yield gl.train_validation_split(make(one), 0.3, by=rng.choice(["sample", "document"]))[0], None, False
    make = rng.choice([windows, packs])
    sources = {name: make(data).map(partial(named, name)) for name, data in {"all": one, "some": some}.items()}
    mix = gl.MixedDataset(sources, {"all": 2, "some": 1}, num_samples=15, seed=rng.randrange(99), max_sequence_length=8)
    mix = mix.amend(4, append={"all": make(two).map(partial(named, "all"))}, allow_repeats=True)
    mix = mix.amend(9, exclude={"all": np.arange(10) % 3 == 0}, skip=2)
    mix = mix.amend(12, sequence_length=8) if make is windows else mix
    yield mix, 40, True
    yield gl.Subset(mix.map(dict), range(3, 14, 2)), None, True
    nested = gl.MixedDataset({"inner": mix.map(partial(named, "inner"))}, {"inner": 1}, num_samples=9)
    yield nested, 20, True


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_hits_are_those_of_brute_force(corpus, seed):
    documents, one, two = corpus
    rng = random.Random(seed)
    for view, until, is_mix in random_views(rng, one, two):
        texts = ["".join(rng.choices("abc", k=length)) for length in (3, 4)]
        hits = view.find(texts, until)
        found = {(h.item, h.source, h.path, h.record): list(zip(h.positions, h.whole, strict=True)) for h in hits}
        assert len(found) == len(hits)
        expected = brute_force(view, texts, documents, until or len(view), is_mix)
        assert {key: seen for key, seen in found.items() if seen} == expected
        assert all(hit.positions for hit in hits[: len(expected)])
        assert all(texts[hit.item] == documents[hit.path][hit.record][hit.start : hit.stop] for hit in hits)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A recipe whose two sources share a dataset, and its mix."""
    folder = tmp_path_factory.mktemp("shared")
    gl.corpus.build((f"Page {n} has <i>a needle." for n in range(6)), folder / "pages")
    gl.open_storage(folder / "pages").take([1, 2]).save(folder / "best")
    gl.open_storage(folder / "pages").take(range(5)).save(folder / "most")
    keys = {"sources": {"best": "best", "most": "most"}, "weights": {"best": 1, "most": 1}, "num_samples": 10}
    (folder / "run.json").write_text(
        json.dumps({"version": 2, "view": "packed", "sequence_length": 32, "shift_labels": True, **keys})
    )
    return folder / "run.json", gl.load_recipe(folder / "run.json")


def test_a_document_that_two_sources_share_is_a_hit_of_each_and_is_shown_once(run):
    recipe, mix = run
    best, most = hits = mix.find("Page 1")
    assert (best.source, best.positions) == ("best", mix.positions_of("best", 1))
    assert (most.source, most.positions) == ("most", mix.positions_of("most", 1))
    (document,) = hits.to_dict()["documents"]
    assert [each["position"] for each in document["seen"]] == sorted(best.positions + most.positions)
    assert hits.to_dict() == json.loads(cli("find", recipe, "Page 1", "--json").stdout)
    assert f"{hits}\n" == cli("find", recipe, "Page 1").stdout
    assert mix.find("Page 5") == [] and mix.find("Page 5", unselected=True).not_selected == 1
    limited = mix.find("needle", limit=2, times=1)
    assert ({hit.record for hit in limited}, limited.total, {len(hit.positions) for hit in limited}) == ({0, 1}, 5, {1})


def test_steps_are_the_loaders(run):
    _, mix = run
    loader = gl.BatchLoader(mix, local_batch_size=2, rank=1, world_size=2)
    hits = mix.find("<i>a needle", 20).with_steps(loader)
    steps = {position: place.step for hit in hits for position, place in zip(hit.positions, hit.steps, strict=True)}
    assert [steps[position] for position in range(20)] == [
        *[0] * 4,
        *[1] * 4,
        None,
        None,
        *[2] * 4,
        *[3] * 4,
        None,
        None,
    ]
    assert "in no step, by drop_last" in str(hits) and "step 0, rank 1, row 0" in hits._repr_html_()
    with pytest.raises(ValueError, match="hits of a storage have no steps"):
        mix.sources["best"].storage.find("needle").with_steps(loader)


@pytest.mark.parametrize("shuffle", [True, gl.BlockShuffle(2, 2), gl.LengthGrouped()], ids=repr)
def test_a_view_that_is_no_mix_has_the_steps_of_one_epoch(tmp_path, shuffle):
    gl.corpus.build((f"Page {n}." for n in range(30)), tmp_path, workers=1)
    view = gl.DocumentDataset(gl.open_storage(tmp_path)).random_map(lambda sample, _: sample, seed=1)
    loader = gl.BatchLoader(view, list, local_batch_size=3, shuffle=shuffle)
    batches = [[bytes(each["tokens"][:-1].tolist()) for each in batch] for _ in range(2) for batch in loader]
    hits = view.view.find(["Page 17.", "Page 4."])
    for epoch, located in enumerate([hits.with_steps(loader), hits.with_steps(loader, epoch=1)]):
        places = [place for hit in located for place in hit.steps]
        assert [batches[place.step][place.row] for place in places] == [b"Page 17.", b"Page 4."]
        assert {place.epoch for place in places} == {epoch}


def test_steps_need_a_loader_that_reads_the_same_run(run):
    _, mix = run
    hits = pickle.loads(pickle.dumps(mix.amend(4, skip=1).find("Page 1")))
    assert hits.with_steps(gl.BatchLoader(mix.amend(4, skip=1).map(dict), shuffle=True))[0].steps
    hits = mix.find("Page 1")
    for other in (replace(mix, seed=1), mix.amend(4, skip=1), mix.sources["best"], gl.Subset(mix, range(1, 9))):
        with pytest.raises(ValueError, match="does not read the view that was searched"):
            hits.with_steps(gl.BatchLoader(other))
    with pytest.raises(TypeError, match="loader must be a BatchLoader"):
        hits.with_steps(4)


def test_a_view_does_not_answer_for_data_that_has_since_changed(tmp_path):
    gl.corpus.build(iter(["warp"]), tmp_path)
    mix = gl.MixedDataset({"a": gl.DocumentDataset(gl.open_storage(tmp_path))}, {"a": 1}, num_samples=2)
    mix = mix.amend(1, num_samples=3)
    assert mix.find("warp")
    gl.corpus.build(iter(["warp"]), tmp_path)
    assert mix.find("warp")
    gl.corpus.build(iter(["weft"]), tmp_path, overwrite=True)
    for look in (mix.describe, partial(mix.explain, 0), partial(mix.find, "weft")):
        with pytest.raises(gl.ShardCorruptError, match="has changed since.*make the view and its sources again"):
            look()
    assert replace(mix).find("weft")[0].positions == [0, 1, 2]


def test_a_view_does_not_answer_for_other_data_than_its_loader_read(tmp_path):
    def make_mix():
        return gl.MixedDataset({"a": gl.DocumentDataset(gl.open_storage(tmp_path))}, {"a": 1}, num_samples=1)

    gl.corpus.build(iter(["warp"]), tmp_path)
    mix = make_mix()
    assert len(list(gl.BatchLoader(mix.map(dict)))) == 1
    gl.corpus.build(iter(["weft"]), tmp_path, overwrite=True)
    assert len(list(gl.BatchLoader(mix))) == 1  # A second loader does not make the view forget the first.
    views = [mix, mix.sources["a"], mix.map(dict), mix.amend(1, num_samples=2)]
    for look in [*(partial(view.explain, 0) for view in views), mix.report, partial(mix.positions_of, "a", 0)]:
        with pytest.raises(gl.ShardCorruptError, match="has changed since this view was first used"):
            look()
    assert "weft" in str(make_mix().explain(0))


def test_hits_and_traces_name_no_document_of_data_that_has_since_changed(tmp_path):
    def make_mix():
        return gl.MixedDataset({"a": gl.DocumentDataset(storage)}, {"a": 1}, num_samples=1)

    gl.corpus.build(iter(["warp"]), tmp_path)
    storage = gl.open_storage(tmp_path)
    (hit,), (trace,) = storage.find("warp"), make_mix().explain(0).documents
    assert storage.text(hit) == storage.text(trace) == "warp"
    gl.corpus.build(iter(["weft", "warp"]), tmp_path, overwrite=True)
    for use in (storage.text, storage.__getitem__, lambda named: storage.take([named])):
        for named in (hit, trace):
            with pytest.raises(gl.SelectionError, match="has changed since document 0 was found"):
                use(named)
    with pytest.raises(gl.SelectionError, match="has changed since document 0 was found"):
        make_mix().positions_of("a", trace)


def test_steps_are_refused_for_a_run_that_is_further_than_the_default_search(corpus):
    mix = gl.MixedDataset({"a": gl.DocumentDataset(corpus[1])}, {"a": 1}, num_samples=4)
    loader = gl.BatchLoader(mix, local_batch_size=2)
    list(loader)
    assert mix.find("a").with_steps(loader).until == 4
    list(loader)
    with pytest.raises(ValueError, match=r"at position 8, but only the first 4.*until=loader.state_dict\(\)"):
        mix.find("a").with_steps(loader)
    assert [mix.find("a", until).with_steps(loader).until for until in (4, loader.state_dict())] == [4, 8]


def test_until_is_a_position_a_state_or_a_file(corpus, tmp_path):
    _, one, two = corpus
    mix, other = (gl.MixedDataset({"a": gl.DocumentDataset(data)}, {"a": 1}, num_samples=10) for data in (one, two))
    with gl.BatchLoader(mix, local_batch_size=3) as loader:
        next(iter(loader))
        state = loader.state_dict()
    trainer = {"stateful_callbacks": {"GuideLoomPosition": {"attributes": {"position": state}}}}
    (tmp_path / "trainer_state.json").write_text(json.dumps(trainer))
    for until in (3, "3", state, trainer, tmp_path, str(tmp_path / "trainer_state.json")):
        assert mix.find("a", until).until == mix.describe(until).samples == 3
    assert not any(hit.positions for hit in mix.find("a", 0))
    with pytest.raises(gl.CheckpointError, match="another run"):
        other.find("a", state)
    with pytest.raises(gl.CheckpointError, match="version is 2.0, but must be a whole number"):
        mix.find("a", state | {"version": 2.0})
    with pytest.raises(gl.CheckpointError, match="until must be a position"):
        mix.find("a", state | {"epoch": float("inf")})
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(gl.CheckpointError, match="holds no loader's state"):
        mix.find("a", tmp_path / "other.json")
    with pytest.raises(ValueError, match="until needs a mix"):
        gl.DocumentDataset(one).find("a", 3)


def test_sequences_are_not_passed_over_in_silence(corpus):
    own = gl.SequenceDataset(["abc"])
    with pytest.raises(gl.SchemaError, match="only storages"):
        own.find("a")
    mix = gl.MixedDataset({"own": own, "stored": gl.DocumentDataset(corpus[1])}, {"own": 1, "stored": 1}, num_samples=4)
    with pytest.raises(gl.SchemaError, match=r"sources \['own'\].*positions_of"):
        mix.find("a")


def test_a_sample_that_comes_in_many_passes_is_traced_once(corpus, monkeypatch):
    documents, one, _ = corpus
    mix = gl.MixedDataset({"a": gl.DocumentDataset(one.take([0, 1]))}, {"a": 1}, num_samples=2000)
    traces, make = [], gl.Trace.__init__
    monkeypatch.setattr(gl.Trace, "__init__", lambda *given: traces.append(1) or make(*given))
    hit = mix.find(documents[one.storage_dir][0])[0]
    assert len(hit.positions) == 1000 and 0 < len(traces) < 10


def test_a_view_of_a_url_is_read_with_its_storage_options(run):
    recipe, _ = run
    with Front(folder=recipe.parent) as front:
        options = {"headers": {"X-Key": "secret"}}
        view = gl.DocumentDataset(gl.open_storage(f"http://127.0.0.1:{front.port}/best", storage_options=options))
        results = view.describe(), view.explain(1), view.find("Page 2")
    assert results[1].documents[0].text.startswith("Page 2") and results[2][0].positions == [1]
    assert {seen.headers["X-Key"] for seen in front.seen} == {"secret"}
    assert not any("secret" in f"{result} {result._repr_html_()} {result.to_dict()}" for result in results)
