"""What a build stores in OUT/build: its settings, and a report for each shard. A rerun knows finished shards by them.

- A shard's report is published after the shard's commit.
- A shard is finished only if its report names the current input, and the commit records that are there. So a build can
  be stopped anywhere, and array tasks need share nothing but the directory.
- No file depends on who did the work, or when.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from guideloom._ingest.tokenizers import digest
from guideloom.corpus.make.common._rules import has_misread_input
from guideloom.corpus.make.common._side_files import has_changed
from guideloom.corpus.make.common._summary import BuildSummary, Tally, WarningCount
from guideloom.storage import BUILD_FOLDER
from guideloom.storage.shards import Location, commit_record_name, files_listed_in
from guideloom.storage.shards.directory import Directory, as_version_1

SETTINGS_FILE = "settings.json"
REPORT_FILE = re.compile(r"shard-([0-9]{7})\.json")


class ShardReport(msgspec.Struct, omit_defaults=True):
    """How one shard was made. The names of these fields are stored."""

    input: str  # A hash of the shard's input and of the build's settings.
    commits: str  # A hash of the shard's commit records, in the training set and in any validation set.
    limits: list[int] | None  # The encoder's, if records were skipped. Other limits may then give another shard.
    summary: BuildSummary
    concerns: list[WarningCount] = []  # The warnings, which are given by whichever run ends the build.
    masks: int = 0  # `RecordEncoder.rules`.
    function: str = ""  # `RecordEncoder.function_hash`.
    side_files: dict[str, str] = {}  # The version of each file that a user's function read besides its input.


@dataclass(frozen=True, kw_only=True)
class ShardReports:
    """Publishes one run's reports, and finds the shards that this run would make just as they are."""

    datasets: Sequence[Location]  # The output, and then any validation set.
    settings: dict[str, Any]
    limits: list[int] | None  # None unless bad records are skipped.
    rules: int
    function_hash: str
    accepts_any_function: bool

    def publish(self, number: int, input_key: str, tally: Tally, side_files: dict[str, str]) -> None:
        commits = [dataset.directory().read(commit_record_name(number)) for dataset in self.datasets]
        report = ShardReport(
            input=self._input_digest(input_key),
            commits=_commits_digest(number, commits),
            limits=self.limits if tally.summary.skipped else None,
            summary=tally.summary,
            concerns=list(tally.warnings.values()),
            masks=self.rules,
            function=self.function_hash,
            side_files=side_files,
        )
        write_json(self.datasets[0], _report_name(number), report)

    def numbers(self) -> list[int]:
        """Return the numbers of the shards that have a report, whichever run published it."""
        return _report_numbers(self.datasets[0])

    def valid(self, is_wanted: Callable[[int], bool] = lambda number: True) -> dict[int, ShardReport]:
        """Read the reports of the shards that are there in full, and that were made in this run's way.

        Such a shard is finished if `has_input` holds too.
        """
        numbers = list(filter(is_wanted, self.numbers()))
        reports = _read_reports(self.datasets[0], numbers)
        directories = [dataset.directory() for dataset in self.datasets]
        commit_records = [directory.read_many(list(map(commit_record_name, numbers))) for directory in directories]
        listings = [directory.names_if_any() for directory in directories]
        valid = {}
        for number, *commits in zip(numbers, *commit_records, strict=True):
            report = reports.get(number)
            if report and self._was_made_this_way(report) and report.commits == _commits_digest(number, commits):
                needed = [files_listed_in(commit, number) for commit in commits]
                if all(files and files <= listing for files, listing in zip(needed, listings, strict=True)):
                    valid[number] = report
        return valid

    def has_input(self, report: ShardReport | None, input_key: str) -> bool:
        """Say whether a report is of a shard that was made from this input, with this run's settings."""
        return report is not None and report.input == self._input_digest(input_key)

    def delete(self, numbers: Iterable[int]) -> None:
        """Make these shards count as unfinished."""
        for number in numbers:
            build_folder(self.datasets[0]).delete(_report_name(number))

    def _was_made_this_way(self, report: ShardReport) -> bool:
        return (
            (self.accepts_any_function or report.function == self.function_hash)
            and report.masks == self.rules
            and report.limits in (None, self.limits)
            and not has_misread_input(report.concerns)
        )

    def _input_digest(self, input_key: str) -> str:
        return digest([input_key, self.settings])


def build_folder(output: Location) -> Directory:
    return output.child(BUILD_FOLDER).directory()


def read_json(output: Location, name: str, kind: Any) -> Any:
    """Read a file of OUT/build as this type. Return None if it is missing or damaged."""
    return _parsed(build_folder(output).read(name), kind)


def write_json(output: Location, name: str, value: Any, order: Any = None) -> None:
    build_folder(output).publish(name, msgspec.json.encode(value, order=order), replace=True)


def stored_settings(output: Location) -> dict[str, Any] | None:
    """Return the settings of the last run that wrote to a directory."""
    settings: dict[str, Any] | None = read_json(output, SETTINGS_FILE, dict[str, Any])
    return settings


def stored_reports(output: Location) -> dict[int, ShardReport]:
    """Return all reports, whichever run published them, unless the dataset itself has been deleted."""
    return _read_reports(output, _report_numbers(output) if output.directory().is_used() else [])


def first_report(output: Location) -> ShardReport | None:
    report: ShardReport | None = read_json(output, _report_name(0), ShardReport)
    return report


def changed_side_files(reports: Iterable[ShardReport]) -> set[str]:
    """Return the files that a user's function read for these shards, and that have changed since."""
    versions = {entry for report in reports for entry in report.side_files.items()}
    return {path for path, version in versions if has_changed(path, version)}


def _report_name(number: int) -> str:
    return f"shard-{number:07d}.json"


def _report_numbers(output: Location) -> list[int]:
    matches = map(REPORT_FILE.fullmatch, build_folder(output).names_if_any())
    return sorted(int(match[1]) for match in matches if match)


def _read_reports(output: Location, numbers: list[int]) -> dict[int, ShardReport]:
    texts = build_folder(output).read_many(list(map(_report_name, numbers)))
    reports = (_parsed(text, ShardReport) for text in texts)
    return {number: report for number, report in zip(numbers, reports, strict=True) if report}


def _commits_digest(number: int, commits: list[bytes | None]) -> str:
    """Hash a shard's commit records without their block checksums, so that its report outlives an upgrade."""
    return digest([as_version_1(commit, number) for commit in commits])


def _parsed(data: bytes | None, kind: Any) -> Any:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(data or b"", type=kind)
