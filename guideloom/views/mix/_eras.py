"""A mix's run as a list of eras: the first begins at position 0, and each amendment begins another.

An era says all that is needed to read its positions, so reading costs the same however many came before. It follows
from the one before it and the amendment, by arithmetic alone.

A source is shuffled in *units*, and its *cursor* says how far it has been drawn. A unit is one sample, except that
next-token windows under a `max_sequence_length` come in units of that many tokens, and their cursor counts tokens. So
the cursor keeps its meaning when the windows change their length. If it then points into a window, the part that was
read is left blank.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from guideloom._core import Ints
from guideloom.views._view import Mapped, View, WrapperView
from guideloom.views.mix._weights import Stages, counts_of
from guideloom.views.order import Handover, Mixture, derive_key
from guideloom.views.tokens import CausalLMDataset, Exclusion


@dataclass(frozen=True)
class Source:
    """One source, as it stands at the start of an era."""

    parts: tuple[View[Any], ...]  # The view, and those that were appended to it.
    unit: int = 1  # How far the cursor moves for a unit,
    step: int = 1  # and for a sample.
    is_resizable: bool = False
    cursor: int = 0
    exclusions: tuple[Exclusion, ...] = ()

    def after(self, draws: int) -> "Source":
        return replace(self, cursor=(self.cursor // self.step + draws) * self.step) if draws else self

    @property
    def head(self) -> int:
        """The rows of its next sample that it has given already, at another length."""
        return self.cursor % self.step

    def view(self, part: int, wrap: Callable[[View[Any]], View[Any]] | None = None) -> View[Any]:
        """Return a part at this era's length. `wrap` is applied below its maps and subsets."""

        def changed(view: View[Any]) -> View[Any]:
            if self.is_resizable:
                view = replace(view, sequence_length=self.step)  # type: ignore[call-arg]
            return wrap(view) if wrap else view

        return _with_innermost(self.parts[part], changed)


def _with_innermost(view: View[Any], change: Callable[[View[Any]], View[Any]]) -> View[Any]:
    """Rebuild a chain of maps and subsets on a changed first view."""
    if not isinstance(view, WrapperView):
        return change(view)
    return replace(view, view=_with_innermost(view.view, change))


def innermost(view: View[Any]) -> View[Any]:
    return innermost(view.view) if isinstance(view, WrapperView) else view


def is_mapped(view: View[Any]) -> bool:
    return isinstance(view, Mapped) or (isinstance(view, WrapperView) and is_mapped(view.view))


def window_length(view: View[Any]) -> int | None:
    """Return the `sequence_length` of next-token windows, which may be mapped. Other views have none to change."""
    while isinstance(view, Mapped):
        view = view.view
    return view.sequence_length if isinstance(view, CausalLMDataset) else None


def new_source(name: str, view: View[Any], longest: int | None) -> Source:
    length = window_length(view)
    if longest is None or length is None:
        return Source((view,))
    if longest % length:
        raise ValueError(f"The sequence_length of source {name!r} is {length:,}, which must divide {longest:,}.")
    return Source((view,), longest, length, is_resizable=True)


@dataclass(frozen=True)
class Era:
    start: int
    num_samples: int
    sources: dict[str, Source]
    schedule: Mixture | Handover
    stages: Stages  # By the schedule's slots. With a `period`, they begin again after that many.
    period: int | None
    first_slot: int = 0
    sequence_length: int | None = None  # The last that an amendment has set.
    change: dict[str, Any] = field(default_factory=dict)  # The amendment's arguments, checked.

    @staticmethod
    def first(sources: dict[str, Source], stages: Stages, num_samples: int, seed: int) -> "Era":
        return Era(0, num_samples, sources, Mixture(counts_of(stages, num_samples), seed), stages, num_samples)

    def slots(self, positions: Any) -> Any:
        return positions - self.start + self.first_slot

    def drawn(self, position: int) -> Ints:
        """Count the draws from each source that this era makes before a position."""
        numbers = np.arange(len(self.sources))
        before, after = (
            self.schedule.count(numbers, np.full_like(numbers, self.slots(at))) for at in (self.start, position)
        )
        return after - before

    def sources_at(self, position: int) -> dict[str, Source]:
        drawn = zip(self.sources.items(), self.drawn(position).tolist(), strict=True)
        return {name: source.after(count) for (name, source), count in drawn}

    def stages_from(self, position: int) -> Stages:
        """Return the stage at a position, and those that follow in that epoch, by position."""
        slot = self.slots(position) % self.period if self.period else self.slots(position)
        current = [weights for first, weights in self.stages if first <= slot][-1]
        return [(position, current), *((position + first - slot, each) for first, each in self.stages if first > slot)]

    def going_on(self, at: int, skip: int, seed: int) -> "Era":
        """Return the era that keeps this one's schedule from `at` on, less the next `skip` slots."""
        era = replace(self, start=at, sources=self.sources_at(at + skip), first_slot=self.slots(at + skip))
        if not (skip and self.period and len(self.stages) > 1):
            return era
        # The run now ends beyond the epoch's last slot, where it must not fall back to the first stage.
        epoch_start = self.slots(at) // self.period * self.period
        last = Mixture(counts_of([(0, self.stages[-1][1])], self.period), derive_key("mix skip", seed, at))
        schedule = Handover(self.schedule, epoch_start + self.period, last, len(self.sources))
        sources = replace(self, schedule=schedule).sources_at(at + skip)
        stages = [(epoch_start + first, weights) for first, weights in self.stages]
        return replace(era, sources=sources, schedule=schedule, stages=stages, period=None)

    def rescheduled(self, stages: Stages, end: int, seed: int) -> "Era":
        """Give this era new stages, with exact shares up to `end`. The last one's weights hold in later epochs."""
        stages = [(first - self.start, weights) for first, weights in stages if first < end]
        first = Mixture(counts_of(stages, end - self.start), derive_key("mix era", seed, self.start))
        later = Mixture(counts_of([(0, stages[-1][1])], self.num_samples), derive_key("mix epochs", seed, self.start))
        schedule = Handover(first, end - self.start, later, len(self.sources))
        return replace(self, schedule=schedule, stages=stages, period=None, first_slot=0)

    def excludes_by_number(self, name: str) -> bool:
        """Say whether the amendment gives a source bare record numbers to exclude, which are easily the wrong ones."""
        given = self.change.get("exclude", {}).get(name)
        return isinstance(given, np.ndarray) and len(given) > 0 and not self.sources[name].exclusions[-1].is_mask

    def weighted(self) -> list[str]:
        """Name the sources that this era may draw from."""
        stages = self.stages if self.period else self.stages_from(self.start)
        return [name for number, name in enumerate(self.sources) if any(weights[number] for _, weights in stages)]
