"""Stand-ins for the formats that run code, so that their data can be counted, described and selected without it."""

from typing import Any, NoReturn

from guideloom.errors import SchemaError
from guideloom.storage.formats._base import DocumentStorageFormat, StreamWithMetaStorageFormat


def _refuse(*_: Any) -> NoReturn:
    raise SchemaError(
        "This storage was opened with decode=False, and its records are pickles or in a format of your own. To read "
        "or write them, open it with allow_pickle=True or with your storage_format."
    )


class UndecodedDocuments(DocumentStorageFormat[Any, Any]):
    pack = unpack = _refuse


class UndecodedSpans(StreamWithMetaStorageFormat[Any, Any, Any]):
    pack_spans = unpack = _refuse
