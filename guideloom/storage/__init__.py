"""A storage joins a format to shard files. It is a small description; its readers and writers hold the resources."""

from guideloom._columns import JoinReport
from guideloom.storage._batches import WIDENED, ArrayBatch, Collate, LazyBatch, SampleBatch, unstacked
from guideloom.storage._bulk import JoinedRecords
from guideloom.storage._decoders import Decoder, Reads
from guideloom.storage._metadata import BUILD_FOLDER, TOKENIZER_FILE, Origin, stored_tokenizer
from guideloom.storage._open import open_storage, open_undecoded
from guideloom.storage._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage._relink import relink
from guideloom.storage._resource import AsyncResource, Resource, SyncResource
from guideloom.storage._selection import Selection
from guideloom.storage._storages import AnyStreamStorage, DocumentStorage, Storage, StreamStorage, StreamWithMetaStorage
from guideloom.storage._writer import Writer

__all__ = [
    "AsyncDocumentReader",
    "AsyncStreamReader",
    "DocumentReader",
    "DocumentStorage",
    "JoinReport",
    "Selection",
    "Storage",
    "StreamReader",
    "StreamStorage",
    "StreamWithMetaStorage",
    "Writer",
    "open_storage",
    "relink",
]
