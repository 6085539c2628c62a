"""Maps, random maps and sequences as views."""

import asyncio
import json
import multiprocessing
import os
import pickle
import threading
import traceback
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import token_storage

import guideloom as gl
from guideloom.loader import records as data

PREFIX, SUFFIX, MIDDLE = 60_001, 60_002, 60_003


def fill_in_the_middle(sample, rng):
    tokens = sample["input_ids"][:-3]
    start, end = np.sort(rng.integers(len(tokens) + 1, size=2))
    ids = np.concatenate([[PREFIX], tokens[:start], [SUFFIX], tokens[end:], [MIDDLE], tokens[start:end]])
    return {"input_ids": ids, "labels": ids}


def augment(sample, rng):
    top, left = rng.integers(5, size=2)
    return {"image": sample["image"][top : top + 4, left : left + 4] + rng.normal(), "label": sample["label"]}


def with_noise(sample, rng):
    return {**sample, "noise": rng.random()}


def with_pid(sample):
    return {**sample, "pid": os.getpid()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    token_storage(folder / "code", [[np.arange(300)], [np.arange(300, 768)]])
    token_storage(folder / "prose", [[np.arange(10_000, 14_000)]])
    with gl.DocumentStorage(folder / "images", gl.DocumentNumpyFormat()).sync_writer() as writer:
        for number in range(24):
            writer.append(number // 12, {"image": np.arange(64.0).reshape(8, 8) + number, "label": np.array(number)})
    return folder


def windows(folder, name, **options):
    return gl.CausalLMDataset(gl.open_storage(folder / name), 64, **{"shift_labels": False, **options})


def images(folder):
    return gl.DocumentDataset(gl.open_storage(folder / "images"))


def code_mix(folder, transform=lambda view: view.random_map(fill_in_the_middle), weights=None):
    sources = {"prose": windows(folder, "prose"), "code": transform(windows(folder, "code"))}
    return gl.MixedDataset(sources, weights or {"code": 3, "prose": 1}, num_samples=24, seed=1)


JOBS = {"fill in the middle": code_mix, "images": lambda folder: images(folder).random_map(augment, seed=3)}
SETUPS = st.fixed_dictionaries(
    {
        "world_size": st.sampled_from([1, 2, 3]),
        "local_batch_size": st.sampled_from([1, 2, 4]),
        "num_workers": st.sampled_from([0, 0, 1, 3]),
        "parallel_method": st.sampled_from(["thread", "thread", "process"]),
        "prefetch": st.sampled_from([0, 16]),
    }
)


def rows(batch):
    """Take a batch apart into values that can be compared and hashed."""
    return [json.dumps([column.tolist() for column in row]) for row in zip(*batch.values(), strict=True)]


def trained_on(view, count, setup, state=None):
    """Return the next `count` samples of all ranks in the order of their positions, and the state after them."""
    steps, shares = count // (setup["world_size"] * setup["local_batch_size"]), []
    for rank in range(setup["world_size"]):
        with gl.BatchLoader(view, rank=rank, **{"shuffle": True, **setup}) as loader:
            if state:
                loader.load_state_dict(state)
            shares.append([row for batch in islice(gl.infinite_batches(loader), steps) for row in rows(batch)])
    return list(chain.from_iterable(zip(*shares, strict=True))), json.loads(json.dumps(loader.state_dict()))


ALONE = {"world_size": 1, "local_batch_size": 1}


@pytest.mark.slow
@settings(max_examples=20)
@pytest.mark.parametrize("job", JOBS)
@given(before=SETUPS, after=SETUPS, stop=st.integers(0, 5))
def test_a_random_map_is_the_same_on_any_setup_and_after_a_restore(folder, job, before, after, stop):
    view = JOBS[job](folder)
    done = stop * int(np.lcm(*(setup["world_size"] * setup["local_batch_size"] for setup in (before, after))))
    first, state = trained_on(view, done, before)
    second, _ = trained_on(view, 48, after, state)
    assert first + second == trained_on(view, done + 48, ALONE)[0]


def test_every_epoch_augments_every_image_anew(folder):
    seen = trained_on(JOBS["images"](folder), 72, ALONE)[0]
    assert len(set(seen)) == 72
    assert sorted(json.loads(row)[1] for row in seen) == sorted([*range(24)] * 3)


def test_every_pass_of_a_mix_cuts_its_source_anew_and_leaves_the_others(folder):
    plain = [json.loads(row)[0] for row in trained_on(code_mix(folder, lambda view: view), 48, ALONE)[0]]
    mapped = [json.loads(row)[0] for row in trained_on(code_mix(folder), 48, ALONE)[0]]
    code = [(before, after) for before, after in zip(plain, mapped, strict=True) if before != after]
    assert len(code) == 36 and all(before[0] < 10_000 for before, _ in code)  # Three passes, one within an epoch.
    assert all(sorted(after) == [*before[:-3], PREFIX, SUFFIX, MIDDLE] for before, after in code)
    assert len({tuple(before) for before, _ in code}) == 12 and len({tuple(after) for _, after in code}) == 36


def noise_in(loader, epochs=3):
    return [noise for _ in range(epochs) for batch in loader for noise in batch["noise"].tolist()]


def test_passes_reach_a_random_map_through_any_tree(folder):
    code, prose = (windows(folder, name).random_map(with_noise, seed=len(name)) for name in ("code", "prose"))
    mix = gl.MixedDataset({"code": code, "prose": prose}, {"code": 5, "prose": 1}, num_samples=30)
    trees = [
        mix,
        gl.MixedDataset({"inner": mix}, {"inner": 1}, num_samples=50),
        gl.Subset(mix, slice(None)),
        gl.MixedDataset({"part": gl.Subset(mix, range(20))}, {"part": 1}, num_samples=50),
        gl.ConcatDataset([code, prose]),
        gl.train_validation_split(code, 2, by="sample")[0],
        code_mix(folder, lambda view: view).random_map(with_noise),
        gl.SequenceDataset([{}] * 9).random_map(with_noise),
    ]
    for view in trees:
        drawn = noise_in(gl.BatchLoader(view))
        assert len(set(drawn)) == len(drawn) == 3 * len(view), view


def test_all_loaders_draw_alike_and_anew_in_each_epoch(folder):
    view = windows(folder, "code").random_map(with_noise)
    expected = noise_in(gl.BatchLoader(view))
    assert [sample["noise"] for sample in data.DataLoader(view, num_epochs=3)] == expected
    assert [sample["noise"] for sample in view] == expected[:12]
    pipeline = gl.DataPipeline(view, max_length=4, label_column="noise")
    labels = [label for _ in range(3) for batch in pipeline for label in batch["labels"]]
    np.testing.assert_allclose(labels, expected, rtol=1e-6)


def test_seeds_and_chained_maps_draw_other_numbers():
    def draw(numbers, rng):
        return (*numbers, rng.random())

    view = gl.SequenceDataset([()] * 4)
    drawn = np.ravel([*view.random_map(draw).random_map(draw), *view.random_map(draw, seed=1).random_map(draw, seed=1)])
    assert len(set(drawn.tolist())) == 16


def test_a_map_keeps_the_order_the_stages_and_the_trace(folder):
    staged = code_mix(folder, lambda view: view, [(0, {"prose": 1}), (12, {"code": 1})])
    mapped = staged.map(dict)
    assert trained_on(mapped, 72, ALONE) == trained_on(staged, 72, ALONE)
    with staged.sync_reader() as plain, mapped.sync_reader() as reader:
        assert [reader.trace(index) for index in range(48)] == [plain.trace(index) for index in range(48)]
    with pytest.raises(ValueError, match="undo the stages"):
        next(iter(gl.BatchLoader(gl.Subset(staged, range(20)).map(dict), shuffle=True)))
    with pytest.raises(ValueError, match="come twice"):
        gl.train_validation_split(gl.ConcatDataset([images(folder), images(folder).random_map(augment)]), 2)


def test_a_checkpoint_knows_the_data_the_name_and_the_seed(folder):
    def restore(saved, into):
        gl.BatchLoader(into).load_state_dict(gl.BatchLoader(saved).state_dict())

    code = windows(folder, "code")
    restore(code, code.random_map(fill_in_the_middle).map(dict))
    restore(code_mix(folder, lambda view: view), code_mix(folder))
    restore(code.map(dict, name="v1"), code.map(with_pid, name="v1"))
    restore([1, 2], gl.SequenceDataset([1, 2]))
    for saved, into, words in [
        (code.map(dict), windows(folder, "prose").map(dict), "data_fingerprint"),
        (code.map(dict, name="v1"), code.map(dict, name="v2"), "'v1'.*'v2'"),
        (code.random_map(with_noise), code.random_map(with_noise, seed=1), "seed 1"),
        (
            code_mix(folder),
            code_mix(folder, lambda view: view.map(dict, name="v2")),
            "'code': a map named 'v2' was added",
        ),
        (gl.SequenceDataset([1, 2], name="a"), gl.SequenceDataset([1, 2], name="b"), "'a'.*'b'"),
    ]:
        with pytest.raises(gl.CheckpointError, match=words):
            restore(saved, into)


@pytest.mark.parametrize("shuffle", [True, gl.BlockShuffle(4, 2)], ids=str)
def test_functions_run_in_the_worker_processes(folder, shuffle):
    class Local(list):
        def __getitem__(self, index):
            return with_pid({"input_ids": np.arange(64), "labels": np.arange(64)})

    if multiprocessing.get_start_method() != "fork":
        pytest.skip("Only forked workers can have functions that cannot be pickled.")
    parts = [windows(folder, "code").map(lambda sample: with_pid(sample)), gl.SequenceDataset(Local(range(12)))]
    options = {"local_batch_size": 4, "shuffle": shuffle}
    alone = list(gl.BatchLoader(gl.ConcatDataset(parts), **options))
    shared = list(gl.BatchLoader(gl.ConcatDataset(parts), num_workers=2, parallel_method="process", **options))
    assert os.getpid() not in np.ravel([batch["pid"] for batch in shared])
    np.testing.assert_array_equal(*([batch["input_ids"] for batch in run] for run in (alone, shared)))


def test_a_function_runs_once_for_each_sample_and_only_when_it_is_due(folder):
    calls = []
    batches = iter(gl.BatchLoader(images(folder).map(lambda sample: calls.append(1) or sample), local_batch_size=2))
    for step in range(1, 13):
        next(batches)
        assert len(calls) == 2 * step


def test_sequences_are_mapped_split_and_mixed():
    class Opaque:
        def __init__(self, first):
            self.first = first

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.first + index

    low, high = gl.SequenceDataset(Opaque(0)), gl.SequenceDataset(Opaque(50)).map(lambda number: 2 * number)
    train, validation = gl.train_validation_split(gl.ConcatDataset([low, high]), 5)
    assert sorted([*train, *validation]) == [*range(10), *range(100, 120, 2)]
    mix = gl.MixedDataset({"low": low, "high": high}, {"low": 1, "high": 1}, num_samples=20)
    assert sorted(np.ravel(list(gl.BatchLoader(mix, local_batch_size=4)))) == sorted([*train, *validation])
    assert list(pickle.loads(pickle.dumps(gl.SequenceDataset([-1, 2]).map(abs)))) == [1, 2]
    with low.sync_reader() as reader:
        assert (reader.trace(3), reader.read_batch([3, -1]).tolist()) == ([], [3, 9])


def test_a_ranks_empty_last_batch_has_the_shape_of_the_others(folder):
    view = gl.Subset(images(folder), range(5)).random_map(augment)
    *_, last = gl.BatchLoader(view, local_batch_size=2, drop_last=False, rank=1, world_size=2)
    assert (last["image"].shape, last["label"].shape) == ((0, 4, 4), (0,))


def test_an_error_comes_in_its_turn_and_names_its_sample(folder):
    loader, seen = gl.BatchLoader(images(folder).map(lambda sample: 1 // (int(sample["label"]) - 9))), []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(loader)
    assert len(seen) == loader.position == 9
    assert "sample 9 of DocumentDataset" in "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    "function",
    [
        with_pid,
        lambda sample: {key: value[1:] for key, value in sample.items()},
        lambda sample: {**sample, "labels": sample["labels"] / 2},
    ],
    ids=["another key", "another length", "floats"],
)
def test_a_mix_whose_map_changes_the_shape_is_an_error(folder, function):
    loader = gl.BatchLoader(code_mix(folder, lambda view: view.map(function)), local_batch_size=12)
    with pytest.raises(gl.SchemaError, match="cannot be stacked.*input_ids.*collate_fn"):
        next(iter(loader))


def test_stored_and_own_samples_share_a_batch_only_if_they_are_alike(folder):
    def batches(image):
        own = gl.SequenceDataset([{"label": 7, "image": image}] * 24)
        mix = gl.MixedDataset({"stored": images(folder), "own": own}, {"stored": 1, "own": 1}, num_samples=48)
        return list(gl.BatchLoader(mix, local_batch_size=3))

    assert {(batch["image"].shape, batch["label"].shape) for batch in batches(np.ones((8, 8)))} == {((3, 8, 8), (3,))}
    with pytest.raises(gl.SchemaError, match="floats.*integers|integers.*floats"):
        batches(np.ones((8, 8), "u1"))


def test_different_sources_draw_different_numbers_with_one_seed(folder):
    code, prose = (gl.Subset(windows(folder, name), range(12)).random_map(with_noise) for name in ("code", "prose"))
    assert len({sample["noise"] for sample in (*code, *prose)}) == 24


def test_a_function_does_not_block_an_async_reader():
    both_have_begun = threading.Barrier(2, timeout=30)

    async def main():
        async with gl.SequenceDataset([1, 2]).map(lambda _: both_have_begun.wait()).async_reader() as reader:
            return await asyncio.gather(reader[0], reader[1])

    assert sorted(asyncio.run(main())) == [0, 1]


def test_mistakes_are_named(folder):
    code = windows(folder, "code")
    with pytest.raises(TypeError, match="returned None"):
        code.map(lambda sample: sample.update(extra=1))[0]
    for attempt, words in [
        (lambda: code.map("upper"), "function must be callable"),
        (lambda: code.map(dict, name=2), "name must be a string"),
        (lambda: code.random_map(with_noise, seed=None), "seed must be an integer"),
        (lambda: gl.SequenceDataset(code), "as it is"),
        (lambda: gl.SequenceDataset(iter([1])), "sequence must be"),
        (lambda: gl.MixedDataset({"a": [1]}, {"a": 1}, num_samples=1), "SequenceDataset"),
    ]:
        with pytest.raises(TypeError, match=words):
            attempt()
    with pytest.raises(ValueError, match="differ in shift_labels"):
        gl.ConcatDataset([code.map(dict), windows(folder, "prose", shift_labels=True)])[0]


def test_a_class_around_a_view_may_not_hide_its_epochs_or_its_data(folder):
    class Wrapper:
        def __init__(self, view):
            self.view = view

        def __len__(self):
            return len(self.view)

        def __getitem__(self, index):
            return self.view[index]

    code = windows(folder, "code")
    for held in code_mix(folder), code.random_map(with_noise), [code, code_mix(folder)]:
        with pytest.raises(ValueError, match="Wrapper wraps a view.*view.map"):
            next(iter(gl.BatchLoader(Wrapper(held))))
    assert len(list(gl.BatchLoader(Wrapper(code_mix(folder).sync_reader().open())))) == len(code_mix(folder))

    begun = gl.BatchLoader(Wrapper(gl.Subset(code, range(5))))
    next(iter(begun))
    with pytest.raises(gl.CheckpointError, match="other rows"):
        gl.BatchLoader(Wrapper(gl.Subset(windows(folder, "prose"), range(5)))).load_state_dict(begun.state_dict())


@pytest.mark.parametrize("options", [{}, {"prefetch": 8}, {"num_workers": 2, "parallel_method": "process"}], ids=str)
@pytest.mark.parametrize("wrap", [lambda mix: mix, lambda mix: gl.Subset(mix, range(3, 24)).map(dict)])
def test_batches_say_which_samples_and_sources_they_hold(folder, wrap, options):
    mix = code_mix(folder, lambda view: view)
    view = wrap(mix)
    loader = gl.BatchLoader(view, local_batch_size=3, rank=1, world_size=2, with_ids=True, drop_last=False, **options)
    assert (mix.source_names, loader.last_sample_ids, loader.position) == (["code", "prose"], [], 0)
    with view.sync_reader() as reader:
        for step, batch in enumerate(islice(gl.infinite_batches(loader), 8)):
            assert batch["sample_id"].tolist() == loader.last_sample_ids
            assert batch["input_ids"].tolist() == reader.read_batch(batch["sample_id"])["input_ids"].tolist()
            assert batch["source_id"].tolist() == (batch["input_ids"][:, 0] >= 10_000).tolist()
            assert loader.position == step // 4 * len(view) + min(len(view), 6 * (step % 4 + 1))


def test_ids_need_dict_batches_with_room_for_them(folder):
    assert set(next(iter(gl.BatchLoader(images(folder), with_ids=True)))) == {"image", "label", "sample_id"}
    with pytest.raises(TypeError, match="this one is a list.*last_sample_ids"):
        next(iter(gl.BatchLoader(images(folder), list, with_ids=True)))
    with pytest.raises(ValueError, match="overwrite.*sample_id"):
        next(iter(gl.BatchLoader([{"sample_id": 7}], with_ids=True)))


def test_tensors_and_configs_take_mapped_views(folder):
    torch = pytest.importorskip("torch")
    mix = code_mix(folder)
    expected = next(iter(gl.BatchLoader(mix, local_batch_size=4, with_ids=True)))
    for collate_fn in None, torch.utils.data.default_collate:
        batch = next(iter(gl.StatefulDataLoader(mix, collate_fn, local_batch_size=4, with_ids=True, device="cpu")))
        assert all(torch.equal(batch[key], torch.from_numpy(expected[key])) for key in expected)
    with gl.build_dataloader(gl.DataConfig(micro_batch_size=4, num_workers=2), dataset=mix) as loader:
        assert next(iter(loader))["input_ids"].tolist() == expected["input_ids"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_the_trainer_resumes_a_mapped_mix_exactly(folder, tmp_path, workers):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from guideloom.pytorch import Trainer

    def train(view, resume=None):
        shape = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        torch.manual_seed(0)
        model, seen = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=60_004, **shape)), []
        model.register_forward_pre_hook(
            lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True
        )
        options = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 6, "dataloader_num_workers": workers}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        Trainer(model, arguments, train_dataset=view).train(resume)
        return seen

    mix = code_mix(folder)
    expected = islice(gl.infinite_batches(gl.BatchLoader(mix, local_batch_size=6)), 6)
    seen = train(mix)
    assert seen == [batch["input_ids"].tolist() for batch in expected]
    assert train(mix, str(tmp_path / "checkpoint-2")) == seen[2:]
    with pytest.raises(ValueError, match="shift_labels=False"):
        train(windows(folder, "code", shift_labels=True).map(dict))
