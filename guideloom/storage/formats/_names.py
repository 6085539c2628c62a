"""The names under which the built-in formats are stored. Any other class, a subclass too, is stored as "custom"."""

from guideloom.storage.formats._arrays import DocumentNumpyFormat
from guideloom.storage.formats._fields import DocumentFieldsFormat
from guideloom.storage.formats._objects import DocumentJsonFormat, DocumentMsgpackFormat, DocumentPickleFormat
from guideloom.storage.formats._streams import StreamNumpyFormat, StreamSpanFormat

FORMAT_NAMES: dict[type, str] = {
    StreamNumpyFormat: "numpy",
    StreamSpanFormat: "spans",
    DocumentPickleFormat: "pickle",
    DocumentJsonFormat: "json",
    DocumentMsgpackFormat: "msgpack",
    DocumentNumpyFormat: "arrays",
    DocumentFieldsFormat: "fields",
}
