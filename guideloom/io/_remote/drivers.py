"""Single requests to one fsspec filesystem, with no retries.

fsspec's `cat_file` drops a reply's headers. For HTTP and S3 we look at them, which shows that a reply is the range
that was asked for, of the object that was expected, without another request.
"""

from __future__ import annotations

import asyncio
import html
import re
import time
import warnings
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple

import fsspec

from guideloom._support import require
from guideloom.errors import MissingExtraError
from guideloom.io._remote.faults import WrongReply
from guideloom.io._url import Url

_CONTENT_RANGE = re.compile(r"bytes[ =]([0-9]+)-[0-9]+/([0-9]+|\*)")
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "sha", "CRC")
_TIME_KEYS = ("LastModified", "Last-Modified", "mtime", "last_modified", "created")
_WHOLE = 16 * 2**20  # Files up to this size are taken whole from a server that ignores ranges.
_SIGNED_SECONDS = 60  # Temporary credentials are renewed well over a minute before they end.
_INDEX_PAGE = 64 * 2**20


class Info(NamedTuple):
    size: int | None = None
    version: str | None = None  # Changes whenever the content does.


def version_in(info: Mapping[str, Any]) -> str | None:
    """Take the best that fsspec's description of a file has. Each filesystem has its own names."""
    return next((str(info[key]) for key in (*_VERSION_KEYS, *_TIME_KEYS) if info.get(key)), None)


class Settings(NamedTuple):
    concurrency: int
    timeout: float
    uploads: bool = False  # Leaves the library's retries on, since only they can repeat one part of a large upload.


class Driver:
    """Works for any filesystem."""

    def __init__(self, filesystem: Any, *, threads: int = 0) -> None:
        self.fs = filesystem
        self._pool = ThreadPoolExecutor(threads, "guideloom-fsspec") if threads else None

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._pool is None:
            return await getattr(self.fs, f"_{method}")(*arguments, **options)
        work = partial(getattr(self.fs, method), *arguments, **options)
        return await asyncio.get_running_loop().run_in_executor(self._pool, work)

    def name(self, url: Url) -> str:
        return str(self.fs._strip_protocol(url.target()))

    async def info(self, name: str) -> Info:
        info = await self.call("info", name)
        if info.get("type") == "directory":
            raise FileNotFoundError
        return Info(info.get("size"), version_in(info))

    async def range(self, name: str, start: int, size: int) -> tuple[bytes, Info]:
        data = await self.call("cat_file", name, start=start, end=start + size)
        if isinstance(data, Exception):  # As a filesystem that is built on `cat_ranges` may do.
            raise data
        return data, Info()

    async def whole(self, name: str, limit: int) -> bytes:
        size = min((await self.info(name)).size or 0, limit)
        return (await self.range(name, 0, size))[0] if size else b""

    async def names(self, name: str) -> list[str]:
        self.fs.invalidate_cache()
        paths = [str(path).strip("/") for path in await self.call("ls", name, detail=False)]
        return [path.rpartition("/")[2] for path in paths if path != name.strip("/")]


def _total_size(content_range: str, start: int) -> int | None:
    match = _CONTENT_RANGE.fullmatch(content_range)
    if not match or int(match[1]) != start:
        raise WrongReply("the server sent another range than the one asked for")
    return None if match[2] == "*" else int(match[2])


def _check_small(size: int | None) -> None:
    if size is None or size > _WHOLE:
        raise NotImplementedError("the server ignores Range, and would send the whole file for every read")
    if size > _WHOLE // 16:
        warnings.warn(
            "The server ignores Range, so each read downloads a whole file. Copy the data to a disk, or to a server "
            "that answers range requests.",
            stacklevel=1,
        )


