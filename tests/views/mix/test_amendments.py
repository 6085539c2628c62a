"""Runs that change: the past stays, and no token repeats or goes missing."""

import json
import pickle
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import token_storage

import guideloom as gl

UNIT, SIZES = 4, [5, 3, 8, 2, 6, 4, 7, 3]  # The units of each dataset.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Dataset n has the tokens from 100 * (n + 1) on, in records of three, and one to spare for the last label."""
    folder, storages = tmp_path_factory.mktemp("data"), []
    for n, size in enumerate(SIZES):
        tokens = 100 * (n + 1) + np.arange(size * UNIT + 1)
        records = np.split(tokens, range(3, len(tokens), 3))
        storages.append(token_storage(folder / str(n), [records[:2], records[2:]]))
    return storages


def windows(storage, length=2):
    return gl.CausalLMDataset(storage, length, shift_labels=True, document_masking=True)


def tokens_of(number):
    return set(range(100 * (number + 1), 100 * (number + 1) + SIZES[number] * UNIT))


def inputs(mix, start, stop):
    edges = sorted({start, stop, *(at for at, _ in mix.stages if start < at < stop)})  # Lengths may change there.
    with mix.sync_reader() as reader:
        batches = [reader.read_batch(range(*pair)) for pair in pairwise(edges)]
    return [row for batch in batches for row in batch["input_ids"].tolist()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With BlockShuffle")
@pytest.mark.parametrize("shuffle", [None, gl.BlockShuffle(3, 2), gl.BlockShuffle(8, 6)], ids=str)
def test_a_run_against_a_plain_model(data, shuffle):
    class Run(RuleBasedStateMachine):
        """The model knows, for each source, the tokens that its pass has yet to give. It never knows their order."""

        @initialize(seed=st.integers(0, 3), length=st.sampled_from([1, 2, 4]), epoch=st.sampled_from([12, 36, 120]))
        def begin(self, seed, length, epoch):
            self.parts, self.length, self.unused = {"a": [0], "b": [1]}, length, list(range(2, len(SIZES)))
            sources = {name: windows(data[parts[0]], length) for name, parts in self.parts.items()}
            self.mix = gl.MixedDataset(
                sources, {"a": 2, "b": 1}, num_samples=epoch, seed=seed, max_sequence_length=UNIT, shuffle=shuffle
            )
            # The twin excludes nothing, so it shows which tokens the padding stands for.
            self.twin, self.excluded = self.mix, set()
            self.unread = {name: set() for name in self.parts}
            self.past, self.state, self.older = [], None, []

        def amend(self, **change):
            at = self.state or 0
            self.older.append((self.mix, len(self.past)))
            self.mix, self.twin = self.mix.amend(at, **change), self.twin.amend(at, **change)

        def consume(self, row):
            given = set(row) - {0}
            name = next(name for name, parts in self.parts.items() if min(given) // 100 - 1 in parts)
            if not self.unread[name]:
                self.unread[name] = set().union(*map(tokens_of, self.parts[name]))
            assert given <= self.unread[name]
            self.unread[name] -= given

        @rule(ranks=st.sampled_from([1, 2, 3]), size=st.sampled_from([1, 2]), steps=st.integers(1, 6))
        def train(self, ranks, size, steps):
            shares, start = [], len(self.past)
            for rank in range(ranks):
                with gl.BatchLoader(
                    self.mix, local_batch_size=size, rank=rank, world_size=ranks, drop_last=False
                ) as loader:
                    if self.state:
                        loader.load_state_dict(self.state)
                    shares.append([row for batch in islice(loader, steps) for row in batch["input_ids"].tolist()])
                    state, stop = loader.state_dict(), loader.position
            self.state = json.loads(json.dumps(state))
            for at, whole in enumerate(inputs(self.twin, start, stop)):
                self.past.append(shares[at % ranks][at // ranks])
                assert self.past[-1] == [0 if token in self.excluded else token for token in whole]
                self.consume(whole)

        @rule(weights=st.lists(st.integers(0, 3), min_size=8, max_size=8), adds=st.booleans(), more=st.integers(0, 40))
        def reweigh(self, weights, adds, more):
            change, at = {}, len(self.past)
            if adds and self.unused:
                name = f"new{self.unused[-1]}"
                self.parts[name], self.unread[name] = [self.unused.pop()], set()
                change["add"] = {name: windows(data[self.parts[name][0]], self.length)}
            weights = dict(
                zip(self.parts, [weights[0] + (not any(weights[: len(self.parts)])), *weights[1:]], strict=False)
            )
            self.amend(weights=weights, num_samples=at + more if more else None, **change)
            end = (at // len(self.mix) + 1) * len(self.mix)
            drawn = Counter(max(row) // 100 - 1 for row in inputs(self.twin, at, end))
            for name, weight in weights.items():
                count = sum(drawn[part] for part in self.parts[name])
                assert abs(count - (end - at) * weight / sum(weights.values())) < 1
                assert count == self.mix.report(end)[name].samples - self.mix.report(at)[name].samples

        @precondition(lambda self: self.unused)
        @rule(name=st.sampled_from("ab"))
        def append(self, name):
            self.parts[name].append(part := self.unused.pop())
            if self.unread[name]:
                self.unread[name] |= tokens_of(part)
            self.amend(append={name: windows(data[part], self.length)})

        @rule(count=st.integers(1, 9))
        def skip(self, count):
            at = len(self.past)
            coming = inputs(self.twin, at, at + count + 3)
            self.amend(skip=count)
            assert inputs(self.twin, at, at + 3) == coming[count:]
            for row in coming[:count]:
                self.consume(row)

        @rule(length=st.sampled_from([1, 2, 4]))
        def resize(self, length):
            try:
                later = self.twin.amend(self.state or 0, sequence_length=length)
                len(later.amend(self.state or 0, weights=dict.fromkeys(self.parts, 1)))
            except ValueError as error:
                assert shuffle and "scattered windows" in str(error)
                return
            self.length = length
            self.amend(sequence_length=length)

        @rule(name=st.sampled_from("ab"), record=st.integers(0, 2))
        def exclude(self, name, record):
            part = self.parts[name][-1]
            self.excluded |= {100 * (part + 1) + 3 * record + row for row in range(3)}
            self.older.append((self.mix, len(self.past)))
            self.mix = self.mix.amend(self.state or 0, exclude={name: data[part].take([record])})

        @rule(name=st.sampled_from("ab"), record=st.integers(0, 2))
        def ask(self, name, record):
            trace, stop = gl.Trace(data[self.parts[name][-1]].storage_dir, 0, record, 0, 0), len(self.past) + 15
            with self.mix.sync_reader() as reader:
                holds = [{(part.path, part.record) for part in reader.trace(at)} for at in range(stop)]
            expected = [at for at, parts in enumerate(holds) if (trace.path, record) in parts]
            assert self.mix.positions_of(name, trace, until=stop) == expected

        @invariant()
        def another_past_is_refused(self):
            for mix, at in self.older[-1:]:
                if at < len(self.past):
                    with pytest.raises(gl.CheckpointError, match="amended at"):
                        gl.BatchLoader(mix, drop_last=False).load_state_dict(self.state)

        def teardown(self):
            if hasattr(self, "mix"):
                assert inputs(pickle.loads(pickle.dumps(self.mix)), 0, len(self.past)) == self.past

    run_state_machine_as_test(Run, settings=settings(max_examples=40, stateful_step_count=20, phases=[Phase.generate]))


@pytest.fixture
def mix(data):
    return gl.MixedDataset({"a": windows(data[2]), "b": windows(data[4])}, {"a": 1, "b": 1}, num_samples=24)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "parallel_method": "process"}])
def test_every_target_is_learned_once_across_two_lengths(data, options):
    view = gl.CausalLMDataset(data[2], 1, shift_labels=True)
    mix = gl.MixedDataset({"a": view}, {"a": 1}, num_samples=13, max_sequence_length=4).amend(6, sequence_length=4)
    with gl.BatchLoader(mix, local_batch_size=2, drop_last=False, **options) as loader:
        labels = [batch["labels"] for batch in loader]
    assert [each.shape[1] for each in labels] == [1, 1, 1, 4, 4, 4, 4]
    assert sorted(label for each in labels for label in each.flat if label != -100) == list(range(301, 333))
    with pytest.raises(ValueError, match="sequence_length changes at position 6"):
        list(gl.BatchLoader(mix, local_batch_size=4))


@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("kind", [gl.CausalLMDataset, gl.PackedDataset])
def test_an_excluded_record_leaves_all_else_in_place_under_a_random_map(data, kind, shift):
    view = kind(data[2], 7, shift_labels=shift).random_map(lambda sample, rng: {**sample, "noise": rng.random()})
    mix = gl.MixedDataset({"a": view}, {"a": 1}, num_samples=12)
    later, gone = mix.amend(0, exclude={"a": [1, 5]}), [303, 304, 305, 315, 316, 317]
    for before, after in zip(mix, later, strict=True):
        assert (
            after["input_ids"].tolist() == np.where(np.isin(before["input_ids"], gone), 0, before["input_ids"]).tolist()
        )
        lost = np.isin(before["labels"], gone) | np.isin(before["labels"] - 1, gone)
        assert after["labels"][1:].tolist() == np.where(lost, -100, before["labels"])[1:].tolist()
        assert after["noise"] == before["noise"]
    assert mix.positions_of("a", 5) and not later.positions_of("a", 5)


def test_positions_through_subsets_selections_and_inner_mixes(data):
    inner = gl.MixedDataset(
        {"x": windows(data[2].take([4, 1, 1])), "y": windows(data[0])}, {"x": 2, "y": 1}, num_samples=5
    )
    joined = gl.ConcatDataset(
        [gl.train_validation_split(windows(data[4]), 2)[0], gl.PackedDataset(data[2], 2, shift_labels=True)]
    )
    mix = gl.MixedDataset({"inner": inner, "joined": joined}, {"inner": 1, "joined": 3}, num_samples=150)
    with gl.BatchLoader(mix, local_batch_size=150, with_ids=True) as loader, mix.sync_reader() as reader:
        names = [mix.source_names[number] for number in next(iter(loader))["source_id"]]
        found = [(name, part, at) for at, name in enumerate(names) for part in reader.trace(at)]
    for name, part, _ in found[::7]:
        same = {at for other, each, at in found if (other, each.path, each.record) == (name, part.path, part.record)}
        assert mix.positions_of(name, part) == sorted(same)


@pytest.mark.parametrize("at", [0, 3, 4])
def test_positions_in_a_source_that_grew_before_its_first_draw(data, at):
    a, b, more = (gl.DocumentDataset(storage) for storage in data[:3])
    mix = gl.MixedDataset({"a": a, "b": b}, [(0, {"a": 1}), (4, {"b": 1})], num_samples=4 + len(b) + len(more))
    mix = mix.amend(at, append={"b": more})
    with mix.sync_reader() as reader:
        for position in range(4, len(mix)):
            assert mix.positions_of("b", *reader.trace(position)) == [position]


def test_a_finished_run_goes_on_and_source_ids_stay(mix, data):
    loader = gl.BatchLoader(mix, local_batch_size=4)
    list(loader)
    stages = [(24, {"a": 1, "b": 0, "A": 1}), (32, {"b": 1})]
    later = mix.amend(loader.state_dict(), weights=stages, add={"A": windows(data[0])}, num_samples=36)
    resumed = gl.BatchLoader(later, local_batch_size=4, with_ids=True)
    resumed.load_state_dict(loader.state_dict())
    ids = np.concatenate([batch["source_id"] for batch in resumed]).tolist()
    assert (later.source_names, sorted(ids[:8]), ids[8:]) == (["a", "b", "A"], 4 * [0] + 4 * [2], 4 * [1])
    assert later.stages == [
        (0, {"a": 0.5, "b": 0.5}),
        (24, {"a": 0.5, "b": 0, "A": 0.5}),
        (32, {"a": 0, "b": 1, "A": 0}),
    ]
    assert later.report() == {
        "a": gl.SourceReport(16, 1.0),
        "b": gl.SourceReport(16, 16 / 12),
        "A": gl.SourceReport(4, 0.4),
    }


def test_a_skip_does_not_bring_the_first_stage_back(data):
    stages = [(0, {"a": 1}), (8, {"b": 1})]
    mix = gl.MixedDataset({"a": windows(data[2]), "b": windows(data[4])}, stages, num_samples=12).amend(2, skip=3)
    assert [row[0] // 100 for row in inputs(mix, 0, 12)] == 5 * [3] + 7 * [5]


def test_only_the_past_must_agree(mix, data):
    def loader(view):
        return gl.BatchLoader(view, local_batch_size=4)

    planned = loader(mix.amend(4, skip=1).amend(16, skip=2))
    list(islice(planned, 2))
    state = planned.state_dict()
    with pytest.warns(UserWarning, match="was to be amended at 16"):
        loader(mix.amend(4, skip=1).amend(8, skip=5)).load_state_dict(state)
    for other, message in [
        (mix.amend(4, skip=2), "position 4 has other settings"),
        (mix.amend(4, skip=1).amend(7, skip=1), "amended at position 7, which the run has passed"),
    ]:
        with pytest.raises(gl.CheckpointError, match=message):
            loader(other).load_state_dict(state)


def test_an_added_source_takes_the_length_of_the_day_and_an_exclusion_under_a_map_warns(mix, data):
    longer = gl.MixedDataset(mix.sources, {"a": 1, "b": 1}, num_samples=8, max_sequence_length=4).amend(
        2, sequence_length=4
    )
    later = longer.amend(12, add={"c": windows(data[0], 2)}, weights={"a": 0, "b": 0, "c": 1})
    assert (len(inputs(later, 12, 13)[0]), [start for start, _ in later.stages]) == (4, [0, 2, 12])
    mapped = mix.amend(4, append={"a": windows(data[0]).map(dict)})
    with pytest.warns(UserWarning, match="labels at -100"):
        mapped.amend(4, exclude={"a": {1}})


def test_bad_amendments(mix, data):
    for change, message in [
        ({}, "changes nothing"),
        ({"weights": {"a": 1}}, r"lacks \['b'\]"),
        ({"add": {"c": windows(data[0])}}, "needs a weight"),
        ({"append": {"c": windows(data[0])}}, "the sources are"),
        ({"exclude": {"a": data[0].take([0])}}, "does not read"),
        ({"num_samples": 8}, "more than 8"),
        ({"skip": 1, "allow_repeats": True}, "goes with add"),
        ({"sequence_length": 4}, "Source 'a'.*max_sequence_length"),
        ({"append": {"a": windows(data[0], 4)}}, "same settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            len(mix.amend(8, **change))
    with pytest.raises(ValueError, match="in their order"):
        mix.amend(8, skip=1).amend(7, skip=1)
    limited = gl.MixedDataset(mix.sources, {"a": 1, "b": 1}, num_samples=24, max_passes=1)
    assert len(limited) == 24
    with pytest.raises(ValueError, match="passes over source 'b'"):
        len(limited.amend(20, num_samples=28))
    assert len(limited.amend(20, num_samples=28, append={"b": windows(data[0])})) == 28


def test_the_record_loader_resumes_into_an_amendment(mix):
    def records(view, *operations):
        return iter(gl.data.DataLoader(view, operations=operations, batch_size=2))

    list(islice(before := records(mix), 3))
    after = records(mix.amend(before.get_state(), skip=4))
    after.set_state(before.get_state())
    assert next(after)["input_ids"].tolist() == inputs(mix, 10, 12)
    with pytest.raises(gl.CheckpointError, match="amended at position 5"):
        records(mix.amend(5, skip=4)).set_state(before.get_state())
    # This one has given two parts of the record at its offset, so that may not change.
    thrice = gl.data.FlatMap(lambda record: [record] * 3, max_fan_out=3)
    next(before := records(mix, thrice))
    with pytest.raises(gl.CheckpointError, match="amended at"):
        records(mix.amend(before.get_state(), skip=4), thrice).set_state(before.get_state())


def test_a_mask_excludes_what_its_numbers_do(mix):
    masked, numbered = (mix.amend(0, exclude={"a": given}) for given in (np.arange(11) % 4 == 1, [1, 5, 9]))
    assert inputs(masked, 0, 24) == inputs(numbered, 0, 24) != inputs(mix, 0, 24)


def test_what_cannot_be_meant_as_an_exclusion_is_pointed_out(data):
    mix = gl.MixedDataset({"a": windows(data[0].take([1, 3, 5]))}, {"a": 1}, num_samples=8)
    with pytest.raises(TypeError, match="a selection of the source's own data"):
        mix.amend(0, exclude={"a": data[0]})
    with pytest.raises(ValueError, match="has record 2, which that source's selection leaves out"):
        mix.amend(0, exclude={"a": [2, 3]})[0]
    for meant in data[0].take([2, 3]), np.isin(np.arange(7), [2, 3]):
        tokens = {token for sample in mix.amend(0, exclude={"a": meant}) for token in sample["input_ids"]}
        assert tokens == {0, 103, 104, 105, 115, 116}


def test_a_longer_mix_is_refused_with_the_way_to_extend_it(data):
    short, long = (gl.MixedDataset({"a": windows(data[0])}, {"a": 1}, num_samples=count) for count in (8, 16))
    with pytest.raises(gl.CheckpointError, match="to extend a mix, use amend"):
        gl.BatchLoader(long).load_state_dict(gl.BatchLoader(short).state_dict())
