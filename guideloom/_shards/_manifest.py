"""A dataset as a whole: finding its committed shards, sealing them, and holding it back while it is incomplete."""

import warnings
from typing import Any

import msgspec

from guideloom._shards._catalog import (
    HOLD,
    MANIFEST,
    SHARD_FILE,
    Catalog,
    damaged,
    decode,
    encode,
    marker_name,
    record_name,
)
from guideloom._shards._directory import Directory, published_as
from guideloom._shards._markers import NOTE, Rewrite, unfinished_rewrites
from guideloom.errors import DatasetNotFoundError, SchemaError, ShardCorruptError, UnfinishedError
from guideloom.io import REPAIR


class Listing:
    """A directory's entries, sorted out by shard."""

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.names = set(directory.names())
        self.committed: set[int] = set()
        self.marked: set[int] = set()
        self.data: dict[str, int] = {}
        for match in filter(None, map(SHARD_FILE.fullmatch, self.names)):
            shard = int(match["shard"])
            if match["rest"] == "json":
                self.committed.add(shard)
            elif match["rest"] == "unfinished":
                self.marked.add(shard)
            else:
                self.data[match[0]] = shard

    def unfinished(self) -> dict[str, Exception]:
        """Name each shard that was begun and has no commit record."""
        return {
            marker_name(shard): UnfinishedError(
                f"Shard {shard} was begun but not committed: {self.directory.file(marker_name(shard))}. "
                "Wait for its writer, write the shard again, or delete that entry to do without it."
            )
            for shard in sorted(self.marked - self.committed)
        }

    def rewrites(self) -> list[Rewrite]:
        """List the committed shards that a writer set out to replace, and has not."""
        return unfinished_rewrites(self.directory, self.marked & self.committed)

    def gaps(self, at_least: int = 0) -> dict[str, Exception]:
        """Name each run of shards that should have a commit record and has none."""
        known = sorted(self.committed | self.marked)
        end = max(at_least, max(self.data.values(), default=-1) + 1, known[-1] + 1 if known else 0)
        return {
            record_name(before + 1): ShardCorruptError(
                f"{self.directory.file(record_name(before + 1))} is missing"
                + (f", and so are the records up to shard {after - 1}" if after - before > 2 else "")
                + f". Shards are numbered from 0 without gaps; writer.commit(shard) makes an empty one. {REPAIR}"
            )
            for before, after in zip([-1, *known], [*known, end], strict=True)
            if after - before > 1
        }


class Hold(msgspec.Struct):
    """Why a dataset is held back: `advice` is for whoever opens it, `job` for the program that goes on with it."""

    advice: str
    job: Any = None


def hold(directory: Directory, reason: Hold) -> None:
    """Make readers refuse the dataset until `seal(directory, release=True)`."""
    directory.publish(HOLD, msgspec.json.encode(reason, order="deterministic"), replace=True)
    directory.delete(MANIFEST)


def read_hold(directory: Directory) -> Hold | None:
    data = directory.read(HOLD)
    try:
        return None if data is None else msgspec.json.decode(data, type=Hold)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Hold("Run the command that was making it again.")


def check_not_held(directory: Directory) -> None:
    if reason := read_hold(directory):
        raise UnfinishedError(f"{directory.path} is incomplete, as {HOLD} there shows. {reason.advice[:1000]}")


def read_manifest(directory: Directory) -> Catalog | None:
    data = directory.read(MANIFEST)
    return None if data is None else decode(data, directory.file(MANIFEST))


def read_record(directory: Directory, shard: int) -> Catalog | None:
    data = directory.read(record_name(shard))
    return None if data is None else decode(data, directory.file(record_name(shard)), shard)


def not_found(directory: Directory) -> DatasetNotFoundError:
    return DatasetNotFoundError(f"{directory.path} holds no GuideLoom dataset. Check the path, or write a shard first.")


