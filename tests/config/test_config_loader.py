import gc
import json
import multiprocessing
import os
import shutil
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from support import counting_storage, token_storage
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from guideloom import CausalLMDataset, DataConfig, DocumentDataset, build_dataloader
from guideloom.config import ConfigError, SyntheticTokenDataset, collate_batch, collate_causal, infinite_batches
from guideloom.corpus import build
from guideloom.errors import CheckpointError, UnsafeDataError


def loader_of(dataset=None, **settings):
    return build_dataloader(DataConfig(**settings), dataset=dataset)


def plain(batch):
    return {key: value.tolist() if torch.is_tensor(value) else value for key, value in batch.items()}


def inputs(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


def sample(*ids):
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(ids) + 1}


class Counting(IterableDataset):
    def __iter__(self):
        return (sample(n) for n in range(11))


class Whereabouts(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"pid": os.getpid(), "torch": torch.rand(()), "numpy": np.random.random()}


def test_synthetic_data_is_the_default():
    loader = loader_of()
    batch = next(iter(loader))
    assert (len(loader), batch["input_ids"].shape, loader.dataset.vocab_size) == (100_000, (1, 128), 512)
    assert [value.dtype for value in batch.values()] == [torch.int64, torch.int64, torch.bool]
    assert torch.equal(batch["input_ids"][:, 1:], batch["labels"][:, :-1])
    small = {"num_tokens": 7, "block_size": 5, "micro_batch_size": 3, "target_batch_size": 6}
    assert [len(batch["labels"]) for batch in loader_of(**small, drop_last=False)] == [3, 3, 1]
    assert inputs(loader_of(**small)) == inputs(loader_of(**small, seed=0)) != inputs(loader_of(**small, seed=9))
    assert len(inputs(loader_of(**small))) == 6


def test_synthetic_samples_follow_from_the_seed_and_index():
    dataset = SyntheticTokenDataset(3, block_size=4, vocab_size=50, seed=10)
    tokens = torch.randint(50, (5,), generator=torch.Generator().manual_seed(12)).tolist()
    assert plain(dataset[2]) == plain(dataset[-1]) == {"input_ids": tokens[:4], "labels": tokens[1:]}
    with pytest.raises(IndexError):
        dataset[3]


def test_the_order_of_precedence(tmp_path):
    (tmp_path / "a.txt").write_text("ab")
    torch.save(TensorDataset(torch.tensor([3])), tmp_path / "set.pt")
    text, held = {"text_path": tmp_path / "a.txt"}, {"dataset": [sample(2)]}
    assert inputs(build_dataloader(DataConfig(**text, **held), dataset=[sample(1)])) == [[1]]
    assert inputs(build_dataloader(DataConfig(**text, **held))) == [[97]]
    assert inputs(build_dataloader(DataConfig(**held))) == [[2]]
    assert list(build_dataloader(DataConfig(dataset=str(tmp_path / "set.pt"), trust_dataset=True))) == [(3,)]
    with pytest.raises(ConfigError, match="No data"):
        loader_of(synthetic=False)
    with pytest.raises(ConfigError, match="dataset must have"):
        loader_of("set.pt")


@pytest.mark.parametrize("key", ["text_path", "dataset", "shards", "recipe"])
def test_a_blank_source_does_not_fall_back_on_random_tokens(tmp_path, key):
    (tmp_path / "run.yaml").write_text(f"data:\n  {key}:\n")
    config = DataConfig.from_yaml(tmp_path / "run.yaml")
    with pytest.raises(ConfigError, match=f"{key}.*blank.*synthetic: true"):
        build_dataloader(config)
    assert inputs(build_dataloader(config, dataset=[sample(1)])) == [[1]]
    assert len(build_dataloader(DataConfig.from_dict({key: None, "synthetic": True}))) == 100_000


