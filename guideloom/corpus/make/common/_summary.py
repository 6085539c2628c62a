"""What a build reports, and how it is counted: for each shard, and then for the whole."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from guideloom._ingest.tokenizers.chat import Unsupported
from guideloom.errors import RecordError
from guideloom.storage.writing import Origin

_MAX_LISTED = 1000  # Bad records that are listed, for each shard and for the whole. All are counted.
_MAX_CAUSES = 100


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be stored. For an iterable, `file` is None and `line` counts its items from 1."""

    file: str | None
    line: int
    reason: str

    def __str__(self) -> str:
        place = f"{self.file}, line {self.line}" if self.file else f"Item {self.line}"
        return f"{place}: {self.reason}"


@dataclass
class WarningCount:
    """The first place that gave a reason to warn, and how many places did."""

    file: str | None
    line: int
    reason: str
    count: int = 0

    def __str__(self) -> str:
        more = f" The same goes for {self.count - 1:,} more." if self.count > 1 else ""
        return f"{BadRecord(self.file, self.line, self.reason)}.{more}"


@dataclass
class BuildSummary:
    """The totals of a build, with the shards that an earlier run finished.

    `documents` and `tokens` leave out the validation set. `complete` is False while other array tasks have shards to
    write, and the totals then cover only this task. `bad_records` lists the first 1,000 that were skipped, and
    `skipped_by_cause` counts them by their reason, with N for its numbers.

    For `write` and `convert`, `tokens` are a stream's rows or the documents' bytes, and `empty` counts the inputs that
    gave no record and the records without a row or byte.

    `learned_tokens` counts the `tokens` that have a loss mask of 1, or None for a dataset without a mask.
    `dropped_reasoning` counts the answers whose reasoning the chat template left out.
    """

    documents: int = 0
    tokens: int = 0
    validation_documents: int = 0
    validation_tokens: int = 0
    skipped: int = 0
    empty: int = 0
    shards: int = 0
    shards_kept: int = 0
    complete: bool = False
    bad_records: tuple[BadRecord, ...] = ()
    learned_tokens: int | None = None
    dropped_reasoning: int = 0
    skipped_by_cause: dict[str, int] = field(default_factory=dict, compare=False)


class Tally:
    """Counts what becomes of one shard's records, and applies the policy for bad ones."""

    def __init__(self, skips_bad_records: bool, has_loss_mask: bool) -> None:
        self._skips_bad_records = skips_bad_records
        self.summary = BuildSummary(shards=1, learned_tokens=0 if has_loss_mask else None)
        self.warnings: dict[str, WarningCount] = {}

    def count(self, records: Any, *, is_validation: bool) -> None:
        summary = self.summary
        if is_validation:
            summary.validation_documents += len(records)
            summary.validation_tokens += int(records.lengths.sum())
        else:
            summary.documents += len(records)
            summary.tokens += int(records.lengths.sum())
            if summary.learned_tokens is not None:
                summary.learned_tokens += int(np.count_nonzero(records.rows["loss_mask"]))

    def warn(self, origin: Origin, reason: str) -> None:
        """Note a warning for the shard's report. A warning that is raised in a worker would not reach the user."""
        self.warnings.setdefault(reason, WarningCount(origin.file, origin.line or 0, reason)).count += 1

    def reject(self, origin: Origin, reason: object) -> None:
        """Count a bad record as skipped, or stop the build."""
        storable_reason = str(reason)[:2000].encode(errors="backslashreplace").decode()
        record = BadRecord(origin.file, origin.line or 0, storable_reason)
        if not self._skips_bad_records:
            if isinstance(reason, Unsupported):
                error = RecordError(f"{record}. To build the other records without it, give --on-error skip.")
            else:
                error = RecordError(f"{record}. Correct it, or leave bad records out with --on-error skip.")
            for note in getattr(reason, "__notes__", ()):
                error.add_note(note)
            raise error from None
        self.summary.skipped += 1
        _count_cause(self.summary, record.reason)
        if self.summary.skipped <= _MAX_LISTED:
            self.summary.bad_records += (record,)


def _count_cause(summary: BuildSummary, reason: str, count: int = 1) -> None:
    """Count records under their reason, less what is particular to one record."""
    causes = summary.skipped_by_cause
    cause = re.sub(r"\b[0-9][0-9,]*\b", "N", reason.partition(", not ")[0])[:300]
    if cause in causes or len(causes) < _MAX_CAUSES:
        causes[cause] = causes.get(cause, 0) + count


def merge_warnings(warnings: Iterable[WarningCount]) -> list[WarningCount]:
    """Join the warnings that have the same reason."""
    found: dict[str, WarningCount] = {}
    for warning in warnings:
        found.setdefault(warning.reason, replace(warning, count=0)).count += warning.count
    return list(found.values())


def added_up(parts: Iterable[BuildSummary]) -> BuildSummary:
    whole = BuildSummary()
    for part in parts:
        for name in ("documents", "tokens", "validation_documents", "validation_tokens", "skipped", "empty", "shards"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        if part.learned_tokens is not None:
            whole.learned_tokens = (whole.learned_tokens or 0) + part.learned_tokens
        whole.dropped_reasoning += part.dropped_reasoning
        for cause, count in part.skipped_by_cause.items():
            _count_cause(whole, cause, count)
        whole.bad_records = (whole.bad_records + part.bad_records)[:_MAX_LISTED]
    return whole
