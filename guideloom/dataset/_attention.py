"""Keeping attention within documents. These read a batch's `position_ids`, and answer in their kind of array."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from guideloom.engine._collate import is_tensor


def _positions(batch: Mapping[str, Any]) -> Any:
    if not isinstance(batch, Mapping) or "position_ids" not in batch:
        raise ValueError(
            "batch must be a dict with position_ids. Those come from PackedDataset, and from CausalLMDataset with "
            "document_masking=True."
        )
    return batch["position_ids"]


def segment_ids(batch: Mapping[str, Any]) -> Any:
    """Give each token the number of its document within its row, from 0. A pack's padding counts as a document."""
    return (_positions(batch) == 0).cumsum(-1) - 1


def block_causal_mask(batch: Mapping[str, Any], dtype: Any = None) -> Any:
    """Make a `(batch, 1, length, length)` mask that is True where a query may attend to a key.

    With a floating-point `dtype`, it is a mask to add to the scores instead: 0 there, and the lowest value elsewhere.
    """
    positions, segments = _positions(batch), segment_ids(batch)
    allowed = segments[..., None, :, None] == segments[..., None, None, :]
    allowed &= positions[..., None, :, None] >= positions[..., None, None, :]
    if dtype is None:
        return allowed
    if is_tensor(allowed):
        return allowed.new_full(allowed.shape, sys.modules["torch"].finfo(dtype).min, dtype=dtype).masked_fill_(
            allowed, 0
        )
    arrays = allowed.__array_namespace__()
    return arrays.where(allowed, 0, arrays.finfo(dtype).min).astype(dtype)


def flash_attention_arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return `cu_seq_lens_q`, `cu_seq_lens_k` (int32), `max_length_q` and `max_length_k`, as transformers names them.

    They describe the batch's rows laid end to end, padding included.
    """
    positions = _positions(batch).reshape(-1)
    if is_tensor(positions):
        starts = (positions == 0).nonzero().flatten()
        edges = sys.modules["torch"].cat([starts, starts.new_tensor([len(positions)])]).int()
    else:
        edges = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    longest = int(positions.max()) + 1 if len(positions) else 0
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
