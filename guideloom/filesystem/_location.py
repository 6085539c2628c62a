"""Where a dataset lies, and how to get at it. The one place that tells local paths from URLs."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from guideloom.filesystem._directory import Directory, LocalDirectory
from guideloom.filesystem._manifest import read_catalog
from guideloom.filesystem._shards import FileSystemStream
from guideloom.filesystem._table import ShardTable, table_of
from guideloom.io import MmapIO, PosixPreadIO, SeekIO
from guideloom.types import Backend

PathLike: TypeAlias = str | os.PathLike[str]


class Location:
    """A small, picklable description: nothing is touched until it is used."""

    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"A dataset's path must be a Path or a string that is not empty, not {path!r}.")
        text = os.fspath(path).removeprefix("file://")
        if "://" in text or storage_options:
            raise ValueError("URLs and storage_options are not supported. Give a local directory.")
        # Absolute, so that it means the same in a worker, and after a change of directory.
        self.path = os.path.join(os.getcwd(), os.path.expanduser(text)).rstrip(os.sep) or os.sep

    def directory(self) -> Directory:
        return LocalDirectory(self.path)

    def backend(self, *, scan: bool = False) -> Backend:
        """Choose the default backend: for scattered reads, or for one pass over files that may be damaged."""
        kinds = (PosixPreadIO, SeekIO) if scan else (MmapIO, PosixPreadIO, SeekIO)
        return next(kind for kind in kinds if kind.is_supported())()

    def table(self) -> ShardTable:
        directory = self.directory()
        return table_of(directory, read_catalog(directory))

    def open(self, backend: Backend | None = None) -> FileSystemStream:
        pin = self.directory().pin()  # Before the catalog is read, or its files could go in between.
        return FileSystemStream(self.table(), self.backend() if backend is None else backend, pin)
