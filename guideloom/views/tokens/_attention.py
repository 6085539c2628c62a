"""Keeping attention within documents. Each function reads a batch's `position_ids`, and keeps its kind of array."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from guideloom._core import is_tensor


def _positions(batch: Mapping[str, Any]) -> Any:
    if not isinstance(batch, Mapping) or "position_ids" not in batch:
        raise ValueError(
            "batch must be a dict with position_ids. Those come from PackedDataset, and from CausalLMDataset with "
            "document_masking=True."
        )
    return batch["position_ids"]


def _starts(batch: Mapping[str, Any]) -> Any:
    """Mark where documents begin: at position 0, and at the start of every row.

    A row may start at a later position, since `Pack` goes on counting in a record that it splits.
    """
    zeros = _positions(batch) == 0
    row = zeros[:1] if zeros.ndim > 1 else zeros
    return zeros | ((row | True).cumsum(-1) == 1)  # With no assignment, which JAX's arrays would refuse.


def segment_ids(batch: Mapping[str, Any]) -> Any:
    """Give each token the number of its document within its row, from 0. A pack's padding counts as a document."""
    return _starts(batch).cumsum(-1) - 1


def block_causal_mask(batch: Mapping[str, Any], dtype: Any = None) -> Any:
    """Make a `(batch, 1, length, length)` mask that is True where a query may attend to a key.

    With a floating-point `dtype`, it is a mask to add to the scores instead: 0 there, and the lowest value elsewhere.
    """
    positions = _positions(batch)
    segments = segment_ids(batch)
    allowed = segments[..., None, :, None] == segments[..., None, None, :]
    allowed &= positions[..., None, :, None] >= positions[..., None, None, :]
    if dtype is None:
        return allowed
    if is_tensor(allowed):
        lowest = sys.modules["torch"].finfo(dtype).min
        return allowed.new_full(allowed.shape, lowest, dtype=dtype).masked_fill_(allowed, 0)
    arrays = allowed.__array_namespace__()
    return arrays.where(allowed, 0, arrays.finfo(dtype).min).astype(dtype)


def flash_attention_arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return `cu_seq_lens_q`, `cu_seq_lens_k` (int32), `max_length_q` and `max_length_k`, as transformers names them.

    They describe the batch's rows laid end to end, padding included.
    """
    starts = _starts(batch).reshape(-1)
    if is_tensor(starts):
        firsts = starts.nonzero().flatten()
        edges = sys.modules["torch"].cat([firsts, firsts.new_tensor([len(starts)])]).int()
    else:
        edges = np.append(np.flatnonzero(starts), len(starts)).astype(np.int32)
    longest = int((edges[1:] - edges[:-1]).max()) if len(starts) else 0
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
