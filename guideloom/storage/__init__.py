"""A storage joins a format to shard files. It is a small description; its readers and writers hold the resources."""

from guideloom.storage._open import open_storage
from guideloom.storage._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage._storages import DocumentStorage, StreamStorage, StreamWithMetaStorage
from guideloom.storage._writer import Writer

__all__ = [
    "AsyncDocumentReader",
    "AsyncStreamReader",
    "DocumentReader",
    "DocumentStorage",
    "StreamReader",
    "StreamStorage",
    "StreamWithMetaStorage",
    "Writer",
    "open_storage",
]
