"""Checking a saved state, and recognising the data that it belongs to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from guideloom.errors import CheckpointError

_PROBES = 16


def check_state(state: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved state with the keys and types of a fresh one, `like`, or say what is wrong with it."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state must be the dict that state_dict() gave, not {type(state).__name__}.")
    version = state.get("version")
    if isinstance(version, int) and version > like["version"]:
        raise CheckpointError(
            f"The state has version {version}, but this release reads up to {like['version']}. Upgrade GuideLoom."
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


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Describe each of the current settings that the saved state does not share."""
    return [f"{key} was {saved[key]!r} and is now {value!r}" for key, value in current.items() if saved[key] != value]


def check_settings(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse a state of other data or settings, as a strict `load_state_dict` does."""
    if changes := differences(saved, current):
        raise CheckpointError(
            f"The state belongs to other data or settings: {'; '.join(changes)}. Change them back to resume "
            "exactly, or pass strict=False to go on from the same position with other samples."
        )


def fingerprint_of(source: Any) -> str:
    """Hash a few samples of a list, tuple, range or array.

    Reading any other sequence could be slow, random or have effects, so it is known by its length alone, unless
    it is one of ours and knows its own fingerprint.
    """
    if own := getattr(type(source), "_guideloom_fingerprint", None):
        return str(own(source))
    digest = xxhash.xxh3_128()
    if type(source) in (list, tuple, range) or isinstance(source, np.ndarray):
        for probe in range(_PROBES if len(source) else 0):
            _feed(digest, source[probe * (len(source) - 1) // (_PROBES - 1)], 0)
    return digest.hexdigest()


def _feed(digest: Any, value: Any, depth: int) -> None:
    """Hash only what is the same in every process and release: other objects count as alike."""
    if isinstance(value, np.ndarray | np.generic):
        value = np.asarray(value).flat[:256].tolist()
    if isinstance(value, Mapping):
        value = sorted(((key, item) for key, item in value.items() if isinstance(key, str)), key=lambda pair: pair[0])
    if isinstance(value, list | tuple) and depth < 8:
        digest.update(b"[%d" % len(value))
        for item in value[: 256 >> min(depth, 4)]:
            _feed(digest, item, depth + 1)
    elif type(value) in (str, bytes):
        digest.update(ascii(value[:1024]).encode())
    elif type(value) in (int, float, bool):
        digest.update(f"{value!r},".encode())