def test_a_source_that_fails_is_named_without_its_secret(tmp_path):
    root = f"memory://ann:hush-hush@{tmp_path.name}"
    weights = {f"{root}/big": 1, f"{root}/tiny": 1}
    for url, size in zip(weights, (9, 2), strict=True):
        counting_storage(url, [size])
    for settings in ({"shards": weights}, *({key: f"{root}/lost"} for key in ("shards", "dataset", "text_path"))):
        with pytest.raises((OSError, ValueError), match=f"memory://{tmp_path.name}") as caught:
            build_dataloader(DataConfig(**settings, block_size=4))
        assert "hush" not in str(caught.value)


def test_a_serialized_dataset_is_loaded_only_when_trusted(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def load(name, **settings):
        return build_dataloader(DataConfig(dataset=tmp_path / name, synthetic=False, **settings))

    torch.save(Marker(), tmp_path / "marker.pt")
    (tmp_path / "notes.pt").write_text("no pickle")
    with pytest.raises(UnsafeDataError, match=r"runs the code.*trust_dataset: true"):
        load("marker.pt")
    assert not (tmp_path / "ran").exists()
    for name, message in [("marker.pt", "must hold a Dataset"), ("notes.pt", "cannot load"), ("no.pt", "There is no")]:
        with pytest.raises(ValueError, match=message):
            load(name, trust_dataset=True)
    assert (tmp_path / "ran").exists()


def test_a_vocabulary_size_is_never_ignored(tmp_path):
    def highest(own, passed):
        loader = build_dataloader(DataConfig(vocab_size=own, block_size=999), vocab_size=passed)
        return int(next(iter(loader))["input_ids"].max())

    assert [highest(7, None), highest(None, 9), highest(7, 7), highest(7, 9)] == [6, 8, 6, 6]
    with pytest.raises(ConfigError, match="vocab_size is 9"):
        highest(9, 7)
    counting_storage(tmp_path, [11])
    for source in ({"shards": tmp_path, "block_size": 2}, {"dataset": Counting()}, {"dataset": [sample(9)]}):
        with pytest.raises(ValueError, match="token id 10, but vocab_size is 10"):
            list(loader_of(vocab_size=10, **source))


def test_shards_views_and_storages(tmp_path):
    storage = token_storage(tmp_path, [[[1, 2, 3]], [[4, 5]]])
    settings = {"block_size": 2, "micro_batch_size": 2}
    expected = {"input_ids": [[1, 2], [3, 4]], "labels": [[2, 3], [4, 5]], "attention_mask": [[True, True]] * 2}
    assert list(map(plain, loader_of(shards=tmp_path, **settings))) == [expected]
    for dataset in (storage, CausalLMDataset(storage, 2, shift_labels=True)):
        assert list(map(plain, loader_of(dataset, num_workers=2, **settings))) == [expected]
    (masked,) = loader_of(CausalLMDataset(storage, 2, shift_labels=True, document_masking=True), **settings)
    assert set(masked) == {"input_ids", "labels", "position_ids"}


def test_a_weighted_mix_survives_a_move(tmp_path):
    def mix(folder):
        text = f"data:\n  block_size: 2\n  shards:\n    {folder}/web: 3\n    {folder}/code: 1\n"
        (tmp_path / "run.yaml").write_text(text)
        return build_dataloader(DataConfig.from_yaml(tmp_path / "run.yaml"))

    token_storage(tmp_path / "here/web", [[range(81)]])
    token_storage(tmp_path / "here/code", [[range(1000, 1081)]])
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    whole, saver, restorer = inputs(mix(tmp_path / "here")), mix(tmp_path / "here"), mix(tmp_path / "there")
    assert (len(whole), sum(row[0] >= 1000 for row in whole)) == (80, 20)
    before = inputs(islice(saver, 9))
    restorer.load_state_dict(saver.state_dict())
    assert before + inputs(restorer) == whole


def test_a_source_that_cannot_be_mixed_is_named(tmp_path):
    weights = {counting_storage(tmp_path / name, [size]).storage_dir: 1 for name, size in (("big", 9), ("tiny", 2))}
    with pytest.raises(ConfigError, match=r"'1' has no samples.*'1' is \S*tiny"):
        loader_of(shards=weights, block_size=4)


@pytest.fixture(params=["synthetic", "text", "shards", "stream"])
def source(request, tmp_path):
    (tmp_path / "a.txt").write_text("".join(map(chr, range(40, 74))))
    counting_storage(tmp_path / "shards", [20, 14])
    return {
        "synthetic": {"num_tokens": 11},
        "text": {"text_path": tmp_path / "a.txt"},
        "shards": {"shards": tmp_path / "shards"},
        "stream": {"dataset": Counting()},
    }[request.param] | {"block_size": 3, "shuffle": True}


def test_resuming_at_every_step_with_other_workers(source):
    settings = {**source, "micro_batch_size": 4, "drop_last": False}
    expected = list(map(plain, islice(infinite_batches(loader_of(**settings)), 10)))
    with loader_of(**settings, num_workers=2, prefetch_factor=3, pin_memory=True) as saver:
        batches = infinite_batches(saver)
        for step in range(7):
            restorer = loader_of(**settings)
            restorer.load_state_dict(json.loads(json.dumps(saver.state_dict())))
            assert list(map(plain, islice(infinite_batches(restorer), 4))) == expected[step : step + 4]
            assert plain(next(batches)) == expected[step]
    assert not multiprocessing.active_children()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("guideloom_")]


