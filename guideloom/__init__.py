"""GuideLoom: preprocess a corpus once into shards, read shuffled batches, and resume exactly."""

import importlib
from typing import TYPE_CHECKING, Any

from guideloom.dataset import *  # noqa: F403
from guideloom.errors import GuideLoomError as GuideLoomError
from guideloom.filesystem import *  # noqa: F403
from guideloom.io import *  # noqa: F403
from guideloom.loader import *  # noqa: F403
from guideloom.shuffle import *  # noqa: F403
from guideloom.storage import *  # noqa: F403
from guideloom.storage_format import *  # noqa: F403
from guideloom.types import *  # noqa: F403

if TYPE_CHECKING:
    from guideloom.pytorch import StatefulDataLoader as StatefulDataLoader

__version__ = "0.1.0"

# These load at first use: they need an extra, or would slow down every other program's start.
_LAZY = {"StatefulDataLoader": "pytorch", "DataPipeline": "text", "DataConfig": "config", "build_dataloader": "config"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"guideloom.{_LAZY[name]}"), name)
    if name in ("config", "corpus", "data", "pytorch", "text"):
        return importlib.import_module(f"guideloom.{name}")
    raise AttributeError(f"module 'guideloom' has no attribute {name!r}")
