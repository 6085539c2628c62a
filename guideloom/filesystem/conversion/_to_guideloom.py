"""Writing a source in our format, shard for shard. A second run keeps the shards that the first one committed."""

from contextlib import suppress

import msgspec
import xxhash

from guideloom.errors import DatasetNotFoundError, ShardExistsError
from guideloom.filesystem._location import Location
from guideloom.filesystem._manifest import Hold, Listing, hold, read_hold, seal
from guideloom.filesystem._target import refuse_file
from guideloom.filesystem._writer import ShardWriter
from guideloom.filesystem.conversion._chunks import Progress, Source


def write_guideloom(source: Source, target: Location, progress: Progress) -> None:
    refuse_file(target)
    directory, done = target.directory(), set()
    job = xxhash.xxh3_128_hexdigest(msgspec.json.encode(["convert", source.identity, source.schema]))
    with suppress(DatasetNotFoundError):
        listing, held = Listing(directory), read_hold(directory)
        if any(not name.startswith(".") for name in listing.names) and not (held and held.job == job):
            state = "holds another job's unfinished work" if held else "is not empty"
            raise ShardExistsError(f"{directory.path} {state}. Convert into a new or empty directory.")
        done = listing.committed
    hold(directory, Hold("Run the same convert again to finish it.", job))
    writer = ShardWriter(directory, source.schema)
    try:
        for shard in range(len(source.sizes)):
            if shard not in done:
                for rows, lengths, spans, payloads in source.read(shard, progress):
                    writer.add(shard, rows, lengths, spans=spans, payloads=payloads)
                writer.commit(shard)
    finally:
        writer.abandon()
    seal(directory, release=True)
