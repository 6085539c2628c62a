"""Questions about columns: which records meet a condition, how they group, and what a column holds.

A condition is the only text of the user's that goes into SQL. Everywhere else, columns go by names of our own.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa, pc
from guideloom.storage.columns._database import Database, QueryError, duckdb
from guideloom.storage.columns._names import POSITION
from guideloom.storage.columns._record_columns import RecordColumns
from guideloom.storage.columns._text_order import refuse_text_order
from guideloom.storage.columns._types import carrier

MAX_GROUPS = 100_000
_MAX_CONDITION = 2**20
_POSITION = pa.field(POSITION, pa.int64())
_NO_COLUMNS = {"user", "current_user", "session_user", "current_role"}  # SQL's own, unless a column has the name.
# With a function in `_UNREPEATABLE`, every rank that evaluates a condition would choose other records.
_CLOCKS = {
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
}  # These need no brackets.
_UNREPEATABLE = {
    *_CLOCKS,
    *("random", "uuid", "uuidv4", "uuidv7", "gen_random_uuid", "now", "today", "transaction_timestamp"),
    *("get_current_time", "get_current_timestamp", "current_localtime", "current_localtimestamp"),
    *("ago", "pg_conf_load_time", "pg_postmaster_start_time", "setseed", "reservoir_quantile", "current_setting"),
    *("txid_current", "current_transaction_id", "current_query_id", "current_connection_id", "version"),
}
# Other table functions read files, describe the machine, or run SQL that is given as text, which cannot be checked.
_TABLE_FUNCTIONS = {"range", "generate_series", "repeat", "json_each", "json_tree", "unnest"}


def where(columns: RecordColumns, condition: str) -> tuple[Ints, int]:
    """Return the positions of the records that meet a condition, and for how many others it is unknown."""
    if not isinstance(condition, str):
        raise TypeError(f"condition must be SQL text, not {type(condition).__name__}. For numbers or a mask, use take.")
    if not condition.strip() or len(condition) > _MAX_CONDITION:
        raise ColumnError(
            f"A condition must have 1 to {_MAX_CONDITION:,} characters, as in score > 0.7. For a long list of values, "
            "use `annotate --mark`."
        )
    query = f"SELECT {POSITION}, (\n{condition}\n) FROM documents"
    shown = repr(condition[:300])
    with Database() as database:
        nodes = _parsed(database, condition, query)
        mentioned = _mentioned(nodes, condition)
        fields = [columns.field(name) for name in columns.names if {name.lower(), "*"} & mentioned.keys()]
        for name in _NO_COLUMNS & mentioned.keys() - {field.name.lower() for field in fields}:
            raise columns.unknown(name)
        scanned = list(map(columns.compact, fields))
        database.register("documents", [*scanned, _POSITION], lambda: columns.tables(scanned))
        try:
            kinds = [row[1] for row in database.rows(f"DESCRIBE {query}")][1:]
            if kinds != ["BOOLEAN"]:
                raise ColumnError(
                    f"The condition {shown} gives {' and '.join(kinds)}, but it must be true or false. Compare it with "
                    "something, as in score > 0.7."
                )
            refuse_text_order(columns, fields, nodes)
            is_kept = np.zeros(columns.source.num_records, bool)
            unknown = 0
            for positions, answers in (batch.columns for batch in database.batches(query)):
                is_kept[positions.to_numpy()] = answers.fill_null(False).to_numpy(zero_copy_only=False)
                unknown += answers.null_count
        except QueryError as error:
            known = {name.lower() for name in [*columns.names, POSITION]}
            for lower, name in mentioned.items():
                if lower not in known and f'"{lower}"' in str(error).lower():
                    raise columns.unknown(name, _hint(name, condition)) from None
            types = ", ".join(f"{field.name} is {'text' if field.type == TEXT else field.type}" for field in fields)
            if "GROUP BY" in str(error):
                raise ColumnError(
                    f"The condition {shown} has an aggregate. Put that in a subquery, as in "
                    "score > (SELECT median(score) FROM documents)."
                ) from None
            raise ColumnError(f"The condition {shown} fails{types and f' ({types})'}. {error}") from None
    return is_kept.nonzero()[0], unknown


def _hint(name: str, condition: str) -> str:
    if f"{name}." in condition:
        return "A nested field's column is named by its last part alone."
    return (
        "Text goes in single quotes, as in language = 'en'."
        if re.search(r'[=(,] *"?' + re.escape(name), condition)
        else ""
    )


def _parsed(database: Database, condition: str, query: str) -> list[dict[str, Any]]:
    """Check a condition's syntax, and return all the nodes of its tree."""
    shown = repr(condition[:300])
    try:
        duckdb.SQLExpression(condition)  # One expression, and so it cannot close the brackets that the query has.
        tree = json.loads(database.rows("SELECT json_serialize_sql(?::VARCHAR)", query)[0][0])
        if tree["error"]:
            raise QueryError(tree["error_message"])
    except (duckdb.Error, QueryError, RecursionError, TypeError, UnicodeError) as error:
        reason = str(error).partition("\n")[0]
        raise ColumnError(
            f"{shown} is not one SQL condition, such as score > 0.7 AND language = 'en'. {reason}"
        ) from None
    return list(_nodes(tree))


