"""Keeping a finished build that an earlier release made, when the rules for conversations or ids have changed since.

Nothing that is stored shows whether a changed rule concerns the data. So each shard is made again, in memory, and
compared with the stored one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from guideloom._core import usable_cpus
from guideloom.corpus.jobs import Runner
from guideloom.corpus.make._job import Job
from guideloom.corpus.make._output import Report
from guideloom.corpus.make._splits import ShardInput
from guideloom.corpus.make._summary import Tally
from guideloom.corpus.make._tokenize import TokenEncoder
from guideloom.errors import ShardExistsError
from guideloom.storage import JoinedRecords
from guideloom.storage.shards import read_record

_REMEDY = "Give --overwrite to build it anew. To go on training on it as it is, open it without building it again."


def confirmed(shards: Iterable[ShardInput], job: Job, runner: Runner) -> Iterable[ShardInput]:
    """Pass the shards on, but raise if any is stored differently from how `job` would make it."""
    reports = job.output.reports()
    is_chat = isinstance(job.encoder, TokenEncoder) and job.encoder.chat is not None
    if is_chat and any(not report.masks for report in reports.values()):
        raise ShardExistsError(
            f"{job.output.location.path} was built by GuideLoom 0.1.0, which left the end of an answer unlearned on "
            f"some chat templates. {_REMEDY}"
        )
    compare = _Comparison(job)
    if not isinstance(shards, Sequence):
        return _compared_in_turn(shards, compare, reports)
    runner.run(compare, [shard for shard in shards if _is_stored(shard, job, reports)], None)
    return shards


def _is_stored(shard: ShardInput, job: Job, reports: dict[int, Report]) -> bool:
    """The build itself refuses a shard whose input or settings have changed."""
    return job.output.matches(reports.get(shard.number), shard.key)


@dataclass(frozen=True)
class _Comparison:
    job: Job

    def __call__(self, shard: ShardInput, advance: Callable[[int], None], threads: int | None) -> None:
        job, locations = self.job, self.job.output.locations
        if threads:
            job.encoder.use_threads(threads)
        tally = Tally(job.skip, job.encoder.masked)
        checksums: list[Any] = [_RowsChecksum() for _ in locations]
        for batch in job._batches(shard, tally, advance, threads or usable_cpus()):
            job._write(checksums, [[] for _ in locations], shard.number, batch, tally)
        for location, checksum in zip(locations, checksums, strict=True):
            record = read_record(location.directory(), shard.number)
            if record is None or record.shards[0].files["rows"].xxh3 != checksum.hash.hexdigest():
                raise ShardExistsError(
                    f"{location.path} was built by an earlier GuideLoom, and shard {shard.number} learns what this "
                    f"one leaves out, such as padding, an empty answer or a bad one. {_REMEDY}"
                )


def _compared_in_turn(
    shards: Iterable[ShardInput], compare: _Comparison, reports: dict[int, Report]
) -> Iterator[ShardInput]:
    for shard in shards:
        if _is_stored(shard, compare.job, reports):
            compare(shard, lambda _: None, None)
        yield shard


class _RowsChecksum:
    """Stands in the place of a writer."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_64()

    def extend(self, shard: int, records: JoinedRecords, origins: Any) -> None:
        self.hash.update(records.rows.tobytes())
