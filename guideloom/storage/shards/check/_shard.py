"""The checks of one shard's files, which read them to their last byte."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from guideloom._io import REPAIR, Backend
from guideloom.errors import ManifestError, ShardCorruptError
from guideloom.storage.shards._catalog import ShardEntry, checked_chunks, decode_catalog
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import commit_record_name
from guideloom.storage.shards._shard_files import PARTS, BlockChecksums, RowIndex
from guideloom.storage.shards.check._problems import FileCheck
from guideloom.storage.shards.directory import Directory


def shard_checks(directory: Directory, backend: Backend, shard: ShardEntry) -> list[FileCheck]:
    """Return a check for each of a shard's files. They must be run in this order."""
    shard_check = _ShardCheck(backend, shard)
    paths = {part: directory.file(shard.name(part)) for part in PARTS if part in shard.files}
    return [FileCheck(path, shard.files[part].size, shard_check.file(path, part)) for part, path in paths.items()]


def is_shard_intact(location: Location, number: int) -> bool:
    """Say whether a shard is committed, and each of its files is the file that was committed."""
    directory = location.directory()
    backend = location.backend(scan=True)
    try:
        shard = decode_catalog(directory.read(commit_record_name(number)) or b"", "", number).shards[0]
        for part, file in shard.files.items():
            for _ in checked_chunks(backend, directory.file(shard.name(part)), file):
                pass
    except (ManifestError, ShardCorruptError, FileNotFoundError):
        return False
    return True


class _ShardCheck:
    """What the checks of one shard share. The block checksums come last, and are compared with the files before."""

    def __init__(self, backend: Backend, shard: ShardEntry) -> None:
        self._backend, self._shard = backend, shard
        self._sound_files = 0
        self._expected = xxhash.xxh3_64()  # A hash of the block checksums that the sound files should have.

    def file(self, path: str, part: str) -> Iterator[int]:
        """Read one file, yielding the size of each chunk, and raise if it is wrong."""
        return self._checksums(path) if part == "checksums" else self._data(path, part)

    def _data(self, path: str, part: str) -> Iterator[int]:
        shard = self._shard
        blocks = BlockChecksums()
        offsets = _OffsetsCheck(shard, part) if PARTS[part].items else None
        for chunk in checked_chunks(self._backend, path, shard.files[part]):
            if offsets:
                offsets.add(np.frombuffer(chunk, "<i8"))
            if "checksums" in shard.files:
                blocks.add(chunk)
            yield len(chunk)
        if offsets and not offsets.is_sound():
            raise ShardCorruptError(f"{path} holds offsets that do not fit its shard. {REPAIR}")
        self._sound_files += 1
        self._expected.update(blocks.stored())

    def _checksums(self, path: str) -> Iterator[int]:
        files = self._shard.files
        yield from map(len, checked_chunks(self._backend, path, files["checksums"]))
        if self._sound_files == len(files) - 1 and self._expected.hexdigest() != files["checksums"].xxh3:
            raise ShardCorruptError(
                f"{path} holds checksums that are not those of its shard, whose other files are sound. "
                "Delete it, and run `guideloom upgrade` on the dataset to make it anew."
            )


class _OffsetsCheck:
    """Finds offsets that were written wrongly, by another program say, and so have a good checksum."""

    def __init__(self, shard: ShardEntry, part: str) -> None:
        _, items, points_into, self._indexed = PARTS[part]
        self._count = getattr(shard, items)
        self._total = shard.rows if points_into == "rows" else shard.files[points_into].size
        self._longest = shard.longest if part == "offsets" else None
        self._index = RowIndex()  # As the offsets give it.
        self._stored_index = xxhash.xxh3_64()  # A hash of the row index in the file.
        self._seen = 0
        self._rising = True

    def add(self, values: Any) -> None:
        """Take the next integers of the file, which holds the offsets and then any row index."""
        entries = values[: max(0, self._count + 1 - self._seen)]
        self._stored_index.update(values[len(entries) :].tobytes())
        if not self._seen:
            self._rising = entries[0] == 0
            entries = entries[1:]
        self._seen += len(values)
        self._rising &= ((entries >= 0) & (entries <= self._total)).all()
        self._rising &= (np.diff(entries, prepend=self._index.total) >= 0).all()
        if self._rising:
            self._index.add(entries)

    def is_sound(self) -> bool:
        index = self._index
        return bool(
            self._rising
            and index.total == self._total
            and self._longest in (None, index.longest)
            and (not self._indexed or self._stored_index.digest() == xxhash.xxh3_64_digest(index.entries().tobytes()))
        )