def mixed_schemas(path: str, found: Catalog, expected: Catalog) -> SchemaError:
    return SchemaError(
        f"{path} describes {found.schema}, but shard {expected.shards[0].number} is {expected.schema}. "
        "Rewrite one of them, or use two directories."
    )


def _read_records(listing: Listing, at_least: int = 0) -> Catalog:
    directory = listing.directory
    for problem in (listing.unfinished() | listing.gaps(at_least)).values():
        raise problem
    if not listing.committed:
        raise not_found(directory)
    names = [record_name(shard) for shard in range(len(listing.committed))]
    records = [
        decode(data or b"", directory.file(name), shard)
        for shard, (name, data) in enumerate(zip(names, directory.read_many(names), strict=True))
    ]
    for name, record in zip(names, records, strict=True):
        if record.schema != records[0].schema:
            raise mixed_schemas(directory.file(name), record, records[0])
    return Catalog(records[0].schema, [record.shards[0] for record in records])


def read_catalog(directory: Directory, *, to_copy: bool = False) -> Catalog:
    """Return the manifest or, for unsealed data, what the commit records add up to.

    An unfinished rewrite is a warning. With `to_copy` it is an error, since the copy would keep no trace of it.
    """
    if manifest := read_manifest(directory):
        return manifest
    check_not_held(directory)
    listing = Listing(directory)
    _report(listing.rewrites(), refuse=to_copy)
    return _read_records(listing)


def _report(rewrites: list[Rewrite], *, refuse: bool) -> None:
    if not rewrites:
        return
    worst = max(rewrites, key=lambda rewrite: rewrite.certain)
    message = str(worst.error())
    if others := [rewrite.shard for rewrite in rewrites if rewrite is not worst]:
        message += f" Other shards with such an entry: {', '.join(map(str, others[:20]))}"
        message += f", and {len(others) - 20:,} more." if len(others) > 20 else "."
    if refuse and worst.certain:
        raise UnfinishedError(message)
    warnings.warn(message, stacklevel=1)


def seal(directory: Directory, *, release: bool = False) -> Catalog:
    """Write the manifest, and clear away what replaced and interrupted shards left behind.

    Only the job that holds a dataset passes `release`, once none of its writers is at work.
    """
    if not release:
        check_not_held(directory)
    listing, sealed = Listing(directory), read_manifest(directory)
    if not release:
        _report(listing.rewrites(), refuse=True)
    catalog = _read_records(listing, len(sealed.shards) if sealed else 0)
    if sealed and sealed != catalog:
        raise damaged(directory.file(MANIFEST), "it differs from the shards' commit records")
    try:
        if not sealed:
            directory.publish(MANIFEST, encode(catalog), replace=True)
    except FileNotFoundError:  # Another process sealed it too, and cleared our temporary file away.
        if read_manifest(directory) != catalog:
            raise
    if any(map(SHARD_FILE.fullmatch, set(directory.names()) - listing.names)):
        directory.delete(MANIFEST)
        raise UnfinishedError(f"{directory.path} was written to while being sealed. Seal it when all writers are done.")
    for shard in listing.marked:
        directory.unmark(marker_name(shard))
    if release:
        directory.delete(HOLD)
    _sweep(listing, catalog)
    return catalog


def holds(directory: Directory, catalog: Catalog) -> bool:
    """Say whether a directory is sealed as exactly this dataset, and has all its files."""
    if read_manifest(directory) != catalog:
        return False
    names = set(directory.names())
    return all({record_name(shard.number), *shard.names()} <= names for shard in catalog.shards)


def _sweep(listing: Listing, catalog: Catalog) -> None:
    used = {name for shard in catalog.shards for name in shard.names()}
    unused = [name for name in listing.data if name not in used]
    for name in listing.names:
        meant = published_as(name)
        if meant in (MANIFEST, HOLD) or SHARD_FILE.fullmatch(meant) or NOTE.fullmatch(meant or name):
            listing.directory.delete(name)
    with listing.directory.if_unpinned() as free:
        for name in unused if free else ():
            listing.directory.delete(name)
