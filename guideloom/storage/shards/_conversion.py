"""Making a dataset of ours from data that comes in chunks, shard for shard. `convert` and a selection's copy end here.

A second run keeps a committed shard only if the source still gives exactly that shard. Other tools' files have no
checksums, and can be edited in place, so it reads them again to find that out.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import xxhash
from numpy.typing import NDArray

from guideloom._core import Progress
from guideloom.errors import ManifestError, ShardExistsError
from guideloom.storage.shards._catalog import Catalog, Schema
from guideloom.storage.shards._claim import Claim, in_turn
from guideloom.storage.shards._directory import Directory, record_name
from guideloom.storage.shards._listing import Listing
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._manifest import IncompleteMarker, read_incomplete_marker, read_manifest, read_record
from guideloom.storage.shards._staging import StagedShard
from guideloom.storage.shards._writer import ShardWriter


class Chunk(NamedTuple):
    """More of a shard. Rows, records and spans each go on where they stopped, and need add up only at its end."""

    rows: NDArray[Any]
    lengths: Sequence[int] = ()
    spans: Sequence[int] = ()
    payloads: Sequence[memoryview] = ()
    origins: Sequence[bytes] | None = None


class ChunkSource(NamedTuple):
    """Data to convert. `chunks` reads the shard with a given number."""

    path: str
    schema: Schema
    identity: str  # Equal for two sources only if they give the same chunks, as far as can be told cheaply.
    sizes: list[int]  # About how many bytes each shard has.
    chunks: Callable[[int], Iterator[Chunk]]
    column: str | None = None  # The field that the user chose to export. Without one, none may be dropped.
    options: Any = None  # What else the user asked for that decides the chunks, as JSON can hold it.
    verb: str = "convert"  # What messages call the job.
    finish: Callable[[], None] = lambda: None  # Writes what lies beside the shards. A rerun does that anew.

    def read(self, shard: int, progress: Progress | None) -> Iterator[Chunk]:
        """Yield a shard's chunks, and report the progress."""
        done, end, total = sum(self.sizes[:shard]), sum(self.sizes[: shard + 1]), sum(self.sizes)
        for chunk in self.chunks(shard):
            yield chunk
            done = min(end, done + chunk.rows.nbytes)
            if progress:
                progress(done, total)
        if progress:
            progress(end, total)


def write_guideloom(source: ChunkSource, target: Location, progress: Progress | None) -> None:
    claim = Claim(target)
    with in_turn(target):
        _write_or_keep(source, claim, progress)


def _write_or_keep(source: ChunkSource, claim: Claim, progress: Progress | None) -> None:
    directory, job = claim.directory, _job(source)
    names, marker = directory.names_if_any(), read_incomplete_marker(directory)
    remedy = f"{source.verb.capitalize()} into a new or empty directory."
    if marker and not _is_same_job(marker, job):
        raise ShardExistsError(f"{directory.path} holds another job's unfinished work. {remedy}")
    if marker or all(name.startswith(".") for name in names):
        take = claim.take if marker else claim.take_empty
        take(f"Run the same {source.verb} again to finish it.", job)
        claim.delete_shards(len(source.sizes))  # Those of files that the source no longer has.
        _write_shards(source, directory, names, progress)
    elif not _is_finished(source, directory, names, progress):
        raise ShardExistsError(f"{directory.path} is not empty, and is not what {source.path} gives. {remedy}")
    source.finish()
    claim.release()


def _job(source: ChunkSource) -> list[str]:
    """Name a job twice: by its source's content, which survives a move, and by its path, which survives an edit."""
    facts = [source.identity, source.schema], [source.path, source.options, source.schema]
    return [xxhash.xxh3_128_hexdigest(msgspec.json.encode(["convert", *some])) for some in facts]


def _is_same_job(marker: IncompleteMarker, job: list[str]) -> bool:
    earlier = marker.job if isinstance(marker.job, list) else [marker.job]  # Release 0.1.0 stored the first name alone.
    return any(name in earlier for name in job)


def _is_finished(source: ChunkSource, directory: Directory, names: set[str], progress: Progress | None) -> bool:
    try:
        manifest = read_manifest(directory)
    except ManifestError:
        return False
    if manifest is None or len(manifest.shards) != len(source.sizes) or Listing(directory).marked:
        return False
    return all(_is_kept(source, directory, names, shard, progress) for shard in range(len(source.sizes)))


def _write_shards(source: ChunkSource, directory: Directory, names: set[str], progress: Progress | None) -> None:
    writer = ShardWriter(directory, source.schema, overwrite=True)
    try:
        for shard in range(len(source.sizes)):
            if not _is_kept(source, directory, names, shard, progress):
                for rows, lengths, spans, payloads, origins in source.read(shard, progress):
                    writer.add(shard, rows, lengths, spans=spans, payloads=payloads, origins=origins)
                writer.commit(shard)
    finally:
        writer.abandon()


def _is_kept(source: ChunkSource, directory: Directory, names: set[str], shard: int, progress: Progress | None) -> bool:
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
    if not record.has_same_data(Catalog(source.schema, [expected.finish(shard)])):
        return False
    if progress:
        progress(sum(source.sizes[: shard + 1]), sum(source.sizes))
    return True
