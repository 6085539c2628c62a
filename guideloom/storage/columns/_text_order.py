"""The check that a condition does not order numbers or dates by their spelling, where "9" comes after "10"."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa, pc
from guideloom.storage.columns._names import BUILT_IN
from guideloom.storage.columns._record_columns import RecordColumns

_COMPARISON = re.compile("COMPARE_((LESS|GREATER)THAN.*|.*BETWEEN)")
_ORDERS_ITS_ARGUMENTS = re.compile("min|max|median|quantile.*|least|greatest")
_ORDERS_BY_ITS_SECOND = re.compile("arg_?(min|max).*|(min|max)_by")

_NUMBER = r"[+-]?[$€£]?[.,]?\d[\d.,' ]*(e[+-]?\d+)? ?[%$€£]?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = rf"([a-z]+,? )?(\d+[-/.]\d+[-/.]\d|\d\d?/\d{{4}}|\d+[- ]{_MONTH}[-, ]+\d|{_MONTH} +\d).*"
# These sort as what they mean: ISO's dates and times, and texts of one shape whose largest unit comes first.
_ISO = r"\d{4}(-\d\d(-\d\d([T ].*)?)?)?"
_SORTED_SHAPE = re.compile(r"0+(\.0+)?|0000[/.]00[/.]00.*")


def refuse_text_order(columns: RecordColumns, fields: Iterable[Any], nodes: Iterable[dict[str, Any]]) -> None:
    """Raise if a condition, whose syntax tree has these `nodes`, orders a text column that holds numbers or dates."""
    texts = {field.name.lower(): field for field in fields if field.type == TEXT and field.name not in BUILT_IN}
    bounds: dict[str, list[str]] = {}  # For each column that is ordered, the literals that it is compared with.
    for node in nodes:
        operands = list(_ordered_by(node))
        literals = [each["literal"]["text"] for each in operands if each.get("literal", {}).get("kind") == "STRING"]
        for name in texts.keys() & set(_bare_columns(operands)):
            bounds.setdefault(name, []).extend(literals)
    for name in sorted(bounds):
        _refuse_figures(columns, texts[name], bounds[name])


def _ordered_by(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the expressions whose order decides this node. Further sort keys only break ties."""
    function = str(node.get("function_name")).lower()
    arguments = [each["expression"] for each in node.get("arguments", ())]
    if _COMPARISON.fullmatch(str(node.get("type"))):
        yield from (node[side] for side in ("left", "right", "input", "lower", "upper") if side in node)
    elif _ORDERS_ITS_ARGUMENTS.fullmatch(function):
        yield from arguments
    elif _ORDERS_BY_ITS_SECOND.fullmatch(function):
        yield from arguments[1:2]
    yield from (order["expression"] for order in node.get("orders", [])[:1])


def _bare_columns(expressions: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the columns that are used as they are. A cast or a function shows that the user has chosen an order."""
    for expression in expressions:
        if expression.get("type") == "OPERATOR_COALESCE":
            yield from _bare_columns(expression["children"])
        elif expression.get("type") == "COLUMN_REF":
            yield expression["column_names"][-1].lower()


def _refuse_figures(columns: RecordColumns, field: Any, literals: list[str]) -> None:
    count = figures = 0
    example = None
    shapes: set[str] = set()
    are_iso = True

    def look_at(texts: Any) -> None:
        nonlocal are_iso
        are_iso = are_iso and not len(texts.filter(pc.invert(_matches(texts, _ISO))))
        if len(shapes) < 2:
            shapes.update(pc.replace_substring_regex(texts, r"\d", "0").unique()[:2].to_pylist())

    look_at(pa.array(filter(None, literals), TEXT))
    for table in columns.tables([field]):
        texts = pc.utf8_trim_whitespace(table.column(0))
        texts = texts.filter(pc.not_equal(texts, ""))
        found = texts.filter(_matches(texts, f"{_NUMBER}|{_DATE}|{_ISO}"))
        count += len(texts)
        figures += len(found)
        example = example or (found[0].as_py() if len(found) else None)
        look_at(texts)
    is_sorted = are_iso or (len(shapes) == 1 and _SORTED_SHAPE.fullmatch(shapes.pop()))
    if example and 2 * figures >= count and not is_sorted:
        name = field.name if field.name.isidentifier() else f'"{field.name}"'
        raise ColumnError(
            f"The column {field.name!r} holds text such as {example[:100]!r}, which the condition would order by its "
            f"spelling and not by its value. Say what it means, as in TRY_CAST({name} AS DOUBLE), TRY_CAST({name} AS "
            f"DATE) or strptime({name}, '%d/%m/%Y'), or read numbers anew with `annotate --decimal`. For the order of "
            f"the alphabet, write {name}::TEXT."
        )


def _matches(texts: Any, pattern: str) -> Any:
    return pc.match_substring_regex(texts, f"^({pattern})$", ignore_case=True)