@pytest.mark.parametrize("source", ["synthetic", "text", "shards"], indirect=True)
def test_ranks_divide_the_data_and_take_equal_steps(source, monkeypatch):
    whole, shares = inputs(loader_of(**source)), []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        with loader_of(**source, micro_batch_size=3, drop_last=False, num_workers=2) as loader:
            shares.append(list(loader))
    assert list(map(inputs, shares)) == [whole[rank::3] for rank in range(3)]
    assert [[len(batch["labels"]) for batch in share] for share in shares] == [[3, 1], [3, 1], [3, 0]]


def test_a_job_of_several_processes_must_say_that_its_stream_divides_itself(monkeypatch):
    earlier = loader_of(Counting())
    next(iter(earlier))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    restored, divided = loader_of(Counting()), build_dataloader(DataConfig(), dataset=Counting(), world_size=1)
    for loader in (restored, divided):
        loader.load_state_dict(earlier.state_dict())
    for loader in (restored, loader_of(Counting())):
        with pytest.raises(ValueError, match="2 processes.*world_size=1"):
            next(iter(loader))
    assert inputs(divided) == [[n] for n in range(1, 11)]


def test_data_that_is_read_in_order_loses_no_sample():
    rows = list(Counting())
    assert len(inputs(loader_of(rows, micro_batch_size=4))) == 11
    assert len(inputs(loader_of(rows, micro_batch_size=4, shuffle=True))) == 8
    dropping, restored = loader_of(rows, micro_batch_size=4, drop_last=True), loader_of(rows, micro_batch_size=4)
    restored.load_state_dict(dropping.state_dict())
    assert len(inputs(restored)) == 8


@pytest.mark.parametrize("source", ["text", "stream"], indirect=True)
def test_a_stream_keeps_its_last_samples_unless_a_restored_run_dropped_them(source):
    settings = {**source, "micro_batch_size": 4}
    assert len(inputs(loader_of(**settings))) == 11
    for drop_last, left in (None, 7), (True, 4):
        loader = loader_of(**settings, drop_last=drop_last)
        next(iter(loader))
        for _ in range(2):
            state, loader = loader.state_dict(), loader_of(**settings)
            loader.load_state_dict(json.loads(json.dumps(state)))
        assert len(inputs(loader)) == left


def test_stretches_of_training_go_on_if_the_config_asks_for_a_shuffle(source):
    loader = loader_of(**source)
    assert inputs(islice(loader, 4)) + inputs(islice(loader, 3)) + inputs(loader) == inputs(loader_of(**source))


