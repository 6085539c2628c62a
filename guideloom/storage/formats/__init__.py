"""Formats, which turn records into bytes or rows and back. `_base` has the classes that every format extends."""

from guideloom.storage.formats._arrays import DocumentNumpyFormat
from guideloom.storage.formats._base import DocumentStorageFormat, StreamStorageFormat, StreamWithMetaStorageFormat
from guideloom.storage.formats._content import content_fields, packed_content, split_by, unpacked_content
from guideloom.storage.formats._fields import DocumentFieldsFormat
from guideloom.storage.formats._names import FORMAT_NAMES
from guideloom.storage.formats._objects import DocumentJsonFormat, DocumentMsgpackFormat
from guideloom.storage.formats._rows import (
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
from guideloom.storage.formats._streams import (
    StreamNumpyFormat,
    StreamSpanFormat,
    decode_joined_metadata,
    encode_metadata,
)
from guideloom.storage.formats._undecoded import UndecodedDocuments, UndecodedSpans
