"""`MixedDataset`: several views, mixed in exact proportions, in a run that can be amended."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from numbers import Real
from typing import Annotated, Any, Self, TypeVar

from guideloom._core import whole_number
from guideloom.storage import Selection
from guideloom.storage.reading import held_by
from guideloom.views._frozen import FrozenDict
from guideloom.views._open_view import OpenView, Trace
from guideloom.views._recipe_hooks import RecipeReader, RecipeWriter
from guideloom.views._settings import Mark, between
from guideloom.views._staleness import refuse_other_data_than_loaded
from guideloom.views._view import View, checked_view, shared_reader
from guideloom.views.mix._amending import next_era, with_exclusions
from guideloom.views.mix._amendment import Amendment, optional
from guideloom.views.mix._display import amendment_calls, mix_card
from guideloom.views.mix._eras import Era, MixSettings
from guideloom.views.mix._open_mix import OpenMix
from guideloom.views.mix._recipe_keys import amendment_node, read_amendment
from guideloom.views.mix._sources import new_source
from guideloom.views.mix._weights import Weights, checked_weights, exact_stages, plain_weights
from guideloom.views.order import MAX_ROUND, MAX_SAMPLES, BlockShuffle
from guideloom.views.states import position_of
from guideloom.views.tokens import MAX_SEQUENCE_LENGTH

T = TypeVar("T")


@dataclass(frozen=True)
class SourceReport:
    """The samples that a mix draws from one source, and the passes over it, which also count skipped samples."""

    samples: int
    passes: float


def _checked_sources(argument: str, sources: Any) -> Any:
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) for name in sources):
        raise TypeError(
            f"{argument} must be a dict of views by name, with strings as keys, such as {{'web': web, 'code': code}}."
        )
    if not sources:
        raise ValueError(f"{argument} is empty. Give at least one view.")
    return {name: checked_view(f"Source {name!r}", view) for name, view in sources.items()}


def _checked_cap(argument: str, passes: Any) -> Any:
    if isinstance(passes, bool) or not isinstance(passes, Real) or not float(passes) > 0:
        raise ValueError(f"{argument} must be a number above 0, not {passes!r}.")
    return passes


def _checked_shuffle(argument: str, shuffle: Any) -> BlockShuffle:
    if not isinstance(shuffle, BlockShuffle):
        raise TypeError(f"{argument} must be a BlockShuffle, not {shuffle!r}. Without it, a mix is fully shuffled.")
    if shuffle.block_size * shuffle.lanes > MAX_ROUND:
        raise ValueError(f"In a mix, block_size times lanes may be {MAX_ROUND:,} at most. Lower block_size.")
    return shuffle


def _checked_amendments(argument: str, amendments: Any) -> Any:
    if not isinstance(amendments, tuple | list) or not all(isinstance(each, Amendment) for each in amendments):
        raise TypeError(f"{argument} come from a mix's amend(at, ...). Call that, and leave the argument out.")
    return amendments


@dataclass(frozen=True)
class MixedDataset(View[T], tag="sources"):
    """`num_samples` samples from several views, of which each gets its share to within one sample.

    A source is drawn without replacement, and shuffled anew for each pass. The mix is its own order, which the mix's
    `seed` decides, and not a loader's. Each further epoch goes on where every source stopped.

    Args:
        sources: Views by name, with the same tokenizer and the same shape of sample. `amend` adds to them.
        weights: Numbers by name, of which only the ratios matter. Or a list of `(first_position, weights)` stages, the
            first of them at 0. A stage may leave out sources, which is a weight of 0.
        num_samples: The length of one epoch. `amend` may change it.
        seed: Decides the order. It must be the same on all ranks.
        max_sequence_length: The longest `sequence_length` that `amend` may ask for. Next-token sources are then
            shuffled in runs of this many tokens, which their lengths must divide.
        max_passes: The most passes over any source, also through nested mixes. Opening the mix checks its first epoch,
            and loaders and trainers check further epochs before they start.
        shuffle: A `BlockShuffle`, for remote or slow storage: each source is then read in runs of neighbours.
        amendments: What `amend` has changed, in order. Each has that method's arguments as its attributes.
    """

    sources: Annotated[Mapping[str, View[T]], _checked_sources]
    weights: Annotated[Weights, checked_weights]
    _: KW_ONLY
    num_samples: Annotated[int, between(1, MAX_SAMPLES)]
    seed: Annotated[int, whole_number] = 0
    max_sequence_length: Annotated[int | None, optional(between(1, MAX_SEQUENCE_LENGTH))] = None
    max_passes: Annotated[float | None, optional(_checked_cap)] = None
    shuffle: Annotated[BlockShuffle | None, optional(_checked_shuffle)] = None
    amendments: Annotated[tuple[Amendment, ...], _checked_amendments] = ()
    _first_num_samples: Annotated[int | None, Mark.INTERNAL] = None  # If an amendment has changed `num_samples`.
    _known_eras: InitVar[tuple[Era, ...]] = ()  # Its first eras, so that n amendments do not take n * n steps.

    def __post_init__(self, _known_eras: tuple[Era, ...]) -> None:
        super().__post_init__()
        eras = list(_known_eras or [self._first_era()])
        for amendment in self.amendments[len(eras) - 1 :]:
            eras.append(next_era(eras[-1], amendment, self._settings))
        added = self._added_sources()
        if self.num_samples != eras[-1].num_samples or any(self.sources.get(name) != added[name] for name in added):
            raise ValueError("num_samples or sources differ from what the amendments make of them. Use amend instead.")
        self._eras: tuple[Era, ...]
        object.__setattr__(self, "_eras", tuple(eras))

    @property
    def _settings(self) -> MixSettings:
        return MixSettings(self.seed, self.max_sequence_length, self.max_passes, self.shuffle)

    def _added_sources(self) -> dict[str, View[Any]]:
        return {name: view for amendment in self.amendments for name, view in (amendment.add or {}).items()}

    def _first_era(self) -> Era:
        names = sorted(self.sources.keys() - self._added_sources().keys())  # The order of a dict must not count.
        num_samples = self._first_num_samples or self.num_samples
        stages = exact_stages(self.weights, names, names, 0, num_samples)
        sources = {name: new_source(name, self.sources[name], self.max_sequence_length) for name in names}
        return Era.first(sources, stages, num_samples, self.seed)

    def _unamended(self) -> Self:
        first = self._eras[0]
        sources = {name: view for name, view in self.sources.items() if name in first.sources}
        return replace(
            self,
            sources=sources,
            num_samples=first.num_samples,
            amendments=(),
            _first_num_samples=None,
            _known_eras=(first,),
        )

    @property
    def source_names(self) -> list[str]:
        """The first sources in alphabetical order, and then the added sources. A batch's `source_id` indexes this."""
        return list(self._eras[-1].sources)

    @property
    def stages(self) -> list[tuple[int, dict[str, float]]]:
        """Each position at which an amendment or a stage begins, and the shares from there on.

        Stages are listed for the first epoch, and for the rest of each epoch that has an amendment.
        """
        ends = [*(era.start for era in self._eras[1:]), math.inf]
        return [
            (start, dict(zip(era.sources, map(float, shares), strict=True)))
            for era, end in zip(self._eras, ends, strict=True)
            for start, shares in era.stages_from(era.start)
            if start < end
        ]

    @property
    def children(self) -> Mapping[str, View[Any]]:
        """The sources by name, and then the views that amendments have appended to them."""
        appended = {
            f"amendments[{number}].append[{name!r}]": view
            for number, amendment in enumerate(self.amendments)
            for name, view in (amendment.append or {}).items()
        }
        return FrozenDict({**self.sources, **appended})

    def amend(
        self,
        at: int | Mapping[str, Any] | bytes,
        *,
        weights: Weights | None = None,
        add: Mapping[str, View[T]] | None = None,
        append: Mapping[str, View[T]] | None = None,
        exclude: Mapping[str, Iterable[int] | Selection[Any]] | None = None,
        skip: int = 0,
        num_samples: int | None = None,
        sequence_length: int | None = None,
        allow_repeats: bool = False,
    ) -> Self:
        """Return a mix that equals this mix before a position, and changes there. Every source goes on where it was.

        A loader's state restores into the result if it is not from beyond that position.

        Args:
            at: A loader's state, or a position in samples over all ranks and epochs.
            weights: New weights, or stages of which the first is at that position.
            add: New sources, which need `weights`.
            append: More samples for a source. The rest of its pass is a shuffle of the unread and the new samples.
            exclude: A source's records that become padding without loss: a selection, or a boolean array over its
                first dataset. For a source of one dataset, also numbers as `trace` gives them.
            skip: How many of the next samples to pass over.
            num_samples: The run's new length, from its very start.
            sequence_length: The new length of next-token windows, which must divide `max_sequence_length`.
            allow_repeats: Whether to add or append data that the run has read, or will read through another view.
        """
        amendment = Amendment(
            position_of("at", at),
            weights=weights,
            add=add,
            append=append,
            skip=skip,
            num_samples=num_samples,
            sequence_length=sequence_length,
            allow_repeats=allow_repeats,
        )
        if exclude is not None:
            amendment = with_exclusions(amendment, exclude, self._eras[-1], self._settings)
        return replace(
            self,
            sources={**self.sources, **(add or {})},
            num_samples=amendment.num_samples or self.num_samples,
            amendments=(*self.amendments, amendment),
            _first_num_samples=self._eras[0].num_samples if amendment.num_samples else self._first_num_samples,
            _known_eras=self._eras,
        )

    def report(self, until: int | Mapping[str, Any] | None = None) -> dict[str, SourceReport]:
        """Return what each source gives before a position or a loader's state: by default, `num_samples`."""
        given = self._shared_mix().milestone(self._until(until))
        return {name: SourceReport(given.samples[name], given.passes[name]) for name in self.sources}

    def positions_of(
        self, source: str, record: int | Trace, *, until: int | Mapping[str, Any] | None = None
    ) -> list[int]:
        """List the positions whose samples hold some of a record, before `until`: by default, `num_samples`.

        `record` is a `Trace`, or a number as traces give it, in the source's first dataset. The run is not replayed.
        """
        mix = self._shared_mix()
        if source not in self.sources:
            raise ValueError(f"There is no source {source!r}. The sources are {self.source_names}.")
        return mix.positions_of(source, record, self._until(until))

    def _until(self, until: Any) -> int:
        return self.num_samples if until is None else position_of("until", until)

    def _shared_mix(self) -> OpenMix:
        mix = held_by(shared_reader(self))
        assert isinstance(mix, OpenMix)
        refuse_other_data_than_loaded(self, mix)
        return mix

    def _open(self) -> OpenView:
        with ExitStack() as on_error:
            mix = OpenMix(self._eras, self._settings, list(self.sources), on_error)
            mix.check_passes(self.num_samples)
            on_error.pop_all()
        return mix

    @classmethod
    def _from_recipe(cls, written: dict[str, Any], reader: RecipeReader) -> Self:
        mix = super()._from_recipe({key: node for key, node in written.items() if key != "amendments"}, reader)
        for number, node in reader.each(written, "amendments", list, lambda node: node).items():
            with reader.at("amendments", number):
                mix = mix.amend(**read_amendment(node, reader))
        return mix

    def _to_recipe(self, writer: RecipeWriter) -> dict[str, Any]:
        arguments = writer.arguments(self._unamended()) | {"weights": plain_weights(self.weights)}
        if self.amendments:
            arguments["amendments"] = list(map(amendment_node, self.amendments))
        return arguments

    def _as_call(self, levels: int) -> str:
        return View._as_call(self._unamended(), levels) + amendment_calls(self.amendments, levels)

    def _repr_html_(self) -> str:
        return mix_card(self, self.sources, self.stages, self.amendments)
