"""A real model, to show that documents which share a row do not see each other."""

import numpy as np
import pytest
import torch
from support import token_storage
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM

from guideloom import (
    CausalLMDataset,
    PackedDataset,
    StatefulDataLoader,
    block_causal_mask,
    flash_attention_arguments,
    segment_ids,
)

pytestmark = pytest.mark.slow

DOCUMENTS = [np.random.default_rng(length).integers(1, 50, length).tolist() for length in (9, 5, 7, 2, 4, 3)]


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(
        **sizes, num_hidden_layers=2, initializer_range=0.5, use_cache=False, attn_implementation=request.param
    )
    return LlamaForCausalLM(config).eval().requires_grad_(False)


def whole(view):
    (batch,) = StatefulDataLoader(view, local_batch_size=len(view), device="cpu")
    return batch


def loss_alone(model, tokens):
    return model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.item() * (len(tokens) - 1)


@pytest.mark.parametrize("explicit_mask", [False, True])
def test_each_document_has_the_same_loss_packed_as_alone(tmp_path, model, explicit_mask):
    batch = whole(PackedDataset(token_storage(tmp_path, [DOCUMENTS]), 17, shift_labels=True))
    mask = block_causal_mask(batch, torch.float32) if explicit_mask else None
    logits = model(batch["input_ids"], attention_mask=mask, position_ids=batch["position_ids"]).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    found = {
        tuple(tokens[segments == number].tolist()): loss[segments == number].sum().item()
        for tokens, segments, loss in zip(batch["input_ids"], segment_ids(batch), losses, strict=True)
        for number in segments.unique()
    }
    expected = {tuple(tokens): loss_alone(model, tokens) for tokens in DOCUMENTS}
    assert found == pytest.approx({**expected, (0,): 0, (0, 0, 0): 0}, rel=1e-4)


def test_the_models_own_loss_is_that_of_the_documents(tmp_path, model):
    batch = whole(PackedDataset(token_storage(tmp_path, [DOCUMENTS]), 17, shift_labels=False))
    expected = sum(loss_alone(model, tokens) for tokens in DOCUMENTS) / sum(len(tokens) - 1 for tokens in DOCUMENTS)
    assert model(**batch).loss.item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("masking", [True, False])
def test_changing_the_first_document_leaves_the_second_alone(tmp_path, model, masking):
    outputs = []
    for name, first in ("a", DOCUMENTS[0]), ("b", DOCUMENTS[0][::-1]):
        storage = token_storage(tmp_path / name, [[first, DOCUMENTS[1]]])
        view = (
            PackedDataset(storage, 14, shift_labels=True)
            if masking
            else CausalLMDataset(storage, 14, shift_labels=False)
        )
        outputs.append(model(**whole(view)).logits[0, 9:])
    assert torch.allclose(*outputs, atol=1e-6) == masking


def test_batches_equal_those_of_the_flattening_collator(tmp_path):
    batch = whole(CausalLMDataset(token_storage(tmp_path, [DOCUMENTS]), 30, shift_labels=False, document_masking=True))
    assert not batch.pop("use_cache")
    ours = {**batch, **flash_attention_arguments(batch)}
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": ids} for ids in DOCUMENTS])
    torch.testing.assert_close(ours, dict(theirs))
