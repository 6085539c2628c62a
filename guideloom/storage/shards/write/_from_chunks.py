"""Writing a whole dataset from data that comes in chunks, shard by shard. Token files and copied selections end here.

A rerun keeps a committed shard only if the source still gives exactly that shard. Other tools' files have no checksums
and can be edited in place, so the rerun reads the source again to find that out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import xxhash
from numpy.typing import NDArray

from guideloom._core import Progress, running_total
from guideloom.errors import ManifestError, ShardExistsError
from guideloom.storage.shards._catalog import Catalog
from guideloom.storage.shards._location import Location
from guideloom.storage.shards._names import commit_record_name
from guideloom.storage.shards._schema import Schema
from guideloom.storage.shards.directory import (
    Directory,
    Listing,
    job_names,
    read_commit_record,
    read_incomplete_marker,
    read_manifest,
)
from guideloom.storage.shards.write._claim import Claim, in_turn
from guideloom.storage.shards.write._staging import StagedShard
from guideloom.storage.shards.write._writer import ShardWriter


class Chunk(NamedTuple):
    """The next piece of a shard, as the arguments of `ShardWriter.add`.

    Each field goes on where it stopped in the chunk before. The lengths need to add up to the rows only at the end of
    the shard.
    """

    rows: NDArray[Any]
    lengths: Sequence[int] = ()
    spans: Sequence[int] = ()
    payloads: Sequence[memoryview] = ()
    origins: Sequence[bytes] | None = None


@dataclass(frozen=True)
class ChunkSource:
    """Data to be written as a dataset. `chunks(n)` yields the chunks of shard `n`."""

    path: str  # Where the data comes from.
    schema: Schema
    identity: str  # Equal for two sources only if they give the same chunks, as far as can be told cheaply.
    sizes: list[int]  # About how many bytes each shard has.
    chunks: Callable[[int], Iterator[Chunk]]
    column: str | None = None  # The field that the user chose to export. Without it, no field may be dropped.
    options: Any = None  # What else the user asked for that decides the chunks, as JSON can hold it.
    verb: str = "convert"  # What messages call the job.
    finish: Callable[[], None] = lambda: None  # Writes what lies beside the shards. A rerun calls it again.

    @cached_property
    def offsets(self) -> list[int]:
        """The bytes before each shard, and last their total."""
        return list(running_total(self.sizes).tolist())

    def read(self, shard: int, progress: Progress) -> Iterator[Chunk]:
        """Yield a shard's chunks, and report the progress."""
        done, end = self.offsets[shard : shard + 2]
        total = self.offsets[-1]
        for chunk in self.chunks(shard):
            yield chunk
            done = min(end, done + chunk.rows.nbytes)
            progress(done, total)
        progress(end, total)


def write_dataset(source: ChunkSource, target: Location, progress: Progress) -> None:
    """Write a source as a sealed dataset. The same call finishes an interrupted run, and accepts a finished one."""
    claim = Claim(target)
    with in_turn(target):
        _write_or_keep(source, claim, progress)


def _write_or_keep(source: ChunkSource, claim: Claim, progress: Progress) -> None:
    directory = claim.directory
    job = _names_of_job(source)
    names = directory.names_if_any()
    marker = read_incomplete_marker(directory)
    remedy = f"{source.verb.capitalize()} into a new or empty directory."
    if marker and not any(name in job for name in job_names(marker.job)):
        raise ShardExistsError(f"{directory.path} holds another job's unfinished work. {remedy}")
    if marker or all(name.startswith(".") for name in names):
        take = claim.take if marker else claim.take_empty
        take(f"Run the same {source.verb} again to finish it.", job)
        claim.delete_shards(len(source.sizes))  # The source may have fewer files than in the interrupted run.
        _write_shards(source, directory, names, progress)
    elif not _is_finished(source, directory, names, progress):
        raise ShardExistsError(f"{directory.path} is not empty, and is not what {source.path} gives. {remedy}")
    source.finish()
    claim.release()


def _names_of_job(source: ChunkSource) -> list[str]:
    """Name a job twice: by its source's content, which survives a move, and by its path, which survives an edit."""
    by_content = [source.identity, source.schema]
    by_path = [source.path, source.options, source.schema]
    return [xxhash.xxh3_128_hexdigest(msgspec.json.encode(["convert", *facts])) for facts in (by_content, by_path)]


def _is_finished(source: ChunkSource, directory: Directory, names: set[str], progress: Progress) -> bool:
    """Say whether the directory holds a sealed dataset with exactly the source's shards."""
    try:
        manifest = read_manifest(directory)
    except ManifestError:
        return False
    if manifest is None or len(manifest.shards) != len(source.sizes) or Listing(directory).marked:
        return False
    return all(_is_kept(source, directory, names, shard, progress) for shard in range(len(source.sizes)))


def _write_shards(source: ChunkSource, directory: Directory, names: set[str], progress: Progress) -> None:
    writer = ShardWriter(directory, source.schema, overwrite=True)
    try:
        for shard in range(len(source.sizes)):
            if not _is_kept(source, directory, names, shard, progress):
                for rows, lengths, spans, payloads, origins in source.read(shard, progress):
                    writer.add(shard, rows, lengths, spans=spans, payloads=payloads, origins=origins)
                writer.commit(shard)
    finally:
        writer.abandon()


def _is_kept(source: ChunkSource, directory: Directory, names: set[str], shard: int, progress: Progress) -> bool:
    """Say whether a shard is there in full, and is what the source gives today."""
    try:
        record = read_commit_record(directory, shard) if commit_record_name(shard) in names else None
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
    progress(source.offsets[shard + 1], source.offsets[-1])
    return True
