"""From the arguments of `amend` to the next era."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from guideloom._core import whole_number
from guideloom.errors import CheckpointError
from guideloom.storage import Selection
from guideloom.views._view import View
from guideloom.views.compose import checked_view
from guideloom.views.mix._eras import Era, Source, new_source, window_length
from guideloom.views.mix._exclusions import excludable_storage, exclusion_of
from guideloom.views.mix._weights import checked_stages
from guideloom.views.order import MAX_SAMPLES


def position_of(name: str, at: Any, *, in_any_order: bool = False) -> int:
    """Read a position, or a loader's or a trainer's state as the number of samples before its next one.

    Those must be the mix's first samples, unless `in_any_order`. What a shuffle buffer holds counts among them.
    """
    if not isinstance(at, Mapping | bytes):
        return whole_number(name, at, 0, MAX_SAMPLES)
    try:
        if isinstance(at, bytes) or "ended" in at:  # Of the record loader's iterator, or of that loader itself.
            return _record_loaders_position(json.loads(at if isinstance(at, bytes) else at["position"]))
        at = (
            at["stateful_callbacks"]["GuideLoomPosition"]["attributes"]["position"]
            if "stateful_callbacks" in at
            else at
        )
        position = int(at["epoch"]) * int(at["num_samples"]) + int(at["observation_offset"])
        if at["observation_offset"]:
            position += min(int(at.get("shuffle_buffer", 0)), int(at["num_samples"]) - int(at["observation_offset"]))
    except (KeyError, TypeError, ValueError):
        raise CheckpointError(f"{name} must be a position, or the dict that a loader's state_dict() gave.") from None
    if str(at.get("order")).startswith("LengthGrouped") and not in_any_order:
        raise CheckpointError(
            f"{name} is the state of a run that was grouped by length, so its samples did not come in the mix's order. "
            "Such a run cannot be amended or traced. For one that can, mix PackedDatasets, which need no grouping."
        )
    return position


def _record_loaders_position(state: dict[str, Any]) -> int:
    """Its offset counts from the start of a pass. The order names any pass but the first."""
    later = re.search(r"after set_epoch\(([0-9]+)\)", state["order"])
    earlier_epochs = int(later[1]) * int(state["num_epochs"]) if later else 0
    return earlier_epochs * int(state["num_samples"]) + int(state["offset"])


def amended(last: Era, at: int, change: dict[str, Any], seed: int, longest: int | None) -> Era:
    """`change` holds the arguments that were given."""
    if at < last.start:
        raise ValueError(f"at is {at:,}, but the mix is amended at {last.start:,}. Make amendments in their order.")
    if not change:
        raise ValueError("The amendment changes nothing. Give weights, or another argument.")
    era, change = last.going_on(at, change.get("skip", 0), seed), dict(change)
    sources, num_samples = dict(era.sources), change.get("num_samples", era.num_samples)
    for name, view in _by_name("add", change).items():
        if name in sources:
            raise ValueError(f"The mix has a source {name!r}. Use append for more of it, or choose another name.")
        sources[name] = new_source(name, checked_view(f"Source {name!r}", view), longest)
        if era.sequence_length and sources[name].is_resizable:
            sources[name] = replace(sources[name], step=era.sequence_length)
    for name, view in _by_name("append", change, sources).items():
        sources[name] = _appended(name, sources[name], checked_view(f"append[{name!r}]", view))
    for name, records in _by_name("exclude", change, sources).items():
        exclusion = exclusion_of(name, sources[name], records)
        sources[name] = replace(sources[name], exclusions=(*sources[name].exclusions, exclusion))
        if not isinstance(records, Selection):
            change["exclude"][name] = exclusion.records
    if "allow_repeats" in change and not change.keys() & {"add", "append", "weights"}:
        raise ValueError("allow_repeats goes with add, append or weights. Leave it out.")
    if "add" in change and "weights" not in change:
        raise ValueError("A new source needs a weight. Give weights too.")
    if "num_samples" in change and num_samples <= at:
        raise ValueError(f"num_samples counts from the run's start, so it must be more than {at:,}.")
    stages, needed = era.stages_from(at), [*era.weighted(), *change.get("add", ())]
    era, end = replace(era, sources=sources, num_samples=num_samples), (at // num_samples + 1) * num_samples
    if "weights" in change:
        stages = change["weights"] = checked_stages(change["weights"], list(sources), needed, at, end)
    if "weights" in change or "num_samples" in change:
        era = era.rescheduled(stages, end, seed)
    if "sequence_length" in change:
        era = _resized(era, change["sequence_length"], longest, change.get("add", {}))
    return replace(era, change=change)


def _by_name(argument: str, change: dict[str, Any], known: Mapping[str, Source] | None = None) -> dict[str, Any]:
    given = change.get(argument, {})
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{argument} must be a dict by source name, not {type(given).__name__}.")
    if known is not None and (unknown := sorted(given.keys() - known.keys())):
        raise ValueError(f"{argument} has {unknown}, but the sources are {list(known)}.")
    if argument in change:
        change[argument] = dict(sorted(given.items()))  # The order of a dict must not change the mix.
    return dict(change.get(argument, {}))


def _appended(name: str, source: Source, view: View[Any]) -> Source:
    if source.is_resizable and window_length(view) is None:
        raise ValueError(f"Source {name!r} is a CausalLMDataset under a max_sequence_length, so append one of those.")
    if source.exclusions:
        excludable_storage(name, view)
    return replace(source, parts=(*source.parts, view))


def _resized(era: Era, length: int, longest: int | None, added: Mapping[str, Any]) -> Era:
    for name in era.weighted():
        if name in added and window_length(era.sources[name].parts[0]) in (None, length):
            continue  # Opening the mix checks that its samples are like the others.
        if any(window_length(part) is None for part in era.sources[name].parts):
            raise ValueError(
                f"Source {name!r} cannot go on at another sequence_length: only a CausalLMDataset can. Give it the "
                "weight 0, and add a view of the new length under another name, with allow_repeats=True."
            )
        if longest is None or longest % length:
            raise ValueError(
                f"Source {name!r} cannot go on at a sequence_length of {length:,} without repeating tokens: that must "
                f"divide the mix's max_sequence_length, which is {longest or 'not set'}. Give it the weight 0, and "
                "add data that the run has not read."
            )
    resized = {
        name: replace(source, step=length)
        for name, source in era.sources.items()
        if source.is_resizable and not source.unit % length
    }
    return replace(era, sources=era.sources | resized, sequence_length=length)
