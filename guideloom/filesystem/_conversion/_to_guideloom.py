"""Writing a source in our format, shard for shard.

A second run keeps a committed shard only if the source still gives exactly that shard. Other tools' files have no
checksums, and can be edited in place, so it reads them again to find that out.
"""

from contextlib import suppress

import msgspec
import xxhash

from guideloom._shards import (
    Catalog,
    Directory,
    Hold,
    Listing,
    Location,
    ShardWriter,
    StagedShard,
    hold,
    marker_name,
    read_hold,
    read_manifest,
    read_record,
    record_name,
    refuse_file,
    seal,
)
from guideloom.errors import DatasetNotFoundError, ManifestError, ShardExistsError
from guideloom.filesystem._conversion._chunks import Progress, Source

_WAY_OUT = "Convert into a new or empty directory."


def write_guideloom(source: Source, target: Location, progress: Progress) -> None:
    refuse_file(target)
    directory, names = target.directory(), set()
    with suppress(DatasetNotFoundError):
        names = set(directory.names())
    held, job = read_hold(directory), _job(source)
    if held and not _is_same_job(held, job):
        raise ShardExistsError(f"{directory.path} holds another job's unfinished work. {_WAY_OUT}")
    if held or all(name.startswith(".") for name in names):
        hold(directory, Hold("Run the same convert again to finish it.", job))
        _delete_from(directory, len(source.sizes))
        _write_shards(source, directory, names, progress)
    elif not _is_finished(source, directory, names, progress):
        raise ShardExistsError(f"{directory.path} is not empty, and is not what {source.path} gives. {_WAY_OUT}")
    seal(directory, release=True)


def _job(source: Source) -> list[str]:
    """Name a job twice: by its source's content, which survives a move, and by its path, which survives an edit."""
    facts = [source.identity, source.schema], [source.path, source.options, source.schema]
    return [xxhash.xxh3_128_hexdigest(msgspec.json.encode(["convert", *some])) for some in facts]


def _is_same_job(held: Hold, job: list[str]) -> bool:
    earlier = held.job if isinstance(held.job, list) else [held.job]  # Release 0.1.0 stored the first name alone.
    return any(name in earlier for name in job)


def _is_finished(source: Source, directory: Directory, names: set[str], progress: Progress) -> bool:
    try:
        manifest = read_manifest(directory)
    except ManifestError:
        return False
    if manifest is None or len(manifest.shards) != len(source.sizes) or Listing(directory).marked:
        return False
    return all(_is_kept(source, directory, names, shard, progress) for shard in range(len(source.sizes)))


def _write_shards(source: Source, directory: Directory, names: set[str], progress: Progress) -> None:
    writer = ShardWriter(directory, source.schema, overwrite=True)
    try:
        for shard in range(len(source.sizes)):
            if not _is_kept(source, directory, names, shard, progress):
                for rows, lengths, spans, payloads in source.read(shard, progress):
                    writer.add(shard, rows, lengths, spans=spans, payloads=payloads)
                writer.commit(shard)
    finally:
        writer.abandon()


def _is_kept(source: Source, directory: Directory, names: set[str], shard: int, progress: Progress) -> bool:
    """Say whether a shard is there in full, and is what the source gives today."""
    try:
        record = read_record(directory, shard) if record_name(shard) in names else None
    except ManifestError:
        return False
    if record is None or record.schema != source.schema or not record.shards[0].names() <= names:
        return False
    expected = StagedShard(None, source.schema.parts)
    for chunk in source.chunks(shard):
        expected.add(*chunk)
        expected.flush()
    if record != Catalog(source.schema, [expected.finish(shard)]):
        return False
    if progress:
        progress(sum(source.sizes[: shard + 1]), sum(source.sizes))
    return True


def _delete_from(directory: Directory, first: int) -> None:
    """Remove the shards of files that the source no longer has."""
    listing = Listing(directory)
    for shard in listing.marked - set(range(first)):
        directory.unmark(marker_name(shard))
    for shard in listing.committed - set(range(first)):
        directory.delete(record_name(shard))
    for name, shard in listing.data.items():
        if shard >= first:
            directory.delete(name)
