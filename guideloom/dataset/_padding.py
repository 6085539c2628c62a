"""What the views share whose samples are one record each, padded to the longest of their batch."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._kernels import IGNORED
from guideloom._util import Ints, is_tensor, pad, stack
from guideloom.dataset._open_view import read_pass
from guideloom.dataset._stored import MIB, StoredView, fitting
from guideloom.errors import GuideLoomError, RecordError, SchemaError
from guideloom.io import run

Overflow: TypeAlias = Literal["truncate", "drop", "error"]

_PROBES = 128


def checked_overflow(overflow: Overflow) -> Overflow:
    if overflow not in ("truncate", "drop", "error"):
        raise ValueError(f"overflow must be 'truncate', 'drop' or 'error', not {overflow!r}.")
    return overflow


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


def warn_of_lost_targets(labels: Ints, paths: Iterable[str]) -> None:
    """Take the labels of some rows that were cut, and the path of each."""
    for path, is_lost in zip(paths, (labels == IGNORED).all(axis=1).tolist(), strict=True):
        if is_lost:
            warnings.warn(
                f"Some records of {path} have no target left once they are cut to max_length. They teach nothing, and "
                "a batch of them can have a loss of NaN. Raise max_length, or pass overflow='drop'.",
                stacklevel=1,
            )


class RecordView(StoredView):
    """Sample i is record `kept[i]` of the source, whose records have `record_lengths`."""

    sequence_length: int  # The most tokens in a row.
    kept: Ints
    record_lengths: Ints

    def measure(self) -> None:
        self.require_boundaries()
        self.record_lengths = np.diff(run(self.source.record_starts()))
        self.kept = np.arange(len(self.record_lengths))

    def leave_out(self, long: NDArray[np.bool_], overflow: Overflow) -> None:
        """Drop the records that are too long, or refuse them."""
        if long.any() and (overflow == "error" or long.all()):
            raise RecordError(
                f"Record {long.argmax():,} of {self.path} is longer than max_length, which is {self.sequence_length:,} "
                f"(records that are too long: {long.sum():,} of {len(long):,}). Raise it, or pass overflow='truncate'"
                + ("." if long.all() else " or 'drop'.")
            )
        if long.sum() > len(long) / 10:
            warnings.warn(
                f"{long.sum():,} of the {len(long):,} records of {self.path} are dropped, being longer than "
                f"{self.sequence_length:,}. Raise max_length to keep more.",
                stacklevel=1,
            )
        self.kept = self.kept[~long]

    def try_longest(self) -> None:
        """Make a batch of the longest records, so that a loss of all targets is usually warned of before a run."""
        long = (self.record_lengths > self.sequence_length).nonzero()[0]
        count = fitting(4 * MIB, int(self.record_lengths.max(initial=0)) * self.dtype.itemsize, _PROBES)
        if len(chosen := long[self.record_lengths[long].argsort()[-count:]]):
            with suppress(GuideLoomError):  # The read of that record will raise it, in its turn.
                run(read_pass(self, chosen)).batch(0, len(chosen))

    def holding(self, path: str, record: int, stop: int) -> Ints:
        found = run(self.source.find(record))[0] if path == self.path else np.empty(0, np.int64)
        return np.isin(self.kept, found).nonzero()[0]
