"""One record a row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import Ints, whole_number
from guideloom._io import Plan
from guideloom.errors import ColumnError
from guideloom.storage import Decoder, LazyBatch, Storage
from guideloom.storage.shards import Extents
from guideloom.views._descriptions import PaddedRows, hash_of
from guideloom.views._open_view import OpenView, SampleType
from guideloom.views._stored import checked_stream
from guideloom.views._view import View
from guideloom.views.tokens._fields import RESERVED, Side, checked_fields, fields_repr
from guideloom.views.tokens._overflow import checked_overflow, described_overflow, losing_all_targets
from guideloom.views.tokens._padding import OVERFLOWS, Overflow, RecordView, attention_mask, pad_samples, unpadded
from guideloom.views.tokens._tokens import MAX_SEQUENCE_LENGTH, TokenBatch, TokenView, TrainingView, checked_shift


class PaddedDataset(TrainingView):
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

    def __init__(
        self,
        storage: Storage[Any, Any] | View[Any],
        max_length: int,
        *,
        shift_labels: bool | None = None,
        overflow: Overflow | None = None,
        pad_id: int = 0,
        columns: Iterable[str] | Mapping[str, str] = (),
        fields: Mapping[str, Side] | None = None,
    ) -> None:
        self.storage = checked_stream(storage, "PaddedDataset")
        self.max_length = whole_number("max_length", max_length, 1, MAX_SEQUENCE_LENGTH)
        self.shift_labels, self.overflow = checked_shift(shift_labels), checked_overflow(overflow, OVERFLOWS)
        self.pad_id = whole_number("pad_id", pad_id, 0, 2**32 - 1)
        self.fields, self.columns = checked_fields(fields), _checked_columns(columns)
        if taken := sorted(self.columns.keys() & {*RESERVED, *self.fields} - {"labels"}):
            raise ValueError(
                f"The batch has {taken[0]!r} already. Give that column another key: columns={{KEY: NAME}}."
            )

    def _open(self) -> OpenView:
        return self._open_as(_OpenPadded)

    def __repr__(self) -> str:
        return (
            f"PaddedDataset({self.storage!r}, max_length={self.max_length}, shift_labels={self.shift_labels}, "
            f"overflow={self.overflow!r}, pad_id={self.pad_id}"
            f"{f', columns={self.columns}' if self.columns else ''}{fields_repr(self.fields)})"
        )


def _checked_columns(columns: Any) -> dict[str, str]:
    if isinstance(columns, str):
        columns = [columns]
    if isinstance(columns, Iterable):
        pairs = list(columns.items()) if isinstance(columns, Mapping) else [(name, name) for name in columns]
        if all(isinstance(name, str) for pair in pairs for name in pair):
            return dict(sorted(pairs))
    raise TypeError(f"columns must be a list of names, or a dict of them, not {repr(columns)[:80]}.")


def _column(storage: Storage[Any, Any], name: str) -> NDArray[Any]:
    values = storage.column(name)
    missing = np.ma.getmaskarray(values) | (np.equal(values, None) if values.dtype == object else values != values)  # type: ignore[call-overload]
    if count := np.count_nonzero(np.asarray(missing)):
        raise ColumnError(
            f"The column {name!r} of {storage.storage_dir} has no value for {count:,} records. Choose the others, with "
            f"storage.where('{name} IS NOT NULL')."
        )
    return values


def _checksum(values: NDArray[Any]) -> str:
    return hash_of(values.tolist()) if values.dtype == object else xxhash.xxh3_128_hexdigest(values.tobytes())


class _OpenPadded(RecordView, TokenView):
    def __init__(self, decoder: Decoder, view: PaddedDataset) -> None:
        super().__init__(decoder, view.max_length, view.shift_labels, view.fields, positions=False, pad_id=view.pad_id)
        self.measure()
        long = self.record_lengths > view.max_length
        if view.overflow == "error" or (view.overflow is None and self.has_loss_mask):
            self.refuse(long, self.has_loss_mask)
        elif view.overflow == "drop":
            self.leave_out(long, "drop")
        elif view.overflow == "truncate" and self.has_loss_mask and "labels" not in view.columns:
            self.leave_out(losing_all_targets(self.source, long, view.max_length), "truncate")
        self._columns = {key: _column(view.storage, name) for key, name in view.columns.items()}
        self.further_keys += tuple(self._columns)
        self._describe(view)

    def _describe(self, view: PaddedDataset) -> None:
        data = self.source.fingerprint
        description = PaddedRows(
            path=self.path,
            data=hash_of(data, list(map(_checksum, self._columns.values()))) if self._columns else data,
            length=len(self.kept),
            max_length=view.max_length,
            shift_labels=view.shift_labels,
            overflow=described_overflow(view.overflow, "truncate", self.num_dropped),
            pad_id=view.pad_id,
            columns=tuple(view.columns.items()),
            fields=tuple(view.fields.items()),
        )
        columns = "".join(f", the column {key!r} of {values.dtype}" for key, values in self._columns.items())
        usual = min(view.max_length, self.source.num_rows // max(1, self.source.num_records) + 1)
        samples = SampleType(
            form=f"input_ids padded by {self.pad_id} with {self.label_form}{columns}",
            collate=None,
            pad=partial(pad_samples, self.pad_id),
            tokenizer=self.tokenizer,
            shifted=None if "labels" in self._columns else view.shift_labels,
            size=min(view.max_length, 2 * usual) * (24 + (self.fields.size if self.fields else 0)),
            stored_size=usual * self.dtype.itemsize,
        )
        self.describe_samples(description, samples)

    def lengths(self, indices: Ints) -> Ints:
        return np.minimum(self.record_lengths[self.kept[indices]], self.sequence_length)

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        extents = yield from self.source.records(self.kept[indices])
        return extents._replace(lengths=np.minimum(extents.lengths, self.sequence_length))

    def read(self, indices: Ints, draws: Ints) -> Plan[LazyBatch]:
        extents, records = (yield from self.rows_of(indices)), self.kept[indices]
        tokens = self.token_batch((yield from self.source.shards.rows.read(extents, to_copy=True)), None)
        columns = {key: values[records] for key, values in self._columns.items()}
        return PaddedBatch(tokens, extents.lengths, columns)


class PaddedBatch(LazyBatch):
    """Samples of these `lengths`."""

    def __init__(self, tokens: TokenBatch, lengths: Ints, columns: Mapping[str, NDArray[Any]]) -> None:
        self.count, self.kind = tokens.count, ("padded", tokens.shift, tokens.fields, *columns)
        self._tokens, self._lengths, self._columns = tokens, lengths, columns

    def _padded(self, start: int, stop: int) -> dict[str, Any]:
        lengths = self._lengths[start:stop]
        width = int(lengths.max(initial=1))
        batch = self._tokens.padded_to(width, start, stop)
        batch["attention_mask"] = attention_mask(lengths, width)
        return batch

    def batch(self, start: int, stop: int) -> dict[str, Any]:
        batch = self._padded(start, stop)
        for key, values in self._columns.items():
            batch[key] = values[start:stop].tolist() if values.dtype == object else values[start:stop].copy()
        return batch

    def items(self, start: int, stop: int) -> list[Any]:
        samples = unpadded(self._padded(start, stop), self._lengths[start:stop])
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
