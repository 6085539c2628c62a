import asyncio
import pickle
from collections import Counter
from fractions import Fraction
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from states_support import version_1_state
from support import cli, counting_storage, token_storage
from views_support import as_lists, masked_storage, numbered_documents, numbered_view, numbers

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    ConcatDataset,
    DocumentDataset,
    DocumentJsonFormat,
    DocumentNumpyFormat,
    DocumentStorage,
    MixedDataset,
    PackedDataset,
    SourceReport,
    StreamDataset,
    StreamSpanFormat,
    StreamWithMetaStorage,
    Subset,
    open_storage,
)
from guideloom.errors import CheckpointError, SchemaError

LENGTHS = {"a": 7, "b": 50, "c": 5000, "d": 1, "e": 300}


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    """The samples of "a" are numbered from 0, those of "b" from 10,000, and so on."""
    folder = tmp_path_factory.mktemp("sources")
    return {name: numbered_view(folder / name, size, 10_000 * n) for n, (name, size) in enumerate(LENGTHS.items())}


def mix_of(views, weights, num_samples, **options):
    names = weights if isinstance(weights, dict) else [name for _, stage in weights for name in stage]
    return MixedDataset({name: views[name] for name in names}, weights, num_samples=num_samples, **options)


def drawn(view, indices=None):
    with view.sync_reader() as reader:
        return numbers([reader.read_batch(range(len(view)) if indices is None else indices)])[0]


