"""The checks of a whole dataset in our own format: its manifest, its commit records, and every shard."""

from guideloom._io import REPAIR
from guideloom.errors import ShardCorruptError
from guideloom.storage.shards._catalog import Catalog, ShardEntry
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import INCOMPLETE, MANIFEST, VALIDATION, commit_record_name
from guideloom.storage.shards.check._problems import Problem, Verification
from guideloom.storage.shards.check._shard import shard_checks
from guideloom.storage.shards.directory import (
    Directory,
    Listing,
    mixed_schemas,
    no_dataset,
    read_commit_record,
    read_manifest,
    refuse_incomplete,
)
from guideloom.storage.shards.read import ShardTable, shard_table


def check_dataset(location: Location, verification: Verification) -> dict[Location, ShardTable]:
    """Check a dataset and its held-out data. Return the table of each by its location, or none after a problem.

    Raises `DatasetNotFoundError` if no dataset of ours is there.
    """
    catalogs = [(location, _check_catalogs(location.directory(), verification))]
    held_out = location.child(VALIDATION)
    with verification.checking(held_out.path):
        if held_out.holds_dataset():
            catalogs.append((held_out, _check_catalogs(held_out.directory(), verification)))
    datasets = [(place, place.directory(), catalog) for place, catalog in catalogs if catalog]
    backend = location.backend(scan=True)
    checks = []
    for _, directory, catalog in datasets:
        for shard in catalog.shards:
            checks += shard_checks(directory, backend, shard)
    verification.scan(checks)
    if verification.problems:
        return {}
    return {place: shard_table(directory, catalog) for place, directory, catalog in datasets}


def _check_catalogs(directory: Directory, verification: Verification) -> Catalog | None:
    """Check the manifest and the commit records against each other, and return the shards that readers would use."""
    listing = Listing(directory)
    manifest = None
    with verification.checking(directory.file(INCOMPLETE)):
        refuse_incomplete(directory)
    with verification.checking(directory.file(MANIFEST)):
        manifest = read_manifest(directory)
    sealed = {shard.number: shard for shard in manifest.shards} if manifest else {}
    errors = listing.unfinished() | listing.gaps(len(sealed)) | listing.rewrites() | listing.unclosed()
    for name, error in errors.items():
        verification.problems.append(Problem(directory.file(name), str(error)))
    shards = dict(sealed)
    first = manifest  # The catalog whose schema all others must have.
    for number in sorted(listing.committed):
        with verification.checking(directory.file(commit_record_name(number))) as path:
            record = read_commit_record(directory, number)
            if record is None:
                raise ShardCorruptError(f"{path} is missing. {REPAIR}")
            shards.setdefault(number, record.shards[0])
            first = first or record
            _refuse_mismatch(path, record, first, sealed)
            if "checksums" not in shards[number].files:  # An upgrade that was stopped may have reached the record.
                shards[number] = record.shards[0]
    if not shards and not verification.problems:
        raise no_dataset(directory)
    return Catalog(first.schema, list(shards.values())) if first else None


def _refuse_mismatch(path: str, record: Catalog, first: Catalog, sealed: dict[int, ShardEntry]) -> None:
    """Raise if a commit record has another schema than `first`, or is not what the manifest lists in `sealed`."""
    shard = record.shards[0]
    if record.schema != first.schema:
        raise mixed_schemas(path, record, first)
    listed = sealed.get(shard.number)
    if sealed and (listed is None or listed.without_checksums() != shard.without_checksums()):
        raise ShardCorruptError(
            f"{path} is not what {MANIFEST} lists. If the record is right, delete the manifest and call seal()."
        )
