"""Noticing that a file was replaced under its reader.

A file's version is a value from its store that changes with the content, such as an ETag or a modification time.
Another tool's file must keep the version that it had when the dataset was opened. A GuideLoom file is named by its
checksum. So it may get a new version, as it does when it is copied again, as long as it still has that checksum.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

_CHECKSUM_IN_NAME = re.compile(r"(?<=[/\\][0-9]{7}\.)[0-9a-f]{16}(?=\.[a-z_]+(?:$|::))")
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "CRC")
_TIME_KEYS = ("LastModified", "Last-Modified", "mtime", "last_modified", "created")
_SHARE_OF_TIME = 0.02
_BURST = 0.1  # Seconds of checks that can be saved up.


def checksum_in(path: str) -> str | None:
    """Return the checksum in the name of a GuideLoom file, or None for another tool's file."""
    match = _CHECKSUM_IN_NAME.search(path)
    return match[0] if match else None


def version_in(info: Mapping[str, Any]) -> str | None:
    """Return the best version in fsspec's description of a file. Each filesystem has its own names."""
    return next((str(info[key]) for key in (*_VERSION_KEYS, *_TIME_KEYS) if info.get(key)), None)


class LocalVersion(NamedTuple):
    """The version of a local file."""

    modified: int
    inode: int
    changed: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    def differs(self, other: Self) -> bool:
        """Say whether the content may have changed.

        Neither the inode nor the change time counts alone: FUSE mounts renumber files, and `chmod` sets the change
        time.
        """
        return self.modified != other.modified or (self.inode != other.inode and self.changed != other.changed)


class VersionedPaths:
    """Gives the path of each numbered file, and knows the versions that the files had when they were found."""

    def __init__(self, paths: Sequence[str], versions: Sequence[Any]) -> None:
        self._paths = paths
        self.versions = {file: version for file, version in enumerate(versions) if version is not None}

    def __call__(self, file: int) -> str:
        return self._paths[file]


class CheckBudget:
    """Keeps repeated checks within a small share of the time that passes, however slow the store is to answer."""

    def __init__(self) -> None:
        self._due = float("-inf")

    def allows(self) -> bool:
        """Say whether there is time for another check."""
        return time.monotonic() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        """Charge the time that the block takes to the budget."""
        start = time.monotonic()
        yield
        saved_from = start - _BURST / _SHARE_OF_TIME
        self._due = max(self._due, saved_from) + (time.monotonic() - start) / _SHARE_OF_TIME
