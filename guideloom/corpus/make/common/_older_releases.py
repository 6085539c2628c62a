"""A rerun of a finished build that an earlier release made, by other `Rules` for conversations or ids.

The dataset is never replaced unasked, and never passes for today's result unless it is today's result. Nothing that is
stored shows whether a changed rule concerns the data. So each shard is encoded again, in memory, and compared with the
stored shard. An unfinished build needs none of this: the rerun makes its shards anew.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import xxhash

from guideloom._core import Progress
from guideloom.corpus.jobs import Advance, Runner
from guideloom.corpus.make.common._encoder import RecordEncoder
from guideloom.corpus.make.common._output import OutputDirectory
from guideloom.corpus.make.common._reports import first_report
from guideloom.corpus.make.common._rules import Rules
from guideloom.corpus.make.common._shard_maker import ShardMaker
from guideloom.corpus.make.common._splits import ShardInput
from guideloom.errors import ShardExistsError
from guideloom.storage.shards.directory import read_commit_record

_REMEDY = "Give --overwrite to build it anew. To go on training on it as it is, open it without building it again."


def older_rules_of_finished_build(output: OutputDirectory, encoder: RecordEncoder) -> int | None:
    """Return the rules that made the dataset, if it is finished and they are not the encoder's."""
    report = None if encoder.rules == Rules.PLAIN else first_report(output.location)
    if report is None or report.masks == encoder.rules or output.is_unfinished():
        return None
    return report.masks


def refuse_changed_shards(
    shards: Iterable[ShardInput], maker: ShardMaker, runner: Runner, progress: Progress
) -> Iterable[ShardInput]:
    """Raise if a stored shard differs from what `maker` would write. Return the shards, for the build to go on with."""
    reports = maker.reports.valid()
    is_chat = maker.encoder.rules in (Rules.JOINED_TEXTS, Rules.CHAT_TEMPLATE)
    if is_chat and any(report.masks == Rules.PLAIN for report in reports.values()):
        raise ShardExistsError(
            f"{maker.output.location.path} was built by GuideLoom 0.1.0, which left the end of an answer unlearned on "
            f"some chat templates. {_REMEDY}"
        )

    def is_stored(shard: ShardInput) -> bool:  # The build itself refuses a shard whose input or settings have changed.
        return maker.reports.has_input(reports.get(shard.number), shard.key)

    def compared_in_turn() -> Iterator[ShardInput]:
        for shard in shards:
            if is_stored(shard):
                _compare(maker, shard, lambda size: None, None)
            yield shard

    if not isinstance(shards, Sequence):
        return compared_in_turn()
    runner.run(partial(_compare, maker), list(filter(is_stored, shards)), progress)
    return shards


def _compare(maker: ShardMaker, shard: ShardInput, advance: Advance, threads: int | None) -> None:
    checksums = [xxhash.xxh3_64() for _ in maker.output.datasets]
    for batch in maker.encoded_batches(shard, maker.new_tally(), advance, threads):
        checksums[batch.dataset].update(batch.records.rows.tobytes())
    for dataset, checksum in zip(maker.output.datasets, checksums, strict=True):
        commit = read_commit_record(dataset.directory(), shard.number)
        if commit is None or commit.shards[0].files["rows"].xxh3 != checksum.hexdigest():
            raise ShardExistsError(
                f"{dataset.path} was built by an earlier GuideLoom, and shard {shard.number} learns what this "
                f"one leaves out, such as padding, an empty answer or a bad one. {_REMEDY}"
            )
