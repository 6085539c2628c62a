"""What a model of transformers must be given so that packed documents do not attend to each other."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.utils.generic import is_flash_attention_requested

from guideloom.dataset import flash_attention_arguments

_STATEFUL_LAYERS = frozenset({"linear_attention", "conv", "hybrid", "hybrid_sliding"})


def with_document_boundaries(inputs: Any, model: Any, gpus: int) -> Any:
    """Add the arguments without which the model would overlook the documents that `position_ids` mark.

    `gpus` is the number of devices in this process, between which `DataParallel` divides the batch.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig) or not _has_positions(inputs):
        return inputs
    config = config.get_text_config()
    flash = is_flash_attention_requested(config)
    _check_mask(inputs, flash)
    _check_layers(inputs, config)
    if not flash:  # The other kinds read position_ids, unless there is a cache.
        cached = getattr(config, "use_cache", False) and _later_starts(inputs).any()
        return {"use_cache": False, **inputs} if cached else inputs
    if gpus <= 1:  # Flash attention reads position_ids only if the batch has one row.
        return {**flash_attention_arguments(inputs), **inputs}
    if len(inputs["position_ids"]) > gpus and _later_starts(inputs).any():
        raise ValueError(
            "With flash attention, DataParallel cannot keep packed documents apart in several rows on each GPU. "
            "Start one process for each GPU with torchrun, or set the per-device batch sizes to 1."
        )
    return inputs


def _has_positions(inputs: Any) -> bool:
    """Say whether a batch has one position for each token."""
    positions = inputs.get("position_ids") if isinstance(inputs, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    return inputs.get("input_ids") is None or bool(inputs["input_ids"].shape == positions.shape)


def _later_starts(inputs: Mapping[str, Any]) -> Any:
    """Mark where a document begins after another in its row, from the second column on. Padding is no document."""
    starts, mask = inputs["position_ids"][:, 1:] == 0, inputs.get("attention_mask")
    return starts if mask is None or mask.ndim != 2 else starts & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)


def _check_layers(inputs: Mapping[str, Any], config: Any) -> None:
    stateful = _STATEFUL_LAYERS.intersection(getattr(config, "layer_types", None) or ())
    if stateful and "seq_idx" not in inputs and _later_starts(inputs).any():
        warnings.warn(
            f"The model has layers of the type {sorted(stateful)}, which carry their state from one packed document to "
            "the next. To keep documents apart, use PaddedDataset.",
            stacklevel=1,
        )


def _check_mask(inputs: Mapping[str, Any], flash: bool) -> None:
    mask = inputs.get("attention_mask")
    if mask is None or mask.ndim != 2 or (flash and mask.all()):  # Flash attention drops a mask of all ones.
        return
    if _later_starts(inputs).any():
        warnings.warn(
            "A batch of packed documents has an attention_mask, so the model ignores the boundaries in position_ids "
            "and the documents attend to each other. Use a data_collator that adds no mask, or none at all.",
            stacklevel=1,
        )
