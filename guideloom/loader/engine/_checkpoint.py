"""Checking a saved state against the loader that it is restored into. `views.states` compares the data."""

import warnings
from collections.abc import Mapping
from typing import Any

from guideloom.errors import CheckpointError
from guideloom.views import Info, refuse_flaws
from guideloom.views.states import STREAM_ENTRIES, SavedData, changed_entries, notes_of, version_of


def check_state(state: Any, like: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved state with the keys and types of a fresh one, `like`, or say what is wrong with it."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"The state must be the dict that state_dict() gave, not {type(state).__name__}.")
    version_of(state)  # A later release's state may have other keys, so that is the first thing to say.
    if missing := [key for key in like if key not in state]:
        raise CheckpointError(f"The state lacks {missing}. Pass the whole dict that state_dict() gave.")
    # Checkpoint libraries hand numbers back as NumPy scalars or 0-d arrays.
    plain = {key: state[key].item() if getattr(state[key], "ndim", None) == 0 else state[key] for key in like}
    for key, value in plain.items():
        if type(value) is not type(like[key]) or (type(value) is int and value < 0):
            kind = "a whole number" if type(like[key]) is int else f"a {type(like[key]).__name__}"
            raise CheckpointError(f"The state's {key} is {repr(value)[:80]}, but must be {kind}.")
    return plain


def changed_settings(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Say in words which settings have another value in a saved state. The result is empty if none has."""
    return "; ".join(changed_entries(saved, settings))


def check_restore(
    saved: Mapping[str, Any], settings: Mapping[str, Any], data: Info | None, position: int | None, strict: bool | None
) -> None:
    """Refuse a state of other data or settings or, if `strict` is False, warn of it.

    Args:
        saved: A state that has passed `check_state`.
        settings: The entries that the state must share.
        data: None for a stream.
        position: The state's position in a mix, if it is known exactly. Amendments from there on may differ.
        strict: None for a loader that has no such argument, and is always strict.
    """
    if data is None:
        _report(_stream_changes(saved, settings), "", strict)
        return
    saved_data = SavedData(saved, data.description)
    data_changes, advice = saved_data.differences(position)
    changes = [*changed_entries(saved, settings), *data_changes]
    _report(changes, advice, strict)
    if not changes:
        _check_planned_amendments(saved_data, data.length, strict)
    # An amendment that the state does not know is checked as in a new run.
    known = set(saved_data.saved_amendments)
    refuse_flaws([flaw for number, flaw in data.amendment_flaws if saved_data.amendments[number] not in known])


def _stream_changes(saved: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    if saved.get("view") == settings.get("view"):
        return changed_entries(saved, settings)
    others = {key: value for key, value in settings.items() if key not in STREAM_ENTRIES}
    return [*changed_entries(saved, others), "the source had random access, and is now a stream"]


def _report(changes: list[str], advice: str, strict: bool | None) -> None:
    if not changes:
        return
    problem = f"The state belongs to other data or settings: {'; '.join(changes)}."
    if strict is None:
        raise CheckpointError(f"{problem} Change them back to resume.{advice}")
    if strict:
        raise CheckpointError(
            f"{problem} Change them back to resume exactly, or pass strict=False to go on from the same position with "
            f"other samples.{advice}"
        )
    warnings.warn(
        f"{problem} The run goes on from the same position, so samples may repeat or be left out.", stacklevel=4
    )


def _check_planned_amendments(data: SavedData, num_samples: int, strict: bool | None) -> None:
    """Refuse a mix that has lost an amendment which the saved run had yet to reach. Replacing one is deliberate."""
    current = set(data.amendments)
    missing = [at for at, change in data.saved_amendments if (at, change) not in current]
    if not missing:
        return
    problem = f"The state's mix was to be amended at {missing[0]:,}, and this one is not amended so."
    if strict is not False and len(data.amendments) < len(data.saved_amendments):
        raise CheckpointError(
            f"{problem} Add that amendment again. To cancel it, pass strict=False to load_state_dict, or put "
            f"amend({missing[0]}, num_samples={num_samples}) in its place."
        )
    warnings.warn(problem, stacklevel=4)


def check_global_batch(saved: Mapping[str, Any], global_batch: int) -> None:
    """Refuse to go on within an epoch under another batch, where Lightning would end that epoch too early or late."""
    before = notes_of(saved).global_batch
    if before not in (None, global_batch):
        raise CheckpointError(
            f"The global batch was {before} samples and is now {global_batch}. Lightning counts an epoch's batches "
            f"itself, so it would end this epoch at the wrong sample. Keep devices x local batch size at {before}, or "
            "resume from a checkpoint that was saved at the end of an epoch."
        )


def position_in(saved: Mapping[str, Any], data: Info) -> tuple[int, int]:
    """Return a saved position as an epoch and an offset in the data as it is now.

    A mix goes on after as many samples in all. Other data keeps the epoch and the offset.
    """
    epoch, offset, saved_length = (int(saved[key]) for key in ("epoch", "observation_offset", "num_samples"))
    if saved["view"] != STREAM_ENTRIES["view"] and offset > saved_length:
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