def test_a_seed_that_a_recipes_mix_would_ignore_is_refused(tmp_path):
    counting_storage(tmp_path / "web", [40])
    recipe = {"version": 2, "sequence_length": 2, "shift_labels": True, "num_samples": 8, "seed": 3}
    (tmp_path / "mix.json").write_text(json.dumps(recipe | {"sources": {"web": "web"}, "weights": {"web": 1}}))
    with pytest.raises(ValueError, match="config's seed .* is 4"):
        next(iter(loader_of(recipe=tmp_path / "mix.json", seed=4)))
    assert inputs(loader_of(recipe=tmp_path / "mix.json", seed=3)) == inputs(loader_of(recipe=tmp_path / "mix.json"))
    weights = {tmp_path / "web": 1}
    assert inputs(loader_of(shards=weights, block_size=2, seed=4)) != inputs(loader_of(shards=weights, block_size=2))


def test_conversations_need_a_recipe_that_packs_them(tmp_path):
    rows = ({"prompt": "Why?", "completion": "So."} for _ in range(4))
    build(rows, tmp_path / "chats", schema="prompt-completion", workers=1)
    for shards in (tmp_path / "chats", {tmp_path / "chats": 1}):
        with pytest.raises(ValueError, match="`view: packed`.*`shards`"):
            next(iter(loader_of(shards=shards, block_size=6)))
    (tmp_path / "a.yaml").write_text("{version: 2, view: packed, path: chats, sequence_length: 8, shift_labels: true}")
    assert [bytes(row[:7]) for row in inputs(loader_of(recipe=tmp_path / "a.yaml"))] == [b"Why?So."] * 4


def test_only_data_with_random_access_is_shuffled():
    rows = [[n] for n in range(11)]
    assert inputs(loader_of(Counting(), shuffle=True)) == rows
    loader = loader_of(list(Counting()), shuffle=True)
    first, second = inputs(loader), inputs(loader)
    assert sorted(first) == sorted(second) == rows != first != second


def test_other_synthetic_data_is_noticed():
    with pytest.raises(CheckpointError, match="block_size 128"):
        loader_of(block_size=8).load_state_dict(loader_of().state_dict())


@pytest.mark.slow
def test_workers_last_across_epochs_and_draw_their_own_random_numbers():
    loader = loader_of(Whereabouts(), num_workers=2)
    batches = [*loader, *loader, *loader]
    assert {int(batch["pid"]) for batch in batches} == {child.pid for child in multiprocessing.active_children()}
    assert len({float(batch[key]) for batch in batches for key in ("torch", "numpy")}) == 2 * 36
    next(iter(loader))
    assert len(list(loader)) == 12
    del loader
    gc.collect()
    assert not multiprocessing.active_children()


def test_pinning_follows_the_config_and_then_the_argument():
    for own, passed, expected in [(None, False, False), (None, True, True), (False, True, False), (True, False, True)]:
        loader = build_dataloader(DataConfig(pin_memory=own), pin_memory_device=passed)
        assert loader.pin_memory is expected
        assert next(iter(loader))["labels"].is_pinned() == (expected and torch.cuda.is_available())


def test_infinite_batches_cycles_any_loader_and_reports_an_empty_pass():
    theirs = DataLoader(range(3), batch_size=2, collate_fn=sum)
    assert list(islice(infinite_batches(theirs), 5)) == [1, 2, 1, 2, 1]
    for empty in ([], loader_of([]), loader_of(micro_batch_size=2, num_tokens=1), loader_of(iter(()))):
        with pytest.raises(RuntimeError, match="data loader produced no batches"):
            next(infinite_batches(empty))


