"""What a loader's state says about its data, and how a saved state differs from the view that it is restored into.

Start with `_saved`, which reads a state of any version. `_tree` is the stored form, and `_changes` compares two trees.
"""

from guideloom.views.states._positions import position_in_run, position_of
from guideloom.views.states._saved import (
    STATE_VERSION,
    STREAM_ENTRIES,
    SavedData,
    changed_entries,
    changes_below_maps,
    changes_between,
    data_entries,
    notes_of,
    version_of,
)
from guideloom.views.states._tree import StateNotes
