"""What is done to whole datasets: opening them, `verify`, `upgrade`, `merge` and `convert`."""

from guideloom._shards import VALIDATION, Problem, Shards, refuse_guideloom1
from guideloom.filesystem._commands import convert, merge, upgrade, verify
from guideloom.filesystem._open import open_at

__all__ = ["Problem", "convert", "merge", "upgrade", "verify"]

FileSystemDocument = FileSystemStream = Shards  # Private, but importable in 0.1.0.
