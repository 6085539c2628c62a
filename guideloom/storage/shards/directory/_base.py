"""`Directory`: what readers, writers and the commit need from the place where a dataset's files lie."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from guideloom.errors import DatasetNotFoundError
from guideloom.storage.shards._names import MANIFEST, SHARD_FILE, is_own_entry


class Directory(ABC):
    """A directory on a disk or in a bucket. `path` is safe to show in a message."""

    path: str

    @abstractmethod
    def file(self, name: str) -> str:
        """Return the path by which a backend reads a file."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the entries, or raise `DatasetNotFoundError`."""

    def names_if_any(self) -> set[str]:
        """List the entries: none, if the directory does not exist."""
        with suppress(DatasetNotFoundError):
            return set(self.names())
        return set()

    def is_used(self) -> bool:
        """Say whether a dataset of ours is here, or any part of one."""
        return any(name == MANIFEST or is_own_entry(name) for name in self.names_if_any())

    def shard_entries(self, first: int) -> list[str]:
        """List the commit records, markers and data files of all shards from number `first` on."""
        matches = map(SHARD_FILE.fullmatch, self.names_if_any())
        return [match[0] for match in matches if match and int(match["shard"]) >= first]

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a small file's bytes, or None if there is no such file."""

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        """`read` each of these files. A remote store is asked for all of them at once."""
        return [self.read(name) for name in names]

    @abstractmethod
    def is_read_only(self) -> bool:
        """Say whether it is known, without trying, that nothing can be written here."""

    @abstractmethod
    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        """Make a small file appear whole or not at all, and only after every file that was `put` before.

        Without `replace`, raises `FileExistsError` if the name is taken.
        """

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Remove this directory if nothing is in it, where the store has directories."""

    @abstractmethod
    def mark(self, marker: str) -> str:
        """Leave a durable marker that a shard is being written, and return a local folder to stage its files in."""

    @abstractmethod
    def unmark(self, marker: str) -> None:
        """Remove the marker, and whatever any writer staged under it."""

    @abstractmethod
    def is_marked(self, marker: str) -> bool:
        """Say whether the marker is there."""

    @abstractmethod
    def put(self, staged: str, name: str) -> None:
        """Move a staged file into place, durably."""

    def committing(self, marker: str) -> AbstractContextManager[object]:
        """Keep other commits of this shard waiting, where the store has locks.

        Raises `FileNotFoundError` if another commit was quicker and removed the marker.
        """
        return nullcontext()

    def occupied(self, *, shared: bool) -> AbstractContextManager[bool]:
        """Lock this directory for one job, or `shared` among jobs. Gives False if another job has locked it."""
        return nullcontext(True)

    def pin(self) -> object:
        """Keep replaced files from being deleted for as long as the result lives, where the store has locks."""
        return None

    def if_unpinned(self) -> AbstractContextManager[bool]:
        """Give True if no reader is known to use replaced files. A seal may then delete them, within the block."""
        return nullcontext(True)

    def if_unread(self) -> AbstractContextManager[bool]:
        """Give True only if it is certain that no reader uses replaced files. A commit may then delete them."""
        return nullcontext(False)
