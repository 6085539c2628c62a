"""The three storages."""

import operator
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import closing
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from guideloom._core import flag
from guideloom._core.kernels import WERE_NOT_BUILT
from guideloom._io import Backend
from guideloom.errors import DatasetNotFoundError, RecordError, SchemaError, ShardExistsError
from guideloom.storage._bulk import Encoded
from guideloom.storage._choosing import Choosing
from guideloom.storage._decoders import Decoder, DocumentDecoder, SpanDecoder, StreamDecoder
from guideloom.storage._metadata import checked_attributes
from guideloom.storage._open_shards import open_at
from guideloom.storage._readers import AsyncDocumentReader, AsyncStreamReader, DocumentReader, StreamReader
from guideloom.storage._writer import Writer
from guideloom.storage.formats import (
    DocumentFieldsFormat,
    DocumentJsonFormat,
    DocumentMsgpackFormat,
    DocumentNumpyFormat,
    DocumentPickleFormat,
    DocumentStorageFormat,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorageFormat,
    StreamWithMetaStorageFormat,
    as_bytes,
    as_rows,
    stored_dtype,
)
from guideloom.storage.shards import (
    AllRecords,
    Kind,
    Location,
    PathLike,
    RecordSource,
    Schema,
    Shards,
    describe_dtype,
    refuse_guideloom1,
    refuse_selection,
    seal,
)

In = TypeVar("In")
Out = TypeVar("Out")

# The names under which formats are stored. Any other class, a subclass too, is stored as "custom".
FORMAT_NAMES: dict[type, str] = {
    StreamNumpyFormat: "numpy",
    StreamSpanFormat: "spans",
    DocumentPickleFormat: "pickle",
    DocumentJsonFormat: "json",
    DocumentMsgpackFormat: "msgpack",
    DocumentNumpyFormat: "arrays",
    DocumentFieldsFormat: "fields",
}


def checked_backend(read_interface: Backend | None) -> Backend | None:
    if read_interface is not None and (isinstance(read_interface, type) or not isinstance(read_interface, Backend)):
        raise TypeError(f"read_interface must be a backend, such as PosixPreadIO(), not {read_interface!r}.")
    return read_interface


class Storage(Choosing[Out], Generic[In, Out]):
    """The base of the three storages and of `Selection`. Subclassing it is not supported."""

    _kind: Kind
    _format_base: ClassVar[type[Any]]
    _decoder: type[Decoder]
    # The layout and dtype given for other tools' files, or for ours if they are read as another type than they state.
    _foreign: tuple[str | None, DTypeLike | None] | None = None

    def __init__(
        self,
        storage_dir: PathLike | Location,
        storage_format: Any,
        read_interface: Backend | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(storage_format, self._format_base):
            raise TypeError(
                f"{type(self).__name__} needs an instance of a {self._format_base.__name__} as its storage_format, "
                f"not {storage_format!r}."
            )
        self._location = storage_dir if isinstance(storage_dir, Location) else Location(storage_dir, storage_options)
        self.storage_format, self.read_interface = storage_format, checked_backend(read_interface)
        self._check = flag("check", check)
        self._dtype = stored_dtype(np.dtype("u1" if self._kind == "documents" else storage_format.stream_dtype))

    @property
    def storage_dir(self) -> str:
        """Where the data lies."""
        return self._location.path

    @property
    def num_records(self) -> int:
        """The number of records."""
        with closing(self._open_records()) as records:
            return records.num_records

    @property
    def num_rows(self) -> int:
        """The number of their tokens, or other rows. For documents, that of their bytes."""
        with closing(self._open_records()) as records:
            return records.num_rows

    def sync_writer(self, overwrite: bool = False, *, attributes: Mapping[str, Any] | None = None) -> Writer[In]:
        """Make a writer. A committed shard is replaced only with `overwrite=True`, and then atomically.

        From a writer's first record until it is closed, opening the dataset raises `UnfinishedError`.

        `attributes` are JSON values that describe the whole dataset. Without them, new shards get those of shard 0.
        Their "tokenizer" is anything that `build` takes as one, or a dict, which is stored as it is.
        """
        location, overwrite = self._writable(), flag("overwrite", overwrite)
        checked, tokenizer_json = checked_attributes(attributes)
        return Writer(location, self._schema(checked), self._encode, overwrite, self.storage_format, tokenizer_json)

    def seal(self) -> None:
        """Write the manifest, once all writers are done: opening then takes one read, and a lost last shard shows."""
        seal(self._writable().directory())

    def _writable(self) -> Location:
        if self._foreign is not None and self._foreign[0] == "guideloom":
            raise ShardExistsError(f"{self.storage_dir} was opened as another type. To write to it, leave dtype out.")
        if self._foreign is not None:
            raise ShardExistsError(
                f"{self.storage_dir} holds another tool's files, which are read-only. "
                "Run `guideloom convert` to make a dataset that can be written to."
            )
        refuse_guideloom1(self._location)
        return self._location

    @abstractmethod
    def _encode(self, data: In) -> Encoded:
        """Encode one record, and check it in full."""

    def _schema(self, attributes: dict[str, Any] | None = None) -> Schema:
        format_name = FORMAT_NAMES.get(type(self.storage_format), "custom")
        return Schema(self._kind, describe_dtype(self._dtype), format_name, attributes or {})

    def _open_shards(self) -> Shards:
        layout, given = self._foreign or ("guideloom", None)
        if layout != "guideloom":
            return open_at(self._location, layout, given, self.read_interface)
        try:
            return self._location.open(self.read_interface, given, check=self._check)
        except DatasetNotFoundError as error:
            absent = error
        from guideloom.storage.foreign import open_guideloom1

        dtype = "u1" if self._kind == "documents" else self.storage_format.stream_dtype
        if shards := open_guideloom1(self._location, dtype, self.read_interface):
            return shards
        raise absent

    def _open_records(self) -> RecordSource:
        shards = self._open_shards()
        refuse_selection(shards.table.schema, self.storage_dir)
        return AllRecords(shards)

    def _open(self) -> Decoder:
        source = self._open_records()
        shards = source.shards
        if not shards.table.schema.accepts(self._schema()):
            source.close()
            raise SchemaError(
                f"{self.storage_dir} holds {shards.table.schema}, but this {type(self).__name__} reads "
                f"{self._schema()}. Use the class and dtype that wrote it, or let open_storage(path) choose them."
            )
        if WERE_NOT_BUILT and shards.table.parts["rows"].checksum_starts is not None:
            warnings.warn(
                "GuideLoom was installed without its C kernels, so checked reads are about ten times slower. Install "
                "GCC or Clang and Python's headers, and then GuideLoom again. GUIDELOOM_NO_KERNELS=1 hides this.",
                stacklevel=1,
            )
        return self._decoder(self.storage_dir, source, self.storage_format)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.storage_dir!r}, {type(self.storage_format).__name__})"