def counted(samples):
    return Counter("abcde"[sample // 10_000] for sample in samples)


def assert_whole_passes(samples):
    for number, length in enumerate(LENGTHS.values()):
        own = [sample for sample in samples if sample // 10_000 == number]
        passes = [own[start : start + length] for start in range(0, len(own), length)]
        assert all(len(set(one)) == len(one) for one in passes)


def test_the_order_is_frozen(views):
    mix = mix_of(views, [(0, {"a": 0.5, "b": 0.2, "c": 0.3}), (10, {"a": 1, "c": 2})], 16, seed=3)
    first = [10020, 24240, 6, 10013, 3, 4, 1, 22176, 22127, 5, 23451, 0, 23722, 24363, 21067, 2]
    second = [1, 20630, 10025, 5, 22802, 10047, 20139, 0, 6, 2, 23529, 3, 22037, 23501, 4, 21059]
    assert drawn(mix, range(32)) == first + second
    huge = mix_of(views, {"a": 1, "b": 2, "c": 4}, 2**50)
    assert drawn(huge, range(2**49, 2**49 + 6)) == [22081, 10031, 20485, 4, 24143, 10027]
    state = version_1_state(mix)
    assert state["view"] == "MixedDataset(num_samples=16, seed=3, weights=a4b3522eed475d94)"
    assert state["data_fingerprint"] == "219b645fcb72ee68bb96af52abd1b1ca"


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=5).filter(any), st.integers(1, 700), st.integers(0, 9))
def test_proportions_are_exact_and_passes_are_whole(views, parts, num_samples, seed):
    weights = dict(zip(LENGTHS, parts, strict=False))
    mix = mix_of(views, weights, num_samples, seed=seed)
    samples = drawn(mix, range(2 * num_samples))
    assert_whole_passes(samples)
    counts = counted(samples[:num_samples])
    assert counted(samples[num_samples:]) == counts
    assert mix.report() == {name: SourceReport(counts[name], counts[name] / LENGTHS[name]) for name in weights}
    for number, name in enumerate(weights):
        assert abs(counts[name] - Fraction(weights[name] * num_samples, sum(parts))) < 1
        so_far = np.cumsum(np.array(samples[:num_samples]) // 10_000 == number)
        assert np.abs(so_far - np.arange(1, num_samples + 1) * counts[name] / num_samples).max() < 4
    if any(weight and not counts[name] for name, weight in weights.items()):
        with pytest.raises(ValueError, match="worth less than one"):
            mix[0]
    else:
        assert [int(mix[index]["input_ids"][0]) for index in range(num_samples)[-3:]] == samples[:num_samples][-3:]


def test_the_tiniest_weight_gets_its_share(views):
    assert counted(drawn(mix_of(views, {"c": 0.99999, "a": 0.00001}, 200_000))) == {"c": 199_998, "a": 2}
    huge = mix_of(views, {"c": 1, "a": 1e-14}, 10**15)
    assert huge.report()["a"].samples == 10


@pytest.mark.parametrize("start", [0, 9 * 10**14, 10**15 - 3000])
def test_a_huge_mix_is_exact_anywhere(views, start):
    samples = drawn(mix_of(views, {"a": 0.123456789, "c": 0.876543211}, 10**15), range(start, start + 3000))
    assert abs(counted(samples)["a"] - 370.37) < 4
    small = [sample for sample in samples if sample < 10_000]
    assert any(all(len(set(small[n : n + 7])) == 7 for n in range(first, 350, 7)) for first in range(7))


@pytest.mark.parametrize(("weights", "world_size"), [((1, 1), 2), ((1, 3), 4), ((2, 3), 5), ((1, 63), 64)])
def test_every_rank_sees_every_source_in_proportion(views, weights, world_size):
    mix, share = mix_of(views, dict(zip("ab", weights, strict=True)), 4000 * world_size), weights[0] / sum(weights)
    for rank in range(0, world_size, 1 + world_size // 8):
        (batch,) = numbers(BatchLoader(mix, local_batch_size=4000, rank=rank, world_size=world_size))
        assert abs(counted(batch)["a"] - 4000 * share) < 4 * (4000 * share * (1 - share)) ** 0.5


def test_each_pass_has_a_new_order(views):
    samples = np.array(drawn(mix_of(views, {"b": 1}, 50 * 400))).reshape(400, 50) - 10_000
    assert (np.sort(samples) == np.arange(50)).all() and len(set(map(tuple, samples))) == 400
    assert len(set(samples[:, 0])) > 45
    assert drawn(mix_of(views, {"b": 1}, 50, seed=1)) != drawn(mix_of(views, {"b": 1}, 50))


def test_equal_mixes_have_one_order_however_they_are_written(views):
    assert drawn(mix_of(views, {"a": 0.7, "b": 0.3}, 45)) == drawn(mix_of(views, {"b": np.int64(3), "a": 7}, 45))


@pytest.mark.parametrize("shuffle", [False, True])
def test_stages_survive_the_loader_and_epochs_go_on(views, shuffle):
    mix = mix_of(views, [(0, {"e": 1}), (40, {"e": 1, "b": 3}), (80, {"a": 1})], 100)
    loader = BatchLoader(mix, local_batch_size=20, shuffle=shuffle)
    epochs = [list(chain(*numbers(loader))) for _ in range(4)]
    for samples in epochs:
        stages = counted(samples[:40]), counted(samples[40:80]), counted(samples[80:])
        assert stages == ({"e": 40}, {"e": 10, "b": 30}, {"a": 20})
    assert epochs[0] == drawn(mix)
    assert_whole_passes(list(chain(*epochs)))

    ids, batch = loader.sample_ids(0), numbers(loader)[0]
    with mix.sync_reader() as reader:
        assert ids == list(range(400, 420)) and numbers([reader.read_batch(ids)]) == [batch]
        assert reader.trace(ids[3])[0].start == 2 * (batch[3] - 40_000)
        with pytest.raises(IndexError):
            reader[100]


def test_other_views_do_not_undo_stages(views):
    part = Subset(mix_of(views, [(0, {"a": 1}), (5, {"b": 1})], 20), range(10))
    loader = BatchLoader(part, local_batch_size=5)
    assert numbers(loader) == numbers(loader) == [drawn(part)[:5], drawn(part)[5:]]
    with pytest.raises(ValueError, match="undo the stages"):
        next(iter(BatchLoader(ConcatDataset([part]), shuffle=True)))
    with pytest.raises(ValueError, match="undo the stages"):
        len(MixedDataset({"part": part}, {"part": 1}, num_samples=5))


def test_a_mix_within_a_mix_goes_on_in_its_own_order(views):
    inner = mix_of(views, {"b": 1, "e": 1}, 10)
    outer = MixedDataset({"inner": inner, "a": views["a"]}, {"inner": 3, "a": 1}, num_samples=80)
    assert [sample for sample in drawn(outer) if sample >= 10_000] == drawn(inner, range(60))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "parallel_method": "process"}])
