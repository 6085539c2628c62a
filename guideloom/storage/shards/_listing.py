"""What a directory's entries say of its shards: which are committed, begun, missing or being rewritten.

A marker beside a commit record has two meanings. Either a writer set out to replace the shard and has not, or one
committed it and was stopped before it tidied up. To tell them apart, a writer that replaces a shard first leaves a note
with the checksum of the old record. The rewrite is unfinished for as long as the record still has that checksum.

Release 0.1.0 left no note, so its markers are judged by their age.

Between two shards a writer has no marker, yet the dataset is only partly written. So it leaves a pause entry then.
"""

from collections.abc import Iterable

import xxhash

from guideloom._io import REPAIR
from guideloom.errors import ShardCorruptError, UnfinishedError
from guideloom.storage.shards._directory import (
    PAUSE,
    SHARD_FILE,
    Directory,
    is_leftover,
    marker_name,
    note_name,
    record_name,
)


def note_for(record: bytes) -> bytes:
    """Return the note which says that this commit record is to be replaced."""
    return xxhash.xxh3_64_hexdigest(record).encode()


def is_being_replaced(directory: Directory, shard: int) -> bool:
    """Say whether a note names the commit record that is there."""
    note, record = directory.read_many([note_name(shard), record_name(shard)])
    return record is not None and note == note_for(record)


def is_unfinished_rewrite(directory: Directory, shard: int) -> bool:
    """Judge a shard that has both a marker and a record. False means that it only waits to be tidied up."""
    return is_being_replaced(directory, shard) or directory.may_be_newer(marker_name(shard), record_name(shard))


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

    def rewrites(self) -> dict[str, Exception]:
        """Name each entry which shows that a writer set out to replace shards, and has not finished."""
        begun = [
            shard for shard in sorted(self.marked & self.committed) if is_unfinished_rewrite(self.directory, shard)
        ]
        entries = {marker_name(shard): shard for shard in begun} | self._pauses(overwrite=True)
        return {
            name: UnfinishedError(
                f"{self.directory.file(name)} shows an overwrite that is unfinished at shard {shard}, so the dataset "
                "may mix old shards with new ones. Wait for its writer, or write the shard again with "
                "sync_writer(overwrite=True), along with any that the writer had not reached. To keep the shards as "
                "they are, each of which is whole, delete that entry."
            )
            for name, shard in entries.items()
        }

    def unclosed(self) -> dict[str, Exception]:
        """Name each entry which shows that a writer of new shards stopped between two of them, or is still open."""
        return {
            name: UnfinishedError(
                f"{self.directory.file(name)} shows that the writer of shard {shard} has not closed, so later shards "
                "may be missing. Wait for it or close it. If it has died, write any shards that it had not reached, "
                "and call seal() on the storage or delete that entry."
            )
            for name, shard in self._pauses(overwrite=False).items()
        }

    def _pauses(self, *, overwrite: bool) -> dict[str, int]:
        matches = filter(None, map(PAUSE.fullmatch, self.names))
        return dict(
            sorted((match[0], int(match["shard"])) for match in matches if bool(match["overwrite"]) == overwrite)
        )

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
