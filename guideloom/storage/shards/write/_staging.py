"""The files of a shard while they are written. A file is open only during a flush, so any number can be in progress."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from guideloom.storage.shards._catalog import FileEntry, ShardEntry
from guideloom.storage.shards._shard_files import PARTS, BlockChecksums, RowIndex, parts_in
from guideloom.storage.shards.directory import append_to_file

_LARGE = 256 * 1024  # Buffers of this size go straight to the file, without a copy.
_PER_ITEM = 100  # About what Python spends on keeping one buffer and its length.


class StagedFile:
    """A growing file and its checksums. With an empty path, only the checksums are computed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: list[bytes] = []
        self._size = 0
        self._hash = xxhash.xxh3_64()
        self.blocks = BlockChecksums()

    def add(self, data: Any) -> None:
        """Append a contiguous array or a view of bytes. The caller may change the buffer afterwards."""
        if data.nbytes < _LARGE:
            owner = data.obj if type(data) is memoryview else None
            is_all_of_bytes = type(owner) is bytes and len(owner) == data.nbytes  # Bytes cannot change.
            self._waiting.append(owner if is_all_of_bytes else data.tobytes())  # type: ignore[arg-type]
        else:
            self.flush()
            self._write(data.view(np.uint8) if isinstance(data, np.ndarray) else data)

    def flush(self) -> None:
        if self._waiting:
            self._write(b"".join(self._waiting))
            self._waiting.clear()

    def finish(self) -> FileEntry:
        """Write what is still waiting, and return what a catalog lists of the file."""
        self.flush()
        if not self._size:
            self._write(b"")
        return FileEntry(self._size, self._hash.hexdigest())

    def _write(self, data: Any) -> None:
        if self.path:
            append_to_file(self.path, data, self._size)
        self._hash.update(data)
        self.blocks.add(data)
        self._size += len(data)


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

    def finish(self) -> FileEntry:
        self.flush()
        if self._indexed:
            self._waiting.append(self.index.entries().tobytes())
        return super().finish()


class StagedShard:
    """One shard in progress. With no folder, nothing is written, and `finish` tells what the shard would be."""

    def __init__(self, folder: str | None, parts: Sequence[str]) -> None:
        self.rows = self.records = 0
        self.failed = False  # Once a write has failed, the shard must never be committed.
        self.files: dict[str, StagedFile] = {}
        self._offsets: dict[str, StagedOffsets] = {}  # The `files` that are tables of offsets.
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
        """Append payloads or origins, and their lengths to the part `offsets`. Return their size."""
        joined = memoryview(b"".join(items))
        self.files[PARTS[offsets].points_into].add(joined)
        self._offsets[offsets].lengths += map(len, items)
        return len(joined)

    def flush(self) -> None:
        for file in self.files.values():
            file.flush()

    def finish(self, number: int) -> ShardEntry:
        """Finish every file, add the file of block checksums, and return what a catalog lists of the shard."""
        files = {part: file.finish() for part, file in self.files.items()}
        self._begin(["checksums"])
        for part in filter(files.__contains__, PARTS):
            self.files["checksums"].add(memoryview(self.files[part].blocks.stored()))
        files["checksums"] = self.files["checksums"].finish()
        spans = self._offsets["spans"].index.count if "spans" in files else 0
        return ShardEntry(number, self.rows, self.records, self._offsets["offsets"].index.longest, spans, files)

    def discard(self) -> None:
        """Delete the staged files."""
        self.failed = True
        for file in self.files.values():
            with suppress(OSError):
                os.unlink(file.path)
