"""The backend for URLs. It holds only settings, and imports fsspec when it is first used."""

import os
import re
from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING

from guideloom._core import Ints, whole_number
from guideloom._io._backend import Backend, BuiltInBackend
from guideloom._io._files import Files
from guideloom._io._url import Url
from guideloom._io._versions import VersionedPaths
from guideloom._io.local import LocalBackend
from guideloom._io.remote._settings import DEFAULTS, RequestSettings

if TYPE_CHECKING:
    from guideloom._io.remote._store import RemotePath, RemoteStore

_SMALLEST_CACHE = 2 * 2**20


def _byte_count(size: int | str) -> int:
    if isinstance(size, str):
        match = re.fullmatch(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?\s*", size.lower())
        if not match:
            raise ValueError(
                f"cache_size must be a number of bytes, or a size such as '50GB' or '2 TiB', not {size!r}."
            )
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    return whole_number("cache_size", size, _SMALLEST_CACHE)


class FsspecIO(BuiltInBackend):
    """Reads any fsspec URL, many ranges at a time. It uses the `storage_options` of the storage that it is given to.

    Args:
        concurrency: The most requests that this process has in flight to one store.
        retries: How often a request is repeated after a transient error, with pauses that grow from 0.1 s to 10 s.
            A server may ask for longer ones, up to 10 minutes for a request.
        timeout: Seconds in which a read must bring its next 32 KiB, or else it has failed.
        cache_dir: A local folder in which to keep what was downloaded. Ranks and runs can share it.
        cache_size: The most that the cache may hold: bytes, or a size such as "50GB". Needed with `cache_dir`.
    """

    def __init__(
        self,
        *,
        concurrency: int = DEFAULTS.concurrency,
        retries: int = DEFAULTS.retries,
        timeout: float = DEFAULTS.timeout,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if (cache_dir is None) != (cache_size is None):
            raise ValueError("Give cache_dir and cache_size together, such as cache_dir='cache', cache_size='50GB'.")
        concurrency = whole_number("concurrency", concurrency, 1, 4096)
        self._requests = RequestSettings(concurrency, whole_number("retries", retries), timeout)
        self._cache: tuple[str, int] | None = None  # Its folder and its size.
        self._home = Url("")  # The storage's URL, with its options and secrets. `backend_for` sets it.
        if cache_dir is not None and cache_size is not None:
            if os.name != "posix" or "://" in os.fspath(cache_dir) or not os.fspath(cache_dir):
                raise ValueError("cache_dir must be a local folder, on Linux or macOS.")
            self._cache = os.path.abspath(os.path.expanduser(cache_dir)), _byte_count(cache_size)

    def _describe(self, path: str) -> tuple[int, str | None]:
        return store_at(self._home, self).describe(path)

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        from guideloom._io.remote._cache import ChunkCache
        from guideloom._io.remote._cached_files import CachedFiles
        from guideloom._io.remote._remote_files import RemoteFiles

        def without_secrets(file: int) -> str:
            return Url(path(file)).path

        shown = path if isinstance(path, VersionedPaths) else without_secrets  # Listed paths hold no secrets.

        def remote(file: int) -> "RemotePath":
            return store_at(self._home, self).remote(path(file))

        if self._cache is None:
            return RemoteFiles(shown, sizes, remote)
        return CachedFiles(shown, sizes, remote, ChunkCache(*self._cache))

    def __repr__(self) -> str:
        cache = f", cache_dir={self._cache[0]!r}, cache_size={self._cache[1]}" if self._cache else ""
        concurrency, retries, timeout, _ = self._requests
        return f"{type(self).__name__}({concurrency=}, {retries=}, timeout={timeout}{cache})"


def backend_for(home: Url, chosen: Backend | None) -> Backend:
    """Return the backend that reads a storage at a URL: `chosen`, or else the default.

    An `FsspecIO` is copied, and the copy gets the URL's options and secrets.
    """
    if isinstance(chosen, LocalBackend):
        raise ValueError(f"{chosen!r} reads local files, but {home.path} is a URL. Leave read_interface out.")
    backend = FsspecIO() if chosen is None else chosen
    if isinstance(backend, FsspecIO):
        backend = copy(backend)
        backend._home = home
    return backend


def store_at(home: Url, backend: Backend | None = None) -> "RemoteStore":
    """Return the store at a URL, for listing, reading and writing whole files.

    Its requests have the settings of `backend` if that is an `FsspecIO`, and otherwise the default settings.
    """
    from guideloom._io.remote._store import RemoteStore

    return RemoteStore(home, backend._requests if isinstance(backend, FsspecIO) else DEFAULTS)
