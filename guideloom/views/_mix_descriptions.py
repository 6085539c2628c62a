"""The descriptions of mixes. Stored checkpoints depend on every character of their texts."""

from dataclasses import dataclass
from functools import cached_property

from guideloom.views._descriptions import Description, hash_of, joint_fingerprint


@dataclass(frozen=True, eq=False, kw_only=True)
class Mix(Description):
    seed: int
    counts: list[list[int]]  # For each stage, the samples of each source.
    max_sequence_length: int | None = None
    shuffle: str | None = None  # The `repr` of a block shuffle.
    lists_sources: bool = False  # Whether states describe each source. Those of release 0.1.0 have only the one hash.

    @cached_property
    def text(self) -> str:
        weights = hash_of(list(self.sources), self.counts)[:16]
        longest = f", max_sequence_length={self.max_sequence_length}" if self.max_sequence_length else ""
        shuffle = f", shuffle={self.shuffle}" if self.shuffle else ""
        return f"MixedDataset(num_samples={self.length}, seed={self.seed}, weights={weights}{longest}{shuffle})"

    @cached_property
    def fingerprint(self) -> str:
        return joint_fingerprint(self.sources.values())

    @property
    def totals(self) -> dict[str, int]:
        """The samples that one epoch draws from each source."""
        return dict(zip(self.sources, map(sum, zip(*self.counts, strict=True)), strict=True))


@dataclass(frozen=True, eq=False, kw_only=True)
class Amended(Description):
    """A mix with amendments: each is a position, and a hash of all that changes there, new data included."""

    amendments: list[tuple[int, str]]

    @cached_property
    def text(self) -> str:
        return self.sources[""].text + "".join(f" amended at {at} to {change}" for at, change in self.amendments)
