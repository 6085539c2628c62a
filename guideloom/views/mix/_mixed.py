"""Several views, mixed in exact proportions, in a run that can be amended."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self, TypeVar

from guideloom._core import checked_indices, flag, whole_number
from guideloom._io import run
from guideloom.storage import Selection
from guideloom.views._open_view import OpenView, Sought, Trace
from guideloom.views._recipe_hooks import RecipeReader, RecipeWriter
from guideloom.views._stored import OpenStorageView
from guideloom.views._view import View
from guideloom.views.compose import checked_view
from guideloom.views.mix._amendments import amended, position_of
from guideloom.views.mix._eras import Era, new_source
from guideloom.views.mix._exclusions import NumbersIn
from guideloom.views.mix._open_mix import OpenMix
from guideloom.views.mix._weights import Stages, Weights, checked_stages
from guideloom.views.order import MAX_ROUND, MAX_SAMPLES, BlockShuffle
from guideloom.views.tokens import MAX_SEQUENCE_LENGTH, Exclusion

T = TypeVar("T")


@dataclass(frozen=True)
class SourceReport:
    """How many samples a mix draws from one source, and how many passes those and any skipped ones make."""

    samples: int
    passes: float


@dataclass(frozen=True)
class MixedDataset(View[T], tag="sources"):
    """`num_samples` samples from several views, of which each gets its share to within one sample.

    A source is drawn without replacement, and shuffled anew for each pass. The mix is its own order: its `seed`
    decides that, and not a loader's. Each further epoch goes on where every source stopped.

    Args:
        sources: Views by name, with the same tokenizer and the same shape of sample.
        weights: Numbers by name, of which only the ratios matter. Or a list of `(first_position, weights)` stages, the
            first of them at 0. A stage may leave out sources, which is a weight of 0.
        num_samples: The length of one epoch.
        seed: Decides the order. It must be the same on all ranks.
        max_sequence_length: The longest `sequence_length` that `amend` may ask for. Next-token sources are then
            shuffled in runs of this many tokens, which their lengths must divide.
        max_passes: The most passes over any source, also through nested mixes. Opening the mix checks its first epoch,
            and loaders and trainers check further epochs before they start.
        shuffle: A `BlockShuffle`, for remote or slow storage: each source is then read in runs of neighbours.
    """

    sources: Mapping[str, View[T]]
    weights: Any
    num_samples: int
    seed: int = 0
    max_sequence_length: int | None = None
    max_passes: float | None = None
    shuffle: BlockShuffle | None = None
    amendments: Any = ()

    _lists_sources = False  # Recipes set this.

    def __init__(
        self,
        sources: Mapping[str, View[T]],
        weights: Weights | Sequence[tuple[int, Weights]],
        *,
        num_samples: int,
        seed: int = 0,
        max_sequence_length: int | None = None,
        max_passes: float | None = None,
        shuffle: BlockShuffle | None = None,
    ) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
            raise TypeError(
                "sources must be a dict of views by name, with strings as keys, such as {'web': web, 'code': code}."
            )
        if not sources:
            raise ValueError("sources is empty. Give at least one view.")
        if max_passes is not None and (
            isinstance(max_passes, bool) or not isinstance(max_passes, Real) or not max_passes > 0
        ):
            raise ValueError(f"max_passes must be a number above 0, not {max_passes!r}.")
        if not isinstance(shuffle, BlockShuffle | None):
            raise TypeError(f"shuffle must be a BlockShuffle, not {shuffle!r}. Without it, a mix is fully shuffled.")
        if shuffle and shuffle.block_size * shuffle.lanes > MAX_ROUND:
            raise ValueError(f"In a mix, block_size times lanes may be {MAX_ROUND:,} at most. Lower block_size.")
        vars(self).update(
            shuffle=shuffle,
            sources={name: checked_view(f"Source {name!r}", view) for name, view in sources.items()},
            weights=None,
            num_samples=whole_number("num_samples", num_samples, 1, MAX_SAMPLES),
            seed=whole_number("seed", seed),
            max_passes=max_passes,
            max_sequence_length=_optional("max_sequence_length", max_sequence_length, MAX_SEQUENCE_LENGTH),
        )
        names = sorted(self.sources)  # The order of a dict, say from a config file, must not change the mix.
        stages = checked_stages(weights, names, names, 0, self.num_samples)
        first = {name: new_source(name, self.sources[name], self.max_sequence_length) for name in names}
        vars(self)["_eras"] = [Era.first(first, stages, self.num_samples, self.seed)]

    @property
    def source_names(self) -> list[str]:
        """The names in alphabetical order, and then those that were added. A batch's `source_id` indexes this."""
        return list(self._eras[-1].sources)

    @property
    def stages(self) -> list[tuple[int, dict[str, float]]]:
        """Each position at which an amendment or a stage begins, and the shares from there on.

        Stages are listed for the first epoch, and for the rest of each epoch that has an amendment.
        """
        found = {}
        for era, end in zip(self._eras, [*(era.start for era in self._eras[1:]), math.inf], strict=True):
            for first, weights in era.stages_from(era.start):
                if first < end:
                    found[first] = dict(zip(era.sources, map(float, weights), strict=True))
        return list(found.items())

    def amend(
        self,
        at: int | Mapping[str, Any] | bytes,
        *,
        weights: Weights | Sequence[tuple[int, Weights]] | None = None,
        add: Mapping[str, View[T]] | None = None,
        append: Mapping[str, View[T]] | None = None,
        exclude: Mapping[str, Iterable[int] | Selection[Any]] | None = None,
        skip: int = 0,
        num_samples: int | None = None,
        sequence_length: int | None = None,
        allow_repeats: bool = False,
    ) -> Self:
        """Return a mix that equals this one before a position, and changes there. Every source goes on where it was.

        A loader's state restores into the result if it is not from beyond that position.

        Args:
            at: A loader's state, or a position in samples over all ranks and epochs.
            weights: New weights, or stages of which the first is at that position.
            add: New sources, which need `weights`.
            append: More samples for a source. The rest of its pass is a shuffle of the unread and the new ones.
            exclude: A source's records that become padding without loss: a selection, or a boolean array over its
                first dataset. For a source of one dataset, also numbers as `trace` gives them.
            skip: How many of the next samples to pass over.
            num_samples: The run's new length, from its very start.
            sequence_length: The new length of next-token windows, which must divide `max_sequence_length`.
            allow_repeats: Whether to add or append data that the run has read, or will read through another view.
        """
        given = {
            "weights": weights,
            "add": add,
            "append": append,
            "exclude": exclude,
            "skip": whole_number("skip", skip, 0, MAX_SAMPLES) or None,
            "num_samples": _optional("num_samples", num_samples, MAX_SAMPLES),
            "sequence_length": _optional("sequence_length", sequence_length, MAX_SEQUENCE_LENGTH),
            "allow_repeats": flag("allow_repeats", allow_repeats) or None,
        }
        change = {name: value for name, value in given.items() if value is not None}
        era = amended(self._eras[-1], position_of("at", at), change, self.seed, self.max_sequence_length)
        mix = copy(self)
        vars(mix).update(_eras=[*self._eras, era], num_samples=era.num_samples, sources={**self.sources, **(add or {})})
        return mix

    def report(self, until: int | Mapping[str, Any] | None = None) -> dict[str, SourceReport]:
        """Return what each source gives before a position or a loader's state: by default, `num_samples`."""
        mix, stop = self._opened(), self._until(until)
        samples = dict(zip(mix.names, mix.drawn_before(stop).tolist(), strict=True))
        passes = {name: mix.passes(name, each.cursor, each.unit) for name, each in mix.sources_before(stop).items()}
        return {name: SourceReport(samples[name], passes.get(name, 0.0)) for name in self.sources}

    def positions_of(
        self, source: str, record: int | Trace, *, until: int | Mapping[str, Any] | None = None
    ) -> list[int]:
        """List the positions whose samples hold some of a record, before `until`: by default, `num_samples`.

        `record` is a `Trace`, or a number as traces give it, in the source's first dataset. The run is not replayed.
        """
        mix = self._opened()
        if source not in self.sources:
            raise ValueError(f"There is no source {source!r}. The sources are {self.source_names}.")
        if not (paths := mix.datasets(source)):
            raise ValueError(f"Source {source!r} reads no stored records.")
        path, number = (record.path, record.record) if isinstance(record, Trace) else (paths[0], record)
        if path not in paths:
            return []
        stored = next(view for view in mix.walk() if isinstance(view, OpenStorageView) and view.path == path)
        number = int(checked_indices(whole_number("record", number), stored.source.shards.num_records))
        found = mix.find_in(source, Sought(path, number), range(self._until(until)), sys.maxsize).tolist()
        return [at for at in found if any((part.path, part.record) == (path, number) for part in run(mix.trace(at)))]

    def _until(self, until: Any) -> int:
        return self.num_samples if until is None else position_of("until", until)

    def _opened(self) -> OpenMix:
        mix = self._reader()._opened
        assert isinstance(mix, OpenMix)
        return mix

    def _open(self) -> OpenView:
        mix = OpenMix(self._eras, self.seed, self.max_sequence_length, self.shuffle, self._lists_sources)
        mix.max_passes = self.max_passes or math.inf
        try:
            mix.check_passes(self.num_samples)
        except ValueError:
            mix.close()
            raise
        return mix

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @classmethod
    def _from_recipe(cls, written: dict[str, Any], reader: RecipeReader) -> Self:
        arguments = reader.arguments(cls, {key: written[key] for key in written.keys() - {"amendments"}})
        mix = cls(**arguments)
        vars(mix)["_lists_sources"] = True
        for number, change in reader.each(written, "amendments", list, lambda change: change).items():
            with reader.at("amendments", number):
                mix = mix.amend(**_read_amendment(change, reader))
        return mix

    def _to_recipe(self, writer: RecipeWriter) -> dict[str, Any]:
        first, *later = self._eras
        node = writer.arguments(self) | {
            "num_samples": first.num_samples,
            "sources": {name: view for name, view in self.sources.items() if name in first.sources},
            "weights": _weights(list(first.sources), first.stages),
        }
        for era in later:
            change = {"at": era.start, **era.change}
            if "weights" in change:
                change["weights"] = _weights(list(era.sources), era.change["weights"])
            if "exclude" in change:
                change["exclude"] = {
                    name: records if isinstance(records, Selection) else _numbers(era.sources[name].exclusions[-1])
                    for name, records in era.change["exclude"].items()
                }
            node.setdefault("amendments", []).append(change)
        return node

    def __repr__(self) -> str:
        first, *later = self._eras
        names = [name for name in self.sources if name in first.sources]
        amendments = "".join(f".amend({era.start})" for era in later)
        return f"MixedDataset({names}, num_samples={first.num_samples}, seed={self.seed}){amendments}"


