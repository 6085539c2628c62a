"""Stand-ins for the formats that run code, so that their data can be counted, described and selected without it."""

from typing import Any, NoReturn

from guideloom.errors import SchemaError
from guideloom.storage.formats._base import DocumentStorageFormat, StreamWithMetaStorageFormat


def _cannot_decode() -> SchemaError:
    return SchemaError(
        "This storage was opened with decode=False, and its records are pickles or in a format of your own. To read "
        "or write them, open it with allow_pickle=True or with your storage_format."
    )


class UndecodedDocuments(DocumentStorageFormat[Any, Any]):
    def pack(self, data: Any) -> NoReturn:
        raise _cannot_decode()

    def unpack(self, encoded_data: memoryview, shard: int) -> NoReturn:
        raise _cannot_decode()


class UndecodedSpans(StreamWithMetaStorageFormat[Any, Any, Any]):
    def pack_spans(self, data: Any) -> NoReturn:
        raise _cannot_decode()

    def unpack(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise _cannot_decode()
