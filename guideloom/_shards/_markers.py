"""What a marker means when its shard has a commit record too.

Either a writer set out to replace the shard and has not, or one committed it and was stopped before it tidied up. To
tell them apart, a writer that replaces a shard first leaves a note with the checksum of the old record. The rewrite is
unfinished for as long as the record still has that checksum.

Release 0.1.0 left no note, so its markers are judged by their age and by the files that were staged under them.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from guideloom._shards._catalog import marker_name, record_name
from guideloom._shards._directory import Directory, published_as
from guideloom.errors import UnfinishedError

NOTE = re.compile(r"[0-9]{7}\.replacing")


def note_name(shard: int) -> str:
    return f"{shard:07d}.replacing"


def _checksum(record: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(record).encode()


def note_rewrite(directory: Directory, shard: int, record: bytes) -> None:
    """Note that this commit record is to be replaced. Call it before the shard is marked."""
    directory.publish(note_name(shard), _checksum(record), replace=True)


def is_being_replaced(directory: Directory, shard: int) -> bool:
    """Say whether a note names the commit record that is there."""
    note, record = directory.read_many([note_name(shard), record_name(shard)])
    return record is not None and note == _checksum(record)


class Rewrite(NamedTuple):
    """A rewrite that has not finished or, if not `certain`, a marker that may stand for one."""

    shard: int
    marker: str
    certain: bool

    def error(self) -> UnfinishedError:
        found = "shows" if self.certain else "may show"
        return UnfinishedError(
            f"{self.marker} {found} a rewrite of shard {self.shard} that did not finish, so the dataset may mix old "
            "shards with new ones. Wait for its writer, or write the shard again with sync_writer(overwrite=True), "
            "along with any that the writer had not reached. To keep the committed shard, which is whole, delete "
            "that entry."
        )


def unfinished_rewrites(directory: Directory, shards: Iterable[int]) -> list[Rewrite]:
    """Judge shards that have both a marker and a record. Those left out only wait to be tidied up."""
    rewrites = []
    for shard in sorted(shards):
        marker = marker_name(shard)
        if is_being_replaced(directory, shard):
            rewrites.append(Rewrite(shard, directory.file(marker), certain=True))
        elif directory.may_be_newer(marker, record_name(shard)):
            rewrites.append(Rewrite(shard, directory.file(marker), certain=directory.has_staged(marker)))
    return rewrites


def delete_temporary_records(directory: Directory, shard: int) -> None:
    """Remove what killed writers left of a shard's commit record. The caller holds the shard's commit lock."""
    for name in directory.names():
        if published_as(name) == record_name(shard):
            directory.delete(name)
