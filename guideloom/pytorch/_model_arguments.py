"""What a batch must carry, so that `model(**batch)` keeps packed documents apart in a model of transformers."""

import sys
from collections.abc import Generator, MutableMapping
from contextlib import closing
from typing import Any

import torch

from guideloom.views.tokens import flash_attention_arguments


def with_model_arguments(batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
    """Add the model's arguments to each batch. They are tensors, since loops move every value to a device."""
    no_cache = torch.tensor(False)  # A model that keeps a cache ignores the documents in position_ids.
    with closing(batches):
        for batch in batches:
            if isinstance(batch, MutableMapping) and isinstance(batch.get("position_ids"), torch.Tensor):
                batch.setdefault("use_cache", no_cache)
                if _flash_attention_is_loaded():  # It reads position_ids only if the batch has one row.
                    for name, value in flash_attention_arguments(batch).items():
                        batch.setdefault(name, torch.as_tensor(value))
            yield batch


def _flash_attention_is_loaded() -> bool:
    """Say whether a model with flash attention has been made. That is when transformers loads the kernels."""
    module = sys.modules.get("transformers.modeling_flash_attention_utils")
    return getattr(module, "_loaded_implementation", None) is not None
