"""The steps of a build: plan which shards are missing, have a runner make them, and seal the dataset once all are in.

Nothing is written until a shard must be made or removed, so a rerun of a finished build only reads.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from guideloom._inputs import NO_SEPARATOR
from guideloom._shards import MAX_SHARD
from guideloom.corpus._job import Encoder
from guideloom.corpus._line_numbers import with_line_numbers
from guideloom.corpus._output import Output
from guideloom.corpus._runners import Runner
from guideloom.corpus._splits import FileSplit, ShardInput
from guideloom.corpus._summary import BuildSummary, merge_warnings, total
from guideloom.errors import UnfinishedError


class Build:
    """One process's share of a build: all of it, or that of array task number `task` of `tasks`."""

    def __init__(self, output: Output, encoder: Encoder, task: int, tasks: int, overwrite: bool) -> None:
        self._output, self._encoder, self._task, self._tasks = output, encoder, task, tasks
        self._overwrite, self._conflict = overwrite, None if overwrite else output.conflict()
        self._claimed = False
        self._keys: list[str] = []
        self._kept = self._files = 0

    def plan(self, shards: Iterable[ShardInput], runner: Runner) -> Iterable[ShardInput]:
        """Return the shards that this task has yet to make. Those of an iterator are found as they are asked for."""
        waiting = self._unfinished(shards, runner)
        if isinstance(shards, Sequence):
            return with_line_numbers(list(waiting), shards, runner, self._output, self._task, self._tasks)
        first = list(islice(waiting, 2))  # A small iterable is not worth starting processes for.
        return first if len(first) < 2 else chain(first, waiting)

    def seal(self) -> BuildSummary:
        """Seal the dataset if every shard is in, and add up the reports."""
        output, count = self._output, len(self._keys)
        reports = output.reports() if output.has_reports(count) else output.reports(self._is_own)
        finished = [number for number, key in enumerate(self._keys) if output.matches(reports.get(number), key)]
        complete = len(finished) == count
        if complete:
            if output.has_surplus(count):
                self._claim()
            output.seal(count)
        elif set(filter(self._is_own, range(count))) - set(finished):
            raise UnfinishedError(
                f"Shards that were just made are not in {output.location.path}. Check that all workers see the same "
                "directory, and that no other build writes to it."
            )
        counted = [reports[number] for number in finished if complete or self._is_own(number)]
        for warning in merge_warnings(warning for report in counted for warning in report.concerns):
            if warning.reason != NO_SEPARATOR.reason or warning.count == self._files:  # Some files may well lack it.
                warnings.warn(str(warning), stacklevel=4)
        summary = total(report.summary for report in counted)
        summary.complete, summary.shards_kept = complete, self._kept
        return summary

    def _is_own(self, number: int) -> bool:
        return number % self._tasks == self._task

    def _claim(self) -> None:
        if self._conflict:
            raise self._conflict
        if not self._claimed:
            self._output.claim(self._encoder.tokenizer_json, self._encoder.command)
            self._claimed = True

    def _unfinished(self, shards: Iterable[ShardInput], runner: Runner) -> Iterator[ShardInput]:
        reports = self._output.reports(self._is_own)
        if self._overwrite and self._output.has_same_settings():  # This is how users mend a damaged dataset.
            reports = {n: reports[n] for n, is_sound in runner.map(self._output.check, list(reports)) if is_sound}
        for shard in shards:
            if shard.number > MAX_SHARD:
                raise ValueError(f"A dataset can have {MAX_SHARD + 1:,} shards. Raise --shard-bytes.")
            self._keys.append(shard.key)
            self._files += sum(isinstance(split, FileSplit) and not split.start for split in shard.splits)
            if self._output.matches(reports.get(shard.number), self._keys[-1]):
                self._kept += 1
            elif self._is_own(shard.number):
                self._claim()
                yield shard
