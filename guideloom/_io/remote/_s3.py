"""Single requests to S3.

Reading a range through s3fs alone takes over twice the CPU, which would limit a full shuffle: botocore builds, signs
and parses every request. So once an ordinary read has worked, ranges go to presigned URLs, through the client's own
session and thus with its proxies and certificates. If a presigned request is refused, an ordinary read finds out what
is wrong.
"""

import time
from contextlib import closing
from functools import lru_cache
from typing import Any

import fsspec

from guideloom._core import require
from guideloom._io.remote._diagnosis import StatusError, is_busy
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

_SIGNED_SECONDS = 60  # Temporary credentials are renewed well over a minute before they end.
_COOLDOWNS = (0, 16, 256, 4096)  # Ordinary reads until presigning is tried again, by the number of refusals in a row.
_USED_OF_S3FS = ("_call_s3", "get_s3", "set_session", "split_path", "req_kw")


def s3_driver(protocol: str, options: dict[str, Any], settings: RequestSettings) -> FilesystemDriver:
    """Make the driver for S3. If this s3fs lacks something that `_S3Driver` uses, make the general driver."""
    require("s3fs", "remote")
    config: dict[str, Any] = {"max_pool_connections": settings.concurrency, "read_timeout": settings.timeout}
    if not settings.uploads:
        config["retries"] = {"total_max_attempts": 1}
    config |= options.get("config_kwargs") or {}
    filesystem = fsspec.filesystem(protocol, **options | {"config_kwargs": config})
    if not settings.uploads:
        filesystem.retries = 1
    is_known = all(hasattr(filesystem, name) for name in _USED_OF_S3FS)
    return (_S3Driver if is_known else FilesystemDriver)(filesystem, config["read_timeout"] or settings.timeout)


class _Signing:
    """Makes botocore presign the way it signs. Left alone, it would use version 2, and not the bucket's region."""

    def __init__(self) -> None:
        self._regions: dict[str, str] = {}  # Of each bucket, as botocore has learned it from redirects.

    def attach(self, client: Any) -> None:
        events = client.meta.events
        events.register_first("provide-client-params.s3.GetObject", self._prepare, "guideloom-prepare")
        events.register_first("choose-signer.s3.GetObject", self._choose_signer, "guideloom-signer")

    def _prepare(self, params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
        context["guideloom_bucket"] = params["Bucket"]
        if context.get("is_presign_request") and params["Bucket"] in self._regions:
            context["use_global_endpoint"] = False
            context["signing"] = {"region": self._regions[params["Bucket"]]}

    def _choose_signer(self, signature_version: object, region_name: str, context: dict[str, Any], **_: Any) -> object:
        if signature_version in ("v4", "s3v4") and "guideloom_bucket" in context:
            self._regions[context["guideloom_bucket"]] = region_name
        return "s3v4-query" if signature_version in ("v4-query", "s3v4-query") else None


class _S3Driver(FilesystemDriver):
    describes_replies = True

    def __init__(self, filesystem: Any, timeout: float) -> None:
        super().__init__(filesystem, timeout)
        self._signing = _Signing()
        self._split_path = lru_cache(4096)(filesystem.split_path)
        self._signed: dict[str, tuple[str, float]] = {}  # Each object's presigned URL, and when to sign it anew.
        self._is_working = False  # Whether an ordinary read has worked since the last refusal.
        self._can_presign = True
        self._refusals = self._cooldown = 0

    def _parameters(self, name: str) -> dict[str, str]:
        path, _, version = name.partition("?versionId=")
        bucket, key, _ = self._split_path(path)  # The ARN of an access point holds a slash.
        if not key:
            raise FileNotFoundError
        return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {}), **self.fs.req_kw}

    async def _object(self, method: str, name: str, **options: Any) -> Any:
        """Make an ordinary request about one object, such as "get_object"."""
        parameters = self._parameters(name)
        await self.fs.set_session()  # Making a client is slow, and is no part of the request's time.
        async with deadline(self.timeout):
            self._signing.attach(await self.fs.get_s3(parameters["Bucket"]))
            return await self.fs._call_s3(method, **parameters, **options)

    async def info(self, name: str) -> FileInfo:
        reply = await self._object("head_object", name)
        return FileInfo(reply["ContentLength"], reply.get("ETag"))

    async def range(self, name: str, start: int, size: int) -> tuple[bytes, FileInfo]:
        if self._cooldown:
            self._cooldown -= 1
        elif self._is_working and self._can_presign:
            try:
                if result := await self._signed_range(name, start, size):
                    return result
            except (AttributeError, ImportError, TypeError):  # The private parts of aiobotocore have changed.
                self._can_presign = False
        result = await self._ordinary_range(name, start, size)
        self._is_working = True
        return result

    async def _signed_range(self, name: str, start: int, size: int) -> tuple[bytes, FileInfo] | None:
        """Read a range through a presigned URL. Return None if the request is refused."""
        async with deadline(self.timeout):
            reply = await self._send_signed(name, byte_range(start, size))
        async with reply.raw as raw:
            if raw.status == 206:
                self._refusals = 0
                info = FileInfo(total_size(raw.headers.get("Content-Range", ""), start), raw.headers.get("ETag"))
                return await receive(raw.content, size + 1, self.timeout), info
            if is_busy(raw.status):
                raise StatusError(raw.status, raw.headers)
            is_denied = raw.status in (401, 403) or b"Token" in await receive(raw.content, 200, self.timeout)
        self._note_refusal(is_denied)
        return None

    def _note_refusal(self, is_denied: bool) -> None:
        """A policy may forbid presigned URLs, so try them less and less often. Denied credentials count double."""
        if self._is_working:  # Requests that were in flight together count once.
            self._refusals = min(self._refusals + (2 if is_denied else 1), len(_COOLDOWNS))
            self._is_working = False
            self._cooldown = _COOLDOWNS[self._refusals - 1]
            self._signed.clear()

    async def _send_signed(self, name: str, wanted: str) -> Any:
        from botocore.awsrequest import AWSPreparedRequest

        parameters = self._parameters(name)
        client = await self.fs.get_s3(parameters["Bucket"])
        url, good_until = self._signed.get(name, ("", float("-inf")))
        if good_until < time.monotonic():
            self._signing.attach(client)
            url = await client.generate_presigned_url("get_object", parameters)
            self._signed[name] = url, time.monotonic() + _SIGNED_SECONDS
        headers = {"Range": wanted}
        if "RequestPayer" in parameters:  # botocore signs this as a header, which the URL cannot carry.
            headers["x-amz-request-payer"] = parameters["RequestPayer"]
        return await client._endpoint.http_session.send(AWSPreparedRequest("GET", url, headers, None, True))

    async def _ordinary_range(self, name: str, start: int, size: int) -> tuple[bytes, FileInfo]:
        try:
            reply = await self._object("get_object", name, Range=byte_range(start, size))
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") not in ("InvalidRange", "416"):
                raise
            return b"", await self.info(name)
        with closing(reply["Body"]):
            if "ContentRange" in reply:
                info = FileInfo(total_size(reply["ContentRange"], start), reply.get("ETag"))
                return await receive(reply["Body"], size + 1, self.timeout), info
            data = await range_of_whole(reply["Body"], reply.get("ContentLength"), start, size, self.timeout)
            return data, FileInfo(reply["ContentLength"], reply.get("ETag"))

    async def whole(self, name: str, limit: int) -> bytes:
        reply = await self._object("get_object", name)
        with closing(reply["Body"]):
            return await receive(reply["Body"], limit, self.timeout)
