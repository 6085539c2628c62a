"""An open view, as plans. A new kind of view implements this once, and gets both readers and every loader."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from guideloom._support import Ints
from guideloom.engine._collate import stack
from guideloom.engine._identity import Identity
from guideloom.errors import SchemaError
from guideloom.filesystem._offsets import Pieces
from guideloom.io._plan import Plan
from guideloom.storage._decoders import Decoder


@dataclass(frozen=True)
class Trace:
    """The part of one stored record that a sample holds.

    Rows `start` to `start + length` of record number `record` (as `DocumentDataset` counts), which lies in `shard` of
    the dataset at `path`. `file`, `line` and `id` say where the record came from, if that was stored.
    """

    path: str
    shard: int
    record: int
    start: int
    length: int
    file: str | None = None
    line: int | None = None
    id: Any = None


class Samples(ABC):
    """Indices given to these methods are int64 arrays, checked by the caller, and may be empty."""

    length: int
    description: str  # The view and its settings. Checkpoints store this and the fingerprint, so neither may change.
    fingerprint: str  # Of the data under the view.
    sample_bytes: int  # About how much memory one sample takes.
    draft_bytes = 0  # The same in a draft, if that is less.
    divisible = True  # Whether part of a batch is what those samples give alone. If not, steps are read one by one.
    form = ""  # What a sample looks like, in words. Only views of one form can be joined.
    rows: int | None = None  # The length of every sample, or None if they differ.
    tokenizer: dict[str, Any] | None = None  # As the data describes it, if it does.
    shifted = False  # Whether samples have labels that are already shifted.
    endless = False  # Whether the view is its own order: epoch e is then the indices from e * length on.
    staged = False  # Whether the order of the samples is a schedule, which a shuffle would undo.
    children: Mapping[str, "Samples"] = MappingProxyType({})  # The views that this one is made of, by name.
    seed: int | None = None  # That of a mix.
    is_subset = False
    lists_twice = False  # Whether this is a subset that lists an index twice.

    @property
    def is_schedule(self) -> bool:
        return self.endless or self.staged

    @property
    def used_children(self) -> Mapping[str, "Samples"]:
        """The children that any sample comes from."""
        return self.children

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        """Return the number of the child that each sample comes from, and its index there."""
        raise NotImplementedError

    @property
    def identity(self) -> Identity:
        """What a checkpoint knows the samples by."""
        listed = {name: child.identity for name, child in self.children.items()}
        return Identity(
            self.description, self.fingerprint, self.length, listed[""].sources if self.is_subset else listed
        )

    @property
    def group_size(self) -> int:
        """How many samples to read at once: enough to hide the cost of a plan, few enough to stay in cache."""
        return min(2048, max(1, 2 * 2**20 // max(1, self.sample_bytes)))

    @property
    def draft_size(self) -> int:
        """The same for `draft`, where only one step's batch exists at a time."""
        return self.group_size

    @abstractmethod
    def items(self, indices: Ints) -> Plan[list[Any]]:
        """Read a list of samples."""

    def pending_items(self, indices: Ints) -> Plan[Any]:
        """Read the same, as something whose slices are lists. A view may leave work until then, to do it in cache."""
        return self.items(indices)

    @abstractmethod
    def batch(self, indices: Ints) -> Plan[Any]:
        """Read samples stacked into new, writable arrays, or as a list if they are ragged."""

    def draft(self, indices: Ints) -> Plan[Any]:
        """Read something that `cut` takes batches from. Here too, work may be left until then."""
        return self.batch(indices)

    def collate(self, samples: list[Any], like: Any) -> Any:
        """Make what `batch` would of these samples, which are all of one length."""
        return stack(samples, like)

    def collated(self, indices: Ints) -> Plan[Any]:
        """Make a batch by way of `items`. An empty one takes its shape from the first sample."""
        samples = yield from self.items(indices if len(indices) else np.zeros(1, np.int64))
        return self.collate(samples[: len(indices)], samples[0])

    @abstractmethod
    def trace(self, index: int) -> Plan[list[Trace]]:
        """Find the records in one sample."""

    @abstractmethod
    def close(self) -> None: ...


class StoredSamples(Samples):
    """Samples that come straight from one storage."""

    def __init__(self, path: str, decoder: Decoder) -> None:
        self.path, self.decoder, self.shards = path, decoder, decoder.shards
        self.fingerprint = self.shards.table.fingerprint
        tokenizer = self.shards.table.schema.attributes.get("tokenizer")
        self.tokenizer = tokenizer if isinstance(tokenizer, dict) and "fingerprint" in tokenizer else None

    def close(self) -> None:
        self.decoder.close()

    def require_boundaries(self) -> None:
        if not self.shards.table.has_boundaries:
            self.close()
            raise SchemaError(
                f"{self.path} does not say where its documents end, which this view needs to know. `guideloom convert "
                "SOURCE -o OUT --eos-id N` (or --bos-id N) finds them by their delimiter."
            )

    def stored_form(self) -> str:
        """Describe what the storage's format makes of rows."""
        kind = type(self.decoder.format).__name__
        return kind if self.shards.table.schema.kind == "documents" else f"{self.shards.dtype} in {kind}"

    def trace_rows(self, pieces: Pieces) -> Plan[list[Trace]]:
        found = yield from self.shards.records_in(pieces)
        records = self.shards.first_record[found.shards] + found.numbers
        return (yield from self.trace_records(found.shards, records, found.skipped, found.lengths))

    def trace_records(self, shards: Ints, records: Ints, starts: Ints, lengths: Ints) -> Plan[list[Trace]]:
        origins = yield from self.shards.origins(records)
        columns = zip(shards.tolist(), records.tolist(), starts.tolist(), lengths.tolist(), origins, strict=True)
        return [
            Trace(self.path, shard, record, start, length, origin.get("file"), origin.get("line"), origin.get("id"))
            for shard, record, start, length, origin in columns
        ]
