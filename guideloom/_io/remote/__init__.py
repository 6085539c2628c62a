"""The backend for URLs. The modules that talk to stores are slow to import, so they load at first use.

| Module, from the top down | Its job |
|---|---|
| `_fsspec`, `_settings` | `FsspecIO`, the public backend, and its settings |
| `_remote_files`, `_checksum_pages` | A reader's open files: versions and block checksums |
| `_cached_files`, `_cache` | The same, through a cache on a local disk |
| `_download` | An input file on a web server, as a stream |
| `_store`, `_diagnosis` | Requests with retries, and errors without secrets |
| `_connections` | The process's event loop, and its connections |
| `_drivers`, `_s3`, `_web` | Single requests to each kind of store |
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom._io.remote._fsspec import FsspecIO, backend_for, store_at

if TYPE_CHECKING:
    from guideloom._io.remote._diagnosis import explain
    from guideloom._io.remote._download import WebFile
    from guideloom._io.remote._store import RemoteStore
else:
    __getattr__ = lazy_names(__name__, {"explain": "_diagnosis", "WebFile": "_download", "RemoteStore": "_store"})
