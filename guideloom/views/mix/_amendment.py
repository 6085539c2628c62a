"""The arguments of `MixedDataset.amend`, as a frozen value. `_amending.py` works out what they do to a run."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Annotated, Any

from guideloom._core import Ints, flag
from guideloom.storage import Selection
from guideloom.views._settings import Check, Mark, between
from guideloom.views._value import FrozenValue
from guideloom.views._view import View, checked_view
from guideloom.views.mix._weights import Weights, checked_weights
from guideloom.views.order import MAX_SAMPLES
from guideloom.views.tokens import MAX_SEQUENCE_LENGTH


def optional(check: Check) -> Check:
    """Return a check that also lets None pass."""
    return lambda name, value: None if value is None else check(name, value)


def by_source(argument: str, given: Any) -> dict[str, Any]:
    """Check a dict by source name. It is sorted, since the order of a dict must not change the mix."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must be a dict by source name, not {type(given).__name__}.")
    return dict(sorted(given.items()))


def _added_views(argument: str, given: Any) -> dict[str, View[Any]]:
    return {name: checked_view(f"Source {name!r}", view) for name, view in by_source(argument, given).items()}


def _appended_views(argument: str, given: Any) -> dict[str, View[Any]]:
    return {name: checked_view(f"{argument}[{name!r}]", view) for name, view in by_source(argument, given).items()}


@dataclass(frozen=True)
class Exclusion(FrozenValue):
    """The records that an amendment excludes from one source."""

    records: Ints  # Their numbers in the whole dataset, in rising order.
    dataset: str  # The fingerprint of that dataset.
    is_mask: bool = False  # Whether they were given as a boolean for each record.
    selection: Annotated[Selection[Any] | None, Mark.INTERNAL] = None  # If they were given as one.

    @property
    def is_by_number(self) -> bool:
        """Whether the user gave bare record numbers, which are easily the wrong ones."""
        return self.selection is None and not self.is_mask and len(self.records) > 0


@dataclass(frozen=True)
class Amendment(FrozenValue):
    """One change to a mix, from the position `at` on. The fields are the keys of an amendment in a recipe."""

    at: Annotated[int, between(0, MAX_SAMPLES)]
    _: KW_ONLY
    weights: Annotated[Weights | None, optional(checked_weights)] = None
    add: Annotated[Mapping[str, View[Any]] | None, optional(_added_views)] = None
    append: Annotated[Mapping[str, View[Any]] | None, optional(_appended_views)] = None
    exclude: Annotated[Mapping[str, Exclusion] | None, optional(by_source)] = None
    skip: Annotated[int, between(0, MAX_SAMPLES)] = 0
    num_samples: Annotated[int | None, optional(between(1, MAX_SAMPLES))] = None
    sequence_length: Annotated[int | None, optional(between(1, MAX_SEQUENCE_LENGTH))] = None
    allow_repeats: Annotated[bool, flag] = False

    @cached_property
    def given(self) -> tuple[str, ...]:
        """The names of the arguments that were given, apart from `at`."""
        return tuple(field.name for field in fields(self)[1:] if getattr(self, field.name) != field.default)

    def exclusion_from(self, source: str) -> Exclusion | None:
        return self.exclude.get(source) if self.exclude else None

    @property
    def reschedules(self) -> bool:
        """Whether the shares are dealt anew from here on."""
        return self.weights is not None or self.num_samples is not None
