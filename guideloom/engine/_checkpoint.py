"""Checking a saved state, and recognising the data that it belongs to."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash

from guideloom.engine._identity import Identity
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


def differences(saved: Mapping[str, Any], settings: Mapping[str, Any], data: Identity | None = None) -> list[str]:
    """Describe whatever the saved state does not share with the current settings and data."""
    changed = [key for key, value in settings.items() if saved[key] != value]
    changes = [f"{key} was {saved[key]!r} and is now {settings[key]!r}" for key in changed]
    return changes if data is None else [*changes, *data.changes_since(saved)]


def check_settings(saved: Mapping[str, Any], settings: Mapping[str, Any], data: Identity | None, strict: bool) -> None:
    """Refuse a state of other data or settings or, if not `strict`, warn of it."""
    if not (changes := "; ".join(differences(saved, settings, data))):
        return
    if strict:
        raise CheckpointError(
            f"The state belongs to other data or settings: {changes}. Change them back to resume "
            "exactly, or pass strict=False to go on from the same position with other samples."
        )
    warnings.warn(
        f"The state belongs to other data or settings: {changes}. The run goes on from the same position, so samples "
        "may repeat or be left out.",
        stacklevel=3,
    )


def position_in(saved: Mapping[str, Any], length: int, *, is_schedule: bool) -> tuple[int, int]:
    """Return a saved position as an epoch and an offset in data that now has `length` samples.

    A schedule, such as a mix, goes on after as many samples in all. Other data keeps the epoch and the offset.
    """
    epoch, offset, saved_length = (int(saved[key]) for key in ("epoch", "observation_offset", "num_samples"))
    if offset > saved_length:
        raise CheckpointError(f"The state's observation_offset is beyond its {saved_length:,} samples.")
    if is_schedule and length != saved_length:
        return divmod(epoch * saved_length + offset, length)
    return epoch, offset


def check_offset(epoch: int, offset: int, length: int) -> None:
    """Refuse to run from a position that `strict=False` has put beyond the data."""
    if offset > length:
        raise CheckpointError(
            f"The restored position is {offset:,} samples into epoch {epoch}, but the data now has only {length:,}. "
            f"To go on with the next epoch, call set_epoch({epoch + 1})."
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
