import json
import pickle
import tracemalloc
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from states_support import version_1_state
from support import python, token_storage
from views_support import numbered_view, numbers

from guideloom import BatchLoader, CausalLMDataset, ConcatDataset, MixedDataset, Subset, View, train_validation_split
from guideloom.errors import CheckpointError


@pytest.fixture(scope="module")
def view(tmp_path_factory):
    return numbered_view(tmp_path_factory.mktemp("data"), 20)


def listed(view):
    return [int(sample["input_ids"][0]) for sample in view]


@given(st.lists(st.one_of(st.slices(20), st.lists(st.integers(-20, 19))), min_size=1, max_size=4))
def test_subsets_and_concatenations_equal_those_of_lists(view, choices):
    expected = np.concatenate([np.arange(20)[choice] for choice in choices]).tolist()
    joined = pickle.loads(pickle.dumps(ConcatDataset(Subset(view, choice) for choice in choices)))
    assert listed(joined) == expected
    if expected:
        assert list(chain(*numbers(BatchLoader(joined, local_batch_size=2, drop_last=False)))) == expected
        with joined.sync_reader() as reader:
            assert reader.trace(-1)[0].start == 2 * expected[-1]


@pytest.mark.parametrize("indices", [range(21), range(-1, 3), [0, 20], [-21], [0.5], [True, False], 5, [[1]]])
def test_bad_subsets_are_refused(view, indices):
    with pytest.raises((IndexError, TypeError)):
        len(Subset(view, indices))


def test_a_checkpoint_knows_the_part(view):
    parts = [Subset(view, range(4)), Subset(view, range(1, 5)), Subset(view, [3, 1, 2, 0]), Subset(view, [3, 2, 1, 0])]
    parts += [train_validation_split(view, 4, seed=seed, by="sample")[1] for seed in (0, 1)]
    parts += [ConcatDataset([Subset(view, [a]), Subset(view, range(3))]) for a in (0, 1)]
    states = [BatchLoader(part).state_dict() for part in parts]
    assert len({json.dumps(state) for state in states}) == len(parts)
    texts = [version_1_state(parts[number])["view"] for number in (1, 2, 4, 6)]
    assert [text.replace(version_1_state(view)["view"], "V") for text in texts] == [
        "Subset(V, 4 from 1 by 1)",
        "Subset(V, 4 indices af54ed86f089394f)",
        "Subset(Subset(V, shuffled by seed 0), 4 from 0 by 1)",
        "ConcatDataset(2 views)",
    ]
    with pytest.raises(CheckpointError):
        BatchLoader(parts[4]).load_state_dict(states[5])


def test_a_view_splits_into_views(view):
    train, validation = train_validation_split(view, 0.25, seed=1, by="sample")
    assert isinstance(train, View) and listed(validation) == [3, 12, 0, 17, 18]
    assert sorted(listed(train) + listed(validation)) == list(range(20))
    assert list(map(listed, train_validation_split(view, 3, shuffle=False, by="sample"))) == [
        list(range(3, 20)),
        [0, 1, 2],
    ]


