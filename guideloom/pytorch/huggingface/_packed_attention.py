"""Keeping packed documents from attending to each other in a model of transformers, or finding that it cannot."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils.generic import is_flash_attention_requested

from guideloom.pytorch.huggingface._probing import probe
from guideloom.views.tokens import block_causal_mask, flash_attention_arguments, segment_ids

_STATEFUL_LAYERS = frozenset({"linear_attention", "conv", "hybrid", "hybrid_sliding"})
_WAY_OUT = "Use PaddedDataset, which has one record a row, or CausalLMDataset without document_masking."

UNDER_CONTEXT_PARALLELISM = (
    f"Context parallelism drops the attention mask, so packed documents would attend to each other. {_WAY_OUT}"
)


def takes_packs(model: Any, inputs: Any) -> bool:
    """Say whether this is a model of transformers, and a batch that has one position for each token."""
    positions = inputs.get("position_ids") if isinstance(inputs, Mapping) else None
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        return False
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    return inputs.get("input_ids") is None or bool(inputs["input_ids"].shape == positions.shape)


def has_several_documents(inputs: Mapping[str, Any]) -> bool:
    """Say whether a document begins after another in any row. Padding that a mask marks is no document."""
    starts = inputs["position_ids"][:, 1:] == 0
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 2:
        starts = starts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return bool(starts.any())


def with_document_boundaries(inputs: Mapping[str, Any], model: Any, gpus: int) -> Mapping[str, Any]:
    """Add the arguments without which the model would overlook the documents that `position_ids` mark.

    `gpus` is the number of devices in this process, between which `DataParallel` divides the batch.
    """
    config = model.config.get_text_config()
    if not is_flash_attention_requested(config):  # The other kinds read position_ids, unless there is a cache.
        cached = getattr(config, "use_cache", False) and has_several_documents(inputs)
        return {"use_cache": False, **inputs} if cached else inputs
    if gpus <= 1:  # Flash attention reads position_ids only if the batch has one row.
        return {**flash_attention_arguments(inputs), **inputs}
    if len(inputs["position_ids"]) > gpus and has_several_documents(inputs):
        raise ValueError(
            "With flash attention, DataParallel cannot keep packed documents apart in several rows on each GPU. "
            "Start one process for each GPU with torchrun, or set the per-device batch sizes to 1."
        )
    return inputs


def mask_flaw(model: Any, inputs: Mapping[str, Any]) -> str | None:
    """Say why the batch's mask would join packed documents, if it would."""
    mask = inputs.get("attention_mask")
    flash = is_flash_attention_requested(model.config.get_text_config())
    if mask is None or mask.ndim != 2 or (flash and mask.all()):  # Flash attention drops a mask of all ones.
        return None
    return (
        "A batch of packed documents has an attention_mask, so the model ignores the boundaries in position_ids and "
        "the documents attend to each other. Use a data_collator that adds no mask, or none at all."
    )


def model_flaw(model: Any, inputs: Mapping[str, Any], is_autocast: bool) -> str | None:
    """Say why the model would join packed documents in batches with these keys, if it would."""
    name = type(unwrap_peft_model(model)).__name__
    config = model.config.get_text_config()
    stateful = _STATEFUL_LAYERS.intersection(getattr(config, "layer_types", None) or ())
    if stateful and "seq_idx" not in inputs:  # In a model that is not trained yet, a probe might miss this.
        return (
            f"{name} has layers of the type {sorted(stateful)}, which carry their state from one packed document to "
            f"the next. {_WAY_OUT}"
        )
    if model.config.is_encoder_decoder or _joins_documents(model, inputs, is_autocast):
        return f"{name} does not keep packed documents apart: changing one changes its outputs for the next. {_WAY_OUT}"
    return None


def _joins_documents(model: Any, inputs: Mapping[str, Any], is_autocast: bool) -> bool:
    """Change the first of two documents, and compare the second's outputs.

    Rounding may change the outputs a little. So the yardstick is how much they change if the two documents are joined.
    """
    positions = inputs["position_ids"]
    length = min(8, positions.shape[1] // 2)
    signature = inspect.signature(unwrap_peft_model(model).forward)
    if not _binds(signature.bind_partial, "position_ids"):
        return True
    if not length or not _binds(signature.bind, "input_ids", "position_ids"):
        return False  # A model of the user's own, for which no inputs can be made up.

    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 2)
    one, other, last = (torch.arange(10, 10 + 3 * length, device=positions.device) % vocabulary).chunk(3)
    apart = torch.arange(length, device=positions.device).repeat(2)
    joined = torch.arange(2 * length, device=positions.device)
    rows = {
        "input_ids": torch.stack([torch.cat([first, last]) for first in (one, other, one, other)]),
        "position_ids": torch.stack([apart, apart, joined, joined]),
    }
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim == 4:
        rows["attention_mask"] = block_causal_mask(rows, mask.dtype if mask.is_floating_point() else None)
    if "seq_idx" in inputs:
        rows["seq_idx"] = segment_ids(rows).to(inputs["seq_idx"].dtype)

    outputs = probe(model, with_document_boundaries(rows, model, 1))
    values = outputs.values() if isinstance(outputs, Mapping) else outputs
    by_token = next((each for each in values if isinstance(each, torch.Tensor) and each.ndim == 3), None)
    if by_token is None:
        return False
    second = by_token[:, -length:].float()
    leak = (second[0] - second[1]).abs().mean()
    context = (second[2] - second[3]).abs().mean()
    is_coarse = is_autocast or any(each.element_size() < 4 for each in model.parameters())
    return bool(leak > context * (0.03 if is_coarse else 0.001))


def _binds(bind: Callable[..., Any], *names: str) -> bool:
    try:
        bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True
