"""The entries that a state has for its data: writing them, and comparing those of any version with a view.

A state's keys are fixed for good, since `torch.distributed.checkpoint` fails on a key that a stored state lacks.
Whatever a state must learn therefore goes inside the string `view`.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from guideloom.errors import CheckpointError
from guideloom.views._descriptions import Description
from guideloom.views.states._changes import amendments_of, tree_changes
from guideloom.views.states._tree import StateNotes, Tree, read_tree, tree_of, tree_text
from guideloom.views.states._version_1 import amendments_in_text, differences_in_text, notes_in_text
from guideloom.views.states._wording import Differences, worded

STATE_VERSION = 2
STREAM_ENTRIES: Mapping[str, Any] = MappingProxyType({"view": "stream", "data_fingerprint": "", "num_samples": 0})

_NO_NOTES = StateNotes()


def data_entries(data: Description, notes: StateNotes = _NO_NOTES) -> dict[str, Any]:
    """Return the entries that a state has for its data."""
    return {"view": tree_text(data, notes), "data_fingerprint": data.fingerprint, "num_samples": data.length}


def version_of(state: Mapping[str, Any]) -> int:
    """Return a state's version, and refuse one from a later release."""
    version = state.get("version", 1)
    version = version.item() if getattr(version, "ndim", None) == 0 else version
    if not isinstance(version, int):
        raise CheckpointError(f"The state's version is {repr(version)[:80]}, but must be a whole number.")
    if version > STATE_VERSION:
        raise CheckpointError(
            f"The state has version {version}, but this release reads up to {STATE_VERSION}. Upgrade GuideLoom."
        )
    return version


def notes_of(state: Mapping[str, Any]) -> StateNotes:
    tree = _tree_in(state)
    return tree.notes if tree else notes_in_text(state)


def changes_between(then: Description, now: Description) -> str:
    """Say in words how two descriptions differ. The result is empty if a state of one restores into the other."""
    if data_entries(then) == data_entries(now):
        return ""
    return "; ".join(SavedData({"version": STATE_VERSION, **data_entries(then)}, now).differences(None).changes)


def changes_below_maps(state: Mapping[str, Any], data: Description) -> str:
    """Say in words how the view of a loader's present state differs from a description, apart from outer maps."""
    changes = tree_changes(_below_maps(read_tree(state["view"])), _below_maps(tree_of(data)), None)
    return "; ".join(worded(changes).changes) if changes else ""


def _below_maps(tree: Tree) -> Tree:
    while tree.root.kind in ("map", "random_map"):
        tree = tree._replace(root=tree.root.sources[""])
    return tree


class SavedData:
    """What a state says about its data, beside the data as it is now.

    `saved_amendments` and `amendments` are those of the outermost mix, each as its position and a hash.
    """

    def __init__(self, state: Mapping[str, Any], data: Description) -> None:
        self._state, self._data = state, data
        self._saved_tree, self._tree = _tree_in(state), tree_of(data)
        self.amendments = _amendments_in(self._tree)
        self.saved_amendments = (
            _amendments_in(self._saved_tree) if self._saved_tree else amendments_in_text(state["view"])
        )

    def differences(self, position: int | None) -> Differences:
        """Say what differs. Given the state's `position` in a mix, amendments from there on make no difference."""
        if self._state["view"] == STREAM_ENTRIES["view"]:
            return Differences(["the source was a stream, and now has random access"])
        if self._saved_tree is None:
            return differences_in_text(self._state, self._data, position)
        if changes := tree_changes(self._saved_tree, self._tree, position):
            return worded(changes)
        # The tree has only the beginning of each hash, and a state may have been pieced together from two.
        entries: dict[str, Any] = {"data_fingerprint": self._data.fingerprint}
        if self.saved_amendments == self.amendments:
            entries["num_samples"] = self._data.length
        return Differences(changed_entries(self._state, entries))


def changed_entries(state: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Word each of the `current` entries that has another value in a state. Values are compared whole."""
    return [f"{key} was {state[key]!r} and is now {now!r}" for key, now in current.items() if state[key] != now]


def _tree_in(state: Mapping[str, Any]) -> Tree | None:
    """Read a state's tree. A state of version 1 has none, and neither has that of a stream."""
    view = state.get("view", STREAM_ENTRIES["view"])
    if version_of(state) < 2 or view == STREAM_ENTRIES["view"]:
        return None
    return read_tree(str(view))


def _amendments_in(tree: Tree) -> list[tuple[int, str]]:
    return [(amendment.settings["at"], amendment.data) for amendment in amendments_of(tree.root)[1]]
