"""A directory in an object store, or on a web server.

An upload appears whole or not at all, and a conditional upload appears only if its name is free. That is all that a
commit needs. There are no locks, so nothing shows whether a reader still uses a replaced file. Replaced files therefore
stay until the next seal.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from guideloom._io import Backend, Url
from guideloom._io.remote import RemoteStore, store_at
from guideloom.errors import DatasetNotFoundError, ReadError
from guideloom.storage.shards._catalog import MAX_CATALOG_BYTES, decode_catalog
from guideloom.storage.shards._names import MANIFEST, commit_record_name, temporary_name
from guideloom.storage.shards.directory._base import Directory
from guideloom.storage.shards.directory._disk import explained_errors

# In other stores, fsspec's exclusive create looks first and writes afterwards, and uploads are seen half done.
_WRITABLE = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory")
_REMEDY = "Write to a local directory, seal it, and copy it there."


def _remove_staging(folder: str, owner: int) -> None:
    """Remove a staging folder, unless this process is only a fork of the `owner` that made it."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class BucketDirectory(Directory):
    """A marker is a small file here. The shard's files are staged in a temporary folder on the local disk."""

    def __init__(self, url: Url, backend: Backend | None) -> None:
        self.path = url.path
        self._url = url
        self._store = store_at(url, backend)
        self._staging: dict[str, weakref.finalize[Any, Any]] = {}  # For each marker, what removes its staging folder.
        self._is_exclusive = False  # Whether the store was seen to honour conditional uploads.
        self._implied: list[str] | None = None  # The entries by the manifest, where the server lists none.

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
            shards = decode_catalog(manifest, self.file(MANIFEST)).shards
            listed = [name for shard in shards for name in (commit_record_name(shard.number), *shard.names())]
            names = self._implied = [MANIFEST, *listed]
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

    def _writable_store(self) -> RemoteStore:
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
        """Refuse a store that ignores conditions, as some S3 servers do: the last of two writers would win unseen."""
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
        with explained_errors(tempfile.gettempdir()):
            folder = tempfile.mkdtemp(prefix="guideloom-")
        self._staging[marker] = weakref.finalize(self, _remove_staging, folder, os.getpid())
        return folder

    def unmark(self, marker: str) -> None:
        self.delete(marker)
        if remove := self._staging.pop(marker, None):
            remove()

    def is_marked(self, marker: str) -> bool:
        return self.read(marker) is not None

    def put(self, staged: str, name: str) -> None:
        self._writable_store().upload(staged, self.file(name))
        os.unlink(staged)
