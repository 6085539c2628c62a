"""Shard files, commits and the manifest. Storages are built on this; programs use `verify` and `merge`."""

from guideloom.filesystem._merge import merge
from guideloom.filesystem._shards import FileSystemDocument as FileSystemDocument
from guideloom.filesystem._shards import FileSystemStream as FileSystemStream
from guideloom.filesystem._verify import Problem, verify

__all__ = ["Problem", "merge", "verify"]
