"""A mix's weights: checking them, and turning them into exact shares and whole counts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Rational, Real
from typing import Any, TypeAlias

from guideloom._core import whole_number
from guideloom.views.order import apportion

Weights: TypeAlias = Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]]  # As a user writes them.
Stages: TypeAlias = list[tuple[int, list[Any]]]  # Each is a first position, and every source's share as a `Fraction`.


def checked_weights(name: str, weights: Any) -> Any:
    """Check only the form of weights. `exact_stages` checks their names and numbers."""
    if isinstance(weights, Mapping):
        return weights
    try:
        return [(start, dict(each)) for start, each in weights]
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a dict by source name, or a list of (first_position, dict) stages.") from None


def exact_stages(weights: Weights, names: Sequence[str], needed: Iterable[str], start: int, end: int) -> Stages:
    """Turn a user's weights for the positions from `start` to `end` into shares, in the order of `names`.

    The weights must mention every source in `needed`.
    """
    stages = [(start, weights)] if isinstance(weights, Mapping) else weights
    starts = [whole_number("A stage's first position", at) for at, _ in stages]
    if starts[:1] != [start] or starts != sorted(set(starts)) or starts[-1] >= end:
        raise ValueError(
            f"Stages must start at {start:,} and rise, below num_samples ({end:,}), but start at {starts}."
        )
    given = {name for _, each in stages for name in each}
    if unknown := given.difference(names):
        raise ValueError(f"weights has {sorted(unknown, key=str)}, but the sources are {list(names)}.")
    if missing := [name for name in needed if name not in given]:
        raise ValueError(f"weights lacks {missing}. Give every source a weight, which may be 0.")
    checked = []
    for at, (_, each) in zip(starts, stages, strict=True):
        exact = [_exact(name, each.get(name, 0)) for name in names]
        total = sum(exact)
        if not total:
            raise ValueError(f"All weights from position {at:,} on are 0. Give at least one source more.")
        checked.append((at, [weight / total for weight in exact]))
    return checked


def counts_of(stages: Stages, end: int) -> list[list[int]]:
    """Return each stage's number of samples from each source."""
    ends = [*(at for at, _ in stages[1:]), end]
    return [apportion(shares, stop - at) for (at, shares), stop in zip(stages, ends, strict=True)]


def plain_weights(weights: Weights) -> Any:
    """Return weights as a recipe can hold them exactly: as they were written, if that was in ints and floats."""
    if not isinstance(weights, Mapping):
        return [[int(start), plain_weights(each)] for start, each in weights]
    if all(type(weight) in (int, float) for weight in weights.values()):
        return dict(weights)
    exact = {name: _exact(name, weight) for name, weight in weights.items()}
    common = math.lcm(*(weight.denominator for weight in exact.values()))
    return {name: int(weight * common) for name, weight in exact.items()}


def _exact(name: str, weight: Any) -> Any:
    from fractions import Fraction  # It loads decimal, which would slow down every program's start.

    if isinstance(weight, bool) or not isinstance(weight, Real):
        raise TypeError(f"The weight of source {name!r} must be a number, not {weight!r}.")
    if weight < 0 or not (isinstance(weight, Rational) or math.isfinite(weight)):
        raise ValueError(f"The weight of source {name!r} is {weight}, but must be finite, and 0 or more.")
    return Fraction(str(weight))  # As it was written: 0.7 and 0.3 are the same mix as 7 and 3.