def test_a_split_takes_constant_memory(tmp_path):
    huge = CausalLMDataset(token_storage(tmp_path, [[np.zeros(10**7 + 1, np.uint16)]]), 1, shift_labels=True)
    tracemalloc.start()
    train, validation = train_validation_split(huge, 0.01, by="sample")
    batch = next(iter(BatchLoader(train, local_batch_size=4, shuffle=True)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(validation), len(batch["labels"])) == (10**5, 4)
    assert peak < 10**6 and len(pickle.dumps(train)) < 3000


def test_a_mix_is_split_only_where_that_is_sound(view):
    train, validation = train_validation_split(MixedDataset({"a": view}, {"a": 1}, num_samples=20), 5, by="sample")
    assert not set(listed(train)) & set(listed(validation))
    with pytest.raises(ValueError, match="repeats source 'a'"):
        train_validation_split(MixedDataset({"a": view}, {"a": 1}, num_samples=21), 5)
    with pytest.raises(ValueError, match="undo the stages"):
        train_validation_split(MixedDataset({"a": view, "b": view}, [(0, {"a": 1}), (5, {"b": 1})], num_samples=9), 2)


def test_a_sequence_splits_by_numpys_permutation():
    source = [{"id": number} for number in range(10)]
    order = [source[index] for index in np.random.default_rng(42).permutation(10)]
    train, validation = train_validation_split(source, 0.25, seed=42)  # 2.5 rounds to 2.
    assert (list(train), list(validation)) == (order[2:], order[:2])
    assert train[-1] is order[-1] and list(train[1:6:2]) == order[3:8:2]
    assert [list(part) for part in train_validation_split(range(4), 1, shuffle=False)] == [[1, 2, 3], [0]]
    with pytest.raises(IndexError):
        validation[2]


@pytest.mark.slow
def test_a_split_sequence_resumes_in_a_new_process():
    loader = BatchLoader(train_validation_split(list(range(30)), 5)[0], local_batch_size=5, shuffle=True)
    batches = iter(loader)
    next(batches)
    code = """
        import json, sys, guideloom
        train, _ = guideloom.train_validation_split(list(range(30)), 5)
        loader = guideloom.BatchLoader(train, local_batch_size=5, shuffle=True)
        loader.load_state_dict(json.loads(sys.argv[1]))
        print([batch.tolist() for batch in loader])
    """
    state = loader.state_dict()
    assert json.loads(python(code, json.dumps(state)).stdout) == [batch.tolist() for batch in batches]
    with pytest.raises(CheckpointError, match="fingerprint"):
        BatchLoader(train_validation_split(list(range(30)), 5, seed=1)[0], shuffle=True).load_state_dict(state)


@pytest.mark.parametrize(
    ("source", "size", "error"),
    [
        *[(range(10), size, ValueError) for size in (0, 10, -1, 1.0, 2.0, 0.01, 0.99, float("nan"))],
        *[(range(10), size, TypeError) for size in (True, "0.1", None)],
        *[(source, 1, TypeError) for source in ("text", {1: 2, 3: 4}, iter([1, 2]))],
    ],
)
def test_bad_splits_are_refused(source, size, error):
    with pytest.raises(error, match="validation_size|source"):
        train_validation_split(source, size)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_ranks_last_batch_of_joined_views_may_be_empty(view, prefetch):
    joined = ConcatDataset([Subset(view, range(6)), Subset(view, range(10, 13))])
    batches = list(BatchLoader(joined, local_batch_size=2, drop_last=False, rank=1, world_size=2, prefetch=prefetch))
    assert numbers(batches) == [[1, 3], [5, 11], []]
    assert (batches[2]["labels"].shape, batches[2]["labels"].dtype) == ((0, 2), np.int64)


def test_repeats_in_an_inner_mix_forbid_a_split(view):
    inner = MixedDataset({"a": view}, {"a": 1}, num_samples=100)
    outer = MixedDataset({"inner": inner}, {"inner": 1}, num_samples=50)
    for holder in (outer, Subset(inner, range(50)), ConcatDataset([view, inner])):
        with pytest.raises(ValueError, match="repeats source 'a'"):
            train_validation_split(holder, 5)


def test_a_storage_splits_by_records(tmp_path):
    parts = train_validation_split(token_storage(tmp_path, [[[1, 2], []], [[3]]]), 1, shuffle=False)
    assert [[record["tokens"].tolist() for record in part] for part in parts] == [[[], [3]], [[1, 2]]]


def test_pandas_is_split_and_loaded_by_position():
    import pandas

    frame = pandas.DataFrame({"n": [5, 6, 7]}, index=[2, 1, 0])
    assert list(train_validation_split(frame, 1, shuffle=False)[1]) == [{"n": 5}]
    assert list(train_validation_split(frame["n"], 1, shuffle=False)[0]) == [6, 7]
    assert next(iter(BatchLoader(frame["n"], local_batch_size=3))).tolist() == [5, 6, 7]
