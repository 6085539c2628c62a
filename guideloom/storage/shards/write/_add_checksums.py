"""Adding block checksums to a dataset in place, which is the work of `upgrade`. In each directory, in this order:

1. For each shard, its checksums file is published, and then its commit record, which now lists that file.
2. If there is a manifest, it is published anew.

Each step replaces one whole file, and no data file changes. So the dataset is sound wherever this stops, and readers
notice nothing. No marker is set, since a marker beside a commit record means a rewrite. So no lock keeps writers out:
an upgrade looks for writers before it publishes a file, and once more at the end.
"""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
import xxhash

from guideloom._core import Progress
from guideloom._io import DeniedError
from guideloom.errors import ManifestError, ShardCorruptError, UnfinishedError
from guideloom.storage.shards._catalog import Catalog, FileEntry, ShardEntry, checked_chunks, encode_catalog
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import (
    MANIFEST,
    SHARD_FILE,
    VALIDATION,
    commit_record_name,
    marker_name,
    published_as,
)
from guideloom.storage.shards._shard_files import PARTS, BlockChecksums
from guideloom.storage.shards.directory import (
    Listing,
    is_unfinished_rewrite,
    join_commit_records,
    raise_first,
    read_commit_record,
    read_manifest,
    refuse_incomplete,
)

_TRIES = 5  # To publish one file. A seal that runs meanwhile clears temporary files away.


def add_block_checksums(location: Location, progress: Progress) -> int:
    """Upgrade a dataset and its held-out data, and return how many shards changed. Both are checked first."""
    upgrades = [_Upgrade(location)]
    held_out = location.child(VALIDATION)
    if held_out.holds_dataset():
        upgrades.append(_Upgrade(held_out))
    done = 0
    total = sum(_data_size(shard) for upgrade in upgrades for shard in upgrade.found.shards)

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress(done, total)

    return sum(upgrade.run(advance) for upgrade in upgrades)


def _data_size(shard: ShardEntry) -> int:
    return sum(file.size for file in shard.without_checksums().files.values())


class _Upgrade:
    """The upgrade of one directory. The constructor refuses unfinished data, and writes nothing."""

    def __init__(self, location: Location) -> None:
        self._directory = location.directory()
        self._backend = location.backend(scan=True)
        self._pin = self._directory.pin()
        refuse_incomplete(self._directory)
        self._listing = Listing(self._directory)
        raise_first(self._listing.rewrites())  # A new commit record would make an unfinished rewrite look finished.
        sealed = read_manifest(self._directory)
        try:
            self.found = join_commit_records(self._listing, sealed)
        except ManifestError:
            if read_manifest(self._directory) != sealed:
                raise self._disturbed() from None
            raise
        self._is_sealed = sealed is not None
        self._changed: set[int] = set()

    def run(self, advance: Callable[[int], None]) -> int:
        """Return how many shards changed. `advance` is called with the size of each piece of data that is done."""
        shards = [self._upgrade_shard(shard, advance) for shard in self.found.shards]
        self._finish(Catalog(self.found.schema, shards))
        self._tidy()
        return len(self._changed)

    def _upgrade_shard(self, old: ShardEntry, advance: Callable[[int], None]) -> ShardEntry:
        if self._has_sound_checksums(old):
            advance(_data_size(old))
            return old
        self._refuse_read_only()
        checksums = self._compute_checksums(old, advance)
        file = FileEntry(len(checksums), xxhash.xxh3_64_hexdigest(checksums))
        new = msgspec.structs.replace(old, files={**old.files, "checksums": file})
        self._publish(new.name("checksums"), checksums, lambda: self._is_rewritten(old))
        if new != old:
            record = encode_catalog(Catalog(self.found.schema, [new]))
            self._publish(commit_record_name(new.number), record, lambda: self._is_rewritten(old))
        self._changed.add(new.number)
        return new

    def _has_sound_checksums(self, shard: ShardEntry) -> bool:
        if "checksums" not in shard.files:
            return False
        try:
            for _ in self._chunks(shard, "checksums"):
                pass
        except ShardCorruptError:
            return False
        return True

    def _compute_checksums(self, shard: ShardEntry, advance: Callable[[int], None]) -> bytes:
        stored = []
        for part in filter(shard.without_checksums().files.__contains__, PARTS):
            blocks = BlockChecksums()
            for chunk in self._chunks(shard, part):
                blocks.add(chunk)
                advance(len(chunk))
            stored.append(blocks.stored())
        return b"".join(stored)

    def _chunks(self, shard: ShardEntry, part: str) -> Iterator[memoryview]:
        return checked_chunks(self._backend, self._directory.file(shard.name(part)), shard.files[part])

    def _finish(self, catalog: Catalog) -> None:
        """Bring the manifest up to date, if there is one by now, and make sure that no writer came in between."""
        sealed = read_manifest(self._directory)
        if sealed is None or sealed == catalog:
            if self._was_written_to():
                raise self._disturbed()
            return
        self._publish(MANIFEST, encode_catalog(catalog), self._was_written_to)
        if self._was_written_to():  # That writer had deleted the manifest, and ours is out of date.
            self._directory.delete(MANIFEST)
            raise self._disturbed()
        self._changed.update(new.number for old, new in zip(sealed.shards, catalog.shards, strict=True) if old != new)

    def _tidy(self) -> None:
        """Delete the temporary files of a killed upgrade. In unsealed data, a temporary manifest is a seal's."""
        for name in self._listing.names:
            final_name = published_as(name)
            if SHARD_FILE.fullmatch(final_name) or (final_name == MANIFEST and self._is_sealed):
                with suppress(PermissionError), self._writing():
                    self._directory.delete(name)

    def _publish(self, name: str, data: bytes, is_outdated: Callable[[], bool]) -> None:
        """Replace a file, unless `is_outdated()` shows that a writer has been at work."""
        for tries_left in reversed(range(_TRIES)):
            if is_outdated():
                raise self._disturbed()
            try:
                with self._writing():
                    return self._directory.publish(name, data, replace=True)
            except FileNotFoundError:
                if not tries_left:
                    raise

    def _is_rewritten(self, shard: ShardEntry) -> bool:
        """Say whether a writer has replaced this shard, or is about to."""
        directory, number = self._directory, shard.number
        if directory.is_marked(marker_name(number)) and is_unfinished_rewrite(directory, number):
            return True
        record = read_commit_record(directory, number)
        return record is None or not record.has_same_data(Catalog(self.found.schema, [shard]))

    def _was_written_to(self) -> bool:
        listing = Listing(self._directory)
        if self._listing.has_grown_to(listing.names) or listing.rewrites() or listing.unfinished():
            return True
        return not join_commit_records(listing).has_same_data(self.found)

    def _disturbed(self) -> UnfinishedError:
        return UnfinishedError(
            f"{self._directory.path} was written to while being upgraded. When all writers are done, check that it "
            "holds what they wrote, seal it if it was sealed, and upgrade it again."
        )

    def _refuse_read_only(self) -> None:
        if self._directory.is_read_only():
            raise self._read_only()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a refused write into the error that names the way out."""
        self._refuse_read_only()
        try:
            yield
        except OSError as error:
            if isinstance(error, PermissionError | DeniedError) or error.errno == errno.EROFS:
                raise self._read_only() from error
            raise

    def _read_only(self) -> PermissionError:
        return PermissionError(
            f"{self._directory.path} cannot be written to, and an upgrade works in place. Run it where you may write "
            "to this data, or make a copy with `guideloom merge DATASET -o COPY` and upgrade that."
        )
