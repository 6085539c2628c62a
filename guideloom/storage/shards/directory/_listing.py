"""What a directory's entries say of its shards: which are committed, begun, missing or being rewritten.

- A marker without a commit record is a shard that was begun and is not committed.
- A marker beside a commit record has two meanings. Either a writer set out to replace the shard and has not yet done
  so, or a writer committed the shard and was stopped before it removed the marker. To tell them apart, a writer that
  replaces a shard first leaves a note with the checksum of the old commit record. The rewrite is unfinished for as long
  as the commit record still has that checksum.
- Between two shards a writer has no marker, yet the dataset is only partly written. So it leaves a pause entry then.
"""

from collections.abc import Iterable

import xxhash

from guideloom._io import REPAIR
from guideloom.errors import ShardCorruptError, UnfinishedError
from guideloom.storage.shards._names import PAUSE, SHARD_FILE, commit_record_name, is_leftover, marker_name, note_name
from guideloom.storage.shards.directory._base import Directory
from guideloom.storage.shards.directory._older_releases import is_rewrite_without_note


def note_for(record: bytes) -> bytes:
    """Return the note which says that this commit record is to be replaced."""
    return xxhash.xxh3_64_hexdigest(record).encode()


def is_being_replaced(directory: Directory, shard: int) -> bool:
    """Say whether a note names the commit record that is there."""
    note, record = directory.read_many([note_name(shard), commit_record_name(shard)])
    return record is not None and note == note_for(record)


def is_unfinished_rewrite(directory: Directory, shard: int) -> bool:
    """For a shard with both a marker and a commit record: True if it is being replaced, False if it is only untidy."""
    return is_being_replaced(directory, shard) or is_rewrite_without_note(directory, shard)


class Listing:
    """A directory's entries at one moment, grouped by shard.

    `unfinished`, `rewrites`, `unclosed` and `gaps` each find one kind of defect. They return a dict from the name of
    each entry concerned to the error that explains it.
    """

    def __init__(self, directory: Directory) -> None:
        self.directory = directory
        self.names = set(directory.names())
        self.committed: set[int] = set()  # The shards that have a commit record.
        self.marked: set[int] = set()  # The shards that have a marker.
        self.data_files: dict[str, int] = {}  # The shard that each data file belongs to.
        for match in filter(None, map(SHARD_FILE.fullmatch, self.names)):
            shard = int(match["shard"])
            if match["rest"] == "json":
                self.committed.add(shard)
            elif match["rest"] == "unfinished":
                self.marked.add(shard)
            else:
                self.data_files[match[0]] = shard

    def unfinished(self) -> dict[str, Exception]:
        """Find the shards that were begun and have no commit record."""
        return {
            marker_name(shard): UnfinishedError(
                f"Shard {shard} was begun but not committed: {self.directory.file(marker_name(shard))}. "
                "Wait for its writer, write the shard again, or delete that entry to do without it."
            )
            for shard in sorted(self.marked - self.committed)
        }

    def rewrites(self) -> dict[str, Exception]:
        """Find the entries which show that a writer set out to replace shards, and has not finished."""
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
        """Find the entries which show that a writer of new shards stopped between two shards, or is still open."""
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
        """Say whether a later list of the entries shows a writer's work. An upgrade's new checksums do not count."""
        return any(SHARD_FILE.fullmatch(name) and not name.endswith(".checksums") for name in set(names) - self.names)

    def gaps(self, at_least: int = 0) -> dict[str, Exception]:
        """Find the runs of shards that lack a commit record, in a dataset of `at_least` that many shards."""
        known = sorted(self.committed | self.marked)
        end = max(at_least, max(self.data_files.values(), default=-1) + 1, known[-1] + 1 if known else 0)
        return {
            commit_record_name(before + 1): ShardCorruptError(
                f"{self.directory.file(commit_record_name(before + 1))} is missing"
                + (f", and so are the records up to shard {after - 1}" if after - before > 2 else "")
                + f". Shards are numbered from 0 without gaps; writer.commit(shard) makes an empty one. {REPAIR}"
            )
            for before, after in zip([-1, *known], [*known, end], strict=True)
            if after - before > 1
        }