class AnyStreamStorage(Storage[In, Out]):
    def sync_reader(self) -> StreamReader[Out]:
        """Make a reader, to use in a `with` block."""
        return StreamReader(self._open)

    def async_reader(self) -> AsyncStreamReader[Out]:
        """Make a reader, to use in an `async with` block."""
        return AsyncStreamReader(self._open)


class StreamStorage(AnyStreamStorage[In, Out]):
    """Rows of one dtype, such as tokens, read at any position and length. Record boundaries are kept."""

    _kind, _format_base, _decoder = "stream", StreamStorageFormat, StreamDecoder

    def _encode(self, data: In) -> Encoded:
        rows = as_rows(self.storage_format.pack(data), self._dtype)
        return rows, (len(rows),), (), ()


class StreamWithMetaStorage(AnyStreamStorage[In, Out]):
    """A stream whose rows fall into spans, each with metadata of any size that is stored once."""

    _kind, _format_base, _decoder = "stream_with_meta", StreamWithMetaStorageFormat, SpanDecoder

    def _encode(self, data: In) -> Encoded:
        rows, lengths, payloads = self.storage_format.pack_spans(data)
        rows = as_rows(rows, self._dtype)
        payloads = [as_bytes(payload, "A span's payload") for payload in payloads]
        try:
            spans = list(map(operator.index, lengths))
        except TypeError as error:
            raise RecordError(f"Span lengths must be integers: {error}.") from None
        if sum(spans) != len(rows) or (spans and min(spans) < 0):
            raise RecordError(f"The span lengths {str(spans)[:80]} must add up to the record's {len(rows):,} rows.")
        if len(payloads) != len(spans):
            raise RecordError(f"The record has {len(spans):,} spans but {len(payloads):,} payloads. Give one for each.")
        return rows, (len(rows),), spans, payloads


class DocumentStorage(Storage[In, Out]):
    """Separate objects of any size, read by their number."""

    _kind, _format_base, _decoder = "documents", DocumentStorageFormat, DocumentDecoder

    def sync_reader(self) -> DocumentReader[Out]:
        """Make a reader, to use in a `with` block."""
        return DocumentReader(self._open)

    def async_reader(self) -> AsyncDocumentReader[Out]:
        """Make a reader, to use in an `async with` block."""
        return AsyncDocumentReader(self._open)

    def _encode(self, data: In) -> Encoded:
        encoded = as_bytes(self.storage_format.pack(data), "What pack returns")
        return encoded, (len(encoded),), (), ()
