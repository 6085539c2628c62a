"""Byte ranges of files, and the plans that read them. Pass a backend to a storage as `read_interface`."""

from typing import TYPE_CHECKING

from guideloom._util import lazy_names
from guideloom.io._buffers import Buffers, JoinedBuffers
from guideloom.io._checksums import TRIES, UNCHECKED, Checksums
from guideloom.io._coalescing import coalesced, jointly
from guideloom.io._files import (
    REPAIR,
    DeniedError,
    Files,
    HiddenError,
    describe_file,
    open_files,
    repair_for,
    scan_file,
)
from guideloom.io._fsspec import FsspecIO, backend_for
from guideloom.io._local import Descriptor, descriptor_budget
from guideloom.io._mmap import MmapIO
from guideloom.io._plan import Plan, Ranges, ReadAhead, both, ready, run, run_async, together
from guideloom.io._positional import PosixPreadIO, SeekIO
from guideloom.io._url import Url, is_url, without_secrets
from guideloom.io._versions import VersionedPaths, version_in

if TYPE_CHECKING:
    from guideloom.io._remote.download import WebFile
    from guideloom.io._remote.store import Store
    from guideloom.io._text import (
        CHUNK,
        COMPRESSED,
        PARQUET,
        WEB_ARCHIVE,
        chunks_of,
        decompressed,
        open_text,
        stream_of,
    )
else:  # These load at first use, since asyncio and the decompressors would slow down every program's start.
    _TEXT = ("CHUNK", "COMPRESSED", "PARQUET", "WEB_ARCHIVE", "chunks_of", "decompressed", "open_text", "stream_of")
    _LAZY = {"Store": "_remote.store", "WebFile": "_remote.download", **dict.fromkeys(_TEXT, "_text")}
    __getattr__ = lazy_names(__name__, _LAZY)

__all__ = ["FsspecIO", "MmapIO", "PosixPreadIO", "SeekIO"]
