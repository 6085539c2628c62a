"""Ordinary mistakes with views, mixes and checkpoints: none may pass without a word."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import token_storage

import guideloom as gl
from guideloom.errors import CheckpointError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def numbered(path, first, count, length=1):
    return gl.StreamDataset(token_storage(path, [[np.arange(first, first + count)]]), length)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    return {name: numbered(folder / name, 1000 * n, 200) for n, name in enumerate(["news", "law", "poems"])}


def mix(views, *names, num_samples=60, seed=0, **weights):
    weights = dict.fromkeys(names, 1) | weights
    return gl.MixedDataset({name: views[name] for name in weights}, weights, num_samples=num_samples, seed=seed)


def mix_of(*views, num_samples=40):
    sources = {f"part {number}": view for number, view in enumerate(views)}
    return gl.MixedDataset(sources, dict.fromkeys(sources, 1), num_samples=num_samples)


def values(samples):
    return [int(value) for sample in samples for value in sample["tokens"].ravel()]


def state_after(view, steps, batch_size=10):
    loader = gl.BatchLoader(view, local_batch_size=batch_size)
    list(islice(gl.infinite_batches(loader), steps))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("seed", [0, 1])
def test_a_split_of_mixes_that_share_samples_is_refused(views, seed):
    first, second = mix(views, "news", "law", num_samples=300), mix(views, "news", "poems", num_samples=300, seed=seed)
    for joined in gl.ConcatDataset([first, second]), mix_of(first, second, num_samples=500):
        with pytest.raises(ValueError, match="/news' come twice.*Split each source first"):
            gl.train_validation_split(joined, 0.2)


TREES = st.recursive(
    st.sampled_from(["news", "law"]).map(lambda name: ("leaf", name)),
    lambda trees: st.one_of(
        st.tuples(st.just("subset"), trees, st.lists(st.integers(0, 99), min_size=2, max_size=6)),
        st.tuples(st.sampled_from(["concat", "mix"]), trees, trees),
    ),
    max_leaves=4,
)


def grown(views, tree):
    kind, *parts = tree
    if kind == "leaf":
        return gl.Subset(views[parts[0]], range(12))
    if kind == "subset":
        view = grown(views, parts[0])
        return gl.Subset(view, [index % len(view) for index in parts[1]])
    left, right = (grown(views, part) for part in parts)
    return gl.ConcatDataset([left, right]) if kind == "concat" else mix_of(left, right, num_samples=4)


@given(TREES)
def test_a_split_is_refused_exactly_if_a_sample_comes_twice(views, tree):
    view = grown(views, tree)
    with view.sync_reader() as reader:
        drawn = values(reader)
    try:
        gl.train_validation_split(view, 1, by="sample")
    except ValueError:
        assert len(set(drawn)) < len(drawn)
    else:
        assert len(set(drawn)) == len(drawn)


def test_a_split_of_two_views_of_the_same_tokens_warns(views):
    storage = views["news"].storage
    joined = gl.ConcatDataset(
        [
            gl.CausalLMDataset(storage, 4, shift_labels=True, document_masking=True),
            gl.PackedDataset(storage, 4, shift_labels=True),
        ]
    )
    with pytest.warns(UserWarning, match="views of the same data"):
        gl.train_validation_split(joined, 5, by="sample")


def test_a_finished_mix_goes_on_into_an_added_stage(views):
    sources = {name: views[name] for name in ("news", "law")}
    longer = gl.MixedDataset(sources, [(0, {"news": 1}), (60, {"law": 1})], num_samples=90)
    loader = gl.BatchLoader(longer, local_batch_size=10)
    with pytest.warns(UserWarning, match="num_samples was 60 and is now 90"):
        loader.load_state_dict(state_after(mix(views, "news", law=0), 6), strict=False)
    assert (loader.epoch, values(loader)) == (0, values(longer[60:]))


def test_a_shorter_mix_goes_on_after_as_many_samples(views):
    loader = gl.BatchLoader(mix(views, "news", num_samples=30), local_batch_size=10)
    with pytest.warns(UserWarning, match="may repeat"):
        loader.load_state_dict(state_after(mix(views, "news"), 11), strict=False)
    assert (loader.epoch, values(loader)) == (3, values(mix(views, "news", num_samples=120)[110:]))


def test_a_position_beyond_shorter_data_does_not_turn_the_epoch(views):
    loader = gl.BatchLoader(gl.Subset(views["news"], range(30)), local_batch_size=10)
    with pytest.warns(UserWarning, match="a Subset was added"):
        loader.load_state_dict(state_after(views["news"], 5), strict=False)
    with pytest.raises(CheckpointError, match="50 samples into epoch 0.*only 30.*set_epoch"):
        next(iter(loader))
    assert loader.epoch == 0
    loader.set_epoch(1)
    assert values(loader) == list(range(30))


def test_a_text_pipeline_follows_the_same_rules(views):
    before = gl.DataPipeline([[n] for n in range(20)], batch_size=8)
    next(iter(before))
    shorter = gl.DataPipeline([[n] for n in range(5)])
    with pytest.warns(UserWarning, match="num_samples was 20"):
        shorter.load_state_dict(before.state_dict(), strict=False)
    with pytest.raises(CheckpointError, match="only 5"):
        list(shorter)

    finished, longer = (gl.DataPipeline(mix(views, "news", num_samples=n), max_length=1) for n in (16, 24))
    list(finished)
    with pytest.warns(UserWarning, match="num_samples was 16"):
        longer.load_state_dict(finished.state_dict(), strict=False)
    assert np.ravel(list(longer)).tolist() == values(longer.source[16:])


def refusal(state, view):
    with pytest.raises(CheckpointError) as caught:
        gl.BatchLoader(view).load_state_dict(state)
    return str(caught.value)


def test_a_refused_restore_says_what_kind_of_thing_changed(views, tmp_path):
    state = state_after(mix(views, "news", "law"), 1)
    longer = refusal(state, mix({**views, "law": numbered(tmp_path, 1000, 201)}, "news", "law"))
    assert "source 'law' has other data: 200 samples then, and 201 now" in longer and "news" not in longer
    reweighted = refusal(state, mix(views, "news", law=2))
    assert "source 'law': weight was 50%" in reweighted and "has other data" not in reweighted
    resized = refusal(state, mix(views, "news", "law", num_samples=70))
    assert "num_samples was 60 and is now 70" in resized and "weight" not in resized and "source" not in resized


def test_reordered_sources_are_named_as_the_cause(views):
    state = state_after(mix_of(*views.values()), 1)
    assert "order of `shards` counts" in refusal(state, mix_of(*reversed(views.values())))
    assert "order" not in refusal(state, mix_of(views["news"], views["law"], gl.Subset(views["poems"], range(9))))


def test_a_config_names_its_shards(views):
    pytest.importorskip("torch")

    def loader(**weights):
        shards = {views[name].storage.storage_dir: weight for name, weight in weights.items()}
        return gl.build_dataloader(gl.DataConfig(shards=shards, block_size=4))

    with pytest.raises(CheckpointError, match="order of `shards` counts"):
        loader(law=1, news=3).load_state_dict(loader(news=3, law=1).state_dict())
    with pytest.raises(ValueError, match="(?s)weight of source '1'.*'1' is .*law"):
        next(iter(loader(news=1e6, law=1)))
