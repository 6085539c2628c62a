"""Loaders under Lightning, Accelerate and a bare model of transformers, in one process."""

import logging

import accelerate
import lightning
import numpy as np
import pytest
import torch
import transformers
from support import token_storage
from views_support import numbered_documents

import guideloom as gl
from guideloom.data import DataLoader, Filter

pytestmark = pytest.mark.slow


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen.append(np.ravel(batch).tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += np.ravel(batch).tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def fit(tmp_path, caplog):
    """Train for two epochs. A new run saves after each step and each epoch."""
    caplog.set_level(logging.ERROR, "lightning.pytorch")

    def fit(loader, resume=None, validation=None, **options):
        save = lightning.pytorch.callbacks.ModelCheckpoint
        saving = [
            save(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
            save(tmp_path, "{epoch}", save_top_k=-1),
        ]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        options |= {"enable_checkpointing": False} if resume else {"callbacks": saving}
        model, trainer = Recorder(), lightning.Trainer(accelerator="cpu", devices=1, max_epochs=2, **quiet, **options)
        trainer.fit(model, loader, validation, ckpt_path=resume and tmp_path / f"{resume}.ckpt")
        return model

    return fit


def shuffled(batch_size):
    return gl.StatefulDataLoader(range(12), local_batch_size=batch_size, shuffle=True, device="cpu")


class Stream:
    def __iter__(self):
        return ([n] for n in range(12))


WITHOUT_A_LENGTH = {
    "records": lambda: DataLoader(range(12), batch_size=4, shuffle=True),
    "filtered records": lambda: DataLoader(range(13), operations=[Filter(bool)], batch_size=4, shuffle=True),
    "stream": lambda: gl.DataPipeline(Stream(), batch_size=4, max_length=1, shuffle_buffer=12),
}


@pytest.mark.parametrize("make", WITHOUT_A_LENGTH.values(), ids=WITHOUT_A_LENGTH)
def test_lightning_gets_new_orders_and_exact_resumes_from_a_loader_without_a_length(fit, make):
    whole = fit(make()).seen
    first, second = sum(whole[:3], []), sum(whole[3:], [])
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == 12
    for step in range(1, 6):
        assert fit(make(), f"step={step}").seen == whole[step:], step
    assert fit(make(), "epoch=0").seen == whole[3:]


@pytest.mark.parametrize("epochs", [1, None])
def test_the_record_loader_resumes_in_lightnings_shortened_epochs(fit, epochs):
    def make():
        return DataLoader(range(12), batch_size=2, shuffle=True, num_epochs=epochs)

    whole = fit(make(), limit_train_batches=2).seen
    assert whole[:2] != whole[2:]
    for checkpoint, done in ("step=1", 1), ("step=2", 2), ("step=3", 3), ("epoch=0", 2):
        assert fit(make(), checkpoint, limit_train_batches=2).seen == whole[done:], checkpoint


@pytest.mark.parametrize(
    "make", [shuffled, lambda size: gl.DataPipeline(list(Stream()), batch_size=size, max_length=1, shuffle_buffer=12)]
)
def test_lightning_changes_the_global_batch_only_between_epochs(fit, make):
    whole = fit(make(4)).seen
    for size in 2, 6:
        with pytest.raises(gl.CheckpointError, match=f"global batch was 4 samples and is now {size}.*end of an epoch"):
            fit(make(size), "step=1")
    assert fit(make(4), "step=1").seen == whole[1:]
    assert sum(fit(make(6), "epoch=0").seen, []) == sum(whole[3:], [])


def test_lightning_may_change_the_batch_after_a_shortened_epoch(fit):
    fit(shuffled(2), limit_train_batches=2)
    assert len(fit(shuffled(3), "epoch=0", limit_train_batches=2).seen) == 2


def test_a_checkpoint_from_an_epochs_end_brings_its_drop_last_and_allows_other_data(fit):
    def in_order(length, **options):
        return gl.StatefulDataLoader(range(length), local_batch_size=2, device="cpu", **options)

    fit(in_order(3, drop_last=True))
    assert fit(in_order(3), "epoch=0").seen == [[0, 1]]
    assert fit(in_order(4), "epoch=0").seen == [[0, 1], [2, 3]]


def test_lightnings_sanity_check_takes_nothing_from_a_shuffled_validation(fit):
    validated = fit(shuffled(6), validation=shuffled(3)).validated
    assert sorted(validated[6:18]) == sorted(validated[18:]) == list(range(12))


@pytest.fixture
def accelerator():
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(gradient_accumulation_steps=3, cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize(
    "make",
    [
        lambda: gl.StatefulDataLoader(range(4), device="cpu"),
        lambda: DataLoader(range(4)),
        lambda: gl.DataPipeline(Stream(), batch_size=3),
    ],
)
def test_accelerate_ends_an_update_with_each_epoch(accelerator, make):
    loader, validation, updates = accelerator.prepare(make()), make(), []
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                updates.append(accelerator.sync_gradients)
            list(zip(range(4), validation, strict=False))  # Its end is not that of the training.
    assert updates == [False, False, True, True] * 2
    assert not accelerator.gradient_state.in_dataloader


@pytest.fixture
def storage(tmp_path):
    return token_storage(tmp_path, numbered_documents([[3, 5, 4, 4]]))


@pytest.mark.parametrize(
    "make",
    [
        lambda data: gl.StatefulDataLoader(gl.PackedDataset(data, 8, shift_labels=False), device="cpu"),
        lambda data: gl.StatefulDataLoader(
            gl.CausalLMDataset(data, 8, shift_labels=False, document_masking=True),
            transformers.default_data_collator,
            device="cpu",
            prefetch=2,
        ),
    ],
)
def test_a_bare_model_keeps_packed_documents_apart(storage, make):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, initializer_range=0.5, **sizes))
    batch = {key: value.to("cpu") for key, value in next(iter(make(storage))).items()}
    start = int((batch["position_ids"][0] == 0).nonzero()[1])
    alone = model(batch["input_ids"][:, start:]).logits
    torch.testing.assert_close(model(**batch).logits[:, start:], alone, atol=1e-4, rtol=0)


def test_only_tensor_batches_for_transformers_carry_its_arguments(storage, monkeypatch):
    def first(loader, shift_labels):
        return next(iter(loader(gl.PackedDataset(storage, 8, shift_labels=shift_labels), local_batch_size=2)))

    plain = {"input_ids", "labels", "position_ids"}
    assert first(gl.BatchLoader, False).keys() == first(gl.StatefulDataLoader, True).keys() == plain
    assert first(gl.StatefulDataLoader, False).keys() == plain | {"use_cache"}

    from transformers import modeling_flash_attention_utils

    monkeypatch.setattr(modeling_flash_attention_utils, "_loaded_implementation", "flash_attention_2")
    batch = first(gl.StatefulDataLoader, False)
    starts = (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
    assert batch["cu_seq_lens_q"].tolist() == [*starts, 16] and batch["max_length_k"] == 5
