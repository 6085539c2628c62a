"""What is done to whole datasets: opening them, `verify`, `upgrade`, `merge` and `convert`."""

from guideloom._shards import VALIDATION, Problem, Shards, refuse_guideloom1
from guideloom.filesystem._commands import convert, merge, upgrade
from guideloom.filesystem._open import find_parent, open_at
from guideloom.filesystem._verify import verify

__all__ = ["Problem", "convert", "merge", "upgrade", "verify"]

FileSystemDocument = FileSystemStream = Shards  # Private, but importable in 0.1.0.
