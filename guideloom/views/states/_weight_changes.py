"""Saying which source's weight, or which stage, differs between two mixes.

A tree holds each stage as its first position and every drawn source's share. One changed weight changes all the
shares, but the other sources keep their ratios to each other. That tells them from the source that changed.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from guideloom.views.states._wording import Change

_TOLERANCE = 1e-6  # Shares are stored with eight digits.


def stage_changes(then: Sequence[Any], now: Sequence[Any], ignored: Collection[str] = ()) -> Iterator[Change]:
    """Compare two lists of stages, apart from the `ignored` sources, which only one of the mixes has."""
    old, new = dict(then), dict(now)
    if len(old) == len(new):
        pairs = list(zip(old, new, strict=True))
        for old_start, new_start in pairs:
            if old_start != new_start:
                yield Change(f"the stage that began at position {old_start:,} now begins at {new_start:,}")
    else:
        pairs = [(start, start) for start in old if start in new]
        yield from (Change(f"the stage at position {start:,} is gone") for start in old if start not in new)
        yield from (Change(f"the stage at position {start:,} is new") for start in new if start not in old)
    for old_start, new_start in pairs:
        before, after = old[old_start], new[new_start]
        if not before or not after:  # A mix with very many shares does not store them all.
            continue
        stage = f" in the stage at position {new_start:,}" if max(len(old), len(new)) > 1 else ""
        for name in _reweighted(before, after, ignored):
            shares = f"was {_percent(before.get(name, 0))} and is now {_percent(after.get(name, 0))}"
            yield Change(f"weight{stage} {shares}", (f"source {name!r}",))


def _reweighted(before: Mapping[str, float], after: Mapping[str, float], ignored: Collection[str]) -> list[str]:
    """Name the sources whose weights changed. Where no set of them stands out, as with two sources, name all."""
    names = sorted({*before, *after}.difference(ignored))
    factors = {name: after[name] / before[name] for name in names if before.get(name) and after.get(name)}
    groups: list[list[str]] = []  # Of sources whose shares grew by the same factor.
    for name in sorted(factors, key=factors.__getitem__):
        if not groups or not math.isclose(factors[groups[-1][0]], factors[name], rel_tol=_TOLERANCE):
            groups.append([])
        groups[-1].append(name)
    most = max(map(len, groups), default=0)
    largest = [group for group in groups if len(group) == most]
    if len(largest) > 1:
        largest = [group for group in largest if math.isclose(factors[group[0]], 1, rel_tol=_TOLERANCE)]
    unchanged = set(largest[0]) if largest else set()
    return [name for name in names if name not in unchanged]


def _percent(share: float) -> str:
    return f"{100 * share:.6g}%"
