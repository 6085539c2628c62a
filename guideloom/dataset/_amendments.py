"""From the arguments of `amend` to the next era."""

import json
import warnings
from collections.abc import Mapping, Set
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from guideloom._util import Ints, checked_indices, distinct, whole_number
from guideloom.dataset._blanked import Exclusion
from guideloom.dataset._causal import CausalLMDataset
from guideloom.dataset._eras import Era, Source, innermost, is_mapped, new_source, window_length
from guideloom.dataset._joined import checked_view
from guideloom.dataset._packed import PackedDataset
from guideloom.dataset._view import View
from guideloom.dataset._weights import checked_stages, warn_of_idle_sources
from guideloom.errors import CheckpointError
from guideloom.io import run
from guideloom.shuffle import MAX_SAMPLES
from guideloom.storage import Selection, Storage


def position_of(name: str, at: Any, *, in_any_order: bool = False) -> int:
    """Read a position, or a loader's or a trainer's state as the number of samples before its next one.

    Those must be the mix's first samples, unless `in_any_order`.
    """
    if not isinstance(at, Mapping | bytes):
        return whole_number(name, at, 0, MAX_SAMPLES)
    try:
        if isinstance(at, bytes):  # The record loader's.
            return int(json.loads(at)["offset"])
        at = (
            at["stateful_callbacks"]["GuideLoomPosition"]["attributes"]["position"]
            if "stateful_callbacks" in at
            else at
        )
        position = int(at["epoch"]) * int(at["num_samples"]) + int(at["observation_offset"])
    except (KeyError, TypeError, ValueError):
        raise CheckpointError(f"{name} must be a position, or the dict that a loader's state_dict() gave.") from None
    if str(at.get("order")).startswith("LengthGrouped") and not in_any_order:
        raise CheckpointError(
            f"{name} is the state of a run that was grouped by length, so its samples did not come in the mix's order. "
            "Such a run cannot be amended or traced. For one that can, mix PackedDatasets, which need no grouping."
        )
    return position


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
        sources[name] = replace(
            sources[name], exclusions=(*sources[name].exclusions, _exclusion(name, sources[name], records))
        )
        if not isinstance(records, Selection):
            change["exclude"][name] = sources[name].exclusions[-1].records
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
    if "weights" in change:
        warn_of_idle_sources(list(sources), stages, end)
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
    if is_mapped(view) != is_mapped(source.parts[0]):
        warnings.warn(
            f"Only one of source {name!r} and what is appended to it is mapped. Each keeps its own.", stacklevel=4
        )
    if source.exclusions:
        _check_excludable(name, view)
    return replace(source, parts=(*source.parts, view))


def _check_excludable(name: str, view: View[Any]) -> Any:
    """Return the storage under a view whose records can be excluded."""
    inner = innermost(view)
    if not isinstance(inner, CausalLMDataset | PackedDataset):
        raise ValueError(
            f"Records can be excluded from a CausalLMDataset or a PackedDataset, but source {name!r} has a "
            f"{type(inner).__name__}. Give it the weight 0, and add a source over a selection."
        )
    return inner.storage


def _exclusion(name: str, source: Source, records: Any) -> Exclusion:
    counts = {}  # Of each dataset's records, by its fingerprint.
    for part in source.parts:
        with closing(_check_excludable(name, part)._open_shards()) as shards:
            counts[shards.table.fingerprint] = shards.num_records
    if any(map(is_mapped, source.parts)):
        warnings.warn(
            f"The map on source {name!r} will see the excluded records as padding. It must keep their labels at -100.",
            stacklevel=4,
        )
    if not isinstance(records, Selection):
        dataset, count = next(iter(counts.items()))
        if isinstance(records, str | Storage):
            raise TypeError(
                f"exclude[{name!r}] must be record numbers, or a selection of the source's own data that is no copy, "
                "such as storage.where(...)."
            )
        records = sorted(records) if isinstance(records, Set) else records
        if isinstance(records, np.ndarray) and records.dtype == bool and records.shape == (count,):
            return Exclusion(dataset, records.nonzero()[0])
        numbers = distinct(checked_indices(records, count))
        _warn_of_records_not_read(name, _check_excludable(name, source.parts[0]), numbers)
        return Exclusion(dataset, numbers)
    with closing(records._open_records()) as chosen:
        if chosen.shards.table.fingerprint not in counts:
            raise ValueError(
                f"exclude[{name!r}] is a selection of {records.storage_dir}, which that source does not read."
            )
        return Exclusion(chosen.shards.table.fingerprint, distinct(run(chosen.list.all_entries()).numbers[:-1]))


def _warn_of_records_not_read(name: str, storage: Storage[Any, Any], numbers: Ints) -> None:
    """Places in a selection are easily taken for numbers in its dataset."""
    if not isinstance(storage, Selection):
        return
    with closing(storage._open_records()) as chosen:
        absent = numbers[~np.isin(numbers, run(chosen.list.all_entries()).numbers[:-1])]
    if len(absent):
        warnings.warn(
            f"exclude[{name!r}] has record {absent[0]:,}, which that source's selection leaves out anyway. Its numbers "
            "must be those in the whole dataset, as traces and `find` give them.",
            stacklevel=5,
        )


def _resized(era: Era, length: int, longest: int | None, added: Mapping[str, Any]) -> Era:
    for name in era.weighted():
        if name in added and window_length(era.sources[name].parts[0]) in (None, length):
            continue  # Opening the mix checks that its samples are like the others.
        if any(window_length(part) is None for part in era.sources[name].parts):
            raise ValueError(
                f"Source {name!r} cannot go on at another sequence_length: only a CausalLMDataset can. Give it the "
                "weight 0, and add a view of the new length under another name."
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
