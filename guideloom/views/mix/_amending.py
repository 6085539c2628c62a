"""From an era and an amendment to the next era. An amendment that cannot be carried out is refused here."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from guideloom.views._view import View
from guideloom.views.mix._amendment import Amendment, by_source
from guideloom.views.mix._eras import Era, MixSettings
from guideloom.views.mix._exclusions import excludable_storage, exclusion_of
from guideloom.views.mix._sources import MixSource, new_source, window_length
from guideloom.views.mix._weights import exact_stages


def with_exclusions(amendment: Amendment, exclude: Any, last: Era, settings: MixSettings) -> Amendment:
    """Give an amendment the records that a user's `exclude` stands for. That reads the sources' datasets."""
    sources = _with_new_data(last, amendment, settings)
    given = by_source("exclude", exclude)
    _check_names("exclude", given, sources)
    exclusions = {}
    for name, records in given.items():
        exclusions[name] = exclusion_of(name, sources[name], records)
    return replace(amendment, exclude=exclusions)


def next_era(last: Era, amendment: Amendment, settings: MixSettings) -> Era:
    at = amendment.at
    if at < last.start:
        raise ValueError(f"at is {at:,}, but the mix is amended at {last.start:,}. Make amendments in their order.")
    era = last.going_on(at, amendment.skip, settings.seed)
    sources = _with_new_data(era, amendment, settings)
    _check_names("exclude", amendment.exclude or {}, sources)
    for name in amendment.exclude or ():
        for part in sources[name].parts:
            excludable_storage(name, part)
        sources[name] = replace(sources[name], has_exclusions=True)
    _check_arguments(amendment)

    stages = era.stages_from(at)
    needed = [*era.weighted(), *(amendment.add or ())]
    num_samples = amendment.num_samples or era.num_samples
    epoch_end = (at // num_samples + 1) * num_samples
    era = replace(era, amendment=amendment, sources=sources, num_samples=num_samples)
    if amendment.weights is not None:
        stages = exact_stages(amendment.weights, list(sources), needed, at, epoch_end)
    if amendment.reschedules:
        era = era.rescheduled(stages, epoch_end, settings.seed)
    if amendment.sequence_length:
        era = _resized(era, amendment.sequence_length, settings.max_sequence_length)
    return era


def _check_arguments(amendment: Amendment) -> None:
    given = set(amendment.given)
    if not given:
        raise ValueError("The amendment changes nothing. Give weights, or another argument.")
    if amendment.allow_repeats and not given & {"add", "append", "weights"}:
        raise ValueError("allow_repeats goes with add, append or weights. Leave it out.")
    if "add" in given and "weights" not in given:
        raise ValueError("A new source needs a weight. Give weights too.")
    if amendment.num_samples and amendment.num_samples <= amendment.at:
        raise ValueError(f"num_samples counts from the run's start, so it must be more than {amendment.at:,}.")


def _check_names(argument: str, names: Collection[str], sources: Mapping[str, MixSource]) -> None:
    if unknown := [name for name in names if name not in sources]:
        raise ValueError(f"{argument} has {unknown}, but the sources are {list(sources)}.")


def _with_new_data(era: Era, amendment: Amendment, settings: MixSettings) -> dict[str, MixSource]:
    """Return an era's sources with the views that an amendment adds and appends."""
    sources = dict(era.sources)
    for name, view in (amendment.add or {}).items():
        if name in sources:
            raise ValueError(f"The mix has a source {name!r}. Use append for more of it, or choose another name.")
        sources[name] = new_source(name, view, settings.max_sequence_length)
        if era.sequence_length and sources[name].is_resizable:
            sources[name] = replace(sources[name], step=era.sequence_length)
    _check_names("append", amendment.append or {}, sources)
    for name, view in (amendment.append or {}).items():
        sources[name] = _appended(name, sources[name], view)
    return sources


def _appended(name: str, source: MixSource, view: View[Any]) -> MixSource:
    if source.is_resizable and window_length(view) is None:
        raise ValueError(f"Source {name!r} is a CausalLMDataset under a max_sequence_length, so append one of those.")
    if source.has_exclusions:
        excludable_storage(name, view)
    return replace(source, parts=(*source.parts, view))


def _resized(era: Era, length: int, max_sequence_length: int | None) -> Era:
    for name in era.weighted():
        parts = era.sources[name].parts
        if name in (era.amendment.add or ()) and window_length(parts[0]) in (None, length):
            continue  # Opening the mix checks that its samples are like the others.
        if any(window_length(part) is None for part in parts):
            raise ValueError(
                f"Source {name!r} cannot go on at another sequence_length: only a CausalLMDataset can. Give it the "
                "weight 0, and add a view of the new length under another name, with allow_repeats=True."
            )
        if max_sequence_length is None or max_sequence_length % length:
            raise ValueError(
                f"Source {name!r} cannot go on at a sequence_length of {length:,} without repeating tokens: that must "
                f"divide the mix's max_sequence_length, which is {max_sequence_length or 'not set'}. Give it the "
                "weight 0, and add data that the run has not read."
            )
    resized = {
        name: replace(source, step=length)
        for name, source in era.sources.items()
        if source.is_resizable and not source.unit % length
    }
    return replace(era, sources=era.sources | resized, sequence_length=length)
