"""A mix's amendments in its repr, and its card in a notebook. Both are of bounded size, and open nothing."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from guideloom.views._settings import settings_of
from guideloom.views._value import call_text, field_text
from guideloom.views._view import View
from guideloom.views.mix._amendment import Amendment

_MOST_AMENDMENTS = 5
_MOST_STAGES = 4
_MOST_SOURCES = 20
_IN_THE_TABLE = ("sources", "weights", "amendments")


def amendment_calls(amendments: Sequence[Amendment], levels: int) -> str:
    """Write the calls of `amend` that made these amendments."""
    calls = [call_text(".amend", each, settings_of(Amendment), levels) for each in amendments[:_MOST_AMENDMENTS]]
    if len(amendments) > len(calls):
        calls.append(f".amend(... {len(amendments) - len(calls):,} more)")
    return "".join(calls)


def mix_card(
    mix: View[Any],
    sources: Mapping[str, View[Any]],
    stages: Sequence[tuple[int, Mapping[str, float]]],
    amendments: Sequence[Amendment],
) -> str:
    """Show a mix's settings, and each source's share in its first few stages and in its last."""
    from guideloom.storage.looking import Share, html_card

    facts: dict[str, object] = {
        setting.name: field_text(mix, setting)
        for setting in settings_of(type(mix))
        if setting.name not in _IN_THE_TABLE and getattr(mix, setting.name) is not None
    }
    if amendments:
        facts["amendments"] = _listed([f"at {each.at:,}: {', '.join(each.given)}" for each in amendments])
    shown = [*stages[:-1][: _MOST_STAGES - 1], stages[-1]]
    if len(stages) > len(shown):
        facts["stages"] = f"{len(stages):,}, of which the first {len(shown) - 1} and the last are shown"
    rows: list[list[object]] = [["source", *(f"from {start:,}" for start, _ in shown)]]
    views = [["source", "view"]]  # In a table of their own: beside the shares, they would have no room.
    for name, view in islice(sources.items(), _MOST_SOURCES):
        rows.append([name, *(Share(shares.get(name, 0)) for _, shares in shown)])
        views.append([name, repr(view)])
    if len(sources) > _MOST_SOURCES:
        rows.append([f"and {len(sources) - _MOST_SOURCES:,} more", *[None] * len(shown)])
    return html_card("MixedDataset", facts, rows, views)


def _listed(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_AMENDMENTS
    return [*lines[:_MOST_AMENDMENTS], f"and {rest:,} more"] if rest > 0 else lines
