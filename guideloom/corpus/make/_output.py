"""The output directory: what of it is finished, whether it may be replaced, and sealing it.

OUT/build holds notes: the settings, and a report for each shard that is published after the shard's commit. A shard
counts as finished only if its report names both the current input and the commit records that are there. So a build can
be stopped anywhere, and array tasks need share nothing but the directory. No note depends on who did the work, or when.

The marker that keeps readers out also names the run that may write. A worker looks at it before it begins a shard and
before it commits, so nothing that an earlier run has left at work can change the dataset.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from guideloom._ingest.tokenizers import digest
from guideloom.corpus.jobs import Notes
from guideloom.corpus.make._kept import write_columns
from guideloom.corpus.make._side_files import has_changed
from guideloom.corpus.make._summary import BuildSummary, Tally, WarningCount
from guideloom.errors import ManifestError, ShardCorruptError, ShardExistsError
from guideloom.storage import BUILD_FOLDER, TOKENIZER_FILE
from guideloom.storage.columns import named_paths
from guideloom.storage.shards import (
    INCOMPLETE,
    TEMPORARY,
    VALIDATION,
    Claim,
    Directory,
    Location,
    as_version_1,
    checked_chunks,
    decode,
    read_incomplete_marker,
    record_name,
    refuse_file,
    refuse_guideloom1,
)

_SETTINGS = "settings.json"
_ONE_RUN = "Let one run end before the next begins. To share the work between processes, give each its task and tasks."
_SCRATCH = re.compile(
    rf"lines-\w{{32}}\.json|\.(.+\.json|kept-.+)\.\w+{TEMPORARY}"
)  # Line counts, and notes half written.
_REPORT = re.compile(r"shard-([0-9]{7})\.json")
_KEPT = re.compile(r"kept-([0-9]{7})-[01]")
# What release 0.2.0 only warned of. Such a shard does not count as finished, so its input is read again and refused.
_MISREAD = re.compile(
    "is read as ordinary text|quotes join several lines|spells a list of ids|it has no bytes|its mask is not stored"
)


class Report(msgspec.Struct, omit_defaults=True):
    input: str
    commits: str
    limits: list[int] | None  # Only where records were skipped: other limits may then give another shard.
    summary: BuildSummary
    concerns: list[WarningCount] = []  # Whichever run ends the build warns of these. The name is stored.
    masks: int = 0  # The version of the method that found the answers in conversations.
    function: str = ""  # As the encoder names it.
    side_files: dict[str, str] = {}  # The version of each file that the function read besides its input.


def changed_side_files(reports: Iterable[Report]) -> set[tuple[str, str]]:
    """Return the files that were read for these shards and have changed since, each with its version then."""
    versions = {each for report in reports for each in report.side_files.items()}
    return {(path, version) for path, version in versions if has_changed(path, version)}


def _report_name(number: int) -> str:
    return f"shard-{number:07d}.json"


def _commits_digest(number: int, records: list[bytes | None]) -> str:
    """Hash a shard's commit records without their block checksums, so that its report outlives an upgrade."""
    return digest([as_version_1(record, number) for record in records])


def _parsed(data: bytes | None, kind: Any) -> Any:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return msgspec.json.decode(data or b"", type=kind)


def stored_settings(location: Location) -> dict[str, Any] | None:
    """Return the settings of the last run that wrote to a directory."""
    settings: dict[str, Any] | None = _parsed(location.child(BUILD_FOLDER).directory().read(_SETTINGS), dict[str, Any])
    return settings


