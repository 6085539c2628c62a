"""The three kinds of storage, which differ in the formats that they take and the readers that they give."""

from typing import Any, TypeVar

from guideloom.storage._spec import StorageSpec
from guideloom.storage._storage import Selection, Storage, holding
from guideloom.storage.formats import DocumentStorageFormat, StreamStorageFormat, StreamWithMetaStorageFormat
from guideloom.storage.reading import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage.shards import Location, StorageKind

In = TypeVar("In")
Out = TypeVar("Out")


class _StorageOfRows(Storage[In, Out]):
    __slots__ = ()

    def sync_reader(self) -> StreamReader[Out]:
        """Make a reader, to use in a `with` block."""
        return StreamReader(self._spec.open_decoder)

    def async_reader(self) -> AsyncStreamReader[Out]:
        """Make a reader, to use in an `async with` block."""
        return AsyncStreamReader(self._spec.open_decoder)


class StreamStorage(_StorageOfRows[In, Out]):
    """Rows of one dtype, such as tokens, read at any position and length. Record boundaries are kept."""

    __slots__ = ()
    _kind_of_data = "stream"
    _format_base = StreamStorageFormat


class StreamWithMetaStorage(_StorageOfRows[In, Out]):
    """A stream whose rows fall into spans, each with metadata of any size that is stored once."""

    __slots__ = ()
    _kind_of_data = "stream_with_meta"
    _format_base = StreamWithMetaStorageFormat


class DocumentStorage(Storage[In, Out]):
    """Separate objects of any size, read by their number."""

    __slots__ = ()
    _kind_of_data = "documents"
    _format_base = DocumentStorageFormat

    def sync_reader(self) -> DocumentReader[Out]:
        """Make a reader, to use in a `with` block."""
        return DocumentReader(self._spec.open_decoder)

    def async_reader(self) -> AsyncDocumentReader[Out]:
        """Make a reader, to use in an `async with` block."""
        return AsyncDocumentReader(self._spec.open_decoder)


CLASSES: dict[StorageKind, type[Storage[Any, Any]]] = {
    "stream": StreamStorage,
    "stream_with_meta": StreamWithMetaStorage,
    "documents": DocumentStorage,
}


def storage_for(location: Location, storage_format: Any) -> Storage[Any, Any]:
    """Return the storage of the kind that takes a format."""
    for kind in CLASSES.values():
        if isinstance(storage_format, kind._format_base):
            return kind(location, storage_format)
    raise TypeError(f"storage_format must be a format, such as DocumentFieldsFormat(), not {storage_format!r}.")


def storage_from(spec: StorageSpec) -> Any:
    """Return the storage, or the selection, that holds a spec. This undoes `spec_of`."""
    return holding(CLASSES[spec.kind] if spec.chosen is None else Selection, spec)
