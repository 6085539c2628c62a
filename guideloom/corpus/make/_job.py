"""Writing one shard: records are checked, encoded in batches, held out or not, and stored with their origins.

What a record becomes is up to the encoder. Bad records are reported in the order of their lines, whichever step finds
them, and the size of a batch never shows in the output.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from guideloom._core import usable_cpus
from guideloom._ingest.files import MISSING, NOTHING, InputWarning, Records, field, kept_value, not_unicode
from guideloom.corpus.make._calls import input_paths
from guideloom.corpus.make._kept import write_note
from guideloom.corpus.make._output import Output
from guideloom.corpus.make._side_files import files_read
from guideloom.corpus.make._splits import ShardInput
from guideloom.corpus.make._summary import Tally
from guideloom.errors import RecordError
from guideloom.storage import Origin, Writer
from guideloom.storage.shards import Location

_PER_RECORD = 128  # What a record counts for beyond its size, so that a batch of tiny ones is bounded too.


class Encoder(ABC):
    """What is particular to a kind of dataset: how records are read, prepared one by one, and encoded in batches."""

    id_field: str
    command = "call"  # What a message tells the user to run again.
    limits: Sequence[int] = ()  # The settings that decide which records are bad, and nothing else.
    tokenizer_json: bytes | None = None
    masked = False  # Whether the rows have a loss mask.
    masks_version = 0
    runs_users_code = False  # Whether files besides the inputs may decide the records.
    function = ""  # Stands for the code that makes the records, where the settings do not. Each shard's report has it.

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return what a rerun must agree on. Datasets store these names and values."""

    @abstractmethod
    def records(self, split: Any, advance: Callable[[int], None]) -> Records:
        """Read a split, and call `advance` with the bytes of it that are done."""

    @abstractmethod
    def writer(self, location: Location) -> Writer[Any]: ...

    def use_threads(self, count: int) -> None:  # noqa: B027
        """Keep to this many threads from now on."""

    def batch_bytes(self, threads: int) -> int:
        """Return how much to prepare before it is encoded."""
        return 2**20

    @abstractmethod
    def prepare(self, record: Any, origin: Origin, tally: Tally) -> tuple[Any, int]:
        """Return a record's value and its size, which is 0 if it is empty. Raise `RecordError` or `UnicodeError`."""

    @abstractmethod
    def encode(self, values: list[Any], tally: Tally) -> Any:
        """Return a record for each prepared value, with `lengths` and `where` as `JoinedRecords` has them."""

    @abstractmethod
    def store(self, writer: Writer[Any], shard: int, records: Any, origins: list[Origin]) -> None:
        """Append what `encode` gave, or a part of that."""

    @abstractmethod
    def content(self, value: Any) -> Any:
        """Return the bytes of a prepared value that decide whether it is held out. They must never change."""


class _Batch(NamedTuple):
    values: list[Any]  # As the encoder prepared them.
    origins: list[Origin]
    kept: list[Any]  # Each record's values for the columns, if there are any.


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make any shard."""

    output: Output
    encoder: Encoder
    validation: float
    skip: bool  # Whether a bad record is left out, or stops the build.

    def __call__(self, shard: ShardInput, advance: Callable[[int], None], threads: int | None) -> None:
        """Write and commit a shard, and then publish its report. The arguments are those of a runner's `Work`."""
        if threads:
            self.encoder.use_threads(threads)
        tally = Tally(self.skip, self.encoder.masked)
        kept: list[list[Sequence[Any]]] = [[] for _ in self.output.locations]
        self.output.check_claim()
        with ExitStack() as stack:
            writers = [stack.enter_context(self.encoder.writer(location)) for location in self.output.locations]
            for writer in writers:
                writer._begin(shard.number)
            watch = files_read(input_paths(shard)) if self.encoder.runs_users_code else nullcontext(dict[str, str]())
            with watch as side_files:
                for batch in self._batches(shard, tally, advance, threads or usable_cpus()):
                    self._write(writers, kept, shard.number, batch, tally)
            self.output.check_claim()  # Leaving the block commits.
        for part, rows in enumerate(kept if self.output.keep else ()):
            write_note(self.output.kept_values, shard.number, part, list(self.output.keep), rows)
        self.output.report(shard.number, shard.key, tally, side_files)

    def _batches(
        self, shard: ShardInput, tally: Tally, advance: Callable[[int], None], threads: int
    ) -> Iterator[_Batch]:
        """Read and check the records."""
        batch_bytes = self.encoder.batch_bytes(threads)
        prepare, id_field, keep = self.encoder.prepare, self.encoder.id_field, tuple(self.output.keep.values())
        batch, filled = _Batch([], [], []), 0
        for split in shard.splits:
            file = split.file
            for line, record in self.encoder.records(split, advance):
                origin = Origin(line, file)
                try:
                    if has_fields := type(record) is dict or isinstance(record, Mapping):
                        id = field(record, id_field)
                        origin.id = id if type(id) is int or (type(id) is str and id.isascii()) else _storable(id)
                    elif type(record) is InputWarning:
                        tally.warn(origin, record.reason)
                        continue
                    elif isinstance(record, RecordError):
                        raise record
                    fields = keep and [kept_value(field(record, path)) if has_fields else None for path in keep]
                    value, size = (None, 0) if record is NOTHING else prepare(record, origin, tally)
                except (RecordError, UnicodeError) as error:
                    yield batch  # One of these may be bad too, and comes first.
                    batch, filled = _Batch([], [], []), 0
                    tally.reject(origin, not_unicode(error) if isinstance(error, UnicodeError) else error)
                    continue
                if not size:
                    tally.summary.empty += 1
                    continue
                batch.values.append(value)
                batch.origins.append(origin)
                if fields:
                    batch.kept.append(fields)
                filled += size + _PER_RECORD
                if filled >= batch_bytes:
                    yield batch
                    batch, filled = _Batch([], [], []), 0
        yield batch

    def _write(
        self, writers: Sequence[Writer[Any]], kept: list[list[Sequence[Any]]], shard: int, batch: _Batch, tally: Tally
    ) -> None:
        """Encode a batch, and share it out between the writers of the training set and of any validation set."""
        values, origins, fields = batch
        if not values:
            return
        try:
            records = self.encoder.encode(values, tally)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in a tokenizer is no Exception. One record fails its whole batch.
            if len(values) == 1:
                tally.reject(origins[0], f"it cannot be tokenized ({error})")
            else:
                for at in range(len(values)):
                    self._write(writers, kept, shard, _Batch(*(each[at : at + 1] for each in batch)), tally)
            return
        tally.summary.empty += int((records.lengths == 0).sum())
        held_out = np.array(list(map(self._is_held_out, values))) if self.validation else np.zeros(len(values), bool)
        for writer, is_validation in zip(writers, (False, True), strict=False):
            chosen = (held_out == is_validation) & (records.lengths > 0)
            if own := records.where(chosen):
                self.encoder.store(writer, shard, own, list(compress(origins, chosen.tolist())))
                kept[is_validation].extend(compress(fields, chosen.tolist()))
                tally.count(own, is_validation)

    def _is_held_out(self, value: Any) -> bool:
        """Decide by the content alone, so that duplicates stay together. Users' splits depend on this hash."""
        return xxhash.xxh3_64_intdigest(self.encoder.content(value)) < self.validation * 2**64


def _storable(id: Any) -> str | int | None:
    if id is MISSING or id is None:
        return None
    if type(id := kept_value(id) if hasattr(id, "tolist") else id) is int:
        return id
    return (id.hex() if type(id) is bytes else str(id)).encode(errors="backslashreplace").decode()
