"""The built-in formats. Write your own on the base classes in `guideloom.types`."""

from guideloom.storage_format._arrays import DocumentNumpyFormat
from guideloom.storage_format._content import content_fields, packed, split_by, unpacked
from guideloom.storage_format._fields import DocumentFieldsFormat
from guideloom.storage_format._objects import DocumentJsonFormat, DocumentMsgpackFormat, DocumentPickleFormat
from guideloom.storage_format._rows import (
    as_bytes,
    as_rows,
    cast,
    join_fields,
    only_field,
    read_as,
    split_fields,
    stored_dtype,
    token_field,
)
from guideloom.storage_format._streams import StreamNumpyFormat, StreamSpanFormat

__all__ = [
    "DocumentFieldsFormat",
    "DocumentJsonFormat",
    "DocumentMsgpackFormat",
    "DocumentNumpyFormat",
    "DocumentPickleFormat",
    "StreamNumpyFormat",
    "StreamSpanFormat",
]