def _optional(name: str, value: int | None, most: int) -> int | None:
    return None if value is None else whole_number(name, value, 1, most)


def _read_amendment(change: Any, reader: RecipeReader) -> dict[str, Any]:
    keys = ("at", "weights", "add", "append", "exclude", "skip", "num_samples", "sequence_length", "allow_repeats")
    arguments = reader.value(reader.checked(change, keys, ["at"]))
    if "sequence_length" in change:
        reader.inherit("sequence_length", change["sequence_length"])
    for key in {"add", "append"} & change.keys():
        arguments[key] = reader.each(change, key, dict, reader.view)
    if "exclude" in change:
        arguments["exclude"] = reader.each(change, "exclude", dict, lambda node: _read_records(node, reader))
    return dict(arguments)


def _read_records(node: Any, reader: RecipeReader) -> Any:
    if isinstance(node, list):
        return reader.value(node)
    if isinstance(node, dict) and "records" in node:
        reader.checked(node, ("records", "fingerprint", "mask"), ("records", "fingerprint"))
        is_mask = flag("mask", reader.value(node.get("mask", False)))
        return NumbersIn(reader.text(node["fingerprint"]), reader.value(node["records"]), is_mask)
    return reader.storage(node)


def _numbers(exclusion: Exclusion) -> dict[str, Any]:
    """The fingerprint keeps the numbers from meaning other records once the dataset is rebuilt."""
    node = {"fingerprint": exclusion.dataset, "records": exclusion.records}
    return node | {"mask": True} if exclusion.is_mask else node


def _weights(names: list[str], stages: Stages) -> Any:
    """Write shares as whole numbers, which are exact."""
    written = []
    for at, shares in stages:
        common = math.lcm(*(share.denominator for share in shares))
        written.append([at, {name: int(share * common) for name, share in zip(names, shares, strict=True)}])
    return written if len(written) > 1 else written[0][1]
