"""GuideLoom: preprocess a corpus once into shards, read shuffled batches, and resume exactly."""

from typing import TYPE_CHECKING

from guideloom._util import lazy_names
from guideloom.dataset import (
    AsyncViewReader,
    CausalLMDataset,
    ConcatDataset,
    DocumentDataset,
    MixedDataset,
    PackedDataset,
    PackingReport,
    SequenceDataset,
    SourceReport,
    StreamDataset,
    Subset,
    Trace,
    View,
    ViewReader,
    block_causal_mask,
    flash_attention_arguments,
    segment_ids,
    train_validation_split,
)
from guideloom.errors import (
    CheckpointError,
    ClosedError,
    DatasetNotFoundError,
    FormatVersionError,
    GuideLoomError,
    ManifestError,
    MissingExtraError,
    ReadError,
    RecordError,
    SchemaError,
    ShardCorruptError,
    ShardExistsError,
    UnfinishedError,
    UnsafeDataError,
    WorkerError,
)
from guideloom.filesystem import Problem, convert, merge, verify
from guideloom.io import FsspecIO, MmapIO, PosixPreadIO, SeekIO
from guideloom.loader import BatchLoader, LoaderStats
from guideloom.shuffle import BlockShuffle, FeistelShuffler
from guideloom.storage import (
    AsyncDocumentReader,
    AsyncStreamReader,
    DocumentReader,
    DocumentStorage,
    Storage,
    StreamReader,
    StreamStorage,
    StreamWithMetaStorage,
    Writer,
    open_storage,
)
from guideloom.storage_format import (
    DocumentJsonFormat,
    DocumentMsgpackFormat,
    DocumentNumpyFormat,
    DocumentPickleFormat,
    StreamNumpyFormat,
    StreamSpanFormat,
)
from guideloom.types import Backend, DocumentStorageFormat, StreamStorageFormat, StreamWithMetaStorageFormat

if TYPE_CHECKING:
    from guideloom.config import DataConfig as DataConfig
    from guideloom.config import build_dataloader as build_dataloader
    from guideloom.config import collate_batch as collate_batch
    from guideloom.config import infinite_batches as infinite_batches
    from guideloom.pytorch import StatefulDataLoader as StatefulDataLoader
    from guideloom.text import DataPipeline as DataPipeline

__version__ = "0.1.0"

__all__ = [
    "AsyncDocumentReader",
    "AsyncStreamReader",
    "AsyncViewReader",
    "Backend",
    "BatchLoader",
    "BlockShuffle",
    "CausalLMDataset",
    "CheckpointError",
    "ClosedError",
    "ConcatDataset",
    "DatasetNotFoundError",
    "DocumentDataset",
    "DocumentJsonFormat",
    "DocumentMsgpackFormat",
    "DocumentNumpyFormat",
    "DocumentPickleFormat",
    "DocumentReader",
    "DocumentStorage",
    "DocumentStorageFormat",
    "FeistelShuffler",
    "FormatVersionError",
    "FsspecIO",
    "GuideLoomError",
    "LoaderStats",
    "ManifestError",
    "MissingExtraError",
    "MixedDataset",
    "MmapIO",
    "PackedDataset",
    "PackingReport",
    "PosixPreadIO",
    "Problem",
    "ReadError",
    "RecordError",
    "SchemaError",
    "SeekIO",
    "SequenceDataset",
    "ShardCorruptError",
    "ShardExistsError",
    "SourceReport",
    "Storage",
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
    "WorkerError",
    "Writer",
    "block_causal_mask",
    "convert",
    "flash_attention_arguments",
    "merge",
    "open_storage",
    "segment_ids",
    "train_validation_split",
    "verify",
]

# These load at first use: they need an extra, or would slow down every other program's start.
_LAZY = {
    "DataConfig": "config",
    "DataPipeline": "text",
    "StatefulDataLoader": "pytorch",
    "build_dataloader": "config",
    "collate_batch": "config",
    "infinite_batches": "config",
    **{package: package for package in ("config", "corpus", "data", "pytorch", "text")},
}
__getattr__ = lazy_names(__name__, _LAZY)
