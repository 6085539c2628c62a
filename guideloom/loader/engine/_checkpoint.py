"""Checking a saved state against the loader that it is restored into.

A state's keys are fixed for good: `torch.distributed.checkpoint` fails on a key that a stored state lacks. So whatever
is added goes into `data_fingerprint`, which reads `HASH [name=value] {sources}`. The hash covers all the sources of
a mix. Notes in brackets are compared only if a state has them. A recipe lists its sources, to say which changed.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from itertools import islice, permutations, zip_longest
from typing import Any

import xxhash

from guideloom.errors import CheckpointError
from guideloom.views import AMENDMENT, Description, Info, joint_fingerprint
from guideloom.views.mix import Mix, position_of

STATE_VERSION = 1

_ORDERS_TRIED = 5040  # All those of seven sources.
_MOST_LISTED = 1000
_MIX_LENGTH = re.compile(r"MixedDataset\(num_samples=[0-9]+")
_NOTE = re.compile(r" \[(\w+)=(\w+)\]")
_WEIGHTS = re.compile(r", weights=\w+")


def identity(data: Description) -> dict[str, Any]:
    """Return the entries that a state has for its data."""
    fingerprint, inner = data.fingerprint, innermost(data)
    if rows := _probed_rows(data):
        fingerprint = with_note(fingerprint, "rows", rows)
    if isinstance(inner, Mix) and inner.lists_sources and len(inner.sources) <= _MOST_LISTED:
        fingerprint += " " + json.dumps(_listed(inner), separators=(",", ":"))
    return {"view": data.text, "data_fingerprint": fingerprint, "num_samples": data.length}


def _probed_rows(data: Description) -> str:
    """Join the hashes that users' sequences under a view have of a few of their rows. Empty if none has one."""
    if _is_derived(data):
        return _probed_rows(data.sources[""])
    if data.sources:
        hashes = "".join(_probed_rows(source) for source in data.sources.values())
        return hashes and xxhash.xxh3_128_hexdigest(hashes.encode())
    return getattr(data, "probed_rows", "")


def with_note(fingerprint: str, name: str, value: object) -> str:
    start, brace, listed = fingerprint.partition(" {")
    return f"{start} [{name}={value}]{brace}{listed}"


def _note(saved: Mapping[str, Any], name: str) -> str | None:
    notes: dict[str, str] = dict(_NOTE.findall(saved["data_fingerprint"].partition(" {")[0]))
    return notes.get(name)


def check_global_batch(saved: Mapping[str, Any], global_batch: int) -> None:
    """Refuse to go on within an epoch under another batch, where Lightning would end that epoch too early or late."""
    before = _note(saved, "global_batch")
    if before not in (None, str(global_batch)):
        raise CheckpointError(
            f"The global batch was {before} samples and is now {global_batch}. Lightning counts an epoch's batches "
            f"itself, so it would end this epoch at the wrong sample. Keep devices x local batch size at {before}, or "
            "resume from a checkpoint that was saved at the end of an epoch."
        )


def _is_derived(data: Description) -> bool:
    return list(data.sources) == [""] and not isinstance(data, Mix)


def innermost(data: Description) -> Description:
    return innermost(data.sources[""]) if _is_derived(data) else data


def _listed(data: Description) -> dict[str, list[Any]]:
    return {name: [source.text, source.fingerprint[:12], source.length] for name, source in data.sources.items()}


def check_state(state: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved state with the keys and types of a fresh one, `like`, or say what is wrong with it."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state must be the dict that state_dict() gave, not {type(state).__name__}.")
    version = state.get("version")
    if isinstance(version, int) and version > STATE_VERSION:
        raise CheckpointError(
            f"The state has version {version}, but this release reads up to {STATE_VERSION}. Upgrade GuideLoom."
        )
    if missing := [key for key in like if key not in state]:
        raise CheckpointError(f"The state lacks {missing}. Pass the whole dict that state_dict() gave.")
    # Checkpoint libraries hand numbers back as NumPy scalars or 0-d arrays.
    plain = {key: state[key].item() if getattr(state[key], "ndim", None) == 0 else state[key] for key in like}
    for key, value in plain.items():
        if type(value) is not type(like[key]) or (type(value) is int and value < 0):
            kind = "a whole number" if type(like[key]) is int else f"a {type(like[key]).__name__}"
            raise CheckpointError(f"The state's {key} is {repr(value)[:80]}, but must be {kind}.")
    return plain


def differences(
    saved: Mapping[str, Any], settings: Mapping[str, Any], data: Description | None = None, position: int | None = None
) -> str:
    """Describe whatever a saved state does not share with the current settings and data.

    Given the state's `position` in a mix, amendments from there on make no difference: see `check_planned_amendments`.
    """
    changes = [f"{key} was {saved[key]!r} and is now {now!r}" for key, now in settings.items() if saved[key] != now]
    return "; ".join(changes if data is None else [*changes, *_data_changes(saved, data, position)])


