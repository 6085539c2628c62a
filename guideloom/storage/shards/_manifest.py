"""A dataset as a whole: reading its catalog, sealing it, and the marker that makes readers refuse an incomplete one."""

from contextlib import suppress
from typing import Any

import msgspec

from guideloom._io import TRIES
from guideloom.errors import DatasetNotFoundError, ManifestError, SchemaError, UnfinishedError
from guideloom.storage.shards._catalog import Catalog, Shard, decode, encode, invalid_catalog
from guideloom.storage.shards._directory import INCOMPLETE, MANIFEST, Directory, marker_name, record_name
from guideloom.storage.shards._listing import Listing


class IncompleteMarker(msgspec.Struct):
    """The content of `dataset.unfinished`: `advice` is for whoever opens it, `job` for the job that resumes it."""

    advice: str
    job: Any = None


def read_incomplete_marker(directory: Directory) -> IncompleteMarker | None:
    data = directory.read(INCOMPLETE)
    try:
        return None if data is None else msgspec.json.decode(data, type=IncompleteMarker)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return IncompleteMarker("Run the command that was making it again.")


def refuse_incomplete(directory: Directory) -> None:
    if marker := read_incomplete_marker(directory):
        raise UnfinishedError(f"{directory.path} is incomplete, as {INCOMPLETE} there shows. {marker.advice[:1000]}")


def _decoded(directory: Directory, name: str, data: bytes | None, shard: int | None = None) -> Catalog:
    """Decode what was read of a file. If it is damaged, that may have happened on the way, so it is read again."""
    for _ in range(TRIES - 1):
        with suppress(ManifestError):
            return decode(data or b"", directory.file(name), shard)
        data = directory.read(name) or data
    return decode(data or b"", directory.file(name), shard)


def read_manifest(directory: Directory) -> Catalog | None:
    data = directory.read(MANIFEST)
    return None if data is None else _decoded(directory, MANIFEST, data)


def read_record(directory: Directory, shard: int) -> Catalog | None:
    data = directory.read(record_name(shard))
    return None if data is None else _decoded(directory, record_name(shard), data, shard)


def not_found(directory: Directory) -> DatasetNotFoundError:
    return DatasetNotFoundError(f"{directory.path} holds no GuideLoom dataset. Check the path, or write a shard first.")


def mixed_schemas(path: str, found: Catalog, expected: Catalog) -> SchemaError:
    return SchemaError(
        f"{path} describes {found.schema}, but shard {expected.shards[0].number} is {expected.schema}. "
        "Rewrite one of them, or use two directories."
    )


def read_records(listing: Listing, sealed: Catalog | None = None) -> Catalog:
    """Return what the commit records add up to. Given the manifest, they must agree with it."""
    directory = listing.directory
    if errors := listing.unfinished() | listing.gaps(len(sealed.shards) if sealed else 0):
        raise next(iter(errors.values()))
    if not listing.committed:
        raise not_found(directory)
    names = [record_name(shard) for shard in range(len(listing.committed))]
    records = [
        _decoded(directory, name, data, shard)
        for shard, (name, data) in enumerate(zip(names, directory.read_many(names), strict=True))
    ]
    for name, record in zip(names, records, strict=True):
        if record.schema != records[0].schema:
            raise mixed_schemas(directory.file(name), record, records[0])
    catalog = Catalog(records[0].schema, [record.shards[0] for record in records])
    if sealed and not sealed.has_same_data(catalog):
        raise invalid_catalog(directory.file(MANIFEST), "it differs from the shards' commit records")
    return catalog


def read_catalog(directory: Directory) -> Catalog:
    """Return the manifest or, for unsealed data whose writers are done, what the commit records add up to."""
    if manifest := read_manifest(directory):
        return manifest
    refuse_incomplete(directory)
    listing = Listing(directory)
    raise_first(listing.rewrites() | listing.unclosed())
    return read_records(listing)


def raise_first(errors: dict[str, Exception]) -> None:
    """Raise the error of the first of these entries, if there are any, and name the others."""
    if not errors:
        return
    first, *others = errors
    if others:
        more = f", and {len(others) - 20:,} more" if len(others) > 20 else ""
        errors[first].add_note(f"Other such entries: {', '.join(others[:20])}{more}.")
    raise errors[first]


def seal(directory: Directory, *, release: bool = False) -> None:
    """Write the manifest, and clear away what replaced and interrupted shards left behind.

    Only the job that has claimed the directory passes `release`, once none of its writers is at work.
    """
    if not release:
        refuse_incomplete(directory)
    listing, sealed = Listing(directory), read_manifest(directory)
    if not release:
        raise_first(listing.rewrites())
    catalog = read_records(listing, sealed)
    try:
        if not sealed:
            directory.publish(MANIFEST, encode(catalog), replace=True)
    except FileNotFoundError:  # Another process sealed it too, and cleared our temporary file away.
        sealed = read_manifest(directory)
        if not sealed or not sealed.has_same_data(catalog):
            raise
    if listing.has_grown_to(directory.names()):
        directory.delete(MANIFEST)
        raise UnfinishedError(f"{directory.path} was written to while being sealed. Seal it when all writers are done.")
    for shard in listing.marked:
        directory.unmark(marker_name(shard))
    if release:
        directory.delete(INCOMPLETE)
    _sweep(listing, [*catalog.shards, *sealed.shards] if sealed and sealed != catalog else catalog.shards)


def _sweep(listing: Listing, shards: list[Shard]) -> None:
    used = {name for shard in shards for name in shard.names()}
    # An upgrade may be about to list such a shard's checksums file, and in a bucket it holds no pin.
    unchecked = {shard.number for shard in shards if "checksums" not in shard.files}
    used.update(name for name, shard in listing.data.items() if shard in unchecked and name.endswith(".checksums"))
    unused = [name for name in listing.data if name not in used]
    for name in listing.leftovers():
        listing.directory.delete(name)
    with listing.directory.if_unpinned() as free:
        if free:
            for name in unused:
                listing.directory.delete(name)
