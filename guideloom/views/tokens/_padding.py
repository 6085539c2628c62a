"""What the views share whose samples are one record each, padded to the longest of their batch."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints, is_tensor, pad, stack
from guideloom._core.kernels import IGNORED
from guideloom._io import run
from guideloom.errors import RecordError, SchemaError
from guideloom.views._stored import StoredView
from guideloom.views.tokens._overflow import CONVERSATION_CHOICES

Overflow: TypeAlias = Literal["truncate", "truncate_all", "drop", "error"]
OVERFLOWS = get_args(Overflow)


def pad_samples(pad_id: int, samples: list[Any]) -> Any:
    """Make a batch of samples that a map may have changed. Each array is filled out to the largest under its key."""
    if not samples or not all(isinstance(sample, Mapping) for sample in samples):
        return stack(samples)
    if other := next((sample for sample in samples if sample.keys() != samples[0].keys()), None):
        raise SchemaError(
            f"Samples with the keys {list(samples[0])} and {list(other)} cannot share a padded batch. Have each map "
            "return what the other sources give, or give the loader a collate_fn."
        )
    batch = {}
    for key in samples[0]:
        values = [sample[key] for sample in samples]
        if all(isinstance(value, np.ndarray) or is_tensor(value) for value in values):
            name = str(key)
            batch[key] = pad(values, pad_id if name.endswith("input_ids") else IGNORED if _is_labels(name) else 0)
        else:
            batch[key] = stack(values) if not isinstance(values[0], Mapping) else pad_samples(pad_id, values)
    return batch


def _is_labels(name: str) -> bool:
    return name in ("labels", "chosen_labels", "rejected_labels")


def attention_mask(lengths: Ints, width: int) -> Ints:
    return (np.arange(width) < lengths[:, None]).astype(np.int64)


def unpadded(batch: Mapping[str, Any], lengths: Ints) -> list[dict[str, Any]]:
    """Take a batch of padded arrays apart."""
    return [{key: values[at, :length] for key, values in batch.items()} for at, length in enumerate(lengths.tolist())]


class RecordView(StoredView):
    """Sample i is record `kept[i]` of the source, whose records have `record_lengths`."""

    sequence_length: int  # The most tokens in a row.
    kept: Ints
    record_lengths: Ints

    def measure(self) -> None:
        self.require_boundaries()
        self.record_lengths = np.diff(run(self.source.record_starts()))
        self.kept = np.arange(len(self.record_lengths))

    def refuse(self, long: NDArray[np.bool_], is_masked: bool) -> None:
        """Raise an error if any record is too long."""
        if not long.any():
            return
        choices = "pass overflow='truncate' or 'drop'."
        if is_masked:
            choices = (
                f"{CONVERSATION_CHOICES}. overflow='truncate_all' keeps every beginning, and continues a run that was "
                "begun without overflow."
            )
        raise RecordError(
            f"Record {long.argmax():,} of {self.path} is longer than max_length, which is {self.sequence_length:,} "
            f"(records that are too long: {long.sum():,} of {len(long):,}). Raise it, or {choices}"
        )

    def leave_out(self, dropped: NDArray[np.bool_], overflow: Overflow) -> None:
        """Drop some records, as `overflow` asks."""
        reason = "being longer than" if overflow == "drop" else "having nothing to learn in their first"
        message = (
            f"{dropped.sum():,} of the {len(dropped):,} records of {self.path} are dropped, {reason} "
            f"{self.sequence_length:,} tokens. Raise max_length to keep more."
        )
        if dropped.any() and dropped.all():
            raise RecordError(message)
        if dropped.sum() > len(dropped) / 10:
            warnings.warn(message, stacklevel=1)
        self.kept = self.kept[~dropped]

    @property
    def num_dropped(self) -> int:
        return len(self.record_lengths) - len(self.kept)

    def holding(self, path: str, record: int, spans: Ints | None) -> Ints:
        found = run(self.source.find(record))[0] if path == self.path else np.empty(0, np.int64)
        return np.isin(self.kept, found).nonzero()[0]
