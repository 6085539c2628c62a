import copy

import pytest
import torch
from support import token_storage
from torch.utils.data import DataLoader
from torchdata import nodes, stateful_dataloader
from views_support import as_lists, numbered_documents, numbered_view, numbers

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    ConcatDataset,
    MixedDataset,
    PackedDataset,
    SequenceDataset,
    StatefulDataLoader,
    train_validation_split,
)

PIPELINES = {
    "bare": lambda node: node,
    "prefetched": lambda node: nodes.Prefetcher(nodes.Mapper(node, dict), 3),
}


@pytest.mark.parametrize("wrap", PIPELINES.values(), ids=PIPELINES)
@pytest.mark.parametrize("restart", [False, True])
def test_a_node_pipeline_resumes_after_any_step(tmp_path, wrap, restart):
    view = numbered_view(tmp_path, 13)

    def make():
        return StatefulDataLoader(view, local_batch_size=3, shuffle=True)

    def pipeline():
        return nodes.Loader(wrap(make().as_node()), restart_on_stop_iteration=restart)

    loader, unbroken = make(), pipeline()
    epochs = [numbers(loader) for _ in range(4)]
    for epoch in range(2):
        for step, batch in enumerate(unbroken, 1):
            assert numbers([batch]) == [epochs[epoch][step - 1]]
            resumed = pipeline()
            resumed.load_state_dict(copy.deepcopy(unbroken.state_dict()))
            expected = [epochs[epoch][step:], *epochs[epoch + 1 :]][restart and step == 4 :]
            assert [numbers(resumed), numbers(resumed)] == expected[:2]
        assert step == 4


@pytest.fixture
def view(tmp_path):
    storage = token_storage(tmp_path, numbered_documents([[5, 9, 2, 14], [30, 1, 4]]))
    train, _ = train_validation_split(
        CausalLMDataset(storage, 4, shift_labels=True, document_masking=True), 2, by="sample"
    )
    sources = {"windows": train, "packs": ConcatDataset([PackedDataset(storage, 4, shift_labels=True)])}
    return MixedDataset(sources, {"windows": 1, "packs": 1}, num_samples=24)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
def test_views_are_map_style_datasets(view, start):
    expected = list(map(as_lists, BatchLoader(view, local_batch_size=4)))
    loader = DataLoader(view, batch_size=4, num_workers=int(bool(start)), multiprocessing_context=start)
    assert list(map(as_lists, loader)) == expected


def test_views_resume_in_torchdatas_loader(view):
    first, second = (stateful_dataloader.StatefulDataLoader(view, batch_size=4, shuffle=True) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    rest = list(map(as_lists, batches))
    assert len(rest) == 5 and list(map(as_lists, second)) == rest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda view: view,
        lambda view: ConcatDataset([view.map(int)]),
        lambda view: MixedDataset({"noise": view}, {"noise": 1}, num_samples=4),
        lambda view: torch.utils.data.ConcatDataset([view]),
    ],
    ids=["plain", "under other views", "in a mix", "under torch's own dataset"],
)
@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batch_size": None}], ids=str)
def test_torchs_loader_may_not_repeat_an_augmentation_unasked(wrap, options):
    noise = SequenceDataset(range(4)).random_map(lambda _, rng: rng.integers(2**30))
    with pytest.raises(ValueError, match="same numbers in every epoch.*StatefulDataLoader.*sync_reader"):
        next(iter(DataLoader(wrap(noise), **options)))
    with noise.sync_reader() as reader:
        assert next(iter(DataLoader(reader, batch_size=4))).tolist() == [noise[index] for index in range(4)]


def test_torchs_loader_may_not_shuffle_the_stages_of_a_mix():
    sources = {"early": SequenceDataset([0] * 9), "late": SequenceDataset([1] * 9)}
    mix = MixedDataset(sources, [(0, {"early": 1}), (9, {"late": 1})], num_samples=18)
    with pytest.raises(ValueError, match="undo the stages.*shuffle=False"):
        list(DataLoader(mix, batch_size=9, shuffle=True, generator=torch.Generator().manual_seed(0)))
    last_of_four = torch.utils.data.DistributedSampler(mix, num_replicas=4, rank=3, shuffle=False)
    assert next(iter(DataLoader(mix, batch_size=5, sampler=last_of_four))).tolist() == [0, 0, 1, 1, 0]
