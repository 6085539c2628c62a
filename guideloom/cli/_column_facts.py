"""What `guideloom inspect` says of the stored columns."""

from collections.abc import Iterator
from typing import Any

from guideloom.errors import ColumnError, MissingExtraError, ShardCorruptError
from guideloom.storage import columns as _columns
from guideloom.storage.columns import ColumnStore
from guideloom.storage.shards import RecordSource


def column_facts(source: RecordSource, store: ColumnStore) -> list[dict[str, Any]]:
    """Summarise each column, or give the `problem` that keeps it from being read."""
    found: list[dict[str, Any]] = [{"name": column.name, "type": column.type} for column in store.columns()]
    if not found:
        return found
    try:
        documents = _columns.Documents(source, store)
        with _columns.Database() as database:
            return [facts | _summary(database, documents, facts["name"]) for facts in found]
    except MissingExtraError as error:
        return [facts | {"problem": str(error)} for facts in found]


def _summary(database: "_columns.Database", documents: "_columns.Documents", name: str) -> dict[str, Any]:
    try:
        return documents.reading(lambda: _columns.summarize(database, documents, name))
    except (ColumnError, ShardCorruptError) as error:
        return {"problem": str(error)}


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