class _S3(Driver):
    """botocore spends milliseconds on building, signing and parsing each request, which would limit a full shuffle.

    So once an ordinary read has worked, ranges go to presigned URLs, through the client's own session and thus with
    its proxies and certificates. If such a reply is anything but a range, an ordinary read finds out what is wrong.
    """

    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem)
        self._signed: dict[str, tuple[str, float]] = {}
        self._is_working, self._takes_signed = False, True

    def _parameters(self, name: str) -> dict[str, str]:
        bucket, _, key = name.partition("/")
        if not key:
            raise FileNotFoundError
        key, _, version = key.partition("?versionId=")
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {}), **self.fs.req_kw}

    async def _object(self, method: str, name: str, **options: Any) -> Any:
        return await self.fs._call_s3(method, **self._parameters(name), **options)

    async def _send_signed(self, name: str, wanted: str) -> Any:
        from botocore.awsrequest import AWSPreparedRequest

        client = await self.fs.get_s3(name.partition("/")[0])
        if name not in self._signed or self._signed[name][1] < time.monotonic():
            client.meta.events.register_first("choose-signer.s3.GetObject", _keep_version_4, "guideloom")
            url = await client.generate_presigned_url("get_object", self._parameters(name))
            self._signed[name] = url, time.monotonic() + _SIGNED_SECONDS
        request = AWSPreparedRequest("GET", self._signed[name][0], {"Range": wanted}, None, stream_output=True)
        return await client._endpoint.http_session.send(request)

    async def info(self, name: str) -> Info:
        reply = await self._object("head_object", name)
        return Info(reply["ContentLength"], reply.get("ETag"))

    async def range(self, name: str, start: int, size: int) -> tuple[bytes, Info]:
        status = None
        if self._is_working and self._takes_signed:
            reply = await self._send_signed(name, f"bytes={start}-{start + size - 1}")
            async with reply.raw as raw:
                if (status := raw.status) == 206:
                    info = Info(_total_size(raw.headers.get("Content-Range", ""), start), raw.headers.get("ETag"))
                    return await raw.read(), info
            self._is_working = False
        result = await self._ordinary_range(name, start, size)
        self._is_working = True
        if status and status < 500 and status not in (408, 416, 429):  # A policy may forbid presigned URLs.
            self._takes_signed = False
        return result

    async def _ordinary_range(self, name: str, start: int, size: int) -> tuple[bytes, Info]:
        try:
            reply = await self._object("get_object", name, Range=f"bytes={start}-{start + size - 1}")
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") not in ("InvalidRange", "416"):
                raise
            return b"", await self.info(name)
        try:
            if "ContentRange" in reply:
                info = Info(_total_size(reply["ContentRange"], start), reply.get("ETag"))
                return await reply["Body"].read(), info
            _check_small(reply.get("ContentLength"))
            return (await reply["Body"].read())[start : start + size], Info(reply["ContentLength"], reply.get("ETag"))
        finally:
            reply["Body"].close()

    async def whole(self, name: str, limit: int) -> bytes:
        reply = await self._object("get_object", name)
        try:
            return await _read_up_to(reply["Body"], limit)
        finally:
            reply["Body"].close()


