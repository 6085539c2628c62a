"""The backend for URLs. It holds settings only, and loads fsspec when it is first used."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Self

from guideloom._util import Ints, whole_number
from guideloom.errors import ReadError
from guideloom.io._files import BuiltInBackend, DeniedError, Files, HiddenError
from guideloom.io._url import Url
from guideloom.io._versions import VersionedPaths

if TYPE_CHECKING:
    from guideloom.io._remote.store import Remote

_SMALLEST_CACHE = 2 * 2**20
_ABSENT = "guideloom-no-such-file"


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
        retries: How often a request is repeated after a passing fault, with pauses that grow from 0.1 s to 10 s.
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
        from guideloom.io._remote.store import LoopFuture

        remote = self._remote(path)
        try:
            info = LoopFuture(remote.info)()
        except DeniedError as error:
            if self._denies_missing_files(remote.url):
                raise HiddenError(*error.args) from None
            raise
        if info.size is None:
            raise ReadError(f"The server does not tell the size of {remote.url.path}. Copy it to another one.")
        return info.size, info.settled_version

    def _denies_missing_files(self, url: Url) -> bool:
        """Say whether a name beside this one, which no file has, gets a 403 too."""
        from guideloom.io._remote.store import LoopFuture

        try:
            LoopFuture(self._remote(url.split()[0].join(_ABSENT), retries=0).info)()
        except OSError as error:
            return isinstance(error, DeniedError)
        return False

    def _open(self, path: Callable[[int], str], sizes: Ints) -> Files:
        from guideloom.io._remote.files import CachedFiles, RemoteFiles

        def without_secrets(file: int) -> str:
            return Url(path(file)).path

        shown = path if isinstance(path, VersionedPaths) else without_secrets  # Paths that were found hold none.

        def remote(file: int) -> Remote:
            return self._remote(path(file))

        if self._cache is None:
            return RemoteFiles(shown, sizes, remote)
        from guideloom.io._remote.cache import Cache

        return CachedFiles(shown, sizes, remote, Cache(*self._cache))

    def _at(self, home: Url) -> Self:
        """Return a copy that has a storage's options, and what its URL holds of secrets."""
        backend = copy(self)
        backend._home = home
        return backend

    def _remote(self, path: str, *, uploads: bool = False, retries: int | None = None) -> Remote:
        from guideloom.io._remote.drivers import Settings
        from guideloom.io._remote.store import Remote

        settings = Settings(self._concurrency, self._timeout, uploads)
        return Remote(self._home.at(path), settings, self._retries if retries is None else retries)

    def __repr__(self) -> str:
        cache = f", cache_dir={self._cache[0]!r}, cache_size={self._cache[1]}" if self._cache else ""
        settings = f"concurrency={self._concurrency}, retries={self._retries}, timeout={self._timeout}"
        return f"{type(self).__name__}({settings}{cache})"
