# ruff: noqa
from guideloom.storage.reading import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
