"""A directory on a mounted file system, where commits rest on syncs, renames, hard links and locks."""

import errno
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from guideloom._io.local import Descriptor, descriptor_budget
from guideloom.errors import DatasetNotFoundError
from guideloom.storage.shards._catalog import MAX_CATALOG_BYTES
from guideloom.storage.shards._names import temporary_name
from guideloom.storage.shards.directory import _disk
from guideloom.storage.shards.directory._base import Directory

_pins: weakref.WeakSet[Descriptor] = weakref.WeakSet()  # Each holds a descriptor, so their number is limited.


class LocalDirectory(Directory):
    """A marker is a folder here. It holds the shard's staged files, and its lock makes commits take turns."""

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
        with _disk.explained_errors(self.path):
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
        """Give a temporary file its final name, unless that name is taken."""
        try:
            _disk.hard_link(temporary, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if os.path.exists(path):  # No hard links here, so only the lock of `committing` makes this exclusive.
                raise FileExistsError(path) from None
            _disk.rename(temporary, path)

    def _sync_names(self) -> None:
        """Make the directory's entries durable."""
        try:
            _disk.sync(self.path)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EACCES, errno.ENOTSUP):  # Not every system syncs folders.
                raise

    def delete(self, name: str) -> None:
        with _disk.explained_errors(self.path), suppress(FileNotFoundError):
            os.unlink(self.file(name))

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def mark(self, marker: str) -> str:
        path = self.file(marker)
        try:
            with _disk.explained_errors(self.path):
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

    def put(self, staged: str, name: str) -> None:
        with _disk.explained_errors(self.path):
            _disk.sync(staged)
            _disk.rename(staged, self.file(name))

    def committing(self, marker: str) -> AbstractContextManager[object]:
        return _disk.exclusive(self.file(marker))

    def occupied(self, *, shared: bool) -> AbstractContextManager[bool]:
        with _disk.explained_errors(self.path):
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
            yield free and _disk.is_locked(self.path) and _disk.is_on_local_disk(self.path)
