"""What a failed request means: whether to try again, and what to tell the user."""

import errno
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from guideloom._io._files import DeniedError
from guideloom._io._url import Url

FEW_RETRIES = 2  # Retries for an error that is seldom transient.
MANY_RETRIES = 2**31  # As many as the settings allow.
LONGEST_WAIT = 600  # Seconds that a server may ask one request to wait, in all. The Hub's limits last 300.

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_jitter = random.SystemRandom()  # Ranks must not retry in step, and the user's seeded generator is not ours to draw on.

_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "RequestExpired", "InvalidToken"}
_BUSY = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted", "BadDigest"}
_PERMANENT = {errno.EINVAL, errno.ENOSPC, errno.EROFS, errno.EISDIR, errno.ENOSYS, errno.EDQUOT, errno.ENAMETOOLONG}
# By name, since the libraries that define them are optional.
_NETWORK = {"ClientConnectionError", "ClientPayloadError", "HTTPClientError", "ConnectionError", "IncompleteReadError"}
_NETWORK |= {"ResponseParserError", "EOFError", "TimeoutError", "FlexibleChecksumError", "CredentialRetrievalError"}
_NETWORK |= {"ServiceRequestError", "ServiceResponseError", "TransportError"}  # Of Azure, and of httpx.
_CREDENTIALS = "Check the credentials and storage_options, and that they allow this."


class WrongReplyError(Exception):
    """The store answered, but not with what was asked for."""


class StatusError(Exception):
    """An HTTP status that no library has raised for us."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


class Diagnosis(NamedTuple):
    """Why a request failed, and how to go on."""

    reason: str  # Holds no secret.
    retries: int
    remedy: str = "Check the URL, the storage_options and the network."
    answered: bool = True  # False if the store may not be there at all.
    renew: bool = False  # Whether to look for new credentials before the next try.
    kind: type[OSError] | None = None  # What to raise, if callers tell this failure from others.
    wait: float = 0  # The seconds that the server has asked for before the next try.

    def is_final(self, retry: int, limit: int, has_answered: bool) -> bool:
        """Say whether to give up after `retry` retries. A store that has never answered is most likely mistyped."""
        if not has_answered:
            limit = min(limit, FEW_RETRIES + 1)
        return retry >= min(self.retries, limit)


def backoff(retry: int) -> float:
    """Return the seconds to wait before the next try."""
    return min(_FIRST_PAUSE * 2.0 ** min(retry, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)


def is_busy(status: int) -> bool:
    """Say whether an HTTP status means "try again later"."""
    return status in (408, 429) or (status >= 500 and status != 501)


def _class_names(error: object) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _status(error: BaseException) -> tuple[int | None, str]:
    """Return the HTTP status and S3's error code. The server's text is left out, since it can repeat a signature."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if isinstance(response, dict) and "ResponseMetadata" in response:
            code = str(response.get("Error", {}).get("Code", ""))
            return response["ResponseMetadata"].get("HTTPStatusCode"), code[:40] if code.isalpha() else ""
        if "PayloadEncodingError" in _class_names(link):  # aiohttp gives a reply that broke off a code of its own, 400.
            continue
        for owner, name in ((link, "status"), (link, "status_code"), (link, "code"), (response, "status_code")):
            status = getattr(owner, name, None)
            if isinstance(status, int) and 300 <= status < 600:
                return status, ""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # All that gcsfs keeps of a 403.
        return 403, ""
    return None, ""


def _headers(error: BaseException) -> dict[str, str]:
    """Find the reply's headers, wherever the library keeps them, and give them lower-case names."""
    for link in (error, error.__cause__):
        response = getattr(link, "response", None)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(link, "headers", None) or getattr(response, "headers", None)
        if headers:
            return {name.lower(): value for name, value in headers.items()}
    return {}


def _wait_asked_for(headers: Mapping[str, str]) -> float:
    """Return the seconds that the server asks to wait: by Retry-After, or else until a used-up RateLimit is reset."""
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    with suppress(ValueError, OverflowError):
        now = parsedate_to_datetime(headers["date"]).timestamp() if "date" in headers else time.time()
        return max(0, parsedate_to_datetime(after).timestamp() - now)
    limits = [dict(re.findall(r";\s*([rt])=([0-9]+)", limit)) for limit in headers.get("ratelimit", "").split(",")]
    return max((float(limit.get("t", 0)) for limit in limits if not float(limit.get("r", 0))), default=0)


def diagnose(error: Exception, url: Url) -> Diagnosis:
    """Classify any library's error. Only a transient error gets `MANY_RETRIES`."""
    if isinstance(error, WrongReplyError):
        return Diagnosis(
            str(error), MANY_RETRIES, "If that goes on, copy the data to a server that answers range requests."
        )
    status, code = _status(error)
    names = _class_names(error)
    text = url.scrub(f"{type(error).__name__}: {error}")[:300].rstrip(": .")
    reason = f"the server answered {status} {code}".rstrip() if status else text
    if status in (404, 410) or isinstance(error, FileNotFoundError | NotADirectoryError):
        reason = "there is no such bucket" if code == "NoSuchBucket" else "it is not there"
        return Diagnosis(reason, 0, kind=FileNotFoundError)
    if status == 412 or isinstance(error, FileExistsError):
        return Diagnosis("it exists", 0, kind=FileExistsError)
    if code in _EXPIRED:
        return Diagnosis(reason, MANY_RETRIES, "Renew the credentials.", renew=True)
    if code in _BUSY or (status and is_busy(status)):
        remedy = "Try again later, or with a lower concurrency or more retries in FsspecIO."
        return Diagnosis(reason, MANY_RETRIES, remedy, wait=_wait_asked_for(_headers(error)))
    if status == 403 and code in ("", "AccessDenied"):
        return Diagnosis(reason, FEW_RETRIES, _CREDENTIALS, renew=True, kind=DeniedError)
    # S3 answers a HEAD that has expired credentials with a bare 400.
    if status in (401, 403) or (status, code) == (400, "") or isinstance(error, PermissionError):
        return Diagnosis(reason, FEW_RETRIES, _CREDENTIALS, renew=True)
    if "NoCredentialsError" in names:
        return Diagnosis(reason, 0, 'Provide some or, for a public bucket, pass storage_options={"anon": True}.')
    if not status and (names & _NETWORK or (isinstance(error, OSError) and error.errno not in _PERMANENT)):
        return Diagnosis(reason, MANY_RETRIES, answered=False)
    return Diagnosis(reason, 0)


def explain(error: Exception, url: Url) -> str:
    """Say why a request for a URL failed, and what to do about it, without any secret."""
    diagnosis = diagnose(error, url)
    return f"{diagnosis.reason}. {diagnosis.remedy}"
