"""Making the two sides of a join's key comparable, without a match that is only close.

An id that is a number on one side is often text on the other. And pandas makes floats of ids that have a gap, which
rounds the large ones, and writes the others as 5.0.
"""

from typing import Any, NamedTuple

from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa
from guideloom.storage.columns._database import Database


class JoinSide(NamedTuple):
    """One side of a join."""

    table: str  # Its name in SQL.
    shown: str  # Its name in messages.
    type: Any  # The Arrow type of its key.


def comparable(database: Database, key: str, name: str, ours: JoinSide, theirs: JoinSide) -> tuple[str, str]:
    """Return an expression of the SQL column `key` for each side. The user knows the key as `name`."""
    first, second = (_expression(database, key, name, *sides) for sides in ((ours, theirs), (theirs, ours)))
    return first, second


def _expression(database: Database, key: str, name: str, side: JoinSide, other: JoinSide) -> str:
    def refuse_rounded(condition: str) -> None:
        for (value,) in database.rows(f"SELECT {key}::TEXT FROM {side.table} WHERE {condition} LIMIT 1"):
            raise ColumnError(
                f"The key {name!r} of {side.shown} has the float {value}, which may be a rounded id, so no match would "
                "be exact. Give the ids as integers or text. In pandas, read them with dtype='Int64' or dtype=str."
            )

    if pa.types.is_floating(side.type):
        if pa.types.is_floating(other.type):
            return key
        refuse_rounded(f"abs({key}) >= {2**53 if side.type == pa.float64() else 2**24}")
        if other.type == TEXT:
            return f"CASE WHEN {key} = floor({key}) THEN {key}::BIGINT::TEXT ELSE {key}::TEXT END"
        return f"{key}::DOUBLE" if _is_number(other.type) else f"{key}::TEXT"
    if side.type == TEXT and (_is_number(other.type) or _spells_integers(database, key, other)):
        text = f"nullif(trim({key}), '')"
        has_exponent = f"regexp_full_match({text}, '-?[0-9]([.,][0-9]+)?[eE][+][0-9]+')"
        is_whole_float = f"regexp_full_match({text}, '-?[0-9]+[.]0+')"
        refuse_rounded(f"{has_exponent} OR ({is_whole_float} AND abs(TRY_CAST({text} AS DOUBLE)) >= {2**53})")
        return rf"regexp_replace({text}, '^(-?[0-9]+)[.]0+$', '\1')"
    if side.type == TEXT:
        return f"nullif({key}, '')"  # An empty cell names no record.
    are_times = all(pa.types.is_timestamp(kind) or pa.types.is_date(kind) for kind in (side.type, other.type))
    if side.type == other.type or are_times or (_is_number(side.type) and _is_number(other.type)):
        return key
    return f"{key}::TEXT"


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _spells_integers(database: Database, key: str, side: JoinSide) -> bool:
    query = f"SELECT 1 FROM {side.table} WHERE NOT regexp_full_match({key}, '-?[0-9]*') LIMIT 1"
    return side.type == TEXT and not database.rows(query)
