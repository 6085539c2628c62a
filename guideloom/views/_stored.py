"""What the views share that read straight from one storage."""

from collections.abc import Callable
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
from msgspec.structs import replace

from guideloom._core import Ints, distinct
from guideloom._io import Plan, run, without_secrets
from guideloom.errors import SchemaError
from guideloom.storage import Decoder, Storage
from guideloom.storage.shards import Extents, Location
from guideloom.views._descriptions import Description
from guideloom.views._open_view import Info, OpenView, SampleType, Sought, Trace
from guideloom.views._view import View

MIB = 2**20


def checked_stream(storage: Any, view: str) -> Storage[Any, Any]:
    """Return a storage of rows. Some of its records, as `train_validation_split` gives them, become a selection."""
    if isinstance(storage, View) and (whole := storage._of_records()) and whole._kind != "documents":
        return _selection(storage, whole)
    if not isinstance(storage, Storage) or storage._kind == "documents":
        way_out = "Use DocumentDataset for it." if isinstance(storage, Storage) else "Try open_storage(path)."
        if isinstance(storage, View):
            way_out = "Give it a storage, a selection, or a part from train_validation_split(storage, ...)."
        given = without_secrets(repr(storage))
        raise TypeError(f"{view} needs a StreamStorage or StreamWithMetaStorage, not {given}. {way_out}")
    return storage


def _selection(view: View[Any], storage: Storage[Any, Any]) -> Storage[Any, Any]:
    with closing(view._open()) as opened:
        records, inner = np.arange(opened.info.length), opened
        while inner.children:
            records, inner = inner.locate(records)[1], inner.children[""]
    return storage.take(records)


def opened(storage: Storage[Any, Any], make: Callable[[Decoder, Any], OpenView], view: View[Any]) -> OpenView:
    """Open a view of a storage. If that fails, the storage is closed again."""
    decoder = storage._open()
    try:
        stored = make(decoder, view)
    except BaseException:
        decoder.close()
        raise
    assert isinstance(stored, StoredView)
    stored.location = storage._location
    return stored


def fitting(budget: int, size: int, most: int = 2048) -> int:
    """Count the samples of `size` bytes that fit a budget: at least one, and no more than `most`."""
    return min(most, max(1, budget // max(1, size)))


class StoredView(OpenView):
    location: Location  # Where the dataset lies, with the options to reach it. `opened` sets it.
    further_keys: tuple[str, ...] = ()  # Those of the fields and columns that the user has asked for.
    masks: tuple[str, ...] = ("loss_mask",)  # The fields that mark targets, if the rows have them.

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.source, self.path, self.dtype = decoder, decoder.source, decoder.path, decoder.dtype
        self.table = decoder.shards.table
        tokenizer = self.table.schema.attributes.get("tokenizer")
        self.tokenizer = tokenizer if isinstance(tokenizer, dict) and "fingerprint" in tokenizer else None

    def describe(self, description: Description, samples: SampleType, group_size: int, lazy_group_size: int) -> None:
        """Set `info`."""
        self.info = Info(
            description=description,
            samples=replace(samples, chat_template=self.table.schema.attributes.get("chat_template")),
            group_size=group_size,
            lazy_group_size=lazy_group_size,
            is_remote=self.source.is_remote,
            reads_in_place=self.source.shards.reads_in_place,
        )

    def describe_samples(self, description: Description, samples: SampleType) -> None:
        """Set `info` for samples that are made a batch at a time."""
        self.describe(description, samples, fitting(8 * MIB, samples.size), self.lazy_group_size(samples.stored_size))

    def lazy_group_size(self, stored_size: int) -> int:
        """Count the samples for one plan. Rows that reading copies should stay in the processor's cache."""
        return fitting((16 if self.source.shards.reads_in_place else 4) * MIB, stored_size, 8192)

    def close(self) -> None:
        self.decoder.close()

    def require_boundaries(self) -> None:
        if not self.table.has_boundaries:
            self.close()
            raise SchemaError(
                f"{self.path} does not say where its documents end, which this view needs to know. `guideloom convert "
                "SOURCE -o OUT --eos-id N` (or --bos-id N) finds them by their delimiter."
            )

    def find(self, sought: Sought, within: range, most: int) -> Ints:
        found = self.holding(sought.path, sought.record, sought.spans)
        found = found[(found >= within.start) & (found < within.stop)]
        if sought.spans is None:
            return found[:most]
        holders = (index for index in found.tolist() if sought.rows_in(run(self.trace(index))).any())
        return np.fromiter(islice(holders, most), np.int64)

    def holding(self, path: str, record: int, spans: Ints | None) -> Ints:
        """Return, in order, the samples that hold a record. Those that are far from all `spans` may be left out."""
        found = [np.empty(0, np.int64)]
        if path == self.path:
            _, starts, length = run(self.source.find(record))
            reach = (self.info.samples.rows or 0) + 1  # A pack is found by the first row of its piece of the record.
            wanted = (
                [(0, length)] if spans is None else [(max(0, first - reach), stop) for first, stop in spans.tolist()]
            )
            for start in starts.tolist() if length else ():
                found += [self.holding_rows(start + first, start + stop) for first, stop in wanted]
        return distinct(np.concatenate(found))

    def holding_rows(self, start: int, stop: int) -> Ints:
        """Return the samples that hold any of one record's rows, which are these of the source."""
        raise NotImplementedError

    def trace_rows(self, extents: Plan[Extents]) -> Plan[list[Trace]]:
        found = yield from self.source.boundaries((yield from extents))
        records = self.source.shards.first_record[found.shards] + found.numbers
        return (yield from self.trace_records(found.shards, records, found.skipped, found.lengths))

    def trace_records(self, shards: Ints, records: Ints, starts: Ints, lengths: Ints) -> Plan[list[Trace]]:
        origins = yield from self.source.shards.origins(records)
        columns = zip(shards.tolist(), records.tolist(), starts.tolist(), lengths.tolist(), origins, strict=True)
        return [
            Trace(self.path, shard, record, start, length, origin.get("file"), origin.get("line"), origin.get("id"))
            for shard, record, start, length, origin in columns
        ]
