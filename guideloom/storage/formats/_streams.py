"""Stream formats for dicts of arrays."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from guideloom._core import Ints, as_dtype
from guideloom.errors import RecordError, SchemaError
from guideloom.storage.formats._base import StreamStorageFormat, StreamWithMetaStorageFormat
from guideloom.storage.formats._objects import DocumentMsgpackFormat
from guideloom.storage.formats._rows import as_rows, join_fields, split_fields, stored_dtype

_METADATA = DocumentMsgpackFormat()


class StreamNumpyFormat(StreamStorageFormat[Any, Any, Any]):
    """Stores a dict of equally long arrays as rows with those fields, and reads them as a dict of views.

    With a dtype that has no fields, records and samples are plain arrays. A value that its field cannot hold is an
    error. `data_type` is for type checkers only.
    """

    def __init__(self, stream_dtype: DTypeLike, data_type: type | None = None) -> None:
        super().__init__(stored_dtype(as_dtype(stream_dtype)))

    def pack(self, data: Any) -> NDArray[Any]:
        """Check the fields and interleave them."""
        return as_rows(data, self.stream_dtype)

    def unpack(self, stream: NDArray[Any], shard_lengths: Ints, shards: Ints) -> Any:
        """Return a view of each field."""
        return split_fields(stream)


class StreamSpanFormat(StreamWithMetaStorageFormat[Mapping[str, Any], dict[str, Any], Any]):
    """Stores fields, as `StreamNumpyFormat` does, and `"spans": [(length, metadata), ...]` that cover their rows.

    A read gives the fields, `"spans"` (the metadata of each span that it touches) and `"span_index"` (each row's index
    into `"spans"`). Metadata is anything that `DocumentMsgpackFormat` stores.
    """

    def __init__(self, stream_dtype: DTypeLike) -> None:
        super().__init__(stored_dtype(as_dtype(stream_dtype)))
        names = self.stream_dtype.names
        if not names or {"spans", "span_index"} & set(names):
            raise SchemaError(
                f"StreamSpanFormat needs named fields other than 'spans' and 'span_index', such as "
                f"[('tokens', 'u2')], but stream_dtype is {self.stream_dtype}."
            )

    def pack_spans(self, data: Mapping[str, Any]) -> tuple[NDArray[Any], list[int], list[bytes]]:
        """Check the fields and encode each span's metadata."""
        try:
            fields = dict(data)
            spans = [(length, metadata) for length, metadata in fields.pop("spans")]
        except (KeyError, TypeError, ValueError):
            raise RecordError("A record must be a dict of fields and 'spans', a list of (length, metadata).") from None
        payloads = encode_metadata([metadata for _, metadata in spans])
        return join_fields(fields, self.stream_dtype), [length for length, _ in spans], payloads

    def unpack(
        self,
        stream_data: NDArray[Any],
        document_shard: Ints,
        document_index: NDArray[np.int32],
        document_data: Sequence[memoryview],
    ) -> dict[str, Any]:
        """Return a view of each field, with the spans."""
        spans = _decode_metadata(document_data, document_shard)
        return {**split_fields(stream_data), "span_index": document_index, "spans": spans}


def encode_metadata(metadata: Sequence[Any]) -> list[bytes]:
    """Return each span's payload."""
    return _METADATA._pack_all(metadata)


def _decode_metadata(payloads: Sequence[memoryview], shards: Ints) -> list[Any]:
    return list(map(_METADATA.unpack, payloads, shards.tolist()))


def decode_joined_metadata(payloads: bytes, edges: Ints, shards: Ints) -> list[Any]:
    """Decode the payloads between these edges in one call: behind a header, they are a MessagePack array."""
    array = b"\xdd" + len(shards).to_bytes(4) + payloads[edges[0] : edges[-1]]
    try:
        return list(_METADATA.unpack(memoryview(array), 0))
    except RecordError:  # Decoding them one by one gives an error that names the right shard.
        return _decode_metadata([memoryview(payloads)[start:end] for start, end in pairwise(edges)], shards)
