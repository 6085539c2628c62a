"""GuideLoom: preprocess a corpus once into shards, read shuffled batches, and resume exactly.

Every public name is here, beside the place that defines it, or in `corpus`, `data`, `text`, `config` or `pytorch`.
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom._core.kernels import KERNELS
from guideloom._io._backend import Backend
from guideloom._io._url import without_secrets
from guideloom._io.local._mmap import MmapIO
from guideloom._io.local._positional import PosixPreadIO, SeekIO
from guideloom._io.remote._fsspec import FsspecIO
from guideloom.errors import (
    CheckpointError,
    ClosedError,
    ColumnError,
    DatasetNotFoundError,
    FormatVersionError,
    GuideLoomError,
    ManifestError,
    MissingExtraError,
    ReadError,
    RecipeError,
    RecordError,
    SchemaError,
    SelectionError,
    ShardCorruptError,
    ShardExistsError,
    UnfinishedError,
    UnsafeDataError,
    WorkerError,
)
from guideloom.loader._batch_loader import BatchLoader
from guideloom.loader._place import BatchPlace
from guideloom.loader._stats import LoaderStats
from guideloom.storage._kinds import DocumentStorage, StreamStorage, StreamWithMetaStorage
from guideloom.storage._open import open_storage
from guideloom.storage._storage import Selection, Storage
from guideloom.storage.columns._reports import JoinReport
from guideloom.storage.formats._arrays import DocumentNumpyFormat
from guideloom.storage.formats._base import DocumentStorageFormat, StreamStorageFormat, StreamWithMetaStorageFormat
from guideloom.storage.formats._fields import DocumentFieldsFormat
from guideloom.storage.formats._objects import DocumentJsonFormat, DocumentMsgpackFormat, DocumentPickleFormat
from guideloom.storage.formats._streams import StreamNumpyFormat, StreamSpanFormat
from guideloom.storage.maintain._merge import merge
from guideloom.storage.maintain._upgrade import upgrade
from guideloom.storage.maintain._verify import verify
from guideloom.storage.reading._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage.selecting._relink import relink
from guideloom.storage.shards.check._problems import Problem
from guideloom.storage.writing._writer import Writer
from guideloom.views._open_view import Trace
from guideloom.views._plain import DocumentDataset, StreamDataset
from guideloom.views._readers import AsyncViewReader, ViewReader
from guideloom.views._sequences import SequenceDataset
from guideloom.views._view import View
from guideloom.views.compose._concat import ConcatDataset
from guideloom.views.compose._split import train_validation_split
from guideloom.views.compose._subset import Subset
from guideloom.views.mix._mixed import MixedDataset, SourceReport
from guideloom.views.order._blocks import BlockShuffle
from guideloom.views.order._feistel import FeistelShuffler
from guideloom.views.order._lengths import LengthGrouped
from guideloom.views.tokens._attention import block_causal_mask, flash_attention_arguments, segment_ids
from guideloom.views.tokens._causal import CausalLMDataset
from guideloom.views.tokens._packed import PackedDataset, PackingReport
from guideloom.views.tokens._padded import PaddedDataset
from guideloom.views.tokens._preference import PreferenceDataset

if TYPE_CHECKING:
    from guideloom.config import DataConfig as DataConfig
    from guideloom.config import build_dataloader as build_dataloader
    from guideloom.config import collate_batch as collate_batch
    from guideloom.config import infinite_batches as infinite_batches
    from guideloom.corpus import convert as convert
    from guideloom.loader._bench import BenchTrial, bench
    from guideloom.pytorch import StatefulDataLoader as StatefulDataLoader
    from guideloom.storage.looking import Hit, Hits, StorageSummary, printable
    from guideloom.text import DataPipeline as DataPipeline
    from guideloom.views.looking import Explanation, Explanations, ViewSummary
    from guideloom.views.recipes import load_recipe, save_recipe

__version__ = "0.2.0"

__all__ = [
    "KERNELS",
    "AsyncDocumentReader",
    "AsyncStreamReader",
    "AsyncViewReader",
    "Backend",
    "BatchLoader",
    "BatchPlace",
    "BenchTrial",
    "BlockShuffle",
    "CausalLMDataset",
    "CheckpointError",
    "ClosedError",
    "ColumnError",
    "ConcatDataset",
    "DatasetNotFoundError",
    "DocumentDataset",
    "DocumentFieldsFormat",
    "DocumentJsonFormat",
    "DocumentMsgpackFormat",
    "DocumentNumpyFormat",
    "DocumentPickleFormat",
    "DocumentReader",
    "DocumentStorage",
    "DocumentStorageFormat",
    "Explanation",
    "Explanations",
    "FeistelShuffler",
    "FormatVersionError",
    "FsspecIO",
    "GuideLoomError",
    "Hit",
    "Hits",
    "JoinReport",
    "LengthGrouped",
    "LoaderStats",
    "ManifestError",
    "MissingExtraError",
    "MixedDataset",
    "MmapIO",
    "PackedDataset",
    "PackingReport",
    "PaddedDataset",
    "PosixPreadIO",
    "PreferenceDataset",
    "Problem",
    "ReadError",
    "RecipeError",
    "RecordError",
    "SchemaError",
    "SeekIO",
    "Selection",
    "SelectionError",
    "SequenceDataset",
    "ShardCorruptError",
    "ShardExistsError",
    "SourceReport",
    "Storage",
    "StorageSummary",
    "StreamDataset",
    "StreamNumpyFormat",
    "StreamReader",
    "StreamSpanFormat",
    "StreamStorage",
    "StreamStorageFormat",
    "StreamWithMetaStorage",
    "StreamWithMetaStorageFormat",
    "Subset",
    "Trace",
    "UnfinishedError",
    "UnsafeDataError",
    "View",
    "ViewReader",
    "ViewSummary",
    "WorkerError",
    "Writer",
    "bench",
    "block_causal_mask",
    "convert",
    "flash_attention_arguments",
    "load_recipe",
    "merge",
    "open_storage",
    "printable",
    "relink",
    "save_recipe",
    "segment_ids",
    "train_validation_split",
    "upgrade",
    "verify",
    "without_secrets",
]

# These load at first use: they need an extra, or would slow down every other program's start.
_LAZY = {
    **dict.fromkeys(("config", "DataConfig", "build_dataloader", "collate_batch", "infinite_batches"), "config"),
    **dict.fromkeys(("pytorch", "StatefulDataLoader"), "pytorch"),
    **dict.fromkeys(("text", "DataPipeline"), "text"),
    **dict.fromkeys(("corpus", "convert"), "corpus"),
    **dict.fromkeys(("BenchTrial", "bench"), "loader._bench"),
    **dict.fromkeys(("Hit", "Hits", "StorageSummary", "printable"), "storage.looking"),
    **dict.fromkeys(("Explanation", "Explanations", "ViewSummary"), "views.looking"),
    **dict.fromkeys(("load_recipe", "save_recipe"), "views.recipes"),
    "data": "data",
}
__getattr__ = lazy_names(__name__, _LAZY)


def __dir__() -> list[str]:
    """List the lazy names too, except those that need an extra: `help` fetches every name that is listed."""
    return sorted({*globals(), *__all__})
