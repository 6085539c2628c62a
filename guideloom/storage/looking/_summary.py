"""`StorageSummary`: what `storage.describe()` returns, and how it is shown."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from guideloom.storage.looking._html import Html, Share, caption, card, fact_table, table
from guideloom.storage.looking._result import Result
from guideloom.storage.looking._text import counted

_LONGEST_VALUE = 1000  # Characters shown of a condition, or of the attributes.
_BAR_WIDTH = 36


@dataclass(frozen=True)
class SelectionSummary:
    """The dataset that a selection chooses from, that dataset's size, and how the records were chosen."""

    dataset: str
    documents: int
    rows: int
    made_by: str


@dataclass(frozen=True)
class LearnedSummary:
    """How many tokens the loss mask marks. It is an estimate if fewer rows were `measured` than there are."""

    tokens: int
    share: float
    measured: int


@dataclass(frozen=True)
class ValidationSummary:
    """The documents that a build held out."""

    path: str
    documents: int
    rows: int


@dataclass(frozen=True)
class LengthBucket:
    """How many documents have from `shortest` to `longest` rows, both included."""

    shortest: int
    longest: int
    documents: int


@dataclass(frozen=True)
class LengthSummary:
    """The documents' lengths in rows. `mean` is of all documents, and the rest of those that were `measured`."""

    measured: int
    min: int
    mean: float
    max: int
    histogram: list[LengthBucket]


@dataclass(frozen=True)
class ColumnSummary:
    """A stored column: the range of numbers, the commonest of other values, or a `problem` in reading it."""

    name: str
    type: str
    missing: int | None = None
    min: Any = None
    mean: float | None = None
    max: Any = None
    distinct: int | None = None
    commonest: dict[str, int] | None = None
    problem: str | None = None


