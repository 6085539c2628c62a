"""What a directory's entries say of its shards: which are committed, begun, missing or being rewritten.

A marker beside a commit record has two meanings. Either a writer set out to replace the shard and has not, or one
committed it and was stopped before it tidied up. To tell them apart, a writer that replaces a shard first leaves a note
with the checksum of the old record. The rewrite is unfinished for as long as the record still has that checksum.

Release 0.1.0 left no note, so its markers are judged by their age and by the files that were staged under them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import xxhash

from guideloom._shards._directory import SHARD_FILE, Directory, is_leftover, marker_name, note_name, record_name
from guideloom.errors import ShardCorruptError, UnfinishedError
from guideloom.io import REPAIR


def note_for(record: bytes) -> bytes:
    """Return the note which says that this commit record is to be replaced."""
    return xxhash.xxh3_64_hexdigest(record).encode()


def is_being_replaced(directory: Directory, shard: int) -> bool:
    """Say whether a note names the commit record that is there."""
    note, record = directory.read_many([note_name(shard), record_name(shard)])
    return record is not None and note == note_for(record)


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


def unfinished_rewrite(directory: Directory, shard: int) -> Rewrite | None:
    """Judge a shard that has both a marker and a record. None means that it only waits to be tidied up."""
    marker = marker_name(shard)
    if is_being_replaced(directory, shard):
        return Rewrite(shard, directory.file(marker), certain=True)
    if directory.may_be_newer(marker, record_name(shard)):
        return Rewrite(shard, directory.file(marker), certain=directory.has_staged(marker))
    return None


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
        found = [unfinished_rewrite(self.directory, shard) for shard in sorted(self.marked & self.committed)]
        return [rewrite for rewrite in found if rewrite]

    def leftovers(self) -> list[str]:
        """List the entries that interrupted writers left, other than markers and data files."""
        return list(filter(is_leftover, self.names))

    def has_grown_to(self, names: Iterable[str]) -> bool:
        """Say whether a later list of the entries shows a writer's work. New checksums alone are an upgrade's."""
        return any(SHARD_FILE.fullmatch(name) and not name.endswith(".checksums") for name in set(names) - self.names)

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
