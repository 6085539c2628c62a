"""One record a row, padded to the longest in its batch. Preference pairs use the same base and the same batch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, Literal, get_args

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import Ints, is_tensor, pad, stack
from guideloom._core.kernels import IGNORED
from guideloom._io import Plan, run
from guideloom.errors import ColumnError, RecordError, SchemaError
from guideloom.storage import Storage
from guideloom.storage.reading import Decoder, LazyBatch
from guideloom.storage.shards.read import Extents
from guideloom.views._descriptions import hash_of
from guideloom.views._open_view import OpenView, SampleType
from guideloom.views._settings import Mark
from guideloom.views._stored import OpenRecordView, StorageView
from guideloom.views.tokens._fields import RESERVED, FieldSides
from guideloom.views.tokens._overflow import (
    CONVERSATION_CHOICES,
    described_overflow,
    losing_all_targets,
    overflow_among,
)
from guideloom.views.tokens._tokens import OpenTokenView, ShiftLabels, TokenBatch, TokenCount, TokenId


def _checked_columns(_: str, columns: Any) -> dict[str, str]:
    """Return the argument `columns` as a sorted dict from the key in the batch to the column's name."""
    if isinstance(columns, str):
        columns = [columns]
    if isinstance(columns, Iterable):
        pairs = list(columns.items()) if isinstance(columns, Mapping) else [(name, name) for name in columns]
        if all(isinstance(name, str) for pair in pairs for name in pair):
            return dict(sorted(pairs))
    raise TypeError(f"columns must be a list of names, or a dict of them, not {repr(columns)[:80]}.")


_Choice = Literal["truncate", "truncate_all", "drop", "error"]
RowOverflow = Annotated[_Choice | None, overflow_among(*get_args(_Choice))]
ColumnNames = Annotated[Mapping[str, str] | Any, _checked_columns, Mark.TEXT]  # A list of names becomes a dict.


@dataclass(frozen=True)
class PaddedDataset(StorageView[dict[str, Any]], tag="padded"):
    """One record a row, as `input_ids`, `labels` and `attention_mask`. A batch is padded on the right to its longest.

    A label is -100 on padding, and where a stored "loss_mask" is 0. A single sample has no padding.

    Args:
        shift_labels: As in `CausalLMDataset`. A record's last token then has no label.
        overflow: What to do with a record that is longer than `max_length`: "truncate" it, "drop" it, or raise an
            "error". The default is "error" for data with a loss mask, and else "truncate". "truncate" drops a record
            that would keep no target, and "truncate_all" keeps that too.
        pad_id: The input in the padding.
        columns: Columns that give each sample one more value, such as a class: their names, or a dict from the key in
            the batch to the name. One under the key "labels" takes the place of the tokens' labels.
        fields: As in `CausalLMDataset`.
    """

    max_length: TokenCount
    _: KW_ONLY
    shift_labels: ShiftLabels = None
    overflow: RowOverflow = None
    pad_id: TokenId = 0
    columns: ColumnNames = ()
    fields: FieldSides = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if taken := sorted(self.columns.keys() & {*RESERVED, *self.fields} - {"labels"}):
            raise ValueError(
                f"The batch has {taken[0]!r} already. Give that column another key: columns={{KEY: NAME}}."
            )

    def _open_on(self, decoder: Decoder) -> OpenView:
        return _OpenPadded(self, decoder)


def _column(storage: Storage[Any, Any], name: str) -> NDArray[Any]:
    values = storage.column(name)
    is_null = np.equal(values, None) if values.dtype == object else values != values  # type: ignore[call-overload]
    if count := np.count_nonzero(np.asarray(np.ma.getmaskarray(values) | is_null)):
        raise ColumnError(
            f"The column {name!r} of {storage.storage_dir} has no value for {count:,} records. Choose the others, with "
            f"storage.where('{name} IS NOT NULL')."
        )
    return values


def _checksum(values: NDArray[Any]) -> str:
    return hash_of(values.tolist()) if values.dtype == object else xxhash.xxh3_128_hexdigest(values.tobytes())


class OpenPaddedRecords(OpenRecordView):
    """The base of the views that give one record a row, and that may refuse or drop long records."""

    sequence_length: int  # The most tokens in a row.
    kept: Ints
    record_lengths: Ints  # Of all the storage's records.

    def measure(self) -> None:
        """Read the records' lengths, and begin by keeping every record."""
        self.require_boundaries()
        self.record_lengths = np.diff(run(self.source.record_starts()))
        self.kept = np.arange(len(self.record_lengths))

    def refuse_long(self, long: NDArray[np.bool_], is_masked: bool) -> None:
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

    def leave_out(self, dropped: NDArray[np.bool_], overflow: str) -> None:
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
        self.truncation_drops_records = overflow == "truncate" and bool(dropped.any())

    def found_overflow(self, overflow: str | None) -> dict[str, str]:
        """Return what `set_info` is to say of the view's `overflow`."""
        return {"overflow": described_overflow(overflow, "truncate", len(self.record_lengths) - len(self.kept))}


