"""Noticing that a dataset has changed, at far less cost than opening it.

A watch gives stamps. If a stamp was taken before the dataset was opened, and a later stamp is equal to it, then what is
open is still what opening the dataset would give. The stamp None promises nothing.
"""

import glob
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress

from guideloom._io import Backend, VersionedPaths, describe_file
from guideloom.errors import ReadError
from guideloom.storage.shards import MANIFEST, Location
from guideloom.storage.shards.read import ShardTable

# Changes within one tick of a file system's clock get the same timestamp. These are upper bounds, in seconds.
_FINE_TICK = 0.02
_COARSE_TICK = 2.1  # Where timestamps are whole seconds.


class Watch(ABC):
    @abstractmethod
    def stamp(self) -> object:
        """Describe the dataset's files as they are."""

    def stamp_before_opening(self) -> object:
        """Return a stamp that any change from now on will make different, or None if there is no such stamp yet."""
        return self.stamp()


def watch(location: Location, backend: Backend | None, table: ShardTable | None = None) -> Watch:
    """Watch a dataset. Another tool's files have no catalog, so they need the `table` that lists them."""
    if table is None or table.layout == "guideloom":
        if location.is_url:
            return _RemoteCatalogWatch(location, backend)
        return _LocalWatch([location.path], [location.directory().file(MANIFEST)])
    files = [part.path(file) for part in table.parts.values() for file in range(len(part.sizes))]
    if location.is_url:
        return _RemoteFilesWatch(location, backend, table.layout, files)
    return _LocalWatch(sorted({*_searched_folders(location.path), *map(os.path.dirname, files)}), files)


def _searched_folders(path: str) -> Iterator[str]:
    """Yield the folders in which a new entry could add to the files that a directory, a prefix or a glob names."""
    if os.path.isdir(path):
        yield path
        return
    pattern = path if os.path.basename(path) == "**" else os.path.dirname(path)
    while glob.has_magic(pattern) and not os.path.isdir(pattern):
        yield from glob.glob(pattern + os.sep, recursive=True)
        pattern = os.path.dirname(pattern)
    yield pattern


class _LocalWatch(Watch):
    """Goes by timestamps. Every commit renames a file into the dataset's folder, and so changes the folder's."""

    def __init__(self, folders: list[str], files: list[str]) -> None:
        self._folders = folders
        self._paths = [*folders, *files]

    def stamp(self) -> dict[str, tuple[int, int, int, int]]:
        for folder in self._folders:
            with suppress(OSError):
                os.scandir(folder).close()  # NFS answers `stat` from a cache, until the folder is opened.
        versions = {}
        for path in self._paths:
            with suppress(OSError):
                status = os.stat(path)
                versions[path] = status.st_ctime_ns, status.st_mtime_ns, status.st_ino, status.st_size
        return versions

    def stamp_before_opening(self) -> object:
        versions = self.stamp()
        last_change = max((changed for changed, *_ in versions.values()), default=0)
        age = time.time() - last_change / 1e9
        if last_change % 10**9 == 0:
            return versions if age > _COARSE_TICK else None
        if age < _FINE_TICK:
            time.sleep(_FINE_TICK)
        return versions


class _RemoteCatalogWatch(Watch):
    """Asks for the manifest's version. Without a version or a manifest, it reads what opening would read."""

    def __init__(self, location: Location, backend: Backend | None) -> None:
        self._directory = location.directory(backend)
        self._backend = location.backend(backend)

    def stamp(self) -> object:
        with suppress(FileNotFoundError, ReadError):
            size, version = describe_file(self._backend, self._directory.file(MANIFEST))
            return self._directory.read(MANIFEST) if version is None else (size, version)
        names = sorted(self._directory.names_if_any())
        return names, self._directory.read_many([name for name in names if name.endswith(".json")])


class _RemoteFilesWatch(Watch):
    """Looks for another tool's files again, and asks for the version of each."""

    def __init__(self, location: Location, backend: Backend | None, layout: str, files: list[str]) -> None:
        self._location = location
        self._backend = backend
        self._layout = layout
        self._files = files

    def stamp(self) -> object:
        from guideloom.storage.foreign import look_again

        found, files = look_again(self._location, self._layout, self._backend, self._files)
        assert isinstance(files.path, VersionedPaths)
        if len(files.path.versions) < len(self._files):
            return None
        return found, self._files, files.sizes.tolist(), files.path.versions
