"""The base classes of formats, which users implement too."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from guideloom._core import as_dtype
from guideloom._io import Buffer
from guideloom.errors import RecordError

In = TypeVar("In")
Out = TypeVar("Out")
DType = TypeVar("DType")


class DocumentStorageFormat(ABC, Generic[In, Out]):
    """Turns one object into bytes and back."""

    @abstractmethod
    def pack(self, data: In) -> Buffer:
        """Encode one record."""

    @abstractmethod
    def unpack(self, encoded_data: memoryview, shard: int) -> Out:
        """Decode one record from a read-only view, which the result may keep."""


class StreamStorageFormat(ABC, Generic[In, Out, DType]):
    """Turns one object into rows of `stream_dtype`, and any run of rows into a sample."""

    def __init__(self, stream_dtype: DTypeLike) -> None:
        self.stream_dtype: np.dtype[Any] = as_dtype(stream_dtype)

    @abstractmethod
    def pack(self, data: In) -> NDArray[Any]:
        """Encode one record as a 1-D array."""

    @abstractmethod
    def unpack(self, stream: NDArray[Any], shard_lengths: NDArray[np.int64], shards: NDArray[np.int64]) -> Out:
        """Decode read-only rows, of which `shard_lengths[i]` in a row come from shard `shards[i]`."""


class StreamWithMetaStorageFormat(ABC, Generic[In, Out, DType]):
    """A stream format whose rows fall into spans, each with one payload of bytes.

    Implement `unpack`, and either `pack_spans` (fast) or both `size` and `pack` (row by row).
    """

    def __init__(self, stream_dtype: DTypeLike) -> None:
        self.stream_dtype: np.dtype[Any] = as_dtype(stream_dtype)

    def size(self, data: In) -> int:
        """Count the rows that `pack` will give."""
        raise NotImplementedError(f"{type(self).__name__} must define pack_spans, or both size and pack.")

    def pack(self, data: In) -> Generator[tuple[Hashable, Buffer | None], None, NDArray[Any]]:
        """Yield a key and a payload (or None) for each row, and return the rows.

        Adjacent rows with equal keys form a span, which takes the first row's payload.
        """
        raise NotImplementedError(f"{type(self).__name__} must define pack_spans, or both size and pack.")

    def pack_spans(self, data: In) -> tuple[NDArray[Any], Sequence[int] | NDArray[Any], Sequence[Buffer]]:
        """Encode one record as its rows, the length of each span, and each span's payload."""
        size, packer = self.size(data), self.pack(data)
        lengths: dict[Hashable, int] = {}
        payloads: list[Buffer] = []
        current: Hashable = object()
        while True:
            try:
                key, payload = next(packer)
            except StopIteration as finished:
                rows = finished.value
                break
            if key != current:
                if key in lengths:
                    raise RecordError(f"Key {key!r} comes back after another key. Give each span a key of its own.")
                current, lengths[key] = key, 0
                payloads.append(b"" if payload is None else memoryview(payload).tobytes())  # type: ignore[arg-type]
            lengths[current] += 1
        name = type(self).__name__
        if rows is None:
            raise RecordError(f"{name}.pack must end by returning the rows.")
        if sum(lengths.values()) != size:
            raise RecordError(f"{name}.size gave {size:,}, but pack yielded {sum(lengths.values()):,} times.")
        return rows, list(lengths.values()), payloads

    @abstractmethod
    def unpack(
        self,
        stream_data: NDArray[Any],
        document_shard: NDArray[np.int64],
        document_index: NDArray[np.int32],
        document_data: Sequence[memoryview],
    ) -> Out:
        """Decode a read: its rows, each payload's shard, each row's index into the payloads, and the payloads."""
