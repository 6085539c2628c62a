"""The encoder of `write` and `convert`: records of any kind become bytes, by a storage format."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from guideloom._ingest.files import Records
from guideloom._ingest.tokenizers import digest
from guideloom.corpus.jobs import Advance
from guideloom.corpus.make.common._encoder import RecordEncoder
from guideloom.corpus.make.common._options import BuildOptions
from guideloom.corpus.make.common._summary import Tally
from guideloom.errors import RecordError
from guideloom.storage import spec_of, storage_for
from guideloom.storage.formats import DocumentFieldsFormat, StreamNumpyFormat, StreamSpanFormat, split_by
from guideloom.storage.shards import Location
from guideloom.storage.writing import EncodedRecords, Writer, checked_attributes


class FormatEncoder(RecordEncoder):
    """Stores the records that `read(split, advance)` yields. `settings` and `function_hash` stand for `read`."""

    def __init__(
        self,
        options: BuildOptions,
        storage_format: Any,
        *,
        read: Callable[[Any, Advance], Records],
        settings: dict[str, Any],
        function_hash: str,
        attributes: Mapping[str, Any] | None,
        id_field: str,
        runs_users_code: bool = False,
    ) -> None:
        self.id_field = id_field
        self.function_hash = function_hash
        self.runs_users_code = runs_users_code
        self._read = read
        self._settings = settings
        self._format = storage_format
        self._spec = spec_of(storage_for(options.output, storage_format))
        self._attributes, self.tokenizer_json = checked_attributes(attributes)
        self._keys_beside_rows = _keys_beside_rows(storage_format, [id_field, *options.keep.values()])

    def settings(self) -> dict[str, Any]:
        return {
            **self._settings,
            "storage_format": type(self._format).__name__,
            "the rows' type": str(self._spec.row_dtype),
            "the attributes' hash": digest(self._attributes),
            "id_field": self.id_field,
        }

    def records(self, split: Any, advance: Advance) -> Records:
        return self._read(split, advance)

    def prepare(self, record: Any) -> tuple[Any, int]:
        if self._keys_beside_rows and isinstance(record, Mapping):
            record = {name: value for name, value in record.items() if name not in self._keys_beside_rows}
        try:
            rows, lengths, spans, payloads = self._spec.encode(record)
        except RecordError:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise RecordError(f"its format cannot store it ({type(error).__name__}: {error})") from error
        # The record waits for its batch, and whatever yielded it may use its buffers again.
        rows = rows.copy() if isinstance(rows, np.ndarray) else _immutable(rows)
        return (rows, lengths, spans, list(map(_immutable, payloads))), rows.nbytes

    def encode(self, values: list[Any], tally: Tally) -> EncodedRecords:
        return EncodedRecords(values, np.array([len(rows) for rows, *_ in values]))

    def split_key(self, value: Any) -> Any:
        rows = value[0]
        if type(self._format) is DocumentFieldsFormat:
            return split_by(rows, self.id_field)
        return rows.view(np.uint8) if isinstance(rows, np.ndarray) else rows

    def writer(self, location: Location) -> Writer[Any]:
        return storage_for(location, self._format).sync_writer(overwrite=True, attributes=self._attributes)


def _keys_beside_rows(storage_format: Any, paths: Iterable[str]) -> set[str]:
    """Return the keys of a stream's record that are no fields of its rows. They go only to its origin and columns."""
    if type(storage_format) not in (StreamNumpyFormat, StreamSpanFormat) or not storage_format.stream_dtype.names:
        return set()
    keys = {key for path in paths for key in (path, path.partition(".")[0])}
    return keys - {*storage_format.stream_dtype.names, "spans"}


def _immutable(view: memoryview) -> memoryview:
    return view if type(view.obj) is bytes else memoryview(bytes(view))
