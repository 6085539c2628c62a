"""The files of a shard while they grow. No descriptor outlives a flush, so any number can be in progress."""

import os
from typing import Any

import numpy as np
import xxhash

from guideloom._support import Ints
from guideloom.filesystem._catalog import INDEX_STRIDE, File

_LARGE = 256 * 1024  # Buffers of this size go straight to the file, without a copy.


class StagedFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: list[bytes] = []
        self._size = 0
        self._hash = xxhash.xxh3_64()

    def add(self, data: Any) -> None:
        """Take a contiguous array or a view of bytes, which its owner may change afterwards."""
        if data.nbytes < _LARGE:
            self._waiting.append(data.tobytes())
        else:
            self.flush()
            self._write(data.view(np.uint8) if isinstance(data, np.ndarray) else data)

    def flush(self) -> None:
        if self._waiting:
            self._write(b"".join(self._waiting))
            self._waiting.clear()

    def finish(self) -> File:
        self.flush()
        if not self._size:
            self._write(b"")
        return File(self._size, self._hash.hexdigest())

    def _write(self, data: Any) -> None:
        # "r+b" fails if the file is gone, where "ab" would begin a new one that lacks the earlier bytes.
        with open(self.path, "r+b" if self._size else "wb") as stream:
            stream.seek(0, os.SEEK_END)
            stream.write(data)
        self._hash.update(data)
        self._size += len(data)


class RowIndex:
    """Follows a table of offsets as it grows, and notes which item holds every `INDEX_STRIDE`th row."""

    def __init__(self) -> None:
        self.count = self.total = self.longest = 0
        self._entries: list[Ints] = []

    def add(self, ends: Ints) -> None:
        if len(ends):
            rows = np.arange(self.total + -self.total % INDEX_STRIDE, ends[-1], INDEX_STRIDE)
            self._entries.append(self.count + np.searchsorted(ends, rows, "right"))
            self.longest = max(self.longest, int(np.diff(ends, prepend=self.total).max()))
            self.count, self.total = self.count + len(ends), int(ends[-1])

    def entries(self) -> Ints:
        return np.concatenate([*self._entries, [self.count]]).astype("<i8")


class StagedOffsets(StagedFile):
    """Is given lengths, and stores where each item starts and ends."""

    def __init__(self, path: str, *, indexed: bool) -> None:
        super().__init__(path)
        self.lengths: list[int] = []
        self.index = RowIndex()
        self._indexed = indexed
        self._waiting.append(bytes(8))

    def flush(self) -> None:
        if self.lengths:
            ends = self.index.total + np.cumsum(self.lengths, dtype=np.int64)
            self.index.add(ends)
            self._waiting.append(ends.astype("<i8").tobytes())
            self.lengths.clear()
        super().flush()

    def finish(self) -> File:
        self.flush()
        if self._indexed:
            self._waiting.append(self.index.entries().tobytes())
        return super().finish()
