"""Cells of CSV, which have no types. A column holds booleans or numbers only if all of its cells clearly spell them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from guideloom.storage.columns._arrow import TEXT, pa, pc

_NO_VALUE = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "\\n")
_INTEGER = "-?(0|[1-9][0-9]{0,17})"  # With a leading zero or more digits, it is a code rather than a number.
_SPELLINGS = [
    (pa.bool_(), "true|false"),
    (pa.int64(), _INTEGER),
    (pa.float64(), r"[+-]?(((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"),
]
_GROUPS = "[+-]?[1-9][0-9]{0,2}([%s][0-9]{3})+"  # A whole number with marks between its thousands.
_SPACES = " '\u2019\u00a0\u202f"
_ANY_NUMBER = rf"[+-]?([0-9]+|{_GROUPS % ('.,' + _SPACES)})([.,][0-9]*)?(e[+-]?[0-9]+)?|[+-]?[.,][0-9]+"


@dataclass(frozen=True)
class Spelling:
    """What the user has said of a table's values."""

    decimal: str | None = None  # The decimal mark.
    missing: frozenset[str] = frozenset()  # Further ways to write that there is no value.
    as_text: frozenset[str] = frozenset()  # The columns that hold text, whatever they look like.


def checked_spelling(decimal: str | None, missing: str | Iterable[str], as_text: str | Iterable[str]) -> Spelling:
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}.")
    spellings = [missing] if isinstance(missing, str) else list(missing)
    names = as_text.split(",") if isinstance(as_text, str) else list(as_text)
    if not all(isinstance(text, str) for text in [*spellings, *names]):
        raise TypeError("missing and as_text must be strings, or lists of them.")
    return Spelling(decimal, frozenset(map(str.strip, spellings)), frozenset(map(str.strip, names)))


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^({pattern})$")


def _plain(cells: Any) -> Any:
    """Trim cells and make them lower case. Cells that spell a missing value become null."""
    plain = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "\N{MINUS SIGN}", "-")
    return pc.if_else(pc.is_in(plain, pa.array(_NO_VALUE, TEXT)), None, plain)


def _with_decimal_point(plain: Any, decimal: str | None) -> Any:
    """Respell numbers as programs write them, given the decimal mark."""
    if decimal is None:
        return plain
    marks = {".": ",", ",": "."}[decimal] + _SPACES
    is_grouped = _matches(plain, f"{_GROUPS % marks}([{decimal}][0-9]*)?")
    plain = pc.if_else(is_grouped, pc.replace_substring_regex(plain, f"[{marks}]", ""), plain)
    if decimal == ",":  # A point that is left is a stray one.
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
    return plain


def parsed(cells: Any, decimal: str | None) -> Any:
    """Return the booleans or numbers that all of the cells spell, or else the cells."""
    plain = _with_decimal_point(_plain(cells), decimal)
    if plain.null_count == len(plain):
        return pa.chunked_array([pa.nulls(len(plain))])
    for kind, pattern in _SPELLINGS:
        if pc.all(_matches(plain, pattern)).as_py():
            return plain.cast(kind)
    return cells


class CellSurvey:
    """Looks at all the cells of one column, piece by piece, for reasons to doubt what they mean."""

    def __init__(self, decimal: str | None) -> None:
        self._decimal = decimal
        self._values = self._numbers = self._booleans = self._codes = self._maybe_grouped = 0
        self._grouped: str | None = None  # The first cell like 1.100.
        self._other_mark: str | None = None  # The first number with a comma, or with marks between its thousands.
        self._odd: dict[str, str] = {}  # The first cell that is no number, and the first that is no boolean.

    def add(self, cells: Any) -> None:
        plain = _plain(cells)
        cells = cells.filter(plain.is_valid())
        plain = plain.drop_null()
        respelled = _with_decimal_point(plain, self._decimal)
        is_readable = _matches(respelled, f"{_INTEGER}|{_SPELLINGS[2][1]}")
        is_number = pc.or_(is_readable, _matches(plain, _ANY_NUMBER))
        is_boolean = _matches(plain, "true|false")
        is_grouped = _matches(plain, _GROUPS % ".")
        self._values += len(plain)
        self._numbers += _count(is_number)
        self._booleans += _count(is_boolean)
        self._codes += _count(_matches(plain, "-?[0-9]+"))
        self._maybe_grouped += _count(pc.or_(is_grouped, _matches(plain, "[+-]?[0-9]{1,3}")))
        self._grouped = self._grouped or _first(cells, is_grouped)
        self._other_mark = self._other_mark or _first(cells, pc.and_not(is_number, is_readable))
        for kind, fits in (("numbers", is_number), ("true or false", is_boolean)):
            if kind not in self._odd and (cell := _first(cells, pc.invert(fits))) is not None:
                self._odd[kind] = cell

    def doubt(self) -> str | None:
        """Say why the column's type is unclear and how the user can settle it, or return None if the type is clear."""
        if self._decimal is None and self._grouped and self._maybe_grouped == self._values:
            return (
                f"has {self._grouped!r}, whose point may stand before decimals or between thousands. Give "
                "--decimal '.' for the first, or --decimal ',' for the second"
            )
        if self._codes == self._values:
            return None
        for kind, count in (("numbers", self._numbers), ("true or false", self._booleans)):
            if kind in self._odd and 2 * count >= self._values:
                cell = self._odd[kind][:100]
                return f"is mostly {kind}, but has {cell!r}. Correct that, or give --missing {cell!r} if it is no value"
        if self._other_mark and self._numbers == self._values:
            return f"has numbers such as {self._other_mark!r}. Name their decimal mark: --decimal ',' or '.'"
        return None


def _count(mask: Any) -> int:
    return int(pc.sum(mask).as_py() or 0)


def _first(cells: Any, mask: Any) -> str | None:
    found = cells.filter(mask)
    return str(found[0].as_py()) if len(found) else None
