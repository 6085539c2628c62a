"""The backend for URLs. It holds settings only, and loads fsspec when it is first used."""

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

if TYPE_CHECKING:
    from guideloom._io.remote._store import Remote, Store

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
        concurrency: int = 128,
        retries: int = 10,
        timeout: float = 30.0,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if (cache_dir is None) != (cache_size is None):
            raise ValueError("Give cache_dir and cache_size together, such as cache_dir='cache', cache_size='50GB'.")
        self._concurrency = whole_number("concurrency", concurrency, 1, 4096)
        self._retries, self._timeout = whole_number("retries", retries), timeout
        self._cache: tuple[str, int] | None = None
        self._home = Url("")
        if cache_dir is not None and cache_size is not None:
            if os.name != "posix" or "://" in os.fspath(cache_dir) or not os.fspath(cache_dir):
                raise ValueError("cache_dir must be a local folder, on Linux or macOS.")
            self._cache = os.path.abspath(os.path.expanduser(cache_dir)), _byte_count(cache_size)

    def _describe(self, path: str) -> tuple[int, str | None]:
        return store_at(self._home, self).describe(path)

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        from guideloom._io.remote._cache import Cache
        from guideloom._io.remote._cached_files import CachedFiles
        from guideloom._io.remote._files import RemoteFiles

        def without_secrets(file: int) -> str:
            return Url(path(file)).path

        shown = path if isinstance(path, VersionedPaths) else without_secrets  # Paths that were found hold none.

        def remote(file: int) -> "Remote":
            return store_at(self._home, self).remote(path(file))

        if self._cache is None:
            return RemoteFiles(shown, sizes, remote)
        return CachedFiles(shown, sizes, remote, Cache(*self._cache))

    def __repr__(self) -> str:
        cache = f", cache_dir={self._cache[0]!r}, cache_size={self._cache[1]}" if self._cache else ""
        settings = f"concurrency={self._concurrency}, retries={self._retries}, timeout={self._timeout}"
        return f"{type(self).__name__}({settings}{cache})"


def backend_for(home: Url, chosen: Backend | None) -> Backend:
    """Fit the user's backend, or the default, to a storage's URL. An `FsspecIO` gets its options and secrets."""
    if isinstance(chosen, LocalBackend):
        raise ValueError(f"{chosen!r} reads local files, but {home.path} is a URL. Leave read_interface out.")
    backend = FsspecIO() if chosen is None else chosen
    if isinstance(backend, FsspecIO):
        backend = copy(backend)
        backend._home = home
    return backend


def store_at(home: Url, backend: Backend | None = None) -> "Store":
    """Make the store at a URL. If `backend` is an `FsspecIO`, it lends its concurrency, time-out and retries."""
    from guideloom._io.remote._drivers import Settings
    from guideloom._io.remote._store import Store

    chosen = backend if isinstance(backend, FsspecIO) else FsspecIO()
    return Store(home, Settings(chosen._concurrency, chosen._timeout), chosen._retries)
