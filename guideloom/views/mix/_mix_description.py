"""What checkpoints know of a mix and of its amendments.

Stored states and the seeds of random maps depend on every hash and every text here. A setting that is added later
must leave them as they are while it is not used.

Hashes decide whether two mixes are the same: `weights` covers the sources' names and their whole counts, and an
amendment's `data` covers all that it changes. `stages` and `exclude` only let a refusal say what differs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import xxhash

from guideloom.views._descriptions import Description, hash_of, joint_fingerprint
from guideloom.views.mix._amendment import Exclusion
from guideloom.views.mix._children import SourcePart
from guideloom.views.mix._eras import Era, MixSettings
from guideloom.views.mix._weights import Stages, counts_of

_MOST_SHARES = 50_000  # That a mix's description lists, over all its stages. It keeps a state small.


@dataclass(frozen=True, eq=False)
class _MixDescription(Description):
    @cached_property
    def text(self) -> str:
        shown = [f"{name}={value}" for name, value in self.settings.items() if value is not None and name != "stages"]
        return f"MixedDataset({', '.join(shown)})"

    @cached_property
    def fingerprint(self) -> str:
        return joint_fingerprint(self.sources.values())


@dataclass(frozen=True, eq=False)
class _AmendedDescription(Description):
    """Its sources are the mix as it began, and then the amendments."""

    @cached_property
    def text(self) -> str:
        mix, *amendments = self.sources.values()
        return mix.text + "".join(f" amended at {each.settings['at']} to {each.data}" for each in amendments)

    @cached_property
    def fingerprint(self) -> str:
        return self.sources[""].fingerprint


def describe_mix(eras: Sequence[Era], parts: Sequence[SourcePart], settings: MixSettings) -> Description:
    """Describe a mix, given its open parts in the order in which they came."""
    parts_by_era: list[list[SourcePart]] = [[] for _ in eras]
    for part in parts:
        parts_by_era[part.era].append(part)
    tables = _ShareTables()
    first = eras[0]
    described = {
        "num_samples": first.num_samples,
        "seed": settings.seed,
        "weights": hash_of(list(first.sources), counts_of(first.stages, first.num_samples))[:16],
        "max_sequence_length": settings.max_sequence_length,
        "shuffle": repr(settings.shuffle) if settings.shuffle else None,
        "stages": tables.listed(first.sources, first.stages),
    }
    mix = _MixDescription("MixedDataset", described, first.num_samples, sources=_by_source(parts_by_era[0]))
    if len(eras) == 1:
        return mix
    sources: dict[str, Description] = {"": mix}
    for number, era in enumerate(eras[1:]):
        sources[f"amendments[{number}]"] = _describe_amendment(era, parts_by_era[number + 1], tables)
    return _AmendedDescription("Amended", {}, eras[-1].num_samples, sources=sources)


class _ShareTables:
    def __init__(self) -> None:
        self._room = _MOST_SHARES

    def listed(self, names: Iterable[str], stages: Stages) -> list[list[Any]]:
        """List each stage's first position, and the share of each source that it draws from, while there is room."""
        table = []
        for start, shares in stages:
            drawn = {name: share for name, share in zip(names, shares, strict=True) if share}
            self._room -= len(drawn)
            rounded = {name: float(f"{float(share):.8g}") for name, share in drawn.items()} if self._room >= 0 else {}
            table.append([start, rounded])
        return table


def _describe_amendment(era: Era, parts: Sequence[SourcePart], tables: _ShareTables) -> Description:
    amendment = era.amendment
    stages = [(era.start + slot, shares) for slot, shares in era.stages] if amendment.weights is not None else []
    exclusions = {name: exclusion for name in era.sources if (exclusion := amendment.exclusion_from(name))}
    checksums = {name: _checksum(exclusion) for name, exclusion in exclusions.items()}
    numbers = {
        "skip": amendment.skip or None,
        "num_samples": amendment.num_samples,
        "sequence_length": amendment.sequence_length,
    }
    change = hash_of(
        list(numbers.values()),
        [(start, list(map(str, shares))) for start, shares in stages],
        [(part.name, joint_fingerprint([part.view.info.description])) for part in parts],
        [(name, exclusion.dataset, checksums[name]) for name, exclusion in exclusions.items()],
    )
    described = {
        "at": era.start,
        **numbers,
        "stages": tables.listed(era.sources, stages),
        "exclude": {name: [len(exclusion.records), checksums[name]] for name, exclusion in exclusions.items()},
    }
    brought = {
        "add": _by_source(part for part in parts if not part.number),
        "append": _by_source(part for part in parts if part.number),
    }
    groups = {kind: Description(kind, {}, 0, sources=views) for kind, views in brought.items() if views}
    return Description("Amendment", described, 0, change[:16], groups)


def _by_source(parts: Iterable[SourcePart]) -> Mapping[str, Description]:
    return {part.name: part.view.info.description for part in parts}


def _checksum(exclusion: Exclusion) -> str:
    return xxhash.xxh3_64_hexdigest(exclusion.records.astype("<i8").tobytes())
