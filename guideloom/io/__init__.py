"""Backends: the ways to fetch byte ranges. Pass one to a storage as `read_interface`."""

from guideloom.io._fsspec import FsspecIO
from guideloom.io._mmap import MmapIO
from guideloom.io._positional import PosixPreadIO, SeekIO

__all__ = ["FsspecIO", "MmapIO", "PosixPreadIO", "SeekIO"]
