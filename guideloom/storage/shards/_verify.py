"""Reading a dataset to its last byte, to find everything that is wrong with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from guideloom._core import Progress
from guideloom._io import REPAIR, Backend, scan_file
from guideloom.errors import FormatVersionError, GuideLoomError, ShardCorruptError
from guideloom.storage.shards._catalog import PARTS, Catalog, File, Shard, checksum_mismatch
from guideloom.storage.shards._directory import INCOMPLETE, MANIFEST, VALIDATION, Directory, record_name
from guideloom.storage.shards._listing import Listing
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._manifest import mixed_schemas, not_found, read_manifest, read_record, refuse_incomplete
from guideloom.storage.shards._shards import ShardTable, table_of
from guideloom.storage.shards._staging import BlockChecksums, RowIndex


@dataclass(frozen=True)
class Problem:
    """One defect: the file that it is in, and a message that names the file and the remedy."""

    path: str
    message: str


class Verification:
    """Runs checks that raise, on files of any layout, and collects their errors as problems."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    @contextmanager
    def checking(self, path: str) -> Iterator[str]:
        """Turn an error in the block into a problem of this file."""
        try:
            yield path
        except FormatVersionError:
            raise
        except GuideLoomError as error:
            self.problems.append(Problem(path, str(error)))
        except OSError as error:
            self.problems.append(Problem(path, f"{path} cannot be read: {error}"))

    def scan(self, checks: Sequence[tuple[str, int, Iterator[int]]], progress: Progress | None) -> None:
        """Run each (path, size, check). A check is a generator, which yields the size of every chunk that it reads."""
        done, total = 0, sum(size for _, size, _ in checks)
        for path, size, check in checks:
            with self.checking(path):
                for position in accumulate(check):
                    if progress:
                        progress(done + position, total)
            done += size
        if progress:
            progress(done, total)


def verify_dataset(
    location: Location, progress: Progress | None = None
) -> tuple[list[Problem], list[tuple[Location, ShardTable]]]:
    """Check a dataset in our own format, and its held-out data. Return the problems or, if there are none, both."""
    verification, backend = Verification(), location.backend(scan=True)
    held_out = location.child(VALIDATION)
    datasets = [(location, _committed(location.directory(), verification))]
    with verification.checking(held_out.path):
        if held_out.holds_dataset():
            datasets.append((held_out, _committed(held_out.directory(), verification)))
    checks = []
    for place, catalog in datasets:
        directory = place.directory()
        for shard in catalog.shards if catalog else ():
            check = _ShardCheck(backend, shard)
            for part in filter(shard.files.__contains__, PARTS):
                path = directory.file(shard.name(part))
                checks.append((path, shard.files[part].size, check.file(path, part)))
    verification.scan(checks, progress)
    if verification.problems:
        return verification.problems, []
    return [], [(place, table_of(place.directory(), catalog)) for place, catalog in datasets if catalog]


def _committed(directory: Directory, verification: Verification) -> Catalog | None:
    """Check the manifest and the commit records against each other, and return the shards that readers would use."""
    listing, problems, manifest = Listing(directory), verification.problems, None
    with verification.checking(directory.file(INCOMPLETE)):
        refuse_incomplete(directory)
    with verification.checking(directory.file(MANIFEST)):
        manifest = read_manifest(directory)
    sealed = {shard.number: shard for shard in manifest.shards} if manifest else {}
    errors = listing.unfinished() | listing.gaps(len(sealed)) | listing.rewrites() | listing.unclosed()
    for name, error in errors.items():
        problems.append(Problem(directory.file(name), str(error)))
    shards, first = dict(sealed), manifest
    for number in sorted(listing.committed):
        with verification.checking(directory.file(record_name(number))) as path:
            record = read_record(directory, number)
            if record is None:
                raise ShardCorruptError(f"{path} is missing. {REPAIR}")
            shards.setdefault(number, record.shards[0])
            first = first or record
            _compare(path, record, first, sealed)
            if "checksums" not in shards[number].files:  # An upgrade that was stopped may have reached the record.
                shards[number] = record.shards[0]
    if not shards and not problems:
        raise not_found(directory)
    return Catalog(first.schema, list(shards.values())) if first else None


def _compare(path: str, record: Catalog, first: Catalog, sealed: dict[int, Shard]) -> None:
    shard = record.shards[0]
    if record.schema != first.schema:
        raise mixed_schemas(path, record, first)
    listed = sealed.get(shard.number)
    if sealed and (listed is None or listed.without_checksums() != shard.without_checksums()):
        raise ShardCorruptError(
            f"{path} is not what {MANIFEST} lists. If the record is right, delete the manifest and call seal()."
        )


def checked_chunks(backend: Backend, path: str, file: File) -> Iterator[memoryview]:
    """Read a whole file, and raise at its end if it is not the one that was committed."""
    checksum = xxhash.xxh3_64()
    for chunk in scan_file(backend, path, file.size):
        checksum.update(chunk)
        yield chunk
    if checksum.hexdigest() != file.xxh3:
        raise checksum_mismatch(path)


class _ShardCheck:
    """The checks of one shard's files. They must run in the order of `PARTS`, which ends with the block checksums."""

    def __init__(self, backend: Backend, shard: Shard) -> None:
        self._backend, self._shard = backend, shard
        self._sound_files = 0
        self._expected = xxhash.xxh3_64()  # Of the block checksums that those files give.

    def file(self, path: str, part: str) -> Iterator[int]:
        """Read one file, yielding the size of each chunk, and raise if it is wrong."""
        return self._checksums(path) if part == "checksums" else self._data(path, part)

    def _data(self, path: str, part: str) -> Iterator[int]:
        shard, blocks = self._shard, BlockChecksums()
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

    def __init__(self, shard: Shard, part: str) -> None:
        _, items, points_into, self._indexed = PARTS[part]
        self._count = getattr(shard, items)
        self._total = shard.rows if points_into == "rows" else shard.files[points_into].size
        self._longest = shard.longest if part == "offsets" else None
        self._index, self._stored_index = RowIndex(), xxhash.xxh3_64()
        self._seen, self._rising = 0, True

    def add(self, values: Any) -> None:
        entries = values[: max(0, self._count + 1 - self._seen)]
        self._stored_index.update(values[len(entries) :].tobytes())
        if not self._seen:
            self._rising, entries = entries[0] == 0, entries[1:]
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