def _mentioned(nodes: list[dict[str, Any]], condition: str) -> dict[str, str]:
    """Check what a condition calls. Return the names in it, by their lower case, with "*" if it may use any column."""
    shown = repr(condition[:300])
    names: dict[str, str] = {}
    for node in nodes:
        function = str(node.get("function_name")).lower()
        names |= {name.lower(): name for name in node.get("column_names", ())}
        if node.get("class") == "STAR" or node.get("using_columns") or node.get("ref_type") == "NATURAL":
            names["*"] = "*"
        is_age_today = function == "age" and len(node["arguments"]) < 2
        if function in _UNREPEATABLE or is_age_today or node.get("sample") or _CLOCKS & names.keys():
            raise ColumnError(
                f"The condition {shown} would choose other records each time. For a repeatable sample, use a hash, as "
                "in md5_number(record::TEXT) % 10 = 0. In the place of today, name a date."
            )
        if node.get("type") == "TABLE_FUNCTION":
            source = str(node["function"].get("function_name")).lower()
            if source not in _TABLE_FUNCTIONS:
                raise ColumnError(
                    f"The condition {shown} reads from {source}(), which is disabled. Subqueries can read `documents`, "
                    "and `annotate` brings in the values of a file."
                )
        if function in ("unnest", "unlist"):
            raise ColumnError(f"The condition {shown} must give one answer for each record. Try list_contains.")
    return names


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict):
            yield node
            waiting += node.values()
        elif isinstance(node, list):
            waiting += node


def _register(database: Database, columns: RecordColumns, field: Any, kind: Any) -> None:
    """Let queries read one column, as `value` of this type."""
    schema = pa.schema([("value", kind), _POSITION])
    database.register(
        "documents",
        schema,
        lambda: (each.rename_columns(schema.names).cast(schema) for each in columns.tables([field])),
    )


def group(columns: RecordColumns, name: str) -> list[tuple[Any, Ints]]:
    """List each value of a column, with None last, and the positions of the records that have it."""
    field = columns.field(name)
    if pa.types.is_nested(field.type):
        raise ColumnError(f"{name!r} holds lists, which make no groups. Try where with list_contains.")
    with Database() as database:
        _register(database, columns, field, carrier(field.type))
        counts = database.rows("SELECT value, count(*) FROM documents GROUP BY 1 ORDER BY 1 LIMIT ?", MAX_GROUPS + 1)
        if len(counts) > MAX_GROUPS:
            raise ColumnError(f"{name!r} has more than {MAX_GROUPS:,} different values. Group by a coarser column.")
        values = pa.array([value for value, _ in counts], carrier(field.type)).cast(field.type).to_pylist()
        query = f"SELECT {POSITION} FROM documents ORDER BY value, {POSITION}"
        tables = database.tables(query, [count for _, count in counts])
        return [(value, table.column(0).to_numpy()) for value, table in zip(values, tables, strict=True)]


def summarize(database: Database, columns: RecordColumns, name: str) -> dict[str, Any]:
    """Count a column's missing values. Give the range and mean of numbers, and the commonest of other values."""
    field = columns.field(name)
    if pa.types.is_integer(field.type) or pa.types.is_floating(field.type) or pa.types.is_decimal(field.type):
        return _summary_of_numbers(table.column(0) for table in columns.tables([field]))
    _register(database, columns, field, field.type)
    rows = database.rows("""
        SELECT value, n, sum(n) FILTER (value IS NULL) OVER ()::BIGINT, count(value) OVER ()
        FROM (SELECT value::TEXT AS value, count(*) AS n FROM documents GROUP BY 1)
        ORDER BY value IS NULL, n DESC, value LIMIT 5
    """)
    missing, distinct = rows[0][2:] if rows else (0, 0)
    commonest = {value: count for value, count, *_ in rows if value is not None}
    return {"missing": missing or 0, "distinct": distinct, "commonest": commonest}


def _summary_of_numbers(pieces: Iterable[Any]) -> dict[str, Any]:
    missing, count, total, extremes = 0, 0, 0.0, []
    for values in pieces:
        missing += values.null_count
        if present := len(values) - values.null_count:
            count += present
            total += pc.sum(values.cast(pa.float64(), safe=False)).as_py()
            extremes += pc.min_max(values).as_py().values()
    mean = total / count if count else None
    return {"missing": missing, "min": min(extremes, default=None), "mean": mean, "max": max(extremes, default=None)}
