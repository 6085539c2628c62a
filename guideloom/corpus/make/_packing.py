"""Turning records of any kind into bytes, by a storage format."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import Ints
from guideloom._ingest.files import Records
from guideloom._ingest.tokenizers import digest
from guideloom.corpus.make._job import Encoder
from guideloom.corpus.make._summary import Tally
from guideloom.errors import RecordError
from guideloom.storage import DocumentStorage, Origin, Storage, StreamStorage, StreamWithMetaStorage, Writer
from guideloom.storage.formats import (
    DocumentFieldsFormat,
    DocumentStorageFormat,
    StreamNumpyFormat,
    StreamSpanFormat,
    StreamStorageFormat,
    StreamWithMetaStorageFormat,
    split_by,
)
from guideloom.storage.shards import Location

_STORAGES: dict[type, Any] = {
    DocumentStorageFormat: DocumentStorage,
    StreamStorageFormat: StreamStorage,
    StreamWithMetaStorageFormat: StreamWithMetaStorage,
}


@dataclass(frozen=True)
class _Packed:
    """Records as their storage encoded them."""

    records: list[Any]
    lengths: Ints

    def __len__(self) -> int:
        return len(self.records)

    def where(self, chosen: NDArray[np.bool_]) -> "_Packed":
        return _Packed(list(compress(self.records, chosen.tolist())), self.lengths[chosen])


class FormatEncoder(Encoder):
    """Packs what `read(split, advance)` yields. `settings` are all else that decides those records."""

    def __init__(
        self,
        read: Callable[[Any, Callable[[int], None]], Records],
        settings: dict[str, Any],
        storage_format: Any,
        attributes: Mapping[str, Any] | None,
        id_field: str,
        kept: Iterable[str],
        function: str,
    ) -> None:
        self.function = function
        kinds = [kind for base, kind in _STORAGES.items() if isinstance(storage_format, base)]
        if not kinds:
            raise TypeError(f"storage_format must be a format, such as DocumentFieldsFormat(), not {storage_format!r}.")
        self._read, self._settings, self._format, self.id_field = read, settings, storage_format, id_field
        self._kind: type[Storage[Any, Any]] = kinds[0]
        self._storage = self._kind(".", storage_format)  # It only encodes, and never touches its directory.
        described = self._storage.sync_writer(attributes=attributes)
        self._attributes, self.tokenizer_json = described._schema.attributes, described._tokenizer_json
        # Rows have no place for what describes a whole record, so that goes to its origin and the columns alone.
        self._beside_rows: set[str] = set()
        if type(storage_format) in (StreamNumpyFormat, StreamSpanFormat) and storage_format.stream_dtype.names:
            named = {part for path in (id_field, *kept) for part in (path, path.partition(".")[0])}
            self._beside_rows = named - {*storage_format.stream_dtype.names, "spans"}

    def settings(self) -> dict[str, Any]:
        return {
            **self._settings,
            "storage_format": type(self._format).__name__,
            "the rows' type": str(self._storage._dtype),
            "the attributes' hash": digest(self._attributes),
            "id_field": self.id_field,
        }

    def records(self, split: Any, advance: Callable[[int], None]) -> Records:
        return self._read(split, advance)

    def writer(self, location: Location) -> Writer[Any]:
        return self._kind(location, self._format).sync_writer(overwrite=True, attributes=self._attributes)

    def prepare(self, record: Any, origin: Origin, tally: Tally) -> tuple[Any, int]:
        if self._beside_rows and isinstance(record, Mapping):
            record = {name: value for name, value in record.items() if name not in self._beside_rows}
        try:
            rows, lengths, spans, payloads = self._storage._encode(record)
        except RecordError:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise RecordError(f"its format cannot store it ({type(error).__name__}: {error})") from error
        # The record waits for its batch, and whatever yielded it may use its buffers again.
        rows = rows.copy() if isinstance(rows, np.ndarray) else _unchanging(rows)
        return (rows, lengths, spans, list(map(_unchanging, payloads))), rows.nbytes

    def encode(self, values: list[Any], tally: Tally) -> _Packed:
        return _Packed(values, np.array([len(rows) for rows, *_ in values]))

    def store(self, writer: Writer[Any], shard: int, records: _Packed, origins: list[Origin]) -> None:
        writer._extend_encoded(shard, records.records, origins)

    def content(self, value: Any) -> Any:
        rows = value[0]
        if type(self._format) is DocumentFieldsFormat:
            return split_by(rows, self.id_field)
        return rows.view(np.uint8) if isinstance(rows, np.ndarray) else rows


def _unchanging(view: memoryview) -> memoryview:
    return view if type(view.obj) is bytes else memoryview(bytes(view))