def _data_changes(saved: Mapping[str, Any], data: Description, position: int | None) -> Iterator[str]:
    text_then, text_now = AMENDMENT.sub("", saved["view"]), AMENDMENT.sub("", data.text)
    view_then, view_now = _WEIGHTS.sub("", text_then), _WEIGHTS.sub("", text_now)
    if view_then != view_now:
        is_length = _MIX_LENGTH.sub("", view_then) == _MIX_LENGTH.sub("", view_now)
        yield f"view was {view_then!r} and is now {view_now!r}" + (" (to extend a mix, use amend)" if is_length else "")
    elif text_then != text_now:
        yield "the mix has other weights, stages or source names (to change them from here on, use amend)"
    then, now = _amendments(saved["view"]), _amendments(data.text)
    yield from _amendment_changes(then, now, position)
    fingerprint, _, listed = saved["data_fingerprint"].partition(" {")
    fingerprint = _NOTE.sub("", fingerprint)
    if fingerprint != data.fingerprint:
        inner = innermost(data)
        changes = (
            "; ".join(_source_changes(json.loads("{" + listed), inner)) if listed and isinstance(inner, Mix) else ""
        )
        yield changes[:2000] or _fingerprint_change(fingerprint, inner)
    elif _note(saved, "rows") not in (None, _probed_rows(data)):
        yield "the data has other rows, or has them in another order (if you shuffle or split it, fix that seed)"
    if saved["num_samples"] != data.length and then == now:
        yield f"num_samples was {saved['num_samples']} and is now {data.length}"


def _amendments(view: str) -> list[tuple[int, str]]:
    return [(int(at), change) for at, change in AMENDMENT.findall(view)]


def _amendment_changes(then: list[tuple[int, str]], now: list[tuple[int, str]], position: int | None) -> Iterator[str]:
    for old, new in zip_longest(then, now):
        if old == new:
            continue
        at = min(each[0] for each in (old, new) if each)
        if position is not None and at >= position:
            return
        if old and new and old[0] == new[0]:
            yield f"the amendment at position {at:,} has other settings or data"
        elif old and old[0] == at:
            yield f"the run was amended at position {at:,}, and this mix is not"
        else:
            yield f"this mix is amended at position {at:,}, which the run has passed without that"
        return


def check_planned_amendments(saved: Mapping[str, Any], data: Description, strict: bool = True) -> None:
    """Refuse a mix that has lost an amendment which the saved run had yet to reach. Replacing one is deliberate."""
    then, now = _amendments(saved["view"]), _amendments(data.text)
    missing = [at for at, change in then if (at, change) not in now]
    if not missing:
        return
    problem = f"The state's mix was to be amended at {missing[0]:,}, and this one is not amended so."
    if strict and len(now) < len(then):
        raise CheckpointError(
            f"{problem} Add that amendment again. To cancel it, pass strict=False to load_state_dict, or put "
            f"amend({missing[0]}, num_samples={data.length}) in its place."
        )
    warnings.warn(problem, stacklevel=3)


def _source_changes(then: dict[str, list[Any]], mix: Mix) -> Iterator[str]:
    now = _listed(mix)
    for name in then | now:
        if name not in now:
            yield f"source {name!r} is gone (to stop drawing from it, amend its weight to 0)"
        elif name not in then:
            yield f"source {name!r} is new (add it in an amendment)"
        elif then[name][0] != now[name][0]:
            yield f"source {name!r} was {then[name][0]} and is now {now[name][0]}"
        elif then[name] != now[name]:
            yield f"source {name!r} has other data: {then[name][2]:,} samples then, and {now[name][2]:,} now"


def _fingerprint_change(fingerprint: str, data: Description) -> str:
    if not data.sources:
        return f"data_fingerprint was {fingerprint!r} and is now {data.fingerprint!r}"
    orders = islice(permutations(data.sources.values()), _ORDERS_TRIED if len(data.sources) <= 20 else 0)
    if any(joint_fingerprint(order) == fingerprint for order in orders):
        return "the sources are the same, but have changed places (in a config, the order of `shards` counts)"
    listed = [f"{name!r} is {source.text} of {source.length:,} samples" for name, source in data.sources.items()]
    return (
        "data_fingerprint differs, so a source was added, removed or moved, or has other data or settings "
        f"(now {', '.join(listed)[:2000]})"
    )


def check_same_run(saved: Mapping[str, Any], data: Info) -> None:
    """Refuse a state that does not come from reading this data."""
    if changes := differences(saved, {}, data.description, position_of("state", saved) if data.endless else None):
        raise CheckpointError(f"The state belongs to another run: {changes}.")


def split_advice(changes: str) -> str:
    """Name the step that a run of release 0.2.0 needs, if its split could be what differs."""
    if not any(sign in changes for sign in ("Subset(", "data_fingerprint")):
        return ""
    return " A run that was begun under release 0.2.0 with train_validation_split goes on with by='sample'."


def report_differences(changes: str, strict: bool) -> None:
    """Refuse a state of other data or settings or, if not `strict`, warn of it."""
    if changes and strict:
        raise CheckpointError(
            f"The state belongs to other data or settings: {changes}. Change them back to resume exactly, or pass "
            f"strict=False to go on from the same position with other samples.{split_advice(changes)}"
        )
    if changes:
        warnings.warn(
            f"The state belongs to other data or settings: {changes}. The run goes on from the same position, so "
            "samples may repeat or be left out.",
            stacklevel=3,
        )


def position_in(saved: Mapping[str, Any], data: Info) -> tuple[int, int]:
    """Return a saved position as an epoch and an offset in the data as it is now.

    A mix goes on after as many samples in all. Other data keeps the epoch and the offset.
    """
    epoch, offset, saved_length = (int(saved[key]) for key in ("epoch", "observation_offset", "num_samples"))
    if saved["view"] != "stream" and offset > saved_length:
        raise CheckpointError(f"The state's observation_offset is beyond its {saved_length:,} samples.")
    if (data.endless or data.staged) and data.length != saved_length:
        return divmod(epoch * saved_length + offset, data.length)
    return epoch, offset


def check_offset(epoch: int, offset: int, length: int) -> None:
    """Refuse to run from a position that `strict=False` has put beyond the data."""
    if offset > length:
        raise CheckpointError(
            f"The restored position is {offset:,} samples into epoch {epoch}, but the data now has only {length:,}. "
            f"To go on with the next epoch, call set_epoch({epoch + 1})."
        )
