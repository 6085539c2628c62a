"""Reading a dataset's catalog, and sealing the dataset, which is writing its manifest."""

from contextlib import suppress
from typing import Any

import msgspec

from guideloom._io import TRIES
from guideloom.errors import DatasetNotFoundError, ManifestError, SchemaError, UnfinishedError
from guideloom.storage.shards._catalog import Catalog, ShardEntry, decode_catalog, encode_catalog, invalid_catalog
from guideloom.storage.shards._names import INCOMPLETE, MANIFEST, commit_record_name, marker_name
from guideloom.storage.shards.directory._base import Directory
from guideloom.storage.shards.directory._listing import Listing


class IncompleteMarker(msgspec.Struct):
    """The content of `dataset.unfinished`: `advice` is for readers, and `job` names the work for a rerun."""

    advice: str
    job: Any = None


def read_incomplete_marker(directory: Directory) -> IncompleteMarker | None:
    """Return the marker of the job that has claimed the directory, if any. A damaged marker still counts."""
    data = directory.read(INCOMPLETE)
    try:
        return None if data is None else msgspec.json.decode(data, type=IncompleteMarker)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return IncompleteMarker("Run the command that was making it again.")


def refuse_incomplete(directory: Directory) -> None:
    """Raise if a job has claimed the directory and has not finished."""
    if marker := read_incomplete_marker(directory):
        raise UnfinishedError(f"{directory.path} is incomplete, as {INCOMPLETE} there shows. {marker.advice[:1000]}")


def _decoded(directory: Directory, name: str, data: bytes | None, shard: int | None = None) -> Catalog:
    """Decode the `data` of a catalog's file. Damage may have come about in transit, so the file is then read again."""
    for _ in range(TRIES - 1):
        with suppress(ManifestError):
            return decode_catalog(data or b"", directory.file(name), shard)
        data = directory.read(name) or data
    return decode_catalog(data or b"", directory.file(name), shard)


def read_manifest(directory: Directory) -> Catalog | None:
    """Return the manifest, or None if the dataset is not sealed."""
    data = directory.read(MANIFEST)
    return None if data is None else _decoded(directory, MANIFEST, data)


def read_commit_record(directory: Directory, shard: int) -> Catalog | None:
    """Return a shard's commit record, or None if the shard is not committed."""
    data = directory.read(commit_record_name(shard))
    return None if data is None else _decoded(directory, commit_record_name(shard), data, shard)


def no_dataset(directory: Directory) -> DatasetNotFoundError:
    return DatasetNotFoundError(f"{directory.path} holds no GuideLoom dataset. Check the path, or write a shard first.")


def mixed_schemas(path: str, found: Catalog, expected: Catalog) -> SchemaError:
    return SchemaError(
        f"{path} describes {found.schema}, but shard {expected.shards[0].number} is {expected.schema}. "
        "Rewrite one of them, or use two directories."
    )


def join_commit_records(listing: Listing, sealed: Catalog | None = None) -> Catalog:
    """Join all commit records into one catalog. It must agree with the manifest `sealed`, if that is given."""
    directory = listing.directory
    if errors := listing.unfinished() | listing.gaps(len(sealed.shards) if sealed else 0):
        raise next(iter(errors.values()))
    if not listing.committed:
        raise no_dataset(directory)
    names = [commit_record_name(shard) for shard in range(len(listing.committed))]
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
    """Return the manifest. If there is none and all writers are done, return the joined commit records."""
    if manifest := read_manifest(directory):
        return manifest
    refuse_incomplete(directory)
    listing = Listing(directory)
    raise_first(listing.rewrites() | listing.unclosed())
    return join_commit_records(listing)


def raise_first(errors: dict[str, Exception]) -> None:
    """Raise the first of a `Listing`'s errors, if it has any, with a note that names the other entries."""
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
    listing = Listing(directory)
    sealed = read_manifest(directory)
    if not release:
        raise_first(listing.rewrites())
    catalog = join_commit_records(listing, sealed)
    try:
        if not sealed:
            directory.publish(MANIFEST, encode_catalog(catalog), replace=True)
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
    # After an interrupted upgrade, the manifest and the commit records can list different checksums files.
    _sweep(listing, [*catalog.shards, *sealed.shards] if sealed and sealed != catalog else catalog.shards)


def _sweep(listing: Listing, shards: list[ShardEntry]) -> None:
    """Delete the leftovers of interrupted writers, and the data files that none of these shards lists."""
    used = {name for shard in shards for name in shard.names()}
    # An upgrade may be about to list the checksums file of a shard that has none yet, and in a bucket it holds no pin.
    unchecked = {shard.number for shard in shards if "checksums" not in shard.files}
    used.update(
        name for name, shard in listing.data_files.items() if shard in unchecked and name.endswith(".checksums")
    )
    unused = [name for name in listing.data_files if name not in used]
    for name in listing.leftovers():
        listing.directory.delete(name)
    with listing.directory.if_unpinned() as free:
        if free:
            for name in unused:
                listing.directory.delete(name)
