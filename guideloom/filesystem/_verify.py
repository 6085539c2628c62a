"""Reading a dataset to its last byte, to find everything that is wrong with it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import xxhash

from guideloom._shards import (
    HOLD,
    MANIFEST,
    Catalog,
    Directory,
    Listing,
    Location,
    PathLike,
    RowIndex,
    Shard,
    check_not_held,
    mixed_schemas,
    not_found,
    read_manifest,
    read_record,
    record_name,
)
from guideloom.errors import DatasetNotFoundError, FormatVersionError, GuideLoomError, ReadError, ShardCorruptError
from guideloom.io import REPAIR, DeniedError, scan_file
from guideloom.types import Backend

VALIDATION = "validation"  # The folder, within a dataset, where a build puts the documents that it holds out.


@dataclass(frozen=True)
class Problem:
    """One fault: the file that it is in, and a message that names the file and the way out."""

    path: str
    message: str


def verify(
    path: PathLike,
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Problem]:
    """Check a dataset's records, sizes, checksums and offsets, and return every problem: none if it is sound.

    Nothing is decoded, so this is safe on any data. Other tools' files have no checksums, so only their headers, sizes
    and indexes are checked. A build's held-out data, in `validation`, is checked too. `progress` is called with the
    bytes done and the total.
    """
    location = Location(path, storage_options)
    try:
        return _verify_ours(location, progress)
    except (DatasetNotFoundError, DeniedError):  # Some stores answer 403 for a manifest that is missing.
        from guideloom._layouts import foreign_problems

        found = foreign_problems(location, progress)
        if found is None:
            raise
    return [Problem(*problem) for problem in found]


def _verify_ours(location: Location, progress: Callable[[int, int], None] | None) -> list[Problem]:
    directory, backend = location.directory(), location.backend(scan=True)
    problems: list[Problem] = []
    shards = [(directory, shard) for shard in _committed_shards(Listing(directory), problems)]
    held_out = location.child(VALIDATION).directory()
    with _reporting(problems, held_out.path):
        if holds_a_dataset(held_out):
            shards += [(held_out, shard) for shard in _committed_shards(Listing(held_out), problems)]
    done, total = 0, sum(file.size for _, shard in shards for file in shard.files.values())
    for directory, shard in shards:
        for part, file in shard.files.items():
            with _reporting(problems, directory.file(shard.name(part))) as file_path:
                for position in accumulate(_check_file(backend, file_path, shard, part)):
                    if progress:
                        progress(done + position, total)
            done += file.size
    if progress:
        progress(done, total)
    return problems


def holds_a_dataset(directory: Directory) -> bool:
    try:
        return any(directory.read_many([MANIFEST, record_name(0)]))
    except ReadError:  # A server that hides its listing refuses a missing file.
        return False


@contextmanager
def _reporting(problems: list[Problem], path: str) -> Iterator[str]:
    try:
        yield path
    except FormatVersionError:
        raise
    except GuideLoomError as error:
        problems.append(Problem(path, str(error)))
    except OSError as error:
        problems.append(Problem(path, f"{path} cannot be read: {error}"))


def _committed_shards(listing: Listing, problems: list[Problem]) -> list[Shard]:
    """Check the manifest and the commit records against each other, and return the shards that readers would use."""
    directory, manifest = listing.directory, None
    with _reporting(problems, directory.file(HOLD)):
        check_not_held(directory)
    with _reporting(problems, directory.file(MANIFEST)):
        manifest = read_manifest(directory)
    sealed = {shard.number: shard for shard in manifest.shards} if manifest else {}
    for name, error in (listing.unfinished() | listing.gaps(len(sealed))).items():
        problems.append(Problem(directory.file(name), str(error)))
    problems += [Problem(rewrite.marker, str(rewrite.error())) for rewrite in listing.rewrites()]
    shards, first = dict(sealed), manifest
    for number in sorted(listing.committed):
        with _reporting(problems, directory.file(record_name(number))) as path:
            record = read_record(directory, number)
            if record is None:
                raise ShardCorruptError(f"{path} is missing. {REPAIR}")
            shards.setdefault(number, record.shards[0])
            first = first or record
            _compare(path, record, first, sealed)
    if not shards and not problems:
        raise not_found(directory)
    return list(shards.values())


def _compare(path: str, record: Catalog, first: Catalog, sealed: dict[int, Shard]) -> None:
    shard = record.shards[0]
    if record.schema != first.schema:
        raise mixed_schemas(path, record, first)
    if sealed and sealed.get(shard.number) != shard:
        raise ShardCorruptError(
            f"{path} is not what {MANIFEST} lists. If the record is right, delete the manifest and call seal()."
        )


def _check_file(backend: Backend, path: str, shard: Shard, part: str) -> Iterator[int]:
    """Read one file, yielding the size of each chunk, and raise if it is wrong."""
    file, digest = shard.files[part], xxhash.xxh3_64()
    offsets = _OffsetsCheck(shard, part) if part not in ("rows", "payloads", "origins") else None
    for chunk in scan_file(backend, path, file.size):
        digest.update(chunk)
        if offsets:
            offsets.add(np.frombuffer(chunk, "<i8"))
        yield len(chunk)
    if digest.hexdigest() != file.xxh3:
        raise ShardCorruptError(f"{path} does not match its checksum. {REPAIR}")
    if offsets and not offsets.is_sound():
        raise ShardCorruptError(f"{path} holds offsets that do not fit its shard. {REPAIR}")


class _OffsetsCheck:
    """Finds offsets that were written wrongly, by another program say, and so have a good checksum."""

    def __init__(self, shard: Shard, part: str) -> None:
        self._indexed = part in ("offsets", "spans")
        self._count = shard.records if part in ("offsets", "origin_offsets") else shard.spans
        self._total = shard.rows if self._indexed else shard.files[part.replace("_offsets", "s")].size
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
