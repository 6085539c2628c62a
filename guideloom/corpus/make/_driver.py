"""The steps of a build: plan which shards are missing, have a runner make them, and seal the dataset once all are in.

Nothing is written until a shard must be made or removed, so a rerun of a finished build only reads.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice

from guideloom._ingest.files import NO_SEPARATOR
from guideloom.corpus.jobs import Runner
from guideloom.corpus.make._job import Encoder
from guideloom.corpus.make._line_numbers import with_line_numbers
from guideloom.corpus.make._output import Output, changed_side_files
from guideloom.corpus.make._splits import FileSplit, ShardInput
from guideloom.corpus.make._summary import BuildSummary, WarningCount, merge_warnings, total
from guideloom.errors import RecordError, UnfinishedError
from guideloom.storage.shards import MAX_SHARD


class Build:
    """One process's share of a build: all of it, or that of array task number `task` of `tasks`.

    With `anew`, no shard of an earlier run is kept. Call `close` in the end, so that another run can have the output.
    """

    def __init__(
        self, output: Output, encoder: Encoder, task: int, tasks: int, overwrite: bool, anew: bool = False
    ) -> None:
        self._output, self._encoder, self._task, self._tasks = output, encoder, task, tasks
        self._overwrite, self._anew = overwrite, anew
        self._claimed = False
        self._locks = ExitStack()
        self._keys: list[str] = []
        self._kept = self._files = 0

    def close(self) -> None:
        self._locks.close()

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
        if self._claimed and self._tasks == 1:  # Another array task may have sealed it by now.
            output.check_claim()
        if set(filter(self._is_own, range(count))) - set(finished):
            raise UnfinishedError(
                f"Shards that were just made are not in {output.location.path}. Check that all workers see the same "
                "directory, and that no other build writes to it."
            )
        counted = [reports[number] for number in finished if complete or self._is_own(number)]
        concerns = merge_warnings(warning for report in counted for warning in report.concerns)
        summary = total(report.summary for report in counted)
        summary.complete, summary.shards_kept = complete, self._kept
        if complete:
            if fault := self._fault_of_the_whole(summary, concerns):
                if output.is_unfinished():  # Or a run with better options would need `overwrite`.
                    output.forget_shards(finished)
                raise RecordError(fault)
            if output.has_surplus(count) or (output.is_unfinished() and not self._is_left_by_our_tasks()):
                self._claim()
            output.seal(count)
        for concern in concerns:
            if concern.reason != NO_SEPARATOR.reason:  # Some files may well lack it.
                warnings.warn(str(concern), stacklevel=4)
        return summary

    def _is_left_by_our_tasks(self) -> bool:
        return self._tasks > 1 and self._output.has_same_settings()

    def _fault_of_the_whole(self, summary: BuildSummary, concerns: list[WarningCount]) -> str | None:
        """Say why a dataset whose shards are all in must not be sealed."""
        has_validation = len(self._output.locations) > 1
        if not summary.documents:
            held_out = f", and {summary.validation_documents:,} went to the validation set" if has_validation else ""
            first = f" The first that was skipped: {summary.bad_records[0]}." if summary.bad_records else ""
            return (
                f"There are no documents for {self._output.location.path}: {summary.empty:,} texts or files were "
                f"empty, {summary.skipped:,} records were skipped{held_out}.{first} Check the inputs and the options."
            )
        if has_validation and not summary.validation_documents:
            return (
                f"The validation set has no documents: none of the {summary.documents:,} fell into its share. Raise "
                "--validation, or leave it out."
            )
        if any(concern.reason == NO_SEPARATOR.reason and concern.count == self._files for concern in concerns):
            return (
                "The text of --split-on is in no file of plain text, so nothing was split. Check its spelling, or "
                "leave the option out."
            )
        return None

    def _is_own(self, number: int) -> bool:
        return number % self._tasks == self._task

    def _claim(self) -> None:
        if self._claimed:
            return
        output = self._output
        self._refuse_conflict()  # Before the lock, which makes a folder.
        self._locks.enter_context(output.occupied())
        self._refuse_conflict()
        if self._anew:
            self._forget_earlier_work()
        output.claim(self._encoder.tokenizer_json, self._encoder.command)
        self._claimed = True

    def _forget_earlier_work(self) -> None:
        """The first array task forgets all shards, so that none is left to be blended if another task never runs.

        After an overwrite that was left unfinished, only a changed file tells its shards from those of this one.
        """
        output = self._output
        is_outdated = bool(changed_side_files(output.stored_reports().values()))
        for number in output.report_numbers():
            if self._is_own(number) or is_outdated or not output.is_claimed():
                output.forget_shards([number])

    def _refuse_conflict(self) -> None:
        if not self._overwrite and (conflict := self._output.conflict()):
            raise conflict

    def _unfinished(self, shards: Iterable[ShardInput], runner: Runner) -> Iterator[ShardInput]:
        reports = {} if self._anew else self._output.reports(self._is_own)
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
