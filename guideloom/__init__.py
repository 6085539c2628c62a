"""GuideLoom: preprocess a corpus once into shards, read shuffled batches, and resume exactly."""

from typing import TYPE_CHECKING

from guideloom import dataset, errors, filesystem, io, loader, shuffle, storage, storage_format
from guideloom._util import lazy_names
from guideloom.dataset import *
from guideloom.errors import *
from guideloom.filesystem import Problem as Problem
from guideloom.filesystem import merge as merge
from guideloom.filesystem import upgrade as upgrade
from guideloom.filesystem import verify as verify
from guideloom.io import *
from guideloom.loader import *
from guideloom.shuffle import *
from guideloom.storage import *
from guideloom.storage_format import *
from guideloom.types import Backend, DocumentStorageFormat, StreamStorageFormat, StreamWithMetaStorageFormat

if TYPE_CHECKING:
    from guideloom.config import DataConfig as DataConfig
    from guideloom.config import build_dataloader as build_dataloader
    from guideloom.config import collate_batch as collate_batch
    from guideloom.config import infinite_batches as infinite_batches
    from guideloom.corpus import convert as convert
    from guideloom.pytorch import StatefulDataLoader as StatefulDataLoader
    from guideloom.text import DataPipeline as DataPipeline

__version__ = "0.2.0"

# Each of these packages lists its public names in its own `__all__`.
__all__ = ["Backend", "DocumentStorageFormat", "StreamStorageFormat", "StreamWithMetaStorageFormat"]
__all__ += dataset.__all__ + filesystem.__all__ + io.__all__ + loader.__all__ + shuffle.__all__
__all__ += storage.__all__ + storage_format.__all__ + [name for name in vars(errors) if name.endswith("Error")]

# These load at first use: they need an extra, or would slow down every other program's start.
_LAZY = {
    **dict.fromkeys(("config", "DataConfig", "build_dataloader", "collate_batch", "infinite_batches"), "config"),
    **dict.fromkeys(("pytorch", "StatefulDataLoader"), "pytorch"),
    **dict.fromkeys(("text", "DataPipeline"), "text"),
    **dict.fromkeys(("corpus", "convert"), "corpus"),
    "data": "data",
}
__getattr__ = lazy_names(__name__, _LAZY)
