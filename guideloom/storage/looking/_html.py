"""HTML for notebooks.

Every value is escaped unless it is `Html`, which only `tag` makes. Styles are inline, since notebooks strip style
sheets. Text takes the page's colour and all other colours are translucent, so light and dark themes both work.
"""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from guideloom.storage.looking._text import without_controls

_GREY = "128,128,128"
_BLUE = "66,133,244"
_GREEN = "46,160,67"
_RED = "229,83,75"
_TINTS = {None: _BLUE, "learned": _GREEN, "not learned": _GREY, "rejected": _RED}

_CELL = "padding:2px 16px 2px 0;border:0;vertical-align:top;overflow-wrap:anywhere;background:none"
_NO_MATH = "tex2jax_ignore mathjax_ignore"  # Notebooks would otherwise typeset the text between two dollar signs.
_FAINT = "opacity:.7;font-weight:normal"
_MONOSPACE = "font-family:ui-monospace,monospace;white-space:pre-wrap;overflow-wrap:anywhere"


class Html(str):
    """Markup that is safe to show as it is."""


class Share(NamedTuple):
    """A table's cell that is drawn as a bar, with its percentage."""

    fraction: float


def tag(name: str, *content: object, style: str = "", classes: str = "") -> Html:
    attributes = "".join(f' {key}="{escape(value)}"' for key, value in (("style", style), ("class", classes)) if value)
    return Html(f"<{name}{attributes}>{''.join(map(_markup, content))}</{name}>")


def _markup(value: object) -> str:
    if isinstance(value, Html):
        return value
    if isinstance(value, Share):
        width = f"width:{96 * value.fraction:.1f}px"
        bar = tag("span", style=f"display:block;height:10px;{width};background:rgba({_BLUE},.7)")
        track = tag("span", bar, style=f"display:inline-block;width:96px;background:rgba({_GREY},.15)")
        return tag("span", track, f" {value.fraction:.1%}", style="white-space:nowrap")
    if isinstance(value, list):
        return "".join(tag("div", line) for line in value)
    if value is None:
        return ""
    return escape(f"{value:,}" if type(value) is int else without_controls(str(value)))


def card(title: str, *blocks: object) -> Html:
    """Put a frame around a title and some blocks."""
    frame = f"border:1px solid rgba({_GREY},.35);border-radius:6px;padding:10px 14px;margin:4px 0;max-width:960px"
    heading = tag("div", title, style="font-weight:600;overflow-wrap:anywhere")
    style = f"{frame};font-size:13px;line-height:1.5;text-align:left;overflow-x:auto"
    return tag("div", heading, *blocks, style=style, classes=_NO_MATH)


def caption(text: str) -> Html:
    return tag("div", text, style=f"{_FAINT};margin-top:8px;overflow-wrap:anywhere")


def indented(text: str, depth: int) -> Html:
    return tag("div", text, style=f"padding-left:{16 * depth}px")


def passage(text: str, label: str | None = None) -> Html:
    """Show a text with its line breaks. The label, which is one of `_TINTS`, is both written and shown as a colour."""
    colour = _TINTS[label]
    ground = f"border-left:3px solid rgba({colour},.8);background:rgba({colour},.12);padding:2px 8px;margin-top:2px"
    mark = label and tag("span", label, style=f"{_FAINT};float:right;margin-left:12px;font-size:11px;user-select:none")
    return tag("div", mark, text, style=f"{_MONOSPACE};{ground}")


def share_chart(fractions: Sequence[float]) -> Html:
    """Draw how a share changes, as a row of small columns whose heights are the fractions."""
    column = f"width:4px;background:rgba({_BLUE},.7)"
    columns = [tag("span", style=f"{column};height:{16 * fraction:.1f}px") for fraction in fractions]
    ground = f"height:16px;background:rgba({_GREY},.15)"
    return tag("span", *columns, style=f"display:inline-flex;align-items:flex-end;vertical-align:middle;{ground}")


def fact_table(facts: Mapping[str, object]) -> Html:
    """Make a table of names and values. Values that are None are left out."""
    rows = [
        _row(_cell("th", name, "left", f"{_FAINT};white-space:nowrap"), _cell("td", value, "left"))
        for name, value in facts.items()
        if value is not None
    ]
    return _table(rows)


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> Html:
    """Make a table. Numbers are aligned on the right, and a list takes a line for each of its items."""
    sides = ["right" if any(type(row[at]) in (int, float) for row in rows) else "left" for at in range(len(header))]
    underlined = f"{_FAINT};white-space:nowrap;border-bottom:1px solid rgba({_GREY},.35)"
    lines = [_row(*(_cell("th", name, side, underlined) for name, side in zip(header, sides, strict=True)))]
    for row in rows:
        values = [f"{value:,.2f}" if type(value) is float else value for value in row]
        lines.append(_row(*(_cell("td", value, side) for value, side in zip(values, sides, strict=True))))
    return _table(lines)


def _cell(name: str, value: object, side: str, style: str = "") -> Html:
    wrapping = "white-space:nowrap" if side == "right" else ""
    return tag(name, value, style=";".join(filter(None, [_CELL, f"text-align:{side}", wrapping, style])))


def _row(*cells: Html) -> Html:
    return tag("tr", *cells, style="background:none")


def _table(rows: list[Html]) -> Html:
    style = "border-collapse:collapse;border:0;margin:8px 0 0;font-size:inherit;color:inherit;table-layout:auto"
    return tag("table", *rows, style=style) if rows else Html()


def html_card(title: str, facts: Mapping[str, object], *tables: Sequence[Sequence[object]]) -> str:
    """Return an object's `_repr_html_`: a title, some facts, and tables, each with its header as its first row."""
    return str(card(title, fact_table(facts), *(table(rows[0], rows[1:]) for rows in tables if rows)))
