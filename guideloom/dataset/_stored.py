"""What the views share that read straight from one storage."""

from typing import Any

from guideloom._shards import Extents
from guideloom._util import Ints
from guideloom.dataset._descriptions import Description
from guideloom.dataset._open_view import Info, OpenView, SampleType, Trace
from guideloom.dataset._view import View
from guideloom.errors import SchemaError
from guideloom.io import Plan
from guideloom.storage import AnyStreamStorage, Decoder, Storage

MIB = 2**20


def checked_stream(storage: Any, view: str) -> AnyStreamStorage[Any, Any]:
    if not isinstance(storage, AnyStreamStorage):
        way_out = "Use DocumentDataset for it." if isinstance(storage, Storage) else "Try open_storage(path)."
        if isinstance(storage, View):
            way_out = "Split or mix the views that you make of it, or hold documents out with `build --validation`."
        raise TypeError(f"{view} needs a StreamStorage or StreamWithMetaStorage, not {storage!r}. {way_out}")
    return storage


def fitting(budget: int, size: int, most: int = 2048) -> int:
    """Count the samples of `size` bytes that fit a budget: at least one, and no more than `most`."""
    return min(most, max(1, budget // max(1, size)))


class StoredView(OpenView):
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.source, self.path, self.dtype = decoder, decoder.source, decoder.path, decoder.dtype
        self.table = decoder.shards.table
        tokenizer = self.table.schema.attributes.get("tokenizer")
        self.tokenizer = tokenizer if isinstance(tokenizer, dict) and "fingerprint" in tokenizer else None

    def describe(self, description: Description, samples: SampleType, group_size: int, lazy_group_size: int) -> None:
        """Set `info`."""
        self.info = Info(
            description=description,
            samples=samples,
            group_size=group_size,
            lazy_group_size=lazy_group_size,
            is_remote=self.source.shards.is_remote,
            reads_in_place=self.source.shards.reads_in_place,
        )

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
