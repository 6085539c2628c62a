"""Shard files, commits and the manifest. Programs use `verify`, `merge` and `convert`."""

from guideloom.filesystem._convert import convert
from guideloom.filesystem._merge import merge
from guideloom.filesystem._shards import FileSystemDocument as FileSystemDocument
from guideloom.filesystem._shards import FileSystemStream as FileSystemStream
from guideloom.filesystem._verify import Problem, verify

__all__ = ["Problem", "convert", "merge", "verify"]
