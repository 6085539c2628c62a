"""Checking and encoding one record, for each kind of storage."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from guideloom.errors import RecordError
from guideloom.storage.formats import as_bytes, as_rows
from guideloom.storage.shards import StorageKind

# Checked records, as shards take them: all their rows, each record's length, each span's length, each span's payload.
Encoded: TypeAlias = tuple[Any, Sequence[int], Sequence[int], Sequence[Any]]


def _encode_stream(storage_format: Any, dtype: np.dtype[Any], record: Any) -> Encoded:
    rows = as_rows(storage_format.pack(record), dtype)
    return rows, (len(rows),), (), ()


def _encode_spans(storage_format: Any, dtype: np.dtype[Any], record: Any) -> Encoded:
    rows, lengths, payloads = storage_format.pack_spans(record)
    rows = as_rows(rows, dtype)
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


def _encode_document(storage_format: Any, dtype: np.dtype[Any], record: Any) -> Encoded:
    encoded = as_bytes(storage_format.pack(record), "What pack returns")
    return encoded, (len(encoded),), (), ()


ENCODERS: dict[StorageKind, Callable[[Any, np.dtype[Any], Any], Encoded]] = {
    "stream": _encode_stream,
    "stream_with_meta": _encode_spans,
    "documents": _encode_document,
}
