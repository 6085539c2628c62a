"""From a view's samples to a trainer's batches, also where a rank has no sample left."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from guideloom._kernels import IGNORED
from guideloom.dataset import View
from guideloom.pytorch._tensors import to_tensors

Collator: TypeAlias = Callable[[list[Any]], Any]

FILLER = "guideloom_filler"  # The key that marks a batch which must teach nothing.


def chained(first: Collator, then: Callable[[Any], Any], samples: list[Any]) -> Any:
    return then(first(samples))


def as_tensors(collate: Collator, samples: list[Any]) -> Any:
    return to_tensors(collate(samples))


def or_filler(collator: Collator, view: View[Any], samples: list[Any]) -> Any:
    """Apply a collator, which need not know what to do with no samples."""
    is_packed = any(map(_has_several_documents, samples))
    batch = collator(samples or [view[0]])
    if is_packed and isinstance(batch, Mapping) and "position_ids" not in batch:
        warnings.warn(
            "The data_collator drops position_ids, so the documents in a row attend to each other. Views need no "
            "collator: leave it out.",
            stacklevel=1,
        )
    if not samples:
        batch[FILLER] = True
        if "labels" in batch:
            batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED)
    return batch


def _has_several_documents(sample: Any) -> bool:
    return isinstance(sample, Mapping) and 0 in sample.get("position_ids", ())[1:]


def filled(batch: Any) -> Any:
    """Give a batch of tensors that has no sample one, without a label: all ranks must take part in every step."""
    entries = batch.items() if isinstance(batch, Mapping) else ()
    tensors = {key: value for key, value in entries if isinstance(value, torch.Tensor) and value.ndim}
    if not tensors or any(map(len, tensors.values())):
        return batch
    return {**batch, **{key: filler_rows(key, value, 1) for key, value in tensors.items()}, FILLER: True}


def filler_rows(key: str, like: torch.Tensor, count: int) -> torch.Tensor:
    value = IGNORED if key.endswith("labels") and like.is_signed() else int(key.endswith("attention_mask"))
    return like.new_full((count, *like.shape[1:]), value)


def widened(multiple: int, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Pad a padded batch further, to a width that is a multiple."""
    if "attention_mask" not in batch:
        return batch
    shape, wider = batch["attention_mask"].shape, dict(batch)
    for key, values in batch.items():
        if isinstance(values, torch.Tensor) and values.shape[:2] == shape:
            more = (shape[0], -shape[1] % multiple, *values.shape[2:])
            wider[key] = torch.cat([values, values.new_full(more, IGNORED if key == "labels" else 0)], 1)
    return wider


def with_label_column(batch: Any) -> Any:
    """Make a column the model's labels, in the type that its loss takes, as transformers' collators do."""
    if not isinstance(batch, Mapping) or "labels" not in batch:
        return batch
    key = "label" if "label" in batch else "labels"
    if isinstance(batch[key], list) and all(isinstance(value, str) for value in batch[key]):
        raise TypeError(
            f"The batch's {key!r} is text, and a model needs numbers. Store each class's number with add_column."
        )
    if not isinstance(labels := batch[key], torch.Tensor) or labels.ndim != 1:
        return batch
    others = {name: values for name, values in batch.items() if name != key}
    return others | {"labels": labels.float() if labels.is_floating_point() else labels.long()}
