"""Single requests to a web server."""

import html
import re
import string
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

import fsspec

from guideloom._core import require
from guideloom._io.remote._drivers import (
    FileInfo,
    FilesystemDriver,
    byte_range,
    deadline,
    range_of_whole,
    receive,
    total_size,
)
from guideloom._io.remote._settings import RequestSettings

_INDEX_PAGE = 64 * 2**20  # The most that is read of a folder's page.
_UNCOMPRESSED = {"Accept-Encoding": "identity"}


def web_driver(protocol: str, options: dict[str, Any], settings: RequestSettings) -> FilesystemDriver:
    aiohttp = require("aiohttp", "remote")
    given = (options.get("client_kwargs") or {}).get("timeout")
    timeout = getattr(given, "sock_read", None) or getattr(given, "total", None) or settings.timeout

    async def get_client(**client: Any) -> Any:
        no_limit = aiohttp.ClientTimeout()  # Its default of five minutes would end a long download.
        connector = aiohttp.TCPConnector(limit=0)  # Requests are limited already, and downloads stay open beside them.
        defaults = {"timeout": no_limit, "connector": connector, "requote_redirect_url": False}  # Links may be signed.
        return aiohttp.ClientSession(**defaults | client)

    return WebDriver(fsspec.filesystem(protocol, **{"get_client": get_client, **options}), timeout)


def info_from(headers: Mapping[str, str], size: int | None) -> FileInfo:
    """Take a file's version from a reply's headers: its ETag, or else its modification time."""
    if headers.get("ETag"):
        return FileInfo(size, headers["ETag"])
    is_recent = True
    with suppress(KeyError, ValueError, TypeError):
        age = parsedate_to_datetime(headers["Date"]) - parsedate_to_datetime(headers["Last-Modified"])
        is_recent = age.total_seconds() <= 1
    return FileInfo(size, headers.get("Last-Modified"), is_recent)


def is_compressed(reply: Any) -> bool:
    return reply.headers.get("Content-Encoding", "identity") not in ("identity", "")


class WebDriver(FilesystemDriver):
    """Makes requests through the session of fsspec's HTTP filesystem, and reads the replies' headers."""

    describes_replies = True

    async def send(self, method: str, name: str, headers: Mapping[str, str], **settings: Any) -> Any:
        """Return aiohttp's reply as soon as its headers have come. The caller closes it."""
        options = {**self.fs.kwargs, **settings, "headers": {**self.fs.kwargs.get("headers", {}), **headers}}
        session = await self.fs.set_session()
        async with deadline(self.timeout):
            reply = await session.request(method, self._url(name), **options)
        if reply.status != 416:
            reply.raise_for_status()
        return reply

    def _url(self, name: str) -> Any:
        """Encode a URL. A query may sign it as it is spelled, so keep escapes such as %2F, which aiohttp would undo."""
        url = self.fs.encode_url(name)
        given = urlsplit(name)
        if not given.query:
            return url
        target = quote(f"{given.path or '/'}?{given.query}", safe=string.punctuation)
        return type(url)(f"{url.scheme}://{url.raw_authority}{target}", encoded=True)

    async def info(self, name: str) -> FileInfo:
        # A signed URL is good for GET only, and not every server has HEAD.
        return (await self.range(name, 0, 1, body=False))[1]

    async def range(self, name: str, start: int, size: int, *, body: bool = True) -> tuple[bytes, FileInfo]:
        async with await self.send("GET", name, {"Range": byte_range(start, size), **_UNCOMPRESSED}) as reply:
            if reply.status == 416:
                return b"", await self.info(name) if start else info_from(reply.headers, 0)
            if is_compressed(reply):
                raise NotImplementedError("the server compresses the file, so its ranges cannot be read")
            if reply.status == 206:
                info = info_from(reply.headers, total_size(reply.headers.get("Content-Range", ""), start))
                return await receive(reply.content, size + 1, self.timeout), info
            info = info_from(reply.headers, reply.content_length)
            if not body:
                return b"", info
            return await range_of_whole(reply.content, info.size, start, size, self.timeout), info

    async def has_ranges(self, name: str, size: int) -> bool:
        """Say whether the server answers range requests for a file of this size."""
        async with await self.send("GET", name, {"Range": byte_range(size - 1, 1), **_UNCOMPRESSED}) as reply:
            return reply.status == 206 and not is_compressed(reply)

    async def describe(self, name: str) -> tuple[FileInfo, bool]:
        """Describe a file without asking for a range, and say whether it is the index page of a folder."""
        try:
            info, is_index = await self._describe("HEAD", name)
            if info.size is not None:
                return info, is_index
        except Exception as error:  # Servers refuse HEAD in many ways. A GET shows whether something is wrong.
            if getattr(error, "status", None) == 429:
                raise
        return await self._describe("GET", name)

    async def _describe(self, method: str, name: str) -> tuple[FileInfo, bool]:
        async with await self.send(method, name, _UNCOMPRESSED) as reply:
            info = info_from(reply.headers, None if is_compressed(reply) else reply.content_length)
            return info, reply.content_type == "text/html" and reply.url.path.endswith("/")

    async def whole(self, name: str, limit: int) -> bytes:
        async with await self.send("GET", name, {"Cache-Control": "no-cache"}) as reply:
            return await receive(reply.content, limit, self.timeout)

    async def names(self, name: str) -> list[str]:
        """List a folder, by the links on its index page."""
        folder, mark, query = name.partition("?")
        async with await self.send("GET", f"{folder}/{mark}{query}", {}) as reply:
            if reply.content_type != "text/html":
                return []
            page = (await receive(reply.content, _INDEX_PAGE, self.timeout)).decode(errors="replace")
            prefix = rf"(?:(?:https?://[^/]*)?{re.escape(reply.url.raw_path)}|\./)?"
        links = map(html.unescape, re.findall(r"""href=["']([^"']*)""", page, re.IGNORECASE))
        matches = (re.fullmatch(rf"{prefix}([^/?#:]+)/?(?:\?.*)?", link) for link in links)
        return sorted({match[1] for match in matches if match} - {".", ".."})
