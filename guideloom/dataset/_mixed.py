"""Several views, mixed in exact proportions."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Rational, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

from guideloom._util import Ints, whole_number
from guideloom.dataset._descriptions import Derived, Mix
from guideloom.dataset._joined import JoinedView, checked_view
from guideloom.dataset._open_view import Info, OpenView
from guideloom.dataset._overlap import warn_of_twin_draws
from guideloom.dataset._view import View
from guideloom.shuffle import MAX_SAMPLES, Mixture, apportion

T = TypeVar("T")
Weights: TypeAlias = Mapping[str, float]

# A subset of a mix is read again in each epoch. Its sources' passes then lie this far apart, modulo 2**64.
_PASS_STRIDE = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class SourceReport:
    """How many samples each epoch of a mix draws from one source, and how many passes over it that makes."""

    samples: int
    passes: float


class MixedDataset(View[T]):
    """`num_samples` samples from several views, of which each gets its share to within one sample.

    A source is drawn without replacement, and shuffled anew for each pass. The mix is its own order: a loader's
    `shuffle` and `shuffle_seed` leave it as it is, and each further epoch goes on where every source stopped.

    Args:
        sources: Views by name, with the same tokenizer and the same shape of sample.
        weights: Numbers by name, of which only the ratios matter. Or a list of `(first_position, weights)` stages, the
            first of them at 0. A stage may leave out sources, which is a weight of 0.
        num_samples: The length of one epoch.
        seed: Decides the order. It must be the same on all ranks.
    """

    def __init__(
        self,
        sources: Mapping[str, View[T]],
        weights: Weights | Sequence[tuple[int, Weights]],
        *,
        num_samples: int,
        seed: int = 0,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError("sources must be a dict of views by name, such as {'web': web, 'code': code}.")
        if not sources:
            raise ValueError("sources is empty. Give at least one view.")
        self.sources = {name: checked_view(f"Source {name!r}", view) for name, view in sources.items()}
        self.num_samples = whole_number("num_samples", num_samples, 1, MAX_SAMPLES)
        self.seed = whole_number("seed", seed)
        self._names = sorted(self.sources)  # The order of a dict, say from a config file, must not change the mix.
        self._counts = _counts(self._names, weights, self.num_samples)

    @property
    def source_names(self) -> list[str]:
        """The names in alphabetical order. A batch's `source_id` is an index into this."""
        return list(self._names)

    def report(self) -> dict[str, SourceReport]:
        """Return what one epoch takes from each source."""
        mix = self._reader()._opened.info.description
        assert isinstance(mix, Mix)
        totals = mix.totals
        return {name: SourceReport(totals[name], totals[name] / mix.sources[name].length) for name in self.sources}

    def _open(self) -> OpenView:
        return _OpenMix(self)

    def __repr__(self) -> str:
        return f"MixedDataset({list(self.sources)}, num_samples={self.num_samples}, seed={self.seed})"


def _counts(names: list[str], weights: Any, num_samples: int) -> list[list[int]]:
    """Check the weights, and return each stage's number of samples from each source."""
    try:
        stages = [(0, weights)] if isinstance(weights, Mapping) else [(start, dict(each)) for start, each in weights]
    except (TypeError, ValueError):
        raise TypeError("weights must be a dict by source name, or a list of (first_position, dict) stages.") from None
    starts = [whole_number("A stage's first position", start) for start, _ in stages]
    if starts[:1] != [0] or starts != sorted(set(starts)) or starts[-1] >= num_samples:
        raise ValueError(
            f"Stages must start at 0 and rise, below num_samples ({num_samples:,}), but start at {starts}."
        )
    given = {name for _, each in stages for name in each}
    if unknown := given.difference(names):
        raise ValueError(f"weights has {sorted(unknown, key=str)}, but the sources are {names}.")
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"weights lacks {missing}. Give every source a weight, which may be 0.")
    counts = []
    for (_, each), start, end in zip(stages, starts, [*starts[1:], num_samples], strict=True):
        exact = [_exact(name, each.get(name, 0)) for name in names]
        if not any(exact):
            raise ValueError(f"All weights from position {start:,} on are 0. Give at least one source more.")
        counts.append(apportion(exact, end - start))
        if idle := [name for name, weight, count in zip(names, exact, counts[-1], strict=True) if weight and not count]:
            warnings.warn(
                f"The weight of {', '.join(f'source {name!r}' for name in idle[:20])} is worth less than one of the "
                f"{end - start:,} samples from position {start:,} on, so it is never drawn there, in any epoch. Raise "
                "the weight or num_samples.",
                stacklevel=3,
            )
    return counts


def _exact(name: str, weight: Any) -> Rational:
    from fractions import Fraction  # It loads decimal, which would slow down every program's start.

    if isinstance(weight, bool) or not isinstance(weight, Real):
        raise TypeError(f"The weight of source {name!r} must be a number, not {weight!r}.")
    if weight < 0 or not (isinstance(weight, Rational) or math.isfinite(weight)):
        raise ValueError(f"The weight of source {name!r} is {weight}, but must be finite, and 0 or more.")
    return Fraction(str(weight))  # As it was written: 0.7 and 0.3 are the same mix as 7 and 3.


class _OpenMix(JoinedView):
    def __init__(self, view: MixedDataset[Any]) -> None:
        super().__init__({name: view.sources[name] for name in view._names}, "source {!r}")
        description = Mix(sources=self.descriptions, length=view.num_samples, seed=view.seed, counts=view._counts)
        self.describe(description, endless=True, staged=len(view._counts) > 1)
        self._mixture = Mixture(view._names, view._counts, view.seed)
        self._lengths = np.array([source.info.length for source in self.children.values()])
        self._endless = np.array([source.info.endless for source in self.children.values()])
        warn_of_twin_draws(self)

    def check(self, sources: Mapping[str, Info]) -> None:
        super().check(sources)
        for name, source in sources.items():
            if not source.length:
                raise ValueError(f"The mix's {name} has no samples. Leave it out, or lower its sequence_length.")
            if source.staged and not source.endless:
                raise ValueError(f"The mix would shuffle its {name}, and so undo the stages in that. Mix its sources.")

    def locate(self, indices: Ints) -> tuple[Ints, Ints]:
        return self.route(indices, np.zeros_like(indices))[:2]

    def route(self, indices: Ints, draws: Ints) -> tuple[Ints, Ints, Ints]:
        sources, taken = self._mixture.draws(indices)
        lengths, is_mix = self._lengths[sources], self._endless[sources]
        shuffled = self._mixture.samples(sources, taken, lengths)
        passes = taken // lengths + draws * _PASS_STRIDE
        # A mix within a mix keeps its own order, and counts its own passes.
        return sources, np.where(is_mix, taken, shuffled), np.where(is_mix, draws, passes)


def source_ids(view: OpenView, indices: Ints) -> Ints | None:
    """Return the number of each sample's source if the view is a mix, or a map or a subset of one."""
    while isinstance(view.info.description, Derived):
        view, indices = view.children[""], view.locate(indices)[1]
    return view.locate(indices)[0] if isinstance(view, _OpenMix) else None