class Output:
    """A build's directory, as one run sees it.

    `settings` are all that decides a shard besides its input. `limits` are None unless bad records are skipped. Shards
    whose masks are of another version than `masks` do not count as finished, so a rerun makes them anew. Nor do those
    of another `function`, unless `any_function` is set. Array tasks have `shared` set. Those that
    write `anew` are another run than the ones whose work they replace.
    """

    def __init__(
        self,
        location: Location,
        settings: dict[str, Any],
        limits: Sequence[int] | None,
        masks: int,
        function: str = "",
        *,
        any_function: bool = False,
        shared: bool = False,
        anew: bool = False,
    ) -> None:
        self.function, self._any_function = function, any_function
        self._shared = shared
        self._run = digest([settings, anew]) if shared else os.urandom(16).hex()
        self.keep, self.kept_values = named_paths("keep", settings.get("keep", ())), Notes(location.child(BUILD_FOLDER))
        self.location, self._settings, self._masks = location, settings, masks
        self._limits = None if limits is None else list(limits)
        self._validation, self._notes = location.child(VALIDATION), location.child(BUILD_FOLDER)
        self.locations = [location, self._validation] if settings["validation"] else [location]

    def _datasets(self) -> list[Directory]:
        return [location.directory() for location in self.locations]

    def read_note(self, name: str, kind: Any) -> Any:
        """Read a JSON file in OUT/build as this type. One that is missing or damaged gives None."""
        return _parsed(self._notes.directory().read(name), kind)

    def write_note(self, name: str, value: Any, order: Any = None) -> None:
        self._notes.directory().publish(name, msgspec.json.encode(value, order=order), replace=True)

    def conflict(self) -> ShardExistsError | None:
        """Return the error to raise before writing here, if that would replace what only `overwrite` may."""
        # In this order: another task that starts now writes its settings, then its claim, then shards.
        main = self.location.directory()
        used, used_validation = main.is_used(), self._validation.directory().is_used()
        remedy = "Build into a new directory, or give --overwrite."
        reason, earlier = None, stored_settings(self.location)
        if earlier is None:
            if used or (used_validation and self._settings["validation"]):
                reason = "holds a dataset that no build made"
        elif used and self.report_numbers() and earlier != self._settings:
            changes = [
                f"{name} was {earlier.get(name)!r} and is now {self._settings.get(name)!r}"
                for name in self._settings | earlier
                if earlier.get(name) != self._settings.get(name)
            ]
            reason = f"was built with other settings: {'; '.join(changes)}"
        elif used and main.read(INCOMPLETE) is None:
            reason = "holds a finished dataset, and the inputs, the limits or its shards have changed since"
        return ShardExistsError(f"{self.location.path} {reason}. {remedy}") if reason else None

    def stored_reports(self) -> dict[int, Report]:
        """Return the reports that are there, whatever work they are of."""
        numbers = self.report_numbers() if self.location.directory().is_used() else []
        texts = self._notes.directory().read_many(list(map(_report_name, numbers)))
        return {number: each for number, text in zip(numbers, texts, strict=True) if (each := _parsed(text, Report))}

    def is_unfinished(self) -> bool:
        return self.location.directory().read(INCOMPLETE) is not None

    def keep_older_masks(self) -> bool:
        """If the dataset is finished and has masks of an older version, let it stand as it is, and say so."""
        first = self.read_note(_report_name(0), Report) if self._masks else None
        if not first or first.masks == self._masks or self.is_unfinished():
            return False
        self._masks = first.masks
        return True

    @contextmanager
    def occupied(self) -> Iterator[None]:
        """Keep other runs out, where the store has locks. Elsewhere a later run takes over, and this one fails."""
        refuse_file(self._notes)
        for location in self.locations:
            refuse_file(location)
            refuse_guideloom1(location)
        with self._notes.directory().occupied(shared=self._shared) as is_free:
            if not is_free:
                raise ShardExistsError(f"Another run is writing to {self.location.path}. {_ONE_RUN}")
            yield

    def forget_shards(self, numbers: Iterable[int]) -> None:
        """Let these shards count as unfinished."""
        for number in numbers:
            self._notes.directory().delete(_report_name(number))

    def is_claimed(self) -> bool:
        """Say whether this run, or another of its array tasks, has the directory."""
        marker = read_incomplete_marker(self.location.directory())
        return marker is not None and marker.job == self._run

    def check_claim(self) -> None:
        if not self.is_claimed():
            raise ShardExistsError(f"Another run has taken over {self.location.path}, so this one stops. {_ONE_RUN}")

    def claim(self, tokenizer: bytes | None, command: str) -> None:
        """Keep readers out, and note what is being built."""
        notes, earlier = self._notes.directory(), stored_settings(self.location)
        if earlier and earlier.get("validation") and not self._settings["validation"]:
            Claim(self._validation).delete_dataset()
        if earlier != self._settings or (tokenizer and TOKENIZER_FILE not in notes.names_if_any()):
            if tokenizer:
                notes.publish(TOKENIZER_FILE, tokenizer, replace=True)
            elif earlier:
                notes.delete(TOKENIZER_FILE)
            self.write_note(_SETTINGS, self._settings, "deterministic")
        for claim in map(Claim, self.locations):
            claim.take(f"Run the same {command} again to finish it, or wait for its other tasks.", self._run)

    def report(self, number: int, key: str, tally: Tally, side_files: dict[str, str]) -> None:
        commits = _commits_digest(number, [directory.read(record_name(number)) for directory in self._datasets()])
        limits = self._limits if tally.summary.skipped else None
        concerns = list(tally.warnings.values())
        report = Report(self._input(key), commits, limits, tally.summary, concerns, self._masks, self.function)
        report.side_files = side_files
        self.write_note(_report_name(number), report)

    def reports(self, wanted: Callable[[int], bool] = lambda _: True) -> dict[int, Report]:
        """Read the reports of the shards that are there in full, and that these limits would give again."""
        numbers = list(filter(wanted, self.report_numbers()))
        texts = self._notes.directory().read_many(list(map(_report_name, numbers)))
        records = [directory.read_many(list(map(record_name, numbers))) for directory in self._datasets()]
        listings = [directory.names_if_any() for directory in self._datasets()]
        found = {}
        for number, text, *commits in zip(numbers, texts, *records, strict=True):
            report = _parsed(text, Report)
            if report and self._is_current(report) and report.commits == _commits_digest(number, commits):
                with suppress(ManifestError):
                    shards = [decode(commit or b"", "", number).shards[0] for commit in commits]
                    if all(shard.names() <= names for shard, names in zip(shards, listings, strict=True)):
                        found[number] = report
        return found

    def _is_current(self, report: Report) -> bool:
        if any(_MISREAD.search(concern.reason) for concern in report.concerns):
            return False
        same_function = self._any_function or report.function == self.function
        return same_function and report.masks == self._masks and report.limits in (None, self._limits)

    def has_same_settings(self) -> bool:
        return stored_settings(self.location) == self._settings

    def check(self, number: int) -> tuple[int, bool]:
        """Read a shard to its last byte. Return its number, and whether it is what was committed."""
        try:
            for location, directory in zip(self.locations, self._datasets(), strict=True):
                shard = decode(directory.read(record_name(number)) or b"", "", number).shards[0]
                for part, file in shard.files.items():
                    sum(map(len, checked_chunks(location.backend(scan=True), directory.file(shard.name(part)), file)))
        except (ManifestError, ShardCorruptError, FileNotFoundError):
            return number, False
        return number, True

    def matches(self, report: Report | None, key: str) -> bool:
        return report is not None and report.input == self._input(key)

    def has_reports(self, count: int) -> bool:
        return set(self.report_numbers()) >= set(range(count))

    def has_surplus(self, count: int) -> bool:
        return any(directory.shard_entries(count) for directory in self._datasets())

    def seal(self, count: int) -> None:
        """Remove what is not part of the first `count` shards, make the columns, and let readers in."""
        notes = self._notes.directory()
        for name in notes.names_if_any():
            kept = _KEPT.fullmatch(name)
            of_shard = kept or _REPORT.fullmatch(name)
            if (of_shard and int(of_shard[1]) >= count) or (kept and not self.keep) or _SCRATCH.fullmatch(name):
                notes.delete(name)
        claims = list(map(Claim, reversed(self.locations)))
        for claim in claims:
            claim.delete_shards(count)
        if self.is_unfinished():
            write_columns(self.kept_values, self.locations, self.keep, count)
        for claim in claims:
            claim.release()

    def _input(self, key: str) -> str:
        return digest([key, self._settings])

    def report_numbers(self) -> list[int]:
        matches = map(_REPORT.fullmatch, self._notes.directory().names_if_any())
        return sorted(int(match[1]) for match in matches if match)
