"""Reading a position in a run from a number, or from the state of any loader or trainer."""

import json
import os
from collections.abc import Mapping
from typing import Any

from guideloom._core import whole_number
from guideloom.errors import CheckpointError
from guideloom.views._open_view import Info
from guideloom.views.order import MAX_SAMPLES
from guideloom.views.states._saved import STREAM_ENTRIES, SavedData, notes_of


def position_of(name: str, at: Any, *, in_any_order: bool = False) -> int:
    """Return the argument `name` as a position: a number as it is, or the number of samples before a state's next one.

    Samples that a shuffle buffer holds count as given. A state whose samples did not come in the view's own order is
    refused, unless `in_any_order`.
    """
    if isinstance(at, str | os.PathLike):
        raise TypeError(
            f"{name} must be a position or a state, not {at!r}. For a trainer's checkpoint, give what "
            "json.load reads from its trainer_state.json."
        )
    if not isinstance(at, Mapping | bytes):
        return whole_number(name, at, 0, MAX_SAMPLES)
    state = _loader_state(name, at)
    notes = notes_of(state)
    try:
        if "observation_offset" in state:
            position = _position_in_epochs(state)
        else:  # The record loader's offset counts from the start of a pass.
            earlier_epochs = notes.pass_number and notes.pass_number * int(state["num_epochs"])
            position = earlier_epochs * int(state["num_samples"]) + int(state["offset"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise _no_state(name) from None
    if notes.group_size and not in_any_order:
        raise CheckpointError(
            f"{name} is the state of a run that was grouped by length, so its samples did not come in the mix's order. "
            "Such a run cannot be amended or traced. For one that can, mix PackedDatasets, which need no grouping."
        )
    return position


def position_in_run(name: str, at: Any, data: Info) -> int:
    """Do the same as `position_of`, and refuse a state that does not come from reading this data."""
    position = position_of(name, at)
    if isinstance(at, Mapping | bytes):
        state = _loader_state(name, at)
        if not all(key in state for key in STREAM_ENTRIES):
            raise _no_state(name)
        state = {**state, "view": str(state["view"]), "data_fingerprint": str(state["data_fingerprint"])}
        if changes := SavedData(state, data.description).differences(position if data.endless else None).changes:
            raise CheckpointError(f"The state belongs to another run: {'; '.join(changes)}.")
    return position


def _loader_state(name: str, given: Any) -> Mapping[str, Any]:
    """Take a loader's state out of what holds it."""
    try:
        if isinstance(given, bytes):  # Of the record loader's iterator.
            given = json.loads(given)
        elif "ended" in given:  # Of the record loader itself.
            given = json.loads(given["position"])
        elif "stateful_callbacks" in given:  # The contents of trainer_state.json.
            given = given["stateful_callbacks"]["GuideLoomPosition"]["attributes"]["position"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise _no_state(name) from None
    if not isinstance(given, Mapping):
        raise _no_state(name)
    return given


def _position_in_epochs(state: Mapping[str, Any]) -> int:
    length, offset = int(state["num_samples"]), int(state["observation_offset"])
    buffered = min(int(state.get("shuffle_buffer", 0)), length - offset) if offset else 0
    return int(state["epoch"]) * length + offset + buffered


def _no_state(name: str) -> CheckpointError:
    return CheckpointError(f"{name} must be a position, or the dict that a loader's state_dict() gave.")
