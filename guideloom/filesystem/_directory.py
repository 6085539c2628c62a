"""The few things that commits need from a place that holds files, and a local disk's way to do them."""

import errno
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from guideloom.errors import DatasetNotFoundError
from guideloom.filesystem._catalog import MAX_CATALOG_BYTES
from guideloom.io._positional import Descriptor, descriptor_budget

TEMPORARY = ".tmp"


class Directory(ABC):
    """A dataset's directory. `path` is safe to show in a message."""

    path: str

    @abstractmethod
    def file(self, name: str) -> str:
        """Return the path by which a backend reads a file."""

    @abstractmethod
    def names(self) -> list[str]:
        """List the entries, or raise `DatasetNotFoundError`."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return a small file's bytes, or None if there is no such file."""

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        return [self.read(name) for name in names]

    @abstractmethod
    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        """Make a small file appear whole or not at all, after everything `put` so far. Raises `FileExistsError`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def mark(self, marker: str) -> str:
        """Leave a lasting sign that a shard is being written, and return a local folder to stage its files in."""

    @abstractmethod
    def unmark(self, marker: str) -> None:
        """Remove the sign, and whatever any writer staged under it."""

    @abstractmethod
    def put(self, staged: str, name: str) -> None:
        """Move a staged file into place, durably."""

    def committing(self, marker: str) -> AbstractContextManager[object]:
        """Keep other commits of this shard waiting, where the store has locks.

        Raises `FileNotFoundError` if one of them was quicker and removed the marker.
        """
        return nullcontext()

    def pin(self) -> object:
        """Keep replaced files from being deleted for as long as the result lives, where the store has locks."""
        return None

    def if_unpinned(self) -> AbstractContextManager[bool]:
        """Say whether replaced files may be deleted."""
        return nullcontext(True)


_pins: weakref.WeakSet[Descriptor] = weakref.WeakSet()


def _lock(path: str, *, shared: bool = False, wait: bool = True) -> Descriptor | None:
    """Lock a folder until the result is dropped. Gives None where locks are not to be had; raises if it is gone."""
    try:
        import fcntl

        descriptor = Descriptor(path)
        fcntl.flock(descriptor.number, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except (BlockingIOError, FileNotFoundError):
        raise
    except (ImportError, OSError):
        return None
    return descriptor


@contextmanager
def _exclusive(path: str, *, wait: bool = True) -> Iterator[bool]:
    try:
        lock, free = _lock(path, wait=wait), True
    except BlockingIOError:
        lock, free = None, False
    try:
        # A lock on a folder that was removed during the wait keeps nobody out of a new one by that name.
        if lock is not None and not os.path.samestat(os.fstat(lock.number), os.stat(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        yield free
    finally:
        if lock is not None:
            import fcntl

            fcntl.flock(lock.number, fcntl.LOCK_UN)  # A child forked meanwhile would keep it locked.


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
            with open(self.file(name), "rb") as stream:
                return stream.read(min(os.fstat(stream.fileno()).st_size, MAX_CATALOG_BYTES + 1))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        os.makedirs(self.path, exist_ok=True)
        temporary = self.file(f".{name}.{os.urandom(8).hex()}{TEMPORARY}")
        try:
            with open(temporary, "xb") as stream:
                stream.write(data)
            _sync(temporary)
            self._sync_names()
            if replace:
                os.replace(temporary, self.file(name))
            else:
                self._create(temporary, self.file(name))
            self._sync_names()
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)

    @staticmethod
    def _create(temporary: str, path: str) -> None:
        try:
            os.link(temporary, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if os.path.exists(path):  # No hard links here, so only the lock of `committing` makes this exclusive.
                raise FileExistsError(path) from None
            os.rename(temporary, path)

    def _sync_names(self) -> None:
        try:
            _sync(self.path)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EACCES, errno.ENOTSUP):  # Not every system syncs folders.
                raise

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.file(name))

    def mark(self, marker: str) -> str:
        path = self.file(marker)
        try:
            os.makedirs(path)
        except FileExistsError:  # `exist_ok` would fail if a rival's commit removed the folder just now.
            if os.path.isfile(path):
                raise
        return path

    def unmark(self, marker: str) -> None:
        import shutil

        shutil.rmtree(self.file(marker), ignore_errors=True)

    def put(self, staged: str, name: str) -> None:
        _sync(staged)
        os.replace(staged, self.file(name))

    def committing(self, marker: str) -> AbstractContextManager[object]:
        return _exclusive(self.file(marker))

    def pin(self) -> object:
        try:
            lock = _lock(self.path, shared=True)
        except FileNotFoundError:
            return None
        if lock is None or len(_pins) >= descriptor_budget():
            return None
        _pins.add(lock)
        return lock

    def if_unpinned(self) -> AbstractContextManager[bool]:
        return _exclusive(self.path, wait=False)