@pytest.mark.parametrize("collate", [collate_batch, collate_causal])
def test_causal_dicts_are_padded_and_keep_their_other_keys(collate):
    long = {"input_ids": np.array([5, 6], "u2"), "labels": np.array([6, 7], "u2"), "attention_mask": [0, 1]}
    batch = collate([{**sample(3), "weight": 0.5, "id": "a"}, {**long, "weight": 2.0, "id": "b"}])
    assert plain(batch) == {
        "input_ids": [[3, 0], [5, 6]],
        "labels": [[4, -100], [6, 7]],
        "attention_mask": [[True, False], [False, True]],
        "weight": [0.5, 2],
        "id": ["a", "b"],
    }
    assert (batch["input_ids"].dtype, batch["attention_mask"].dtype) == (torch.int64, torch.bool)
    assert plain(collate([{"input_ids": [1], "labels": 4}])) == {
        "input_ids": [[1]],
        "labels": [4],
        "attention_mask": [[True]],
    }


def test_any_dict_of_arrays_is_collated():
    rows = [
        {"mel": torch.ones(n, 3 - n, dtype=torch.bfloat16), "meta": {"rgb": np.full(3, n, "u1")}, "labels": [n] * n}
        for n in (1, 2)
    ]
    batch = collate_batch(rows)
    assert (batch["mel"].tolist(), batch["mel"].dtype) == ([[[1, 1], [0, 0]], [[1, 0], [1, 0]]], torch.bfloat16)
    assert (batch["meta"]["rgb"].shape, batch["meta"]["rgb"].dtype) == ((2, 3), torch.uint8)
    assert (list(batch), batch["labels"].tolist()) == (["mel", "meta", "labels"], [[1, -100], [2, 2]])


def test_tuples_tensors_and_anything_else():
    pixels, names = collate_batch([(torch.ones(2), "a"), [torch.zeros(2), "b"]])
    assert (pixels.tolist(), names) == ([[1, 1], [0, 0]], ["a", "b"])
    assert collate_batch([torch.ones(3)] * 2).shape == (2, 3)
    other = ["a", 1]
    assert collate_batch(other) is other
    for bad in ([], [(1,), (1, 2)], [(torch.ones(1),), (torch.ones(2),)], [{"a": 1}, {"b": 1}], [{"a": 1}, {"a": [1]}]):
        with pytest.raises(ValueError, match="Cannot"):
            collate_batch(bad)


def test_ranks_that_are_passed_with_a_stream_are_not_ignored():
    with pytest.raises(ConfigError, match="cannot divide a stream"):
        build_dataloader(DataConfig(), dataset=Counting(), rank=0, world_size=2)
    assert len(list(build_dataloader(DataConfig(), dataset=Counting(), rank=0, world_size=1))) == 11


def test_the_vocabulary_size_holds_for_stored_documents_too(tmp_path):
    with pytest.raises(ValueError, match="token id 9, but vocab_size is 9"):
        list(loader_of(DocumentDataset(token_storage(tmp_path, [[[1], [2, 9]]])), vocab_size=9))


@pytest.mark.parametrize("row", [np.ones(2, np.uint8), torch.ones(2, dtype=torch.int32)])
def test_narrow_labels_are_widened_like_the_ids(row):
    for other in row, row[:1]:
        assert collate_batch([{"input_ids": ids, "labels": ids} for ids in (row, other)])["labels"].dtype == torch.int64


def test_packed_samples_get_a_mask_only_if_they_are_padded():
    packed = {"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}
    assert collate_batch([packed, packed]).keys() == packed.keys()
    padded = collate_batch([packed, {"input_ids": [4], "position_ids": [0]}])
    assert padded["attention_mask"].tolist() == [[True, True, True], [True, False, False]]


def test_padding_in_tokens_can_be_told_from_the_id_0(tmp_path):
    documents = DocumentDataset(token_storage(tmp_path, [[[1, 2], [0], [3], [4]]]))
    assert list(map(plain, loader_of(documents, micro_batch_size=2))) == [
        {"tokens": [[1, 2], [0, 0]], "attention_mask": [[True, True], [True, False]]},
        {"tokens": [[3], [4]], "attention_mask": [[True], [True]]},
    ]
    for other in (["a", "b"], [0.5], torch.ones(2), 3):
        assert list(collate_batch([{"tokens": other}])) == ["tokens"]