@dataclass(frozen=True, repr=False)
class StorageSummary(Result):
    """What a storage or a selection holds. Printed, it is what `guideloom inspect` prints.

    Attributes:
        path: The dataset, or the saved selection.
        layout: "guideloom", or the name of another tool's layout.
        kind: "stream", "stream_with_meta" or "documents".
        format: The name of the format that encodes the records.
        dtype: The type of a row, or that of each field. None for documents.
        tokenizer: Its `name`, `vocab_size`, `eos_id` and `fingerprint`. None if the data names no tokenizer.
        attributes: The other stored attributes, such as `chat_template`.
        shards: The number of shards in the whole dataset.
        shards_with_checksums: How many of those shards have block checksums.
        documents: The number of documents. None if the files do not mark where documents end.
        rows: Tokens, or other rows. For documents, their bytes.
        learned: The `tokens` that the loss mask marks, and their `share`. Both are estimates if fewer rows were
            `measured` than there are. None if there is no loss mask.
        bytes: The size of the whole dataset on disk, also for a selection.
        provenance: Whether the file, line and id of each document are stored.
        fingerprint: A hash of the data, which is equal for a copy.
        lengths: The `min`, `mean` and `max` length in rows, how many documents were `measured`, and a `histogram`.
            Each of its buckets has `shortest`, `longest` and `documents`.
        selection: For a selection, its `dataset`, that dataset's `documents` and `rows`, and what it was `made_by`.
        columns: Each stored column's `name`, `type` and count of `missing` values. Numbers have `min`, `mean` and
            `max`, and other values `distinct` and `commonest`. A column that cannot be read has a `problem`.
        missing_checksums: Checksums files that are listed but lost.
        validation: The `path`, `documents` and `rows` of what a build held out. None if it held nothing out.
    """

    path: str
    layout: str
    kind: str
    format: str
    dtype: str | dict[str, str] | None
    tokenizer: dict[str, Any] | None
    attributes: dict[str, Any]
    shards: int
    shards_with_checksums: int
    documents: int | None
    rows: int
    learned: LearnedSummary | None
    bytes: int
    provenance: bool
    fingerprint: str
    lengths: LengthSummary | None
    selection: SelectionSummary | None
    columns: list[ColumnSummary]
    missing_checksums: list[str]
    validation: ValidationSummary | None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON values that `guideloom inspect --json` prints."""
        values = asdict(self)
        values["columns"] = list(map(_column_values, self.columns))
        if self.lengths:
            values["lengths"]["histogram"] = [
                {"from": bucket.shortest, "to": bucket.longest, "documents": bucket.documents}
                for bucket in self.lengths.histogram
            ]
        return values

    def _lines(self) -> Iterator[str]:
        yield from (f"{name:<12}{value}" for name, value in _facts(self).items())
        if self.lengths:
            yield ""
            most = max(bucket.documents for bucket in self.lengths.histogram)
            for bucket in self.lengths.histogram:
                bar = "#" * -(-_BAR_WIDTH * bucket.documents // most)
                yield f"{_span(bucket):>25} {bucket.documents:>12,}  {bar}".rstrip()
        if remark := _remark_on_sampling(self):
            yield remark
        if self.columns:
            yield ""
            yield from _column_lines(self.columns)

    def _repr_html_(self) -> str:
        facts = _facts(self)
        blocks = [fact_table({name: value for name, value in facts.items() if name != "path"})]
        if self.lengths:
            blocks.append(_histogram(self.lengths, _unit(self)))
        if remark := _remark_on_sampling(self):
            blocks.append(caption(remark))
        if self.columns:
            rows = [(column.name, column.type, column.missing, _column_range(column)) for column in self.columns]
            blocks.append(table(_COLUMN_HEADER, rows))
        return str(card(self.path, *blocks))


def _unit(summary: StorageSummary) -> str:
    if summary.dtype is None:
        return "bytes"
    return "tokens" if summary.tokenizer or "tokens" in summary.dtype else "rows"


def _facts(summary: StorageSummary) -> dict[str, str]:
    """Put each fact that applies to a dataset in words."""
    unit = _unit(summary)
    facts = {"path": summary.path}
    if selection := summary.selection:
        facts["selection"] = f"from the {selection.documents:,} documents of {selection.dataset}"
        facts["chosen by"] = selection.made_by[:_LONGEST_VALUE]
    facts |= _schema_facts(summary)
    facts["shards"] = f"{summary.shards:,}"
    facts["documents"] = "not marked in these files" if summary.documents is None else f"{summary.documents:,}"
    facts[unit] = f"{summary.rows:,}"
    if learned := summary.learned:
        about = "about " if learned.measured < summary.rows else ""
        facts["learned"] = f"{about}{learned.tokens:,} {unit} ({learned.share:.1%})"
    if held_out := summary.validation:
        facts["validation"] = f"{held_out.documents:,} more documents, of {held_out.rows:,} {unit}, in {held_out.path}"
    facts["on disk"] = f"{summary.bytes:,} bytes" + (", for the whole dataset" if selection else "")
    facts["checksums"] = _checksums(summary)
    if summary.provenance:
        facts["provenance"] = "file, line and id of each document"
    if lengths := summary.lengths:
        facts["lengths"] = f"{lengths.min:,} to {lengths.max:,} {unit}, {lengths.mean:,.1f} on average"
    return facts


def _schema_facts(summary: StorageSummary) -> dict[str, str]:
    facts = {"layout": summary.layout, "kind": f"{summary.kind.replace('_', ' ')}, in the {summary.format} format"}
    if isinstance(summary.dtype, dict):
        facts["fields"] = ", ".join(f"{name} {dtype}" for name, dtype in summary.dtype.items())
    elif summary.dtype:
        facts["fields"] = summary.dtype
    if tokenizer := summary.tokenizer:
        ids = f"{tokenizer.get('vocab_size')} ids, end-of-text {tokenizer.get('eos_id')}"
        facts["tokenizer"] = f"{tokenizer.get('name')} ({ids})"
    if "chat_template" in summary.attributes:
        facts["template"] = "stored; see describe().attributes['chat_template'], or --json"
    if others := {name: value for name, value in summary.attributes.items() if name != "chat_template"}:
        facts["attributes"] = json.dumps(others, ensure_ascii=False)[:_LONGEST_VALUE]
    return facts


def _checksums(summary: StorageSummary) -> str:
    if summary.layout != "guideloom":
        return "none; `guideloom convert` makes a dataset that has them"
    line = f"for each block, in {summary.shards_with_checksums:,} of {counted(summary.shards, 'shard')}"
    if missing := summary.missing_checksums:
        lost = f"{missing[0]} is" if len(missing) == 1 else f"{missing[0]} and {len(missing) - 1:,} more are"
        return f"{line}; {lost} missing, so reads fail until `guideloom upgrade` makes the checksums anew"
    return line if summary.shards_with_checksums == summary.shards else f"{line}; `guideloom upgrade` adds the rest"


def _span(bucket: LengthBucket) -> str:
    return f"{bucket.shortest:,} - {bucket.longest:,}"


def _histogram(lengths: LengthSummary, unit: str) -> Html:
    rows = [(_span(each), each.documents, Share(each.documents / lengths.measured)) for each in lengths.histogram]
    return table([unit, "documents", "share"], rows)


def _remark_on_sampling(summary: StorageSummary) -> str | None:
    if summary.lengths is None or summary.lengths.measured == summary.documents:
        return None
    return f"The histogram and the range are of {summary.lengths.measured:,} documents from all over the dataset."


_COLUMN_HEADER = ("column", "type", "missing", "values")


def _column_values(column: ColumnSummary) -> dict[str, Any]:
    """Return the JSON values that apply to a column of this kind."""
    if column.problem is not None:
        keys = ["problem"]
    elif column.commonest is not None:
        keys = ["missing", "distinct", "commonest"]
    else:
        keys = ["missing", "min", "mean", "max"]
    values = {key: getattr(column, key) for key in ["name", "type", *keys]}
    return dict(json.loads(json.dumps(values, default=str)))  # JSON has no decimals.


def _column_lines(columns: list[ColumnSummary]) -> Iterator[str]:
    rows = [_COLUMN_HEADER]
    for column in columns:
        missing = "" if column.missing is None else f"{column.missing:,}"
        rows.append((column.name, column.type, missing, _column_range(column)))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    for name, kind, missing, values in rows:
        yield f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {missing:>{widths[2]}}  {values}".rstrip()


def _column_range(column: ColumnSummary) -> str:
    if column.problem is not None:
        return column.problem
    if column.commonest is not None:
        shown = ", ".join(f"{value[:30]} ({count:,})" for value, count in column.commonest.items())
        more = (column.distinct or 0) - len(column.commonest)
        return f"{shown}, and {more:,} more" if more else shown
    if column.min is None:
        return ""
    return f"{_number(column.min)} to {_number(column.max)}, {_number(column.mean)} on average"


def _number(value: Any) -> str:
    return f"{value:,}" if type(value) is int else f"{value:,.6g}"