def test_resume_in_a_later_epoch_on_other_world_sizes(views, options):
    mix = mix_of(views, [(0, {"a": 1, "c": 2}), (50, {"b": 1, "c": 1})], 120)
    loader = BatchLoader(mix, local_batch_size=3, rank=0, world_size=4)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches), next(batches)
    for rank in range(3):
        with BatchLoader(
            pickle.loads(pickle.dumps(mix)), local_batch_size=4, rank=rank, world_size=3, **options
        ) as new:
            new.load_state_dict(loader.state_dict())
            assert list(chain(*numbers(new))) == drawn(mix, range(144 + rank, 240, 3))


def test_a_checkpoint_knows_the_mix(views):
    state = BatchLoader(mix_of(views, {"a": 1, "b": 1}, 20)).state_dict()
    for other in (
        mix_of(views, {"a": 1, "b": 3}, 20),
        mix_of(views, {"a": 1, "b": 1}, 20, seed=1),
        mix_of({"a": views["a"], "b": views["c"]}, {"a": 1, "b": 1}, 20),
    ):
        with pytest.raises(CheckpointError):
            BatchLoader(other).load_state_dict(state)


def unlike_sources(folder):
    """Yield pairs of views that may share a batch."""
    masked, _ = masked_storage(folder / "masked", [[5, 9, 2], [30, 1, 4]])
    plain = token_storage(folder / "plain", numbered_documents([[3, 3, 20], [7]]))
    twos, threes = (token_storage(folder / str(n), numbered_documents([[n] * 4])) for n in (2, 3))
    yield (
        CausalLMDataset(plain, 6, shift_labels=True, document_masking=True),
        PackedDataset(masked, 6, shift_labels=True, overflow="split"),
    )
    yield (
        PackedDataset(plain, 6, shift_labels=True),
        CausalLMDataset(plain, 6, shift_labels=True, document_masking=True),
    )
    yield CausalLMDataset(plain, 4, shift_labels=False), CausalLMDataset(masked, 4, shift_labels=False)
    yield StreamDataset(plain, 3), StreamDataset(twos, 3)
    yield DocumentDataset(twos), DocumentDataset(threes)
    yield DocumentDataset(twos), Subset(DocumentDataset(twos), [3, 0])
    spans = StreamWithMetaStorage(folder / "spans", StreamSpanFormat([("tokens", "u2")]))
    arrays = DocumentStorage(folder / "arrays", DocumentNumpyFormat())
    for storage, extra in (spans, {"spans": [(1, "x"), (2, "y")]}), (arrays, {}):
        with storage.sync_writer() as writer:
            writer.extend(0, ({"tokens": np.arange(n, n + 3), **extra} for n in range(5)))
    yield StreamDataset(spans, 2), StreamDataset(spans, 2)
    yield DocumentDataset(arrays), DocumentDataset(arrays)


def test_batches_of_any_kind_of_view_equal_its_samples(tmp_path):
    kinds = []
    for first, second in unlike_sources(tmp_path):
        sources = {"first": first, "both": ConcatDataset([second, first])}
        mix = MixedDataset(sources, {"first": 1, "both": 2}, num_samples=100)
        found = []
        for batch in BatchLoader(mix, local_batch_size=3, drop_last=False):
            if isinstance(batch, list):
                found += map(as_lists, batch)
            else:
                found += [dict(zip(batch, row, strict=True)) for row in zip(*as_lists(batch).values(), strict=True)]
        assert found == list(map(as_lists, mix))
        assert {str(sample) for sample in found} == {str(as_lists(sample)) for sample in chain(first, second)}
        with mix.sync_reader() as reader:
            assert type(reader.read_batch([])) is type(batch)
        kinds.append(type(batch))
    assert kinds == [dict] * 4 + [list] + [dict] * 3


