"""From a view's samples to a trainer's batches, also where a rank has no sample left."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from transformers import DataCollatorForLanguageModeling

from guideloom._core import Ints
from guideloom._core.kernels import IGNORED
from guideloom.pytorch._tensors import to_tensors
from guideloom.pytorch.huggingface._model_fit import UncheckedSamples

Collator: TypeAlias = Callable[[list[Any]], Any]

FILLER = "guideloom_filler"  # The key that marks a batch which must teach nothing.


def chained(first: Collator, then: Callable[[Any], Any], samples: list[Any]) -> Any:
    """Apply two functions in turn. Unlike a lambda, a `partial` of this can go to a worker process."""
    return then(first(samples))


def as_tensors(collate: Collator, samples: list[Any]) -> Any:
    return to_tensors(collate(samples))


def or_filler(collator: Collator, view: UncheckedSamples, samples: list[Any]) -> Any:
    """Apply a collator. If this rank has no samples, collate the view's first instead, and mark it as a filler."""
    batch = collator(samples or [view[0]])
    if not samples:
        batch[FILLER] = True
        if "labels" in batch:
            batch["labels"] = batch["labels"].new_full(batch["labels"].shape, IGNORED)
    return batch


def collate_checked(collator: Collator, refuse: Callable[[str], None], samples: list[Any]) -> Any:
    """Apply a user's collator, and refuse a batch that has lost the samples' loss mask or their documents' starts."""
    tokens, labels, positions = (_joined(samples, key) for key in ("input_ids", "labels", "position_ids"))
    firsts = _joined(samples, "input_ids", stop=1)  # Taken now, since a collator may change the samples.
    if isinstance(collator, DataCollatorForLanguageModeling):  # It makes its own labels, and fails to pad others.
        samples = [_without_labels(sample) for sample in samples]
    batch = collator(samples)
    if not isinstance(batch, Mapping):
        return batch
    if len(labels) == len(tokens) and _learns_more(batch.get("labels"), tokens, labels, firsts):
        refuse(
            "The collator makes labels of its own, so the model would learn what the view's labels leave out, such as "
            "prompts or padding. Views need no collator: leave it out. If every token is to be learned, remove "
            "'labels' from the samples with view.map."
        )
    starts = int(np.count_nonzero(positions == 0))
    if starts > len(samples) and _has_fewer_starts(batch, starts, len(positions)):
        refuse(
            "The collator drops position_ids, or counts them anew, so the documents in a row would attend to each "
            "other. Views need no collator: leave it out, or use PaddedDataset, which has one record a row."
        )
    return batch


def _without_labels(sample: Any) -> Any:
    return {key: value for key, value in sample.items() if key != "labels"} if isinstance(sample, Mapping) else sample


def _joined(samples: list[Any], key: str, stop: int | None = None) -> Ints:
    """Lay the samples' rows of whole numbers end to end."""
    values = [sample[key] for sample in samples if isinstance(sample, Mapping) and key in sample]
    rows = [np.asarray(each) for each in values if isinstance(each, np.ndarray | list | torch.Tensor)]
    rows = [row[:stop] for row in rows if row.ndim == 1 and row.dtype.kind in "iu"]
    return np.concatenate([np.empty(0, np.int64), *rows], dtype=np.int64)


def _learns_more(made: Any, tokens: Ints, labels: Ints, firsts: Ints) -> bool:
    """Say whether the labels that a collator `made` have targets that the samples' labels lack.

    A collator may reorder, pad, join and cut the rows, so this compares how often each token is a target.
    A row's first token may always be a label, since nothing comes before it to predict it.
    """
    if not isinstance(made, torch.Tensor) or made.ndim != 2 or made.is_floating_point() or IGNORED not in labels:
        return False
    size = tokens.max() + 1

    def counts(ids: Ints) -> Ints:
        return np.bincount(ids[(ids >= 0) & (ids < size)], minlength=size)

    is_more = counts(made.cpu().numpy()) > counts(labels) + counts(firsts)
    return bool(is_more[tokens].any())


def _has_fewer_starts(batch: Mapping[str, Any], starts: int, tokens: int) -> bool:
    """Say whether a batch has lost documents' starts. It may mark them in another way, or have cut some rows."""
    if "cu_seq_lens_q" in batch or getattr(batch.get("attention_mask"), "ndim", 0) > 2:
        return False
    if "position_ids" not in batch:
        return True
    positions = torch.as_tensor(batch["position_ids"])
    return positions.numel() >= tokens and int((positions == 0).sum()) < starts


def with_filler_row(batch: Any) -> Any:
    """Give an empty batch of tensors one filler row, without a label: all ranks must take part in every step."""
    entries = batch.items() if isinstance(batch, Mapping) else ()
    tensors = {key: value for key, value in entries if isinstance(value, torch.Tensor) and value.ndim}
    if not tensors or any(map(len, tensors.values())):
        return batch
    return {**batch, **{key: _filler_row(key, value) for key, value in tensors.items()}, FILLER: True}


def _filler_row(key: str, like: torch.Tensor) -> torch.Tensor:
    value = IGNORED if key.endswith("labels") and like.is_signed() else int(key.endswith("attention_mask"))
    return like.new_full((1, *like.shape[1:]), value)


def padded_to_multiple(multiple: int, batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Pad a padded batch further, to a width that is a multiple of `multiple`."""
    if "attention_mask" not in batch:
        return batch
    shape = batch["attention_mask"].shape
    wider = dict(batch)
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
    labels = batch[key]
    if not isinstance(labels, torch.Tensor) or labels.ndim != 1:
        return batch
    others = {name: values for name, values in batch.items() if name != key}
    return others | {"labels": labels.float() if labels.is_floating_point() else labels.long()}
