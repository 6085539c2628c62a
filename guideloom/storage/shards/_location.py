"""Where a dataset lies, and how to get at it. The one place that tells local paths from URLs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from typing import Any, TypeAlias

from msgspec.structs import replace
from numpy.typing import DTypeLike

from guideloom._core import as_dtype
from guideloom._io import Backend, Url, is_url
from guideloom._io.local import MmapIO, PosixPreadIO, SeekIO
from guideloom._io.remote import backend_for
from guideloom.errors import ReadError, SchemaError
from guideloom.storage.formats import read_as, stored_dtype
from guideloom.storage.shards._catalog import describe_dtype
from guideloom.storage.shards._directory import MANIFEST, Directory, LocalDirectory, record_name
from guideloom.storage.shards._listing import Listing
from guideloom.storage.shards._manifest import read_catalog, read_records
from guideloom.storage.shards._shards import Shards, ShardTable, table_of

PathLike: TypeAlias = str | os.PathLike[str]


class Location:
    """A small, picklable description: nothing is touched until it is used. `path` holds no secret.

    A local path ignores `storage_options`, so that one set can serve a job's inputs and its output.
    """

    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise TypeError(f"A dataset's path must be a Path or a string that is not empty, not {path!r}.")
        if not isinstance(storage_options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
        text = os.fspath(path).removeprefix("file://")
        if text.startswith(("s3:/", "gs:/", "http:/", "https:/")) and not is_url(text):
            raise ValueError(f"A URL has '//' after '{text.partition(':')[0]}:'. Give it as a string: Path drops one.")
        self._url = Url(text, storage_options) if is_url(text) else None
        # Absolute, so that it means the same in a worker, and after a change of directory.
        self.path = self._url.path if self._url else _absolute(text)

    @property
    def is_url(self) -> bool:
        return self._url is not None

    @property
    def is_web(self) -> bool:
        return self._url is not None and self._url.is_web

    def child(self, name: str) -> Location:
        return self._moved(self._url.at(self._url.join(name))) if self._url else Location(os.path.join(self.path, name))

    def split(self) -> tuple[Location, str]:
        """Return the parent and the last component or, at the root, this location and ""."""
        if self._url:
            url, name = self._url.split()
            return self._moved(url), name
        parent, name = os.path.split(self.path)
        return Location(parent), name

    def _moved(self, url: Url) -> Location:
        location = copy(self)
        location._url, location.path = url, url.path
        return location

    def directory(self, backend: Backend | None = None) -> Directory:
        """Return the directory here. At a URL, it takes the time-out and retries of `backend`, if an `FsspecIO`."""
        if self._url is None:
            return LocalDirectory(self.path)
        from guideloom.storage.shards._bucket import BucketDirectory

        return BucketDirectory(self._url, backend)

    def backend(self, chosen: Backend | None = None, *, scan: bool = False) -> Backend:
        """Fit the user's backend to this place, or choose one. A `scan` of unchecked files maps none of them."""
        if self._url is None:
            kinds = (PosixPreadIO, SeekIO) if scan else (MmapIO, PosixPreadIO, SeekIO)
            return next(kind for kind in kinds if kind.is_supported())() if chosen is None else chosen
        return backend_for(self._url, chosen)

    def holds_dataset(self) -> bool:
        """Say whether there is a first commit record here or, failing that, a manifest."""
        try:
            return any(map(self.directory().read, [record_name(0), MANIFEST]))
        except ReadError:  # A server that hides its listing refuses a missing file.
            return False

    def table(self, backend: Backend | None = None, *, check: bool = True) -> ShardTable:
        directory = self.directory(backend)
        return table_of(directory, read_catalog(directory), check=check)

    def claimed_table(self) -> ShardTable:
        """Describe the committed shards, for the job that has claimed this directory. Readers cannot, as yet."""
        directory = self.directory()
        return table_of(directory, read_records(Listing(directory)))

    def open(self, backend: Backend | None = None, dtype: DTypeLike | None = None, *, check: bool = True) -> Shards:
        """Open a dataset in our own format. A `dtype` must fit its rows, as `read_as` has it."""
        given = None if dtype is None else stored_dtype(as_dtype(dtype))
        backend = self.backend(backend)
        pin = self.directory().pin()  # Before the catalog is read, or its files could go in between.
        try:
            table = self.table(backend, check=check)
        except Exception:
            del pin  # The traceback would keep it.
            raise
        stored = table.schema.dtype
        row = stored if given is None else read_as(stored, given)
        if row is None or (row != stored and table.schema.kind == "documents"):
            del pin  # The traceback would keep it.
            raise SchemaError(f"{self.path} has rows of {stored}, but dtype is {given}. Leave dtype out.")
        if row != stored:
            table = table._replace(schema=replace(table.schema, row=describe_dtype(row)))
        return Shards(table, backend, pin)

    def __repr__(self) -> str:
        return f"Location({self.path!r})"


def _absolute(path: str) -> str:
    return os.path.join(os.getcwd(), os.path.expanduser(path)).rstrip(os.sep) or os.sep
