"""What a build reports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice

MAX_LISTED = 1000  # Bad records that are listed, for each shard and for the whole. All are counted.


@dataclass(frozen=True)
class BadRecord:
    """A record that cannot be stored. For an iterable, `file` is None and `line` counts its items from 1."""

    file: str | None
    line: int
    reason: str

    def __str__(self) -> str:
        return f"{f'{self.file}, line' if self.file else 'Item'} {self.line}: {self.reason}"


@dataclass
class Concern:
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
    write, and the totals are then those of this task. `bad_records` lists the first 1,000 that were skipped.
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


def merged(concerns: Iterable[Concern]) -> list[Concern]:
    """Join the concerns that have the same reason."""
    found: dict[str, Concern] = {}
    for concern in concerns:
        found.setdefault(concern.reason, replace(concern, count=0)).count += concern.count
    return list(found.values())


def total(parts: Iterable[BuildSummary]) -> BuildSummary:
    whole = BuildSummary()
    for part in parts:
        for name in ("documents", "tokens", "validation_documents", "validation_tokens", "skipped", "empty", "shards"):
            setattr(whole, name, getattr(whole, name) + getattr(part, name))
        whole.bad_records = tuple(islice(chain(whole.bad_records, part.bad_records), MAX_LISTED))
    return whole
