"""Writing one shard: records are checked, encoded in batches, held out or not, and stored with their origins.

What a record becomes is up to the encoder. Bad records are reported in the order of their lines, whichever step finds
them, and the size of a batch never shows in the output.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import xxhash

from guideloom.corpus._cpus import usable_cpus
from guideloom.corpus._output import Output
from guideloom.corpus._records import MISSING, InputWarning, ReadOptions, field, not_unicode
from guideloom.corpus._splits import ShardInput
from guideloom.corpus._summary import Tally
from guideloom.corpus._tokenize import TokenEncoder
from guideloom.errors import RecordError
from guideloom.storage import Origin, Writer

_PER_RECORD = 128  # What a record counts for beyond its size, so that a batch of tiny ones is bounded too.


@dataclass(frozen=True)
class Job:
    """All that a worker needs to make any shard."""

    output: Output
    options: ReadOptions
    encoder: TokenEncoder
    validation: float
    skip: bool  # Whether a bad record is left out, or stops the build.

    def __call__(self, shard: ShardInput, advance: Callable[[int], None], threads: int | None) -> None:
        """Write and commit a shard, and then publish its report. The arguments are those of a runner's `Work`."""
        if threads:
            self.encoder.use_threads(threads)
        tally = Tally(self.skip, self.encoder.masked)
        with ExitStack() as stack:
            writers = [stack.enter_context(self.encoder.writer(location)) for location in self.output.locations]
            for values, origins in self._batches(shard, tally, advance, threads or usable_cpus()):
                self._write(writers, shard.number, values, origins, tally)
            for writer in writers:
                writer.commit(shard.number)
        self.output.report(shard.number, shard.key, tally)

    def _batches(
        self, shard: ShardInput, tally: Tally, advance: Callable[[int], None], threads: int
    ) -> Iterator[tuple[list[Any], list[Origin]]]:
        """Read and check the records. Yield the values that the encoder prepared of them, and their origins."""
        # One thread is fastest on a batch that fits its cache. Several need enough records to share.
        batch_bytes = 2**17 if threads == 1 else min(2**23, threads * 2**19)
        prepare, id_field = self.encoder.prepare, self.options.id_field
        values: list[Any] = []
        origins: list[Origin] = []
        filled = 0
        for split in shard.splits:
            file = split.file
            for line, record in split.records(self.options, advance):
                origin = Origin(line, file)
                try:
                    if type(record) is dict:
                        id = record.get(id_field) or field(record, id_field)  # The first is only quicker.
                        origin.id = id if type(id) is int or (type(id) is str and id.isascii()) else _storable(id)
                    elif type(record) is InputWarning:
                        tally.warn(origin, record.reason)
                        continue
                    elif isinstance(record, RecordError):
                        raise record
                    value, size = prepare(record, origin, tally)
                except (RecordError, UnicodeError) as error:
                    yield values, origins  # One of these may be bad too, and comes first.
                    values, origins, filled = [], [], 0
                    tally.reject(origin, not_unicode(error) if isinstance(error, UnicodeError) else error)
                    continue
                if not size:
                    tally.summary.empty += 1
                    continue
                values.append(value)
                origins.append(origin)
                filled += size + _PER_RECORD
                if filled >= batch_bytes:
                    yield values, origins
                    values, origins, filled = [], [], 0
        yield values, origins

    def _write(
        self, writers: Sequence[Writer[Any]], shard: int, values: list[Any], origins: list[Origin], tally: Tally
    ) -> None:
        """Encode a batch, and share it out between the writers of the training set and of any validation set."""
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
                for value, origin in zip(values, origins, strict=True):
                    self._write(writers, shard, [value], [origin], tally)
            return
        tally.summary.empty += int((records.lengths == 0).sum())
        held_out = np.array(list(map(self._is_held_out, values))) if self.validation else np.zeros(len(values), bool)
        for writer, is_validation in zip(writers, (False, True), strict=False):
            chosen = (held_out == is_validation) & (records.lengths > 0)
            if own := records.where(chosen):
                writer.extend(shard, own, origins=list(compress(origins, chosen.tolist())))  # type: ignore[arg-type]
                tally.count(own, is_validation)

    def _is_held_out(self, value: Any) -> bool:
        """Decide by the content alone, so that duplicates stay together. Users' splits depend on this hash."""
        return xxhash.xxh3_64_intdigest(self.encoder.content(value)) < self.validation * 2**64


def _storable(id: Any) -> str | None:
    if id is MISSING or id is None:
        return None
    return (id.hex() if type(id) is bytes else str(id)).encode(errors="backslashreplace").decode()
