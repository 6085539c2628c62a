"""What is done to whole datasets: `verify`, `merge` and `convert`."""

from guideloom._shards import Shards
from guideloom.filesystem._convert import convert
from guideloom.filesystem._merge import merge
from guideloom.filesystem._open import open_at, refuse_guideloom1
from guideloom.filesystem._verify import VALIDATION, Problem, verify

__all__ = ["Problem", "convert", "merge", "verify"]

FileSystemDocument = FileSystemStream = Shards  # Private, but importable in 0.1.0.
