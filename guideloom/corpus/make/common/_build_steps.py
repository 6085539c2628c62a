"""`Build`: find the shards that are missing, have a runner make them, and seal the dataset once all are there.

Nothing is written until a shard must be made or removed, so a rerun of a finished build only reads.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any, Literal, TypeAlias

from guideloom._core import Progress
from guideloom._ingest.files import NO_SEPARATOR
from guideloom.corpus.jobs import Runner
from guideloom.corpus.make.common._encoder import RecordEncoder
from guideloom.corpus.make.common._inputs import InputListing, refuse_changed_inputs
from guideloom.corpus.make.common._line_numbers import with_line_numbers
from guideloom.corpus.make.common._older_releases import older_rules_of_finished_build, refuse_changed_shards
from guideloom.corpus.make.common._options import BuildOptions
from guideloom.corpus.make.common._output import OutputDirectory
from guideloom.corpus.make.common._reports import ShardReport, ShardReports, changed_side_files, stored_reports
from guideloom.corpus.make.common._shard_maker import ShardMaker
from guideloom.corpus.make.common._splits import FileSplit, ShardInput
from guideloom.corpus.make.common._summary import BuildSummary, WarningCount, added_up, merge_warnings
from guideloom.errors import RecordError, UnfinishedError
from guideloom.storage.shards import MAX_SHARD

# Which finished shards of an earlier run are kept. Their input and settings must be the same in any case.
Reuse: TypeAlias = Literal["same function", "any function", "none"]


class Build:
    """One call's share of making a dataset: all of it, or the shards of one array task. Call `run` once."""

    def __init__(self, options: BuildOptions, encoder: RecordEncoder, reuse: Reuse = "same function") -> None:
        self._options = options
        self._encoder = encoder
        self._task = options.task
        self._writes_all_anew = reuse == "none"
        settings = _settings(options, encoder)
        self._output = OutputDirectory(options, settings, anew=self._writes_all_anew)
        self._older_rules = None if options.overwrite else older_rules_of_finished_build(self._output, encoder)
        self._reports = ShardReports(
            datasets=self._output.datasets,
            settings=settings,
            limits=list(encoder.limits) if options.skips_bad_records else None,
            rules=encoder.rules if self._older_rules is None else self._older_rules,
            function_hash=encoder.function_hash,
            accepts_any_function=reuse == "any function",
        )
        self._lock = ExitStack()
        self._has_claimed = False
        # These fill as the shards are planned.
        self._input_keys: list[str] = []
        self._num_files = 0
        self._num_kept = 0

    def run(self, shards: Iterable[ShardInput], listing: InputListing, progress: Progress) -> BuildSummary:
        """Make this task's missing shards, and seal the dataset if those were the last. `shards` are all tasks'."""
        options = self._options
        maker = ShardMaker(self._output, self._reports, self._encoder, options.validation, options.skips_bad_records)
        with self._lock:
            with options.runner.open([options.output], items_hold_data=not isinstance(shards, Sequence)) as runner:
                if self._older_rules is not None:
                    shards = refuse_changed_shards(shards, maker, runner, progress)
                runner.run(maker, self._plan(shards, runner), progress)
            refuse_changed_inputs(listing, options)
            summary, concerns = self._finish()
        for message in _warning_messages(summary, concerns):
            warnings.warn(message, stacklevel=3)
        return summary

    def _plan(self, shards: Iterable[ShardInput], runner: Runner) -> Iterable[ShardInput]:
        """Return the shards that this task has yet to make. An iterator's shards are found as they are asked for."""
        missing = self._missing_shards(shards, runner)
        if isinstance(shards, Sequence):
            return with_line_numbers(list(missing), shards, runner, self._output.location, self._task)
        first_two = list(islice(missing, 2))  # One shard is not worth starting processes for.
        return first_two if len(first_two) < 2 else chain(first_two, missing)

    def _missing_shards(self, shards: Iterable[ShardInput], runner: Runner) -> Iterator[ShardInput]:
        """Yield this task's missing shards, and claim the output before the first."""
        reports = self._reusable_reports(runner)
        for shard in shards:
            if shard.number > MAX_SHARD:
                raise ValueError(f"A dataset can have {MAX_SHARD + 1:,} shards. Raise --shard-bytes.")
            input_key = shard.key
            self._input_keys.append(input_key)
            self._num_files += sum(isinstance(split, FileSplit) and not split.start for split in shard.splits)
            if self._reports.has_input(reports.get(shard.number), input_key):
                self._num_kept += 1
            elif self._task.owns(shard.number):
                self._claim()
                yield shard

    def _reusable_reports(self, runner: Runner) -> dict[int, ShardReport]:
        reports = {} if self._writes_all_anew else self._reports.valid(self._task.owns)
        if self._options.overwrite and self._output.has_same_settings():  # This is how users mend a damaged dataset.
            checked = runner.map(self._output.check_shard, list(reports))
            return {number: reports[number] for number, is_intact in checked if is_intact}
        return reports

    def _claim(self) -> None:
        if self._has_claimed:
            return
        self._refuse_replacing()  # Before the lock too, since taking the lock makes a folder.
        self._lock.enter_context(self._output.locked())
        self._refuse_replacing()
        if self._writes_all_anew:
            self._delete_earlier_reports()
        self._output.claim(self._encoder.tokenizer_json, self._encoder.command)
        self._has_claimed = True

    def _refuse_replacing(self) -> None:
        if not self._options.overwrite:
            self._output.refuse_replacing()

    def _delete_earlier_reports(self) -> None:
        """The first array task deletes all reports, so that no old shard is blended in if another task never runs.

        Later tasks find the output claimed, and delete only their own reports. But that claim may be left from an
        earlier overwrite with the same settings. A changed side file is the only sign of that, and deletes all.
        """
        is_outdated = bool(changed_side_files(stored_reports(self._output.location).values()))
        for number in self._reports.numbers():
            # The claim is read for each report, since another task may claim the output and publish one meanwhile.
            if self._task.owns(number) or is_outdated or not self._output.is_claimed():
                self._reports.delete([number])

    def _finish(self) -> tuple[BuildSummary, list[WarningCount]]:
        """Seal the dataset if every shard is finished. If not, the totals and warnings cover only this task."""
        finished = self._finished_reports()
        numbers = range(len(self._input_keys))
        if self._has_claimed and self._task.is_alone:  # Among array tasks, another may have sealed the dataset by now.
            self._output.check_claim()
        if any(self._task.owns(number) and number not in finished for number in numbers):
            raise UnfinishedError(
                f"Shards that were just made are not in {self._output.location.path}. Check that all workers see the "
                "same directory, and that no other build writes to it."
            )
        is_complete = len(finished) == len(numbers)
        counted = [report for number, report in finished.items() if is_complete or self._task.owns(number)]
        concerns = merge_warnings(concern for report in counted for concern in report.concerns)
        summary = added_up(report.summary for report in counted)
        summary.complete = is_complete
        summary.shards_kept = self._num_kept
        if is_complete:
            self._seal(summary, concerns)
        return summary, concerns

    def _finished_reports(self) -> dict[int, ShardReport]:
        """Return the finished shards' reports in order. Other tasks' reports are read only once all are there."""
        numbers = range(len(self._input_keys))
        has_all = set(self._reports.numbers()).issuperset(numbers)
        reports = self._reports.valid() if has_all else self._reports.valid(self._task.owns)
        return {
            number: reports[number]
            for number, input_key in enumerate(self._input_keys)
            if self._reports.has_input(reports.get(number), input_key)
        }

    def _seal(self, summary: BuildSummary, concerns: list[WarningCount]) -> None:
        output = self._output
        num_shards = len(self._input_keys)
        if reason := self._reason_not_to_seal(summary, concerns):
            if output.is_unfinished():  # With the reports in place, a run with better options would need `overwrite`.
                self._reports.delete(range(num_shards))
            raise RecordError(reason)
        if output.has_shards_from(num_shards) or (output.is_unfinished() and not self._is_left_by_our_tasks()):
            self._claim()
        output.seal(num_shards)

    def _is_left_by_our_tasks(self) -> bool:
        return not self._task.is_alone and self._output.has_same_settings()

    def _reason_not_to_seal(self, summary: BuildSummary, concerns: list[WarningCount]) -> str | None:
        has_validation = self._output.has_validation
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
        if any(concern.reason == NO_SEPARATOR.reason and concern.count == self._num_files for concern in concerns):
            return (
                "The text of --split-on is in no file of plain text, so nothing was split. Check its spelling, or "
                "leave the option out."
            )
        return None


def _settings(options: BuildOptions, encoder: RecordEncoder) -> dict[str, Any]:
    """Return all that decides a shard besides its input. The names and values are stored."""
    settings = {**encoder.settings(), "validation": options.validation}
    if options.keep:
        settings["keep"] = [f"{name}={path}" for name, path in options.keep.items()]
    return settings


def _warning_messages(summary: BuildSummary, concerns: list[WarningCount]) -> Iterator[str]:
    for concern in concerns:
        if concern.reason != NO_SEPARATOR.reason:  # Some files may well lack the separator.
            yield str(concern)
    records = summary.documents + summary.validation_documents + summary.skipped
    for cause, count in summary.skipped_by_cause.items():
        if count >= max(10, records / 20):  # So many are no accident, and what is left is no longer the same data.
            yield f"{count:,} of {records:,} records ({count / records:.0%}) were skipped for one cause: {cause}."
