"""Commits on an object store.

An upload appears whole or not at all, and a conditional one only if its name is free: that is all a commit needs.
There are no locks, so nothing shows whether a reader still uses a replaced file. Those stay until the next seal.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from guideloom._io import Backend, Url
from guideloom._io.remote import Store, store_at
from guideloom.errors import DatasetNotFoundError, ReadError
from guideloom.storage.shards import _disk
from guideloom.storage.shards._catalog import decode
from guideloom.storage.shards._directory import MANIFEST, MAX_CATALOG_BYTES, Directory, record_name, temporary_name

# Elsewhere, fsspec's exclusive create looks first and writes afterwards, and its uploads are seen half done.
_WRITABLE = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
_REMEDY = "Write to a local directory, seal it, and copy it there."


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class BucketDirectory(Directory):
    def __init__(self, url: Url, backend: Backend | None) -> None:
        self.path, self._url, self._store = url.path, url, store_at(url, backend)
        self._staging: dict[str, weakref.finalize[Any, Any]] = {}
        self._is_exclusive = False
        self._implied: list[str] | None = None

    def file(self, name: str) -> str:
        return self._url.join(name)

    def names(self) -> list[str]:
        is_web = self._url.is_web
        names = []
        try:
            names = self._store.names(self.path)
        except FileNotFoundError:
            pass
        except ReadError:
            if not is_web:
                raise
        if is_web and MANIFEST not in names and (manifest := self.read(MANIFEST)):
            shards = decode(manifest, self.file(MANIFEST)).shards
            names = self._implied = [MANIFEST, *(n for s in shards for n in (record_name(s.number), *s.names()))]
        if not names:
            advice = " A web server that lists no files can serve only sealed datasets." if is_web else ""
            raise DatasetNotFoundError(f"{self.path} does not exist, or holds no files. Check the URL.{advice}")
        return names

    def read(self, name: str) -> bytes | None:
        return self.read_many([name])[0]

    def read_many(self, names: Sequence[str]) -> list[bytes | None]:
        # A server that hides its listing may answer any other name with 403.
        wanted = [name for name in names if not self._implied or name in self._implied]
        found = dict(zip(wanted, self._store.read_many(map(self.file, wanted), MAX_CATALOG_BYTES + 1), strict=True))
        return [found.get(name) for name in names]

    def is_read_only(self) -> bool:
        return len(self._url.protocols) > 1 or self._url.protocols[0] not in _WRITABLE

    def _writable_store(self) -> Store:
        if self.is_read_only():
            raise ValueError(f"{self.path} can only be read, since its store has no atomic commit. {_REMEDY}")
        return self._store

    def _write(self, name: str, data: bytes, *, replace: bool = True) -> None:
        self._writable_store().write(self.file(name), data, replace=replace)

    def publish(self, name: str, data: bytes, *, replace: bool) -> None:
        if not replace:
            self._check_exclusive(name)
        try:
            self._write(name, data, replace=replace)
        except FileExistsError:
            if self.read(name) != data:  # Otherwise our first try got through, and only its answer was lost.
                raise

    def _check_exclusive(self, name: str) -> None:
        """Some S3 servers ignore the condition, and would let the last of two writers win unnoticed."""
        if self._is_exclusive:
            return
        probe = temporary_name(name)
        self._write(probe, b"1")
        try:
            self._write(probe, b"2", replace=False)
        except FileExistsError:
            self._is_exclusive = True
        else:
            raise OSError(f"The store of {self.path} ignores If-None-Match, so commits cannot be exclusive. {_REMEDY}")
        finally:
            self.delete(probe)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._writable_store().delete(self.file(name))

    def mark(self, marker: str) -> str:
        self._check_exclusive(marker)  # Now, rather than when hours of work are to be committed.
        self._write(marker, b"\n")
        with _disk.writing(tempfile.gettempdir()):
            folder = tempfile.mkdtemp(prefix="guideloom-")
        self._staging[marker] = weakref.finalize(self, _remove, folder, os.getpid())
        return folder

    def unmark(self, marker: str) -> None:
        self.delete(marker)
        if remove := self._staging.pop(marker, None):
            remove()

    def is_marked(self, marker: str) -> bool:
        return self.read(marker) is not None

    def may_be_newer(self, marker: str, record: str) -> bool:
        return self.read(marker) == b""  # Only the markers of release 0.1.0 are empty, and those come with no note.

    def put(self, staged: str, name: str) -> None:
        self._writable_store().upload(staged, self.file(name))
        os.unlink(staged)
