"""A dataset's directory: the names of its entries, what commits need from it, and a local disk's way to do that."""

import errno
import os
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from guideloom._io.local import Descriptor, descriptor_budget
from guideloom.errors import DatasetNotFoundError
from guideloom.storage.shards import _disk

MAX_CATALOG_BYTES = 2**30
MANIFEST = "manifest.json"
INCOMPLETE = "dataset.unfinished"
VALIDATION = "validation"  # The folder, within a dataset, where a build puts the documents that it holds out.
TEMPORARY = ".tmp"
SHARD_FILE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<rest>json|unfinished|[0-9a-f]{16}\.[a-z_]+)")
PAUSE = re.compile(r"(?P<shard>[0-9]{7})\.(?P<overwrite>over)?writing")
_NOTE = re.compile(r"[0-9]{7}\.(replacing|writing|overwriting)")


def record_name(shard: int) -> str:
    return f"{shard:07d}.json"


def marker_name(shard: int) -> str:
    return f"{shard:07d}.unfinished"


def note_name(shard: int) -> str:
    return f"{shard:07d}.replacing"


def pause_name(shard: int, overwrite: bool) -> str:
    """Name the entry which says that a writer has committed this shard, and has neither begun another nor closed."""
    return f"{shard:07d}.{'overwriting' if overwrite else 'writing'}"


def temporary_name(name: str) -> str:
    return f".{name}.{os.urandom(8).hex()}{TEMPORARY}"


def published_as(name: str) -> str:
    """Return the name that a temporary file was meant to get, or "" for any other file."""
    return name.removeprefix(".").removesuffix(TEMPORARY).rpartition(".")[0] if name.endswith(TEMPORARY) else ""


def is_leftover(name: str) -> bool:
    """Say whether a file is a writer's note or one of our temporary files, which a sealed dataset has no use for."""
    meant = published_as(name)
    return meant in (MANIFEST, INCOMPLETE) or bool(SHARD_FILE.fullmatch(meant) or _NOTE.fullmatch(meant or name))


class Directory(ABC):
    """A dataset's directory. `path` is safe to show in a message."""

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
        return any(name in (MANIFEST, INCOMPLETE) or SHARD_FILE.fullmatch(name) for name in self.names_if_any())

    def shard_entries(self, first: int) -> list[str]:
        """List the commit records, markers and data files of all shards from number `first` on."""
        matches = map(SHARD_FILE.fullmatch, self.names_if_any())
        return [match[0] for match in matches if match and int(match["shard"]) >= first]

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a small file's bytes, or None if there is no such file."""

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        return [self.read(name) for name in names]

    @abstractmethod
    def is_read_only(self) -> bool:
        """Say whether it is known, without trying, that nothing can be written here."""

    @abstractmethod
    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        """Make a small file appear whole or not at all, after everything `put` so far. Raises `FileExistsError`."""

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
    def may_be_newer(self, marker: str, record: str) -> bool:
        """Say whether a marker may have been made, or staged in, after a commit record was published."""

    @abstractmethod
    def put(self, staged: str, name: str) -> None:
        """Move a staged file into place, durably."""

    def committing(self, marker: str) -> AbstractContextManager[object]:
        """Keep other commits of this shard waiting, where the store has locks.

        Raises `FileNotFoundError` if one of them was quicker and removed the marker.
        """
        return nullcontext()

    def occupied(self, *, shared: bool) -> AbstractContextManager[bool]:
        """Hold this directory for one job, or `shared` with others. Gives False if the store's locks show it taken."""
        return nullcontext(True)

    def pin(self) -> object:
        """Keep replaced files from being deleted for as long as the result lives, where the store has locks."""
        return None

    def if_unpinned(self) -> AbstractContextManager[bool]:
        """Say whether a seal may delete replaced files: no reader is known to use them."""
        return nullcontext(True)

    def if_unread(self) -> AbstractContextManager[bool]:
        """Say whether a commit may delete the files that it replaces: it is certain that no reader uses them."""
        return nullcontext(False)


_pins: weakref.WeakSet[Descriptor] = weakref.WeakSet()


class LocalDirectory(Directory):
    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        return f"{self.path}{os.sep}{name}"

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            raise DatasetNotFoundError(f"{self.path} does not exist. Check the path.") from None
        except NotADirectoryError:
            raise DatasetNotFoundError(f"{self.path} is a file. Give the dataset's directory.") from None

    def read(self, name: str) -> bytes | None:
        try:
            return _disk.read(self.file(name), MAX_CATALOG_BYTES + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_read_only(self) -> bool:
        return not os.access(self.path, os.W_OK)

    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        temporary = self.file(temporary_name(name))
        with _disk.writing(self.path):
            os.makedirs(self.path, exist_ok=True)
            try:
                with open(temporary, "xb") as stream:
                    stream.write(data)
                _disk.sync(temporary)
                self._sync_names()
                if replace:
                    _disk.rename(temporary, self.file(name))
                else:
                    self._create(temporary, self.file(name))
                self._sync_names()
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temporary)

    @staticmethod
    def _create(temporary: str, path: str) -> None:
        try:
            _disk.link(temporary, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if os.path.exists(path):  # No hard links here, so only the lock of `committing` makes this exclusive.
                raise FileExistsError(path) from None
            _disk.rename(temporary, path)

    def _sync_names(self) -> None:
        try:
            _disk.sync(self.path)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EACCES, errno.ENOTSUP):  # Not every system syncs folders.
                raise

    def delete(self, name: str) -> None:
        with _disk.writing(self.path), suppress(FileNotFoundError):
            os.unlink(self.file(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def mark(self, marker: str) -> str:
        path = self.file(marker)
        try:
            with _disk.writing(self.path):
                os.makedirs(path)
        except FileExistsError:  # `exist_ok` would fail if a rival's commit removed the folder just now.
            if os.path.isfile(path):
                raise
        return path

    def unmark(self, marker: str) -> None:
        import shutil

        shutil.rmtree(self.file(marker), ignore_errors=True)

    def is_marked(self, marker: str) -> bool:
        return os.path.lexists(self.file(marker))

    def may_be_newer(self, marker: str, record: str) -> bool:
        with suppress(FileNotFoundError):
            return os.stat(self.file(marker)).st_mtime_ns > os.stat(self.file(record)).st_mtime_ns
        return False

    def put(self, staged: str, name: str) -> None:
        with _disk.writing(self.path):
            _disk.sync(staged)
            _disk.rename(staged, self.file(name))

    def committing(self, marker: str) -> AbstractContextManager[object]:
        return _disk.exclusive(self.file(marker))

    def occupied(self, *, shared: bool) -> AbstractContextManager[bool]:
        with _disk.writing(self.path):
            os.makedirs(self.path, exist_ok=True)
        return _disk.occupied(self.path, shared=shared)

    def pin(self) -> object:
        try:
            lock = _disk.lock(self.path, shared=True)
        except FileNotFoundError:
            return None
        if lock is None or len(_pins) >= descriptor_budget():
            return None
        _pins.add(lock)
        return lock

    def if_unpinned(self) -> AbstractContextManager[bool]:
        return _disk.exclusive(self.path, wait=False)

    @contextmanager
    def if_unread(self) -> Iterator[bool]:
        with self.if_unpinned() as free:
            yield free and _disk.is_locked(self.path) and _disk.is_on_one_machine(self.path)
