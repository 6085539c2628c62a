"""Finding out whether a tree of views gives a sample more than once."""

import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from guideloom._support import Ints
from guideloom.dataset._samples import Samples

_Identity: TypeAlias = tuple[str, str]
_CHUNK = 2**16


def _identity(samples: Samples) -> _Identity:
    return samples.description, samples.fingerprint


class _Draw(NamedTuple):
    """A mix's use of one source. The first three fields decide the order in which it takes the samples."""

    seed: int
    name: str
    source: _Identity
    mix: _Identity
    whole: bool  # False under a subset of the mix, which may keep only some of the draws.


def _draws(samples: Samples, whole: bool = True) -> Iterator[_Draw]:
    for name, child in samples.used_children.items():
        if samples.seed is not None and not child.endless:
            yield _Draw(samples.seed, name, _identity(child), _identity(samples), whole)
        yield from _draws(child, whole and not samples.is_subset)


def warn_of_twin_draws(samples: Samples) -> None:
    """Warn if mixes that meet in this view take a source's samples in one order, and so all give the same ones."""
    first: dict[tuple[int, str, _Identity], tuple[str | None, _Draw]] = {}
    branches: dict[str | None, list[_Draw]] = {name: [*_draws(child)] for name, child in samples.used_children.items()}
    if samples.seed is not None:
        branches[None] = [draw for draw in _draws(samples) if draw.mix == _identity(samples)]
    for branch, draws in branches.items():
        for draw in draws:
            other_branch, other = first.setdefault(draw[:3], (branch, draw))
            parts_of_one_mix = draw.mix == other.mix and not (draw.whole or other.whole)
            if other_branch != branch and not parts_of_one_mix:
                warnings.warn(
                    f"Two mixes with seed={draw.seed} share the source {draw.name!r}, so they draw the same samples "
                    "of it, and each of those comes twice. Make one mix of all the sources, or give each mix its own "
                    "part of that source. Another seed for one of them leaves only chance repeats.",
                    stacklevel=1,
                )
                return


def _leaves(samples: Samples, path: str = "") -> Iterator[tuple[str, Samples]]:
    """Yield the views at the bottom of the tree, each with the names that lead to it."""
    if not samples.children:
        yield path or "the view", samples
    for name, child in samples.used_children.items():
        yield from _leaves(child, f"{path}/{name}".strip("/"))


def _resolved(samples: Samples, indices: Ints) -> Iterator[tuple[Samples, Ints]]:
    """Follow indices down to the views that read them."""
    if not samples.children:
        yield samples, indices
        return
    numbers, inner = samples.locate(indices)
    for number, child in enumerate(samples.children.values()):
        if len(own := inner[numbers == number]):
            yield from _resolved(child, own)


def _lists_twice(samples: Samples) -> bool:
    return samples.lists_twice or any(map(_lists_twice, samples.children.values()))


def repeated_source(samples: Samples) -> str | None:
    """Name a source that has a sample in two places of this view, if there is one. No mix may make a second pass.

    That takes a walk over all the indices, but only where a source is used twice or a subset lists an index twice.
    """
    leaves = list(_leaves(samples))
    uses = Counter(_identity(leaf) for _, leaf in leaves)
    if max(uses.values(), default=0) < 2 and not _lists_twice(samples):
        return None
    seen = {_identity(leaf): np.zeros(leaf.length // 8 + 1, np.uint8) for _, leaf in leaves}
    for start in range(0, samples.length, _CHUNK):
        for leaf, indices in _resolved(samples, np.arange(start, min(start + _CHUNK, samples.length))):
            bitmap, places, bits = seen[_identity(leaf)], indices // 8, (1 << indices % 8).astype(np.uint8)
            if (bitmap[places] & bits).any() or len(np.unique(indices)) < len(indices):
                return " and ".join(repr(path) for path, other in leaves if _identity(other) == _identity(leaf))
            np.bitwise_or.at(bitmap, places, bits)
    return None


def differently_cut_sources(samples: Samples) -> str | None:
    """Name two sources that are different views of the same data, if there are any."""
    distinct = {_identity(leaf): path for path, leaf in _leaves(samples)}
    for ((_, data), path), ((_, other_data), other_path) in combinations(distinct.items(), 2):
        if data == other_data:
            return f"{path!r} and {other_path!r}"
    return None