def test_documents_mix_through_an_async_reader(tmp_path):
    sources = {name: DocumentDataset(DocumentStorage(tmp_path / name, DocumentJsonFormat())) for name in "xy"}
    for name, view in sources.items():
        with view.storage.sync_writer() as writer:
            writer.extend(0, [name, name * 2])

    async def read():
        async with MixedDataset(sources, {"x": 1, "y": 1}, num_samples=4).async_reader() as reader:
            return await reader.read_batch(range(4))

    assert sorted(asyncio.run(read())) == ["x", "xx", "y", "yy"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "b": -1}, "source 'b' is -1"),
        ({"a": float("nan"), "b": 1}, "source 'a' is nan"),
        ({"a": 1, "b": float("inf")}, "source 'b' is inf"),
        ({"a": 1, "b": "1"}, "source 'b' must be a number"),
        ({"a": 0, "b": 0.0}, "All weights"),
        ({"a": 1}, r"lacks \['b'\]"),
        ({"a": 1, "b": 1, "z": 1}, r"has \['z'\]"),
        ([0.5, 0.5], "dict by source name"),
        ([], "must start at 0"),
        ([(1, {"a": 1, "b": 1})], "must start at 0"),
        ([(0, {"a": 1}), (0, {"b": 1})], "rise"),
        ([(0, {"a": 1}), (10, {"b": 1})], "below num_samples"),
    ],
)
def test_bad_weights_are_refused(views, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MixedDataset({"a": views["a"], "b": views["b"]}, weights, num_samples=10)


def test_bad_sources_are_refused_by_name(views):
    storage = views["a"].storage
    for source, error, message in [
        (Subset(views["a"], []), ValueError, "'bad' has no samples"),
        (storage, TypeError, "'bad' must be a view"),
        (CausalLMDataset(storage, 3, shift_labels=False), SchemaError, "'bad' are 3 input_ids"),
        (CausalLMDataset(storage, 2, shift_labels=True), SchemaError, "'bad' are 2 input_ids with shifted labels"),
        (StreamDataset(storage, 2), SchemaError, "'bad' are windows"),
    ]:
        with pytest.raises(error, match=message):
            len(MixedDataset({"a": views["a"], "bad": source}, {"a": 1, "bad": 1}, num_samples=10))


def test_sources_of_different_tokenizers_are_refused(tmp_path, views):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"hi": 0, "<|endoftext|>": 1}, unk_token="hi"))
    words.add_special_tokens(["<|endoftext|>"])
    words.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "in.jsonl").write_text('{"text": "hi"}\n' * 5)
    built = {}
    for name, tokenizer in {"bytes": "bytes", "words": tmp_path / "tokenizer.json"}.items():
        cli("build", tmp_path / "in.jsonl", "-o", tmp_path / name, "--tokenizer", tokenizer)
        built[name] = CausalLMDataset(open_storage(tmp_path / name), 2, shift_labels=False)
    with pytest.raises(SchemaError, match="tokenizer of source 'bytes' .* that of source 'words'"):
        len(MixedDataset(built, {"bytes": 1, "words": 1}, num_samples=4))
    with pytest.raises(SchemaError, match="one tokenizer"):
        len(ConcatDataset([ConcatDataset([views["a"], built["bytes"]]), Subset(built["words"], [0])]))


def test_a_mix_of_windows_that_cross_shards_matches_its_samples(tmp_path):
    sizes = {"a": [400, 3, 599], "b": [101, 202, 303]}
    sources = {name: StreamDataset(counting_storage(tmp_path / name, own), 7) for name, own in sizes.items()}
    mix = MixedDataset(sources, {"a": 2, "b": 1}, num_samples=2000)
    with BatchLoader(mix, local_batch_size=4) as loader:
        assert [row for batch in loader for row in batch["tokens"].tolist()] == [s["tokens"].tolist() for s in mix]
