"""The bases of the views that read straight from one storage: the frozen view, and its open forms."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from guideloom._core import Ints, distinct
from guideloom._io import Plan, run
from guideloom.storage import Storage, no_boundaries, spec_of
from guideloom.storage.reading import Decoder
from guideloom.storage.shards.read import Extents
from guideloom.views._open_view import Info, OpenView, SampleType, Sought, Trace
from guideloom.views._value import brief
from guideloom.views._view import View, description_of, open_view

T = TypeVar("T")

MIB = 2**20
_SAMPLES_AT_ONCE = 2**16


@dataclass(frozen=True)
class StorageView(View[T]):
    """The base of views of one storage. In a recipe such a view is `view: TAG`, beside a `path`."""

    storage: Storage[Any, Any] | Any  # The constructor also takes a part of a storage's split, which is a view.

    _needs_a_stream: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check = _checked_stream if self._needs_a_stream else _checked_storage
        object.__setattr__(self, "storage", check(self._described_as, self.storage))
        super().__post_init__()

    @abstractmethod
    def _open_on(self, decoder: Decoder) -> OpenView:
        """Make the open view, given the open storage."""

    def _open(self) -> OpenView:
        with ExitStack() as on_error:
            decoder = spec_of(self.storage).open_decoder()
            on_error.callback(decoder.close)
            opened = self._open_on(decoder)
            on_error.pop_all()
        return opened

    def _has_a_split_by_document(self) -> bool:
        return spec_of(self.storage).is_split_by_document


def _checked_storage(view_name: str, storage: Any) -> Storage[Any, Any]:
    if not isinstance(storage, Storage):
        raise TypeError(f"{view_name} needs a storage, not {brief(storage)}. Try open_storage(path).")
    return storage


def _checked_stream(view_name: str, given: Any) -> Storage[Any, Any]:
    """Return a storage of rows. A view of some of its records, as a split gives, becomes a selection."""
    storage = given._records_storage() if isinstance(given, View) else given
    if isinstance(storage, Storage) and spec_of(storage).kind != "documents":
        return _selection(given, storage) if isinstance(given, View) else storage
    if isinstance(given, View):
        way_out = "Give it a storage, a selection, or a part from train_validation_split(storage, ...)."
    else:
        way_out = "Use DocumentDataset for it." if isinstance(given, Storage) else "Try open_storage(path)."
    raise TypeError(f"{view_name} needs a StreamStorage or StreamWithMetaStorage, not {brief(given)}. {way_out}")


def _selection(view: View[Any], storage: Storage[Any, Any]) -> Storage[Any, Any]:
    """Select the records of a storage that are a view's samples."""
    with closing(open_view(view)) as opened:
        records = np.arange(opened.info.length)
        inner = opened
        while inner.children:
            _, records = inner.locate(records)
            inner = inner.children[""]
    return storage.take(records)


