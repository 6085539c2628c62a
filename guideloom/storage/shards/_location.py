"""`Location`: where a dataset lies, and how to open it. This is the one place that tells local paths from URLs."""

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
from guideloom.storage.shards._names import MANIFEST, commit_record_name
from guideloom.storage.shards._schema import describe_dtype
from guideloom.storage.shards.directory import Directory, Listing, LocalDirectory, join_commit_records, read_catalog
from guideloom.storage.shards.read import Shards, ShardTable, shard_table

PathLike: TypeAlias = str | os.PathLike[str]


class Location:
    """A local path or a URL, with its options. It can be pickled, and making one reads nothing.

    `path` holds no secret, so messages may show it. A local path ignores `storage_options`, so that the same options
    can serve a job's inputs and its output.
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
        """Return the location of an entry in this directory."""
        if self._url:
            return self._with_url(self._url.at(self._url.join(name)))
        return Location(os.path.join(self.path, name))

    def split(self) -> tuple[Location, str]:
        """Return the parent and the last name of the path. At the root, return this location and ""."""
        if self._url:
            url, name = self._url.split()
            return self._with_url(url), name
        parent, name = os.path.split(self.path)
        return Location(parent), name

    def _with_url(self, url: Url) -> Location:
        location = copy(self)
        location._url, location.path = url, url.path
        return location

    def directory(self, backend: Backend | None = None) -> Directory:
        """Return the directory here. At a URL, it uses the time-out and retries of an `FsspecIO` `backend`."""
        if self._url is None:
            return LocalDirectory(self.path)
        from guideloom.storage.shards.directory import BucketDirectory

        return BucketDirectory(self._url, backend)

    def backend(self, chosen: Backend | None = None, *, scan: bool = False) -> Backend:
        """Return the user's `chosen` backend, fitted to this place, or else the default backend.

        With `scan`, the default does not map files. That suits a job that reads each file once, damaged or not.
        """
        if self._url is not None:
            return backend_for(self._url, chosen)
        if chosen is not None:
            return chosen
        kinds = (PosixPreadIO, SeekIO) if scan else (MmapIO, PosixPreadIO, SeekIO)
        return next(kind for kind in kinds if kind.is_supported())()

    def holds_dataset(self) -> bool:
        """Say whether the commit record of shard 0, or a manifest, is here."""
        try:
            return any(map(self.directory().read, [commit_record_name(0), MANIFEST]))
        except ReadError:  # A server that hides its listing refuses a missing file.
            return False

    def table(self, backend: Backend | None = None, *, check: bool = True) -> ShardTable:
        """Describe a dataset in our own format, without opening its data files."""
        directory = self.directory(backend)
        return shard_table(directory, read_catalog(directory), check=check)

    def claimed_table(self) -> ShardTable:
        """Describe the committed shards for the job that has claimed this directory, while readers still refuse it."""
        directory = self.directory()
        return shard_table(directory, join_commit_records(Listing(directory)))

    def open(self, backend: Backend | None = None, dtype: DTypeLike | None = None, *, check: bool = True) -> Shards:
        """Open a dataset in our own format. A `dtype` must be one that `read_as` allows for its rows."""
        given = None if dtype is None else stored_dtype(as_dtype(dtype))
        backend = self.backend(backend)
        pin = self.directory().pin()  # Before the catalog is read, or a writer could delete the listed files.
        try:
            table = self.table(backend, check=check)
        except Exception:
            del pin  # Otherwise the traceback would keep the lock.
            raise
        stored = table.schema.dtype
        row = stored if given is None else read_as(stored, given)
        if row is None or (row != stored and table.schema.kind == "documents"):
            del pin  # Otherwise the traceback would keep the lock.
            raise SchemaError(f"{self.path} has rows of {stored}, but dtype is {given}. Leave dtype out.")
        if row != stored:
            table = table._replace(schema=replace(table.schema, row=describe_dtype(row)))
        return Shards(table, backend, pin)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and (self.path, self._url) == (other.path, other._url)

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Location({self.path!r})"


def _absolute(path: str) -> str:
    return os.path.join(os.getcwd(), os.path.expanduser(path)).rstrip(os.sep) or os.sep
