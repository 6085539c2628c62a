"""The argument `until`: how far into a run to look."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from guideloom.errors import CheckpointError
from guideloom.views._open_view import Info
from guideloom.views.states import position_in_run

Until: TypeAlias = int | Mapping[str, Any] | bytes | str | os.PathLike[str] | None

_KEYS_OF_A_STATE = {"observation_offset", "epoch", "view", "data_fingerprint", "num_samples"}


def position_until(until: Until, info: Info) -> int:
    """Read a position, a state of this run, or the path of a state or of a trainer's checkpoint. None is one epoch."""
    if until is None:
        return info.length
    if isinstance(until, str) and until.isdecimal():
        until = int(until)
    elif isinstance(until, str | os.PathLike):
        until = _state_in_file(os.fspath(until))
    elif isinstance(until, Mapping):
        until = next(_states_within(until), until)
    return position_in_run("until", until, info)


def _state_in_file(path: str) -> Mapping[str, Any]:
    if os.path.isdir(path):
        path = os.path.join(path, "trainer_state.json")
    with open(path, "rb") as file:
        try:
            state = next(_states_within(json.load(file)), None)
        except (ValueError, RecursionError):
            state = None
    if state is None:
        raise CheckpointError(
            f"{path} holds no loader's state. Give a position, a JSON file of loader.state_dict(), or a "
            "trainer_state.json."
        )
    return state


def _states_within(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping):
        if value.keys() >= _KEYS_OF_A_STATE:
            yield value
        for inner in value.values():
            yield from _states_within(inner)
