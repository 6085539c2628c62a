"""The backend for URLs. The modules that talk to stores are slow to import, so they load at first use."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names
from guideloom._io.remote._fsspec import FsspecIO, backend_for, store_at

if TYPE_CHECKING:
    from guideloom._io.remote._diagnosis import explain
    from guideloom._io.remote._download import WebFile
    from guideloom._io.remote._store import Store
else:
    __getattr__ = lazy_names(__name__, {"explain": "_diagnosis", "WebFile": "_download", "Store": "_store"})
