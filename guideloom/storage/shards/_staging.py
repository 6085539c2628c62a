"""The files of a shard while they grow. No descriptor outlives a flush, so any number can be in progress."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._core.kernels import BLOCK, block_checksums
from guideloom.storage.shards import _disk
from guideloom.storage.shards._catalog import INDEX_STRIDE, PARTS, File, Shard, parts_in

_LARGE = 256 * 1024  # Buffers of this size go straight to the file, without a copy.
_PER_ITEM = 100  # About what Python spends on keeping one buffer and its length.


class BlockChecksums:
    """Follows a file as it grows, and works out the CRC32C of each of its blocks."""

    def __init__(self) -> None:
        self._whole = bytearray()  # The checksums of the blocks that are complete.
        self._rest = b""  # The bytes after those.

    def add(self, data: Any) -> None:
        view = memoryview(data)
        missing = -len(self._rest) % BLOCK
        self._rest += view[:missing]
        if view := view[missing:]:
            end = len(view) - len(view) % BLOCK
            self._whole += block_checksums(self._rest) + block_checksums(view[:end])
            self._rest = bytes(view[end:])

    def stored(self) -> bytes:
        """Return them as the part "checksums" holds them."""
        return bytes(self._whole) + block_checksums(self._rest)


class StagedFile:
    """A file and its checksums. With an empty path, nothing is written and only those are worked out."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: list[bytes] = []
        self._size = 0
        self._hash = xxhash.xxh3_64()
        self.blocks = BlockChecksums()

    def add(self, data: Any) -> None:
        """Take a contiguous array or a view of bytes, which its owner may change afterwards."""
        if data.nbytes < _LARGE:
            owner = data.obj if type(data) is memoryview else None
            is_all_of_bytes = type(owner) is bytes and len(owner) == data.nbytes  # Those cannot change.
            self._waiting.append(owner if is_all_of_bytes else data.tobytes())  # type: ignore[arg-type]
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
        if self.path:
            _disk.append(self.path, data, self._size)
        self._hash.update(data)
        self.blocks.add(data)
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
    """A growing table of offsets. Append the items' lengths to `lengths`."""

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


class StagedShard:
    """One shard in progress. With no folder, nothing is written, and `finish` tells what the shard would be."""

    def __init__(self, folder: str | None, parts: Sequence[str]) -> None:
        self.rows = self.records = 0
        self.failed = False
        self.files: dict[str, StagedFile] = {}
        self._offsets: dict[str, StagedOffsets] = {}  # Those of `files` that are tables of offsets.
        self._prefix = folder and os.path.join(folder, os.urandom(8).hex())
        self._begin(parts)

    def _begin(self, parts: Sequence[str]) -> None:
        for part in parts:
            path = f"{self._prefix}.{part}" if self._prefix else ""
            if PARTS[part].items:
                self.files[part] = self._offsets[part] = StagedOffsets(path, indexed=PARTS[part].indexed)
            else:
                self.files[part] = StagedFile(path)

    def add(
        self,
        rows: Any,
        lengths: Sequence[int],
        spans: Sequence[int] = (),
        payloads: Sequence[memoryview] = (),
        origins: Sequence[bytes] | None = None,
    ) -> int:
        """Append records, and return about how many more bytes wait in memory until the next `flush`."""
        self.files["rows"].add(rows)
        self._offsets["offsets"].lengths += lengths
        buffered: int = rows.nbytes + _PER_ITEM * (1 + len(lengths) + len(spans))
        if spans:
            self._offsets["spans"].lengths += spans
            buffered += self._add_items("payload_offsets", payloads)
        if origins is not None and "origins" not in self.files:
            self._begin(parts_in("origins"))
            self._offsets["origin_offsets"].lengths += [0] * self.records
        if "origins" in self.files:
            buffered += self._add_items("origin_offsets", origins or [b""] * len(lengths))
        self.rows += len(rows)
        self.records += len(lengths)
        return buffered

    def _add_items(self, offsets: str, items: Sequence[bytes | memoryview]) -> int:
        joined = memoryview(b"".join(items))
        self.files[PARTS[offsets].points_into].add(joined)
        self._offsets[offsets].lengths += map(len, items)
        return len(joined)

    def flush(self) -> None:
        for file in self.files.values():
            file.flush()

    def finish(self, number: int) -> Shard:
        files = {part: file.finish() for part, file in self.files.items()}
        self._begin(["checksums"])
        for part in filter(files.__contains__, PARTS):
            self.files["checksums"].add(memoryview(self.files[part].blocks.stored()))
        files["checksums"] = self.files["checksums"].finish()
        spans = self._offsets["spans"].index.count if "spans" in files else 0
        return Shard(number, self.rows, self.records, self._offsets["offsets"].index.longest, spans, files)

    def discard(self) -> None:
        self.failed = True
        for file in self.files.values():
            with suppress(OSError):
                os.unlink(file.path)
