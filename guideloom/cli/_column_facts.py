"""What `guideloom inspect` says of the stored columns."""

from collections.abc import Iterator
from typing import Any

from guideloom import _columns
from guideloom._columns import ColumnStore
from guideloom._shards import RecordSource
from guideloom.errors import ColumnError, MissingExtraError, ShardCorruptError


def column_facts(source: RecordSource, store: ColumnStore) -> list[dict[str, Any]]:
    """Summarise each column, or give the `problem` that keeps it from being read."""
    found = []
    for column in store.columns():
        facts: dict[str, Any] = {"name": column.name, "type": column.type}
        try:
            facts |= _columns.summarize(_columns.Documents(source, store), column.name)
        except (ColumnError, MissingExtraError, ShardCorruptError) as error:
            facts["problem"] = str(error)
        found.append(facts)
    return found


def column_lines(columns: list[dict[str, Any]]) -> Iterator[str]:
    if not columns:
        return
    rows = [("column", "type", "missing", "values")]
    for column in columns:
        missing = f"{column['missing']:,}" if "missing" in column else ""
        rows.append((column["name"], column["type"], missing, _values(column)))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    yield ""
    for name, kind, missing, values in rows:
        yield f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {missing:>{widths[2]}}  {values}".rstrip()


def _values(column: dict[str, Any]) -> str:
    if "problem" in column:
        return str(column["problem"])
    if "commonest" in column:
        shown = ", ".join(f"{value[:30]} ({count:,})" for value, count in column["commonest"].items())
        more = column["distinct"] - len(column["commonest"])
        return f"{shown}, and {more:,} more" if more else shown
    if column["min"] is None:
        return ""
    low, mean, high = (
        f"{value:,}" if type(value) is int else f"{value:,.6g}" for value in map(column.get, ("min", "mean", "max"))
    )
    return f"{low} to {high}, {mean} on average"
