"""A mix's run as a list of eras: the first begins at position 0, and each amendment begins another.

Invariants:
- An era holds all that is needed to read its positions, so reading costs the same however many eras came before.
- An era follows from the era before it and its amendment, by arithmetic alone. No data is read.
- A *position* counts the run's samples. A *slot* counts the draws of an era's schedule. They differ by a constant
  within an era, which a skip or a new schedule changes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Ints
from guideloom.views.mix._amendment import Amendment
from guideloom.views.mix._sources import MixSource
from guideloom.views.mix._weights import Stages, counts_of
from guideloom.views.order import BlockShuffle, Handover, Mixture, derive_key


class MixSettings(NamedTuple):
    """The settings of a mix that hold in all its eras."""

    seed: int
    max_sequence_length: int | None
    max_passes: float | None
    shuffle: BlockShuffle | None


@dataclass(frozen=True)
class Era:
    amendment: Amendment  # That of the first era changes nothing.
    start: int
    num_samples: int
    sources: dict[str, MixSource]
    schedule: Mixture | Handover
    stages: Stages  # Each begins at a slot.
    period: int | None  # The number of slots after which the stages begin again, if they do.
    first_slot: int = 0
    sequence_length: int | None = None  # The last that an amendment has set.

    @staticmethod
    def first(sources: dict[str, MixSource], stages: Stages, num_samples: int, seed: int) -> "Era":
        schedule = Mixture(counts_of(stages, num_samples), seed)
        return Era(Amendment(0), 0, num_samples, sources, schedule, stages, period=num_samples)

    def slots(self, positions: Any) -> Any:
        """Return the slot of a position, or of each in an array."""
        return positions - self.start + self.first_slot

    def drawn(self, position: int) -> Ints:
        """Count the draws from each source that this era makes before a position."""
        numbers = np.arange(len(self.sources))
        before = self.schedule.count(numbers, np.full_like(numbers, self.first_slot))
        return self.schedule.count(numbers, np.full_like(numbers, self.slots(position))) - before

    def sources_at(self, position: int) -> dict[str, MixSource]:
        drawn = zip(self.sources.items(), self.drawn(position).tolist(), strict=True)
        return {name: source.after(count) for (name, source), count in drawn}

    def stages_from(self, position: int) -> Stages:
        """Return the stage at a position and the later stages of that epoch, each with its first position."""
        slot = self.slots(position) % self.period if self.period else self.slots(position)
        current = [shares for first, shares in self.stages if first <= slot][-1]
        later = [(position + first - slot, shares) for first, shares in self.stages if first > slot]
        return [(position, current), *later]

    def first_repeat(self) -> int | None:
        """Return the position at which this era's stages first begin again, if it has several that do."""
        if not self.period or len(self.stages) == 1:
            return None
        return self.start + self.period - self.first_slot % self.period

    def going_on(self, at: int, skip: int, seed: int) -> "Era":
        """Return the era that keeps this era's schedule from `at` on, less the next `skip` slots."""
        era = replace(self, start=at, sources=self.sources_at(at + skip), first_slot=self.slots(at + skip))
        if not (skip and self.period and len(self.stages) > 1):
            return era
        # The run now ends beyond the epoch's last slot, where it must not fall back to the first stage.
        epoch_start = self.slots(at) // self.period * self.period
        last = Mixture(counts_of([(0, self.stages[-1][1])], self.period), derive_key("mix skip", seed, at))
        schedule = Handover(self.schedule, epoch_start + self.period, last, len(self.sources))
        sources = replace(self, schedule=schedule).sources_at(at + skip)
        stages = [(epoch_start + first, shares) for first, shares in self.stages]
        return replace(era, sources=sources, schedule=schedule, stages=stages, period=None)

    def rescheduled(self, stages: Stages, end: int, seed: int) -> "Era":
        """Give this era new stages, with exact shares up to `end`. The last stage's shares hold in later epochs."""
        stages = [(first - self.start, shares) for first, shares in stages if first < end]
        first = Mixture(counts_of(stages, end - self.start), derive_key("mix era", seed, self.start))
        later = Mixture(counts_of([(0, stages[-1][1])], self.num_samples), derive_key("mix epochs", seed, self.start))
        schedule = Handover(first, end - self.start, later, len(self.sources))
        return replace(self, schedule=schedule, stages=stages, period=None, first_slot=0)

    def weighted(self) -> list[str]:
        """Name the sources that this era may draw from."""
        stages = self.stages if self.period else self.stages_from(self.start)
        return [name for number, name in enumerate(self.sources) if any(shares[number] for _, shares in stages)]