def _keep_version_4(signature_version: object, **_: Any) -> object:
    """Left to itself, botocore presigns with version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


async def _read_up_to(stream: Any, limit: int) -> bytes:
    data = bytearray()
    while len(data) < limit and (chunk := await stream.read(min(2**20, limit - len(data)))):
        data += chunk
    return bytes(data)


def _http_version(headers: Mapping[str, str]) -> str | None:
    if "ETag" in headers:
        return headers["ETag"]
    with suppress(KeyError, ValueError, TypeError):  # A date counts only once no second change can share it.
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        return headers["Last-Modified"] if age.total_seconds() > 1 else None
    return None


class _Http(Driver):
    @asynccontextmanager
    async def _get(self, name: str, **headers: str) -> AsyncIterator[Any]:
        options = {**self.fs.kwargs, "headers": {**self.fs.kwargs.get("headers", {}), **headers}}
        async with (await self.fs.set_session()).get(self.fs.encode_url(name), **options) as reply:
            if reply.status != 416:
                reply.raise_for_status()
            yield reply

    async def info(self, name: str) -> Info:
        # A signed URL is good for GET only, and not every server has HEAD.
        return (await self._range(name, 0, 1, body=False))[1]

    async def range(self, name: str, start: int, size: int) -> tuple[bytes, Info]:
        return await self._range(name, start, size, body=True)

    async def _range(self, name: str, start: int, size: int, *, body: bool) -> tuple[bytes, Info]:
        headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        async with self._get(name, **headers) as reply:
            version = _http_version(reply.headers)
            if reply.status == 416:
                return b"", await self.info(name) if start else Info(0, version)
            if reply.headers.get("Content-Encoding", "identity") not in ("identity", ""):
                raise NotImplementedError("the server compresses the file, so its ranges cannot be read")
            if reply.status == 206:
                info = Info(_total_size(reply.headers.get("Content-Range", ""), start), version)
                return await reply.read(), info
            if body:
                _check_small(reply.content_length)
            return (await reply.read())[start : start + size] if body else b"", Info(reply.content_length, version)

    async def whole(self, name: str, limit: int) -> bytes:
        async with self._get(name, **{"Cache-Control": "no-cache"}) as reply:
            return await _read_up_to(reply.content, limit)

    async def names(self, name: str) -> list[str]:
        """Take the links on the folder's index page."""
        folder, mark, query = name.partition("?")
        async with self._get(f"{folder}/{mark}{query}") as reply:
            if reply.content_type != "text/html":
                return []
            page = (await _read_up_to(reply.content, _INDEX_PAGE)).decode(errors="replace")
            prefix = rf"(?:(?:https?://[^/]*)?{re.escape(reply.url.raw_path)}|\./)?"
        links = map(html.unescape, re.findall(r"""href=["']([^"']*)""", page, re.IGNORECASE))
        matches = (re.fullmatch(rf"{prefix}([^/?#:]+)/?(?:\?.*)?", link) for link in links)
        return sorted({match[1] for match in matches if match} - {".", ".."})


def _s3_options(options: dict[str, Any], settings: Settings) -> dict[str, Any]:
    require("s3fs", "remote")
    config = {"max_pool_connections": settings.concurrency, "read_timeout": settings.timeout}
    once = {} if settings.uploads else {"retries": {"total_max_attempts": 1}}
    return {**options, "config_kwargs": {**config, **once, **(options.get("config_kwargs") or {})}}


def _http_options(options: dict[str, Any], settings: Settings) -> dict[str, Any]:
    aiohttp = require("aiohttp", "remote")

    async def get_client(**client: Any) -> Any:
        timeout = aiohttp.ClientTimeout(sock_connect=settings.timeout, sock_read=settings.timeout)
        connector = aiohttp.TCPConnector(limit=settings.concurrency)
        return aiohttp.ClientSession(**{"timeout": timeout, "connector": connector, **client})

    return {"get_client": get_client, **options}


def connect(url: Url, settings: Settings, loop: asyncio.AbstractEventLoop) -> Driver:
    """Make a filesystem of our own: a shared one would bring a listing cache that never expires. This may block."""
    protocols, options = url.protocols, {**url.filesystem_options(), "skip_instance_cache": True}
    protocol = protocols[0]
    try:
        if len(protocols) > 1 or protocol == "file":  # Only local files are known to bear several threads.
            filesystem = fsspec.url_to_fs(url.root(), **options)[0]
            return Driver(filesystem, threads=1 if len(protocols) > 1 else min(16, settings.concurrency))
        if url.is_web:
            return _Http(fsspec.filesystem(protocol, **_http_options(options, settings) | {"loop": loop}))
        if protocol in ("s3", "s3a"):
            filesystem = fsspec.filesystem(protocol, **_s3_options(options, settings) | {"loop": loop})
            filesystem.retries = filesystem.retries if settings.uploads else 1
            return _S3(filesystem)
        if fsspec.get_filesystem_class(protocol).async_impl:
            return Driver(fsspec.url_to_fs(url.root(), **options | {"loop": loop, "use_listings_cache": False})[0])
        return Driver(fsspec.url_to_fs(url.root(), **options)[0], threads=1)
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(f"{url.path} needs a package that is not installed: {error}") from None
