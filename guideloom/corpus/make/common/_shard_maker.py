"""Making one shard: records are checked, encoded in batches, sent to training or validation, and stored.

- Bad records are reported in the order of their lines, whichever step finds them.
- The size of a batch never shows in the output.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from guideloom._core.workers import usable_cpus
from guideloom._ingest.files import MISSING, NOTHING, InputWarning, field, kept_value, not_unicode
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common._encoder import RecordEncoder
from guideloom.corpus.make.common._output import OutputDirectory
from guideloom.corpus.make.common._reports import ShardReports
from guideloom.corpus.make.common._side_files import watch_files_read
from guideloom.corpus.make.common._splits import ShardInput
from guideloom.corpus.make.common._summary import Tally
from guideloom.errors import RecordError
from guideloom.storage.writing import Origin, begin_shard

_BYTES_PER_RECORD = 128  # What a record counts for beyond its size, so that a batch of tiny records is bounded too.


class _PreparedBatch(NamedTuple):
    values: list[Any]  # From `RecordEncoder.prepare`.
    origins: list[Origin]
    kept_values: list[Any]  # Each record's values for the columns. Empty if there are no columns.


class EncodedBatch(NamedTuple):
    dataset: int  # 0 for the training set, and 1 for the validation set.
    records: Any  # From `RecordEncoder.encode`.
    origins: list[Origin]
    kept_values: list[Any]


@dataclass(frozen=True)
class ShardMaker:
    """All that a worker needs to make any shard of a build."""

    output: OutputDirectory
    reports: ShardReports
    encoder: RecordEncoder
    validation: float
    skips_bad_records: bool

    def __call__(self, shard: ShardInput, advance: Advance, threads: int | None) -> None:
        """Write and commit a shard, and then publish its report. A `Runner` calls this."""
        output, encoder = self.output, self.encoder
        tally = self.new_tally()
        kept_values: list[list[Sequence[Any]]] = [[] for _ in output.datasets]
        output.check_claim()
        with ExitStack() as open_writers:
            writers = [open_writers.enter_context(encoder.writer(dataset)) for dataset in output.datasets]
            for writer in writers:
                begin_shard(writer, shard.number)
            watch = watch_files_read(shard.paths()) if encoder.runs_users_code else nullcontext(dict[str, str]())
            with watch as side_files:
                for batch in self.encoded_batches(shard, tally, advance, threads):
                    writers[batch.dataset].extend(shard.number, batch.records, origins=batch.origins)  # type: ignore[arg-type]
                    kept_values[batch.dataset] += batch.kept_values
                    tally.count(batch.records, is_validation=batch.dataset == 1)
            output.check_claim()  # Leaving the block commits.
        for dataset, rows in enumerate(kept_values):
            output.kept_columns.save(shard.number, dataset, rows)
        self.reports.publish(shard.number, shard.key, tally, side_files)

    def new_tally(self) -> Tally:
        return Tally(self.skips_bad_records, self.encoder.has_loss_mask)

    def encoded_batches(
        self, shard: ShardInput, tally: Tally, advance: Advance, threads: int | None
    ) -> Iterator[EncodedBatch]:
        """Yield all of a shard's records, and write nothing."""
        if threads:
            self.encoder.use_threads(threads)
        batch_bytes = self.encoder.batch_bytes(threads or usable_cpus())
        for batch in self._prepared_batches(shard, tally, advance, batch_bytes):
            if batch.values:
                yield from self._encoded(batch, tally)

    def _prepared_batches(
        self, shard: ShardInput, tally: Tally, advance: Advance, batch_bytes: int
    ) -> Iterator[_PreparedBatch]:
        prepare = self.encoder.prepare
        id_field = self.encoder.id_field
        kept_paths = tuple(self.output.kept_columns.paths.values())
        batch = _PreparedBatch([], [], [])
        filled = 0
        for split in shard.splits:
            file = split.file
            for line, record in self.encoder.records(split, advance):
                origin = Origin(line, file)
                has_fields = type(record) is dict or isinstance(record, Mapping)
                try:
                    if has_fields:
                        id = field(record, id_field)
                        is_plain = type(id) is int or (type(id) is str and id.isascii())
                        origin.id = id if is_plain else _storable_id(id)
                    elif type(record) is InputWarning:
                        tally.warn(origin, record.reason)
                        continue
                    elif isinstance(record, RecordError):
                        raise record
                    if kept_paths:
                        kept = [kept_value(field(record, path)) if has_fields else None for path in kept_paths]
                    value, size = (None, 0) if record is NOTHING else prepare(record)
                except (RecordError, UnicodeError) as error:
                    yield batch  # An earlier record may yet fail to encode, and must be reported first.
                    batch = _PreparedBatch([], [], [])
                    filled = 0
                    tally.reject(origin, not_unicode(error) if isinstance(error, UnicodeError) else error)
                    continue
                if not size:
                    tally.summary.empty += 1
                    continue
                batch.values.append(value)
                batch.origins.append(origin)
                if kept_paths:
                    batch.kept_values.append(kept)
                filled += size + _BYTES_PER_RECORD
                if filled >= batch_bytes:
                    yield batch
                    batch = _PreparedBatch([], [], [])
                    filled = 0
        yield batch

    def _encoded(self, batch: _PreparedBatch, tally: Tally) -> Iterator[EncodedBatch]:
        """Encode a batch, and yield its records for training and then its records for validation."""
        values, origins, kept_values = batch
        try:
            records = self.encoder.encode(values, tally)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # A panic in a tokenizer is no Exception.
            if len(values) == 1:
                tally.reject(origins[0], f"it cannot be tokenized ({error})")
                return
            for at in range(len(values)):  # One record fails its whole batch, so find that record.
                yield from self._encoded(_PreparedBatch(*(column[at : at + 1] for column in batch)), tally)
            return
        tally.summary.empty += int((records.lengths == 0).sum())
        datasets = np.array(list(map(self._is_held_out, values))) if self.validation else np.zeros(len(values), bool)
        for dataset in range(len(self.output.datasets)):
            is_chosen = (datasets == dataset) & (records.lengths > 0)
            if chosen := records.where(is_chosen):
                flags = is_chosen.tolist()
                yield EncodedBatch(dataset, chosen, list(compress(origins, flags)), list(compress(kept_values, flags)))

    def _is_held_out(self, value: Any) -> bool:
        """Decide by the content alone, so that duplicates stay together. Users' splits depend on this hash."""
        return xxhash.xxh3_64_intdigest(self.encoder.split_key(value)) < self.validation * 2**64


def _storable_id(id: Any) -> str | int | None:
    if id is MISSING or id is None:
        return None
    if hasattr(id, "tolist"):
        id = kept_value(id)
    if type(id) is int:
        return id
    text = id.hex() if type(id) is bytes else str(id)
    return text.encode(errors="backslashreplace").decode()