class _OpenPadded(OpenPaddedRecords, OpenTokenView):
    def __init__(self, view: PaddedDataset, decoder: Decoder) -> None:
        OpenTokenView.__init__(
            self, view, decoder, view.max_length, view.shift_labels, view.fields, positions=False, pad_id=view.pad_id
        )
        self.measure()
        long = self.record_lengths > view.max_length
        if view.overflow == "error" or (view.overflow is None and self.has_loss_mask):
            self.refuse_long(long, self.has_loss_mask)
        elif view.overflow == "drop":
            self.leave_out(long, "drop")
        elif view.overflow == "truncate" and self.has_loss_mask and "labels" not in view.columns:
            self.leave_out(losing_all_targets(self.source, long, view.max_length), "truncate")
        self._columns = {key: _column(view.storage, name) for key, name in view.columns.items()}
        self.further_keys += tuple(self._columns)
        checksums = list(map(_checksum, self._columns.values()))
        data = hash_of(self.source.fingerprint, checksums) if checksums else None
        self.set_info(len(self.kept), self._sample_type(view), data=data, found=self.found_overflow(view.overflow))

    def _sample_type(self, view: PaddedDataset) -> SampleType:
        columns = "".join(f", the column {key!r} of {values.dtype}" for key, values in self._columns.items())
        usual = min(view.max_length, self.source.num_rows // max(1, self.source.num_records) + 1)
        return SampleType(
            form=f"input_ids padded by {self.pad_id} with {self.label_form}{columns}",
            collate=None,
            pad=partial(pad_samples, self.pad_id),
            shifted=None if "labels" in self._columns else view.shift_labels,
            size=min(view.max_length, 2 * usual) * (24 + (self.fields.size if self.fields else 0)),
            stored_size=usual * self.dtype.itemsize,
        )

    def lengths(self, indices: Ints) -> Ints:
        return np.minimum(self.record_lengths[self.kept[indices]], self.sequence_length)

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        extents = yield from self.source.records(self.kept[indices])
        return extents._replace(lengths=np.minimum(extents.lengths, self.sequence_length))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents = yield from self.rows_of(indices)
        records = self.kept[indices]
        tokens = self.token_batch((yield from self.source.shards.rows.read(extents, to_copy=True)), None)
        columns = {key: values[records] for key, values in self._columns.items()}
        return PaddedBatch(tokens, extents.lengths, columns)


class PaddedBatch(LazyBatch):
    """Token samples of these `lengths`, each with its values of some `columns`."""

    def __init__(self, tokens: TokenBatch, lengths: Ints, columns: Mapping[str, NDArray[Any]]) -> None:
        self.count = tokens.count
        self.kind = ("padded", tokens.shift, tokens.fields, *columns)
        self._tokens, self._lengths, self._columns = tokens, lengths, columns

    def _padded(self, start: int, stop: int) -> dict[str, Any]:
        lengths = self._lengths[start:stop]
        width = int(lengths.max(initial=1))
        batch = self._tokens.padded_to(width, start, stop)
        batch["attention_mask"] = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return batch

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        batch = self._padded(start, stop)
        for key, values in self._columns.items():
            batch[key] = values[start:stop].tolist() if values.dtype == object else values[start:stop].copy()
        return batch

    def items(self, start: int, stop: int) -> list[Any]:
        batch = self._padded(start, stop)
        lengths = enumerate(self._lengths[start:stop].tolist())
        samples = [{key: values[row, :length] for key, values in batch.items()} for row, length in lengths]
        for at, sample in enumerate(samples, start):
            sample.update({key: values[at] for key, values in self._columns.items()})
        return samples

    @staticmethod
    def merge(parts: Sequence[PaddedBatch], order: Ints) -> LazyBatch:
        return PaddedBatch(
            TokenBatch.merge([part._tokens for part in parts], order),
            np.concatenate([part._lengths for part in parts])[order],
            {key: np.concatenate([part._columns[key] for part in parts])[order] for key in parts[0]._columns},
        )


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
            batch[key] = pad(values, _filler(str(key), pad_id))
        elif isinstance(values[0], Mapping):
            batch[key] = pad_samples(pad_id, values)
        else:
            batch[key] = stack(values)
    return batch


def _filler(key: str, pad_id: int) -> int:
    if key.endswith("input_ids"):
        return pad_id
    return IGNORED if key in ("labels", "chosen_labels", "rejected_labels") else 0
