import copy

import pytest
from torch.utils.data import DataLoader
from torchdata import nodes, stateful_dataloader
from training_support import as_lists, masked_storage, numbered_view, numbers

from guideloom import (
    BatchLoader,
    CausalLMDataset,
    ConcatDataset,
    MixedDataset,
    PackedDataset,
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
    storage, _ = masked_storage(tmp_path, [[5, 9, 2, 14], [30, 1, 4]])
    train, _ = train_validation_split(CausalLMDataset(storage, 4, shift_labels=True, document_masking=True), 2)
    sources = {"windows": train, "packs": ConcatDataset([PackedDataset(storage, 4, shift_labels=True)])}
    return MixedDataset(sources, {"windows": 1, "packs": 1}, num_samples=24)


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
