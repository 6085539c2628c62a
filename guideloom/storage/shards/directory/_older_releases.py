"""What is needed to read the directories that release 0.1.0 left."""

import os
from contextlib import suppress
from typing import Any

from guideloom.errors import ManifestError
from guideloom.storage.shards._catalog import decode_catalog, encode_catalog
from guideloom.storage.shards._names import commit_record_name, marker_name
from guideloom.storage.shards.directory._base import Directory
from guideloom.storage.shards.directory._local import LocalDirectory


def is_rewrite_without_note(directory: Directory, shard: int) -> bool:
    """Say whether a marker beside a commit record may be that of an interrupted overwrite by release 0.1.0.

    That release left no note when it replaced a shard. Without this test, a dataset that it had half overwritten would
    open as complete. On a disk, such a marker is newer than the commit record. In a bucket, only its markers are empty.
    """
    marker = marker_name(shard)
    if not isinstance(directory, LocalDirectory):
        return directory.read(marker) == b""
    with suppress(FileNotFoundError):
        marked_at = os.stat(directory.file(marker)).st_mtime_ns
        return marked_at > os.stat(directory.file(commit_record_name(shard))).st_mtime_ns
    return False


def as_version_1(commit_record: bytes | None, shard: int) -> bytes | None:
    """Return a commit record as format version 1 encodes it, which is the same before and after an upgrade.

    A record that is missing or damaged is returned as it is.
    """
    with suppress(ManifestError):
        return encode_catalog(decode_catalog(commit_record or b"", "", shard).without_checksums())
    return commit_record


def job_names(stored: Any) -> list[Any]:
    """Return the names that `dataset.unfinished` holds for a conversion. Release 0.1.0 stored one, and no list."""
    return stored if isinstance(stored, list) else [stored]
