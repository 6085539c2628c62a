"""Making the filesystem and the driver for a URL."""

from __future__ import annotations

import asyncio
from typing import Any

import fsspec

from guideloom._util import require
from guideloom.errors import MissingExtraError
from guideloom.io._remote.drivers import BlockingDriver, Driver, Settings
from guideloom.io._remote.s3 import s3_driver
from guideloom.io._remote.web import WebDriver
from guideloom.io._url import Url

_LOCAL_THREADS = 16
_REMOTE_THREADS = 8  # Each may log in, and an SSH server takes ten logins at a time.
_NAMES_ANOTHER = {"fo", "fs", "target_protocol"}  # The options by which an archive or a cache is given its source.


def connect(url: Url, settings: Settings, loop: asyncio.AbstractEventLoop) -> Driver:
    """Make a filesystem of our own: a shared one would bring a listing cache that never expires. This may block."""
    protocol, options = url.protocols[0], {**url.filesystem_options(), "skip_instance_cache": True}
    try:
        if len(url.protocols) > 1:
            return _blocking(url, options, settings)
        if url.is_web:
            return _web(protocol, options | {"loop": loop}, settings)
        if protocol in ("s3", "s3a"):
            return _s3(protocol, options | {"loop": loop}, settings)
        if fsspec.get_filesystem_class(protocol).async_impl:
            options |= {"loop": loop, "use_listings_cache": False}
            return Driver(fsspec.url_to_fs(url.root(), **options)[0], settings.timeout)
        return _blocking(url, options, settings)
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(f"{url.path} needs a package that is not installed: {error}") from None


def _web(protocol: str, options: dict[str, Any], settings: Settings) -> Driver:
    aiohttp = require("aiohttp", "remote")
    given = (options.get("client_kwargs") or {}).get("timeout")
    timeout = getattr(given, "sock_read", None) or getattr(given, "total", None) or settings.timeout

    async def get_client(**client: Any) -> Any:
        no_limit = aiohttp.ClientTimeout()  # Its default of five minutes would end a long download.
        connector = aiohttp.TCPConnector(limit=0)  # Requests are limited already, and downloads stay open beside them.
        return aiohttp.ClientSession(**{"timeout": no_limit, "connector": connector, **client})

    return WebDriver(fsspec.filesystem(protocol, **{"get_client": get_client, **options}), timeout)


def _s3(protocol: str, options: dict[str, Any], settings: Settings) -> Driver:
    require("s3fs", "remote")
    config: dict[str, Any] = {"max_pool_connections": settings.concurrency, "read_timeout": settings.timeout}
    if not settings.uploads:
        config["retries"] = {"total_max_attempts": 1}
    config |= options.get("config_kwargs") or {}
    filesystem = fsspec.filesystem(protocol, **options | {"config_kwargs": config})
    if not settings.uploads:
        filesystem.retries = 1
    return s3_driver(filesystem, config["read_timeout"] or settings.timeout)


def _blocking(url: Url, options: dict[str, Any], settings: Settings) -> Driver:
    protocol = url.protocols[0]
    is_wrapper = len(url.protocols) > 1 or not _NAMES_ANOTHER.isdisjoint(options)
    threads = _LOCAL_THREADS if protocol == "file" else _REMOTE_THREADS
    # Several wrappers would each fetch their source. In memory, a create is exclusive only on one thread.
    if is_wrapper or protocol == "memory":
        threads = 1

    def make() -> Any:
        return fsspec.url_to_fs(url.root(), **options)[0]

    return BlockingDriver(make, settings.timeout, min(threads, settings.concurrency), is_wrapper=is_wrapper)