def fitting(budget: int, size: int, most: int = 2048) -> int:
    """Count the samples of `size` bytes that fit a budget: at least one, and no more than `most`."""
    return min(most, max(1, budget // max(1, size)))


class OpenStorageView(OpenView):
    """An open view of one storage. A subclass calls `set_info`, and has `rows_of` and `read`.

    Tracing and finding follow from `rows_of`.
    """

    decoder: Decoder
    further_keys: tuple[str, ...] = ()  # The batch's keys for the fields and columns that the user has asked for.
    truncation_drops_records = False  # Whether overflow="truncate" leaves out records, which release 0.2.0 kept.

    def __init__(self, view: StorageView[Any], decoder: Decoder) -> None:
        self.view = view
        self.decoder = decoder
        self.spec = spec_of(view.storage)
        self.source = decoder.source
        self.location = decoder.location
        self.path = decoder.path
        self.dtype = decoder.dtype
        self.table = decoder.shards.table
        tokenizer = self.table.schema.attributes.get("tokenizer")
        self.tokenizer = tokenizer if isinstance(tokenizer, dict) and "fingerprint" in tokenizer else None

    def set_info(
        self,
        length: int,
        samples: SampleType,
        *,
        data: str | None = None,
        found: Mapping[str, Any] | None = None,
        group_size: int | None = None,
        lazy_group_size: int | None = None,
    ) -> None:
        """Set `info`. `data` is the storage's fingerprint by default, and `found` is as in `description_of`."""
        in_place = self.source.shards.reads_in_place
        lazy_bytes = (16 if in_place else 4) * MIB  # Rows that reading copies should stay in the processor's cache.
        chat_template = self.table.schema.attributes.get("chat_template")
        self.info = Info(
            description=description_of(self.view, length, data=data or self.source.fingerprint, found=found),
            samples=replace(samples, tokenizer=self.tokenizer, chat_template=chat_template),
            group_size=group_size or fitting(8 * MIB, samples.size),
            lazy_group_size=lazy_group_size or fitting(lazy_bytes, samples.stored_size, 8192),
            is_remote=self.source.is_remote,
            reads_in_place=in_place,
        )

    def close(self) -> None:
        self.decoder.close()

    def require_boundaries(self) -> None:
        if not self.table.has_boundaries:
            raise no_boundaries(self.path, "which this view needs to know")

    @abstractmethod
    def rows_of(self, indices: Ints) -> Plan[Extents]:
        """Return the row ranges that hold each sample."""

    def records_in(self, indices: Ints) -> Ints:
        """Return the dataset's numbers of all the records that some samples hold."""
        parts = run(self.source.boundaries(run(self.rows_of(indices))))
        records: Ints = self.source.shards.first_record[parts.shards] + parts.numbers
        return records

    def samples_per_record(self) -> NDArray[np.float64]:
        """Return how many samples each of the storage's records is worth, or NaN if the view drops the record."""
        return np.diff(run(self.source.record_starts())) * (self.info.length / max(1, self.source.num_rows))

    def trace(self, index: int) -> Plan[list[Trace]]:
        parts = yield from self.source.boundaries((yield from self.rows_of(np.array([index]))))
        records = self.source.shards.first_record[parts.shards] + parts.numbers
        return (yield from self.trace_records(parts.shards, records, parts.skipped, parts.lengths))

    def trace_records(self, shards: Ints, records: Ints, starts: Ints, lengths: Ints) -> Plan[list[Trace]]:
        """Make the traces of some parts of records, with their origins."""
        origins = yield from self.source.shards.origins(records)
        columns = zip(shards.tolist(), records.tolist(), starts.tolist(), lengths.tolist(), origins, strict=True)
        traces = []
        for shard, record, start, length, origin in columns:
            file, line, id = origin.get("file"), origin.get("line"), origin.get("id")
            traces.append(Trace(self.path, shard, record, start, length, file, line, id, self.table.fingerprint))
        return traces

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        if sought.path != self.path:
            return np.empty(0, np.int64)
        found = self.samples_with_record(sought.record, sought.spans)
        found = found[(found >= within.start) & (found < within.stop)]
        if sought.spans is None:
            return found[:most]
        holders = (index for index in found.tolist() if sought.rows_in(run(self.trace(index))).any())
        return np.fromiter(islice(holders, most), np.int64)

    def samples_with_record(self, record: int, spans: Ints | None) -> Ints:
        """Return, in order, the samples that hold a record. Samples that are far from all `spans` may be left out."""
        _, starts, length = run(self.source.find(record))
        reach = (self.info.samples.rows or 0) + 1  # A pack is found by the first row of its piece of the record.
        wanted = [(0, length)] if spans is None else [(max(0, first - reach), stop) for first, stop in spans.tolist()]
        found = [np.empty(0, np.int64)]
        for start in starts.tolist() if length else ():
            found += [self.samples_with_rows(start + first, start + stop) for first, stop in wanted]
        return distinct(np.concatenate(found))

    def samples_with_rows(self, start: int, stop: int) -> Ints:
        """Return the samples that hold any of some rows of the storage, which all belong to one record.

        This default looks at the row ranges of every sample. Override it where arithmetic can tell.
        """
        first_row = self.source.shards.first_row
        wanted = run(self.source.extents(np.array([start]), 1))
        wanted_start = first_row[wanted.shards[0]] + wanted.starts[0]
        found = [np.empty(0, np.int64)]
        for first in range(0, self.info.length, _SAMPLES_AT_ONCE):
            extents = run(self.rows_of(np.arange(first, min(first + _SAMPLES_AT_ONCE, self.info.length))))
            offsets = first_row[extents.shards] + extents.starts - wanted_start
            found.append(first + extents.reads[(offsets < stop - start) & (offsets + extents.lengths > 0)])
        return np.concatenate(found)


class OpenRecordView(OpenStorageView):
    """An open view in which each sample is one record of the storage."""

    kept: Ints | None = None  # The records that are samples, in rising order. None stands for all.

    def records_at(self, indices: Ints) -> Ints:
        """Return the samples' records, as the storage numbers them."""
        return indices if self.kept is None else self.kept[indices]

    def rows_of(self, indices: Ints) -> Plan[Extents]:
        return self.source.records(self.records_at(indices))

    def records_in(self, indices: Ints) -> Ints:
        return run(self.source.numbers(self.records_at(indices)))

    def samples_per_record(self) -> NDArray[np.float64]:
        samples = np.full(self.source.num_records, np.nan)
        samples[slice(None) if self.kept is None else self.kept] = 1
        return samples

    def samples_with_record(self, record: int, spans: Ints | None) -> Ints:
        found, _, _ = run(self.source.find(record))
        return found if self.kept is None else np.isin(self.kept, found).nonzero()[0]
