"""Open views as plain data: their settings, their lengths, and the data under them.

A checkpoint knows its data by a description's `text`, `fingerprint` and `length`. Stored checkpoints depend on every
character of those, so none may change for a view that has been released.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import msgspec
import xxhash

Named: TypeAlias = tuple[tuple[str, str], ...]  # A dict's items. A setting that has none is left out of the text.


def hash_of(*parts: object) -> str:
    """Hash strings, integers, and lists and tuples of them."""
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


class Description(msgspec.Struct, frozen=True, kw_only=True, tag=True, tag_field="view"):
    length: int

    @property
    def text(self) -> str:
        """The view and its settings."""
        raise NotImplementedError

    @property
    def fingerprint(self) -> str:
        """A hash of the data under the view, which is equal for a copy of it."""
        raise NotImplementedError


class Leaf(Description, frozen=True, kw_only=True):
    """A view straight over data with the fingerprint `data`."""

    data: str

    @property
    def fingerprint(self) -> str:
        return self.data


class Stored(Leaf, frozen=True, kw_only=True):
    """A view of the storage at `path`. A subclass is tagged with the view's name, and has its settings as fields."""

    path: str

    @property
    def text(self) -> str:
        settings = [name for name in self.__struct_fields__ if name not in Stored.__struct_fields__]
        settings = [name for name in settings if getattr(self, name) != ()]
        return f"{self.__struct_config__.tag}({', '.join(f'{name}={getattr(self, name)!r}' for name in settings)})"


class Windows(Stored, frozen=True, kw_only=True, tag="StreamDataset"):
    sequence_length: int


class Documents(Stored, frozen=True, kw_only=True, tag="DocumentDataset"):
    pass


class NextTokens(Stored, frozen=True, kw_only=True, tag="CausalLMDataset"):
    sequence_length: int
    shift_labels: bool
    document_masking: bool
    fields: Named = ()


class Packs(Stored, frozen=True, kw_only=True, tag="PackedDataset"):
    sequence_length: int
    shift_labels: bool
    overflow: str
    pad_id: int
    fields: Named = ()


class PaddedRows(Stored, frozen=True, kw_only=True, tag="PaddedDataset"):
    """Its `data` covers the values of its columns too."""

    max_length: int
    shift_labels: bool
    overflow: str
    pad_id: int
    columns: Named
    fields: Named


class Pairs(Stored, frozen=True, kw_only=True, tag="PreferenceDataset"):
    max_length: int
    overflow: str
    pad_id: int


class UserSequence(Leaf, frozen=True, kw_only=True):
    name: str | None

    @property
    def text(self) -> str:
        return "sequence" if self.name is None else f"sequence {self.name!r}"


class Derived(Description, frozen=True, kw_only=True):
    """A view of one other."""

    source: Description

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint


class Mapped(Derived, frozen=True, kw_only=True):
    name: str | None
    seed: int | None  # None for a function that takes no random numbers.

    @property
    def text(self) -> str:
        name = "" if self.name is None else f" mapped by {self.name!r}"
        seed = f" mapped with seed {self.seed}" if self.seed else ""
        return f"{self.source.text}{name}{seed}"


class RangeSubset(Derived, frozen=True, kw_only=True):
    start: int
    step: int

    @property
    def text(self) -> str:
        return f"Subset({self.source.text}, {self.length} from {self.start} by {self.step})"


class ListSubset(Derived, frozen=True, kw_only=True):
    checksum: str  # Of the indices.
    has_repeats: bool

    @property
    def text(self) -> str:
        return f"Subset({self.source.text}, {self.length} indices {self.checksum})"


class Shuffled(Derived, frozen=True, kw_only=True):
    seed: int

    @property
    def text(self) -> str:
        return f"Subset({self.source.text}, shuffled by seed {self.seed})"


class Joined(Description, frozen=True, kw_only=True):
    """A view of several others."""

    sources: Mapping[str, Description]

    @property
    def fingerprint(self) -> str:
        return joint_fingerprint(self.sources.values())


def joint_fingerprint(sources: Iterable[Description]) -> str:
    return hash_of([(source.text, source.fingerprint, source.length) for source in sources])


class Concatenation(Joined, frozen=True, kw_only=True):
    @property
    def text(self) -> str:
        return f"ConcatDataset({len(self.sources)} views)"


class Mix(Joined, frozen=True, kw_only=True):
    seed: int
    counts: list[list[int]]  # For each stage, the samples of each source.
    max_sequence_length: int | None = None
    shuffle: str | None = None  # The `repr` of a block shuffle.
    lists_sources: bool = False  # Whether states describe each source. Those of release 0.1.0 have only the one hash.

    @property
    def text(self) -> str:
        weights = hash_of(list(self.sources), self.counts)[:16]
        longest = f", max_sequence_length={self.max_sequence_length}" if self.max_sequence_length else ""
        shuffle = f", shuffle={self.shuffle}" if self.shuffle else ""
        return f"MixedDataset(num_samples={self.length}, seed={self.seed}, weights={weights}{longest}{shuffle})"

    @property
    def totals(self) -> dict[str, int]:
        """The samples that one epoch draws from each source."""
        return dict(zip(self.sources, map(sum, zip(*self.counts, strict=True)), strict=True))


AMENDMENT = re.compile(r" amended at ([0-9]+) to ([0-9a-f]{16})")  # In the text of an `Amended`.


class Amended(Derived, frozen=True, kw_only=True):
    """A mix with amendments: each is a position, and a hash of all that changes there, new data included."""

    amendments: list[tuple[int, str]]

    @property
    def text(self) -> str:
        return self.source.text + "".join(f" amended at {at} to {change}" for at, change in self.amendments)
