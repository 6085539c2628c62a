"""Files that are named like bare tokens and are something else, such as what a failed download leaves."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from guideloom.errors import SchemaError
from guideloom.storage.foreign._probe import Probe, damaged

_NOT_TOKENS = {
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"\x1f\x8b\x08": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}
# What a server sends in the place of a file: a page, an error of S3 or in JSON, or a line such as "Entry not found".
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*(<!doctype html|<html|(<\?xml[^>]*>\s*)?<Error>)", re.IGNORECASE)
_MESSAGE = re.compile(rb"(?=[^\0]*[A-Za-z][a-z]{3})[\t\n\r -~]{8,}")
_DOWNLOAD_AGAIN = "Its download may have failed: fetch it again, or leave it out. If it is right, pass layout='raw'."


def refuse_lookalike(path: str, head: bytes) -> None:
    """Raise if a file that only its name marks as tokens is an archive, a web page or empty."""
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise SchemaError(f"{path} seems to be {what}. If it does hold bare tokens, pass layout='raw'.")
    if not head or _WEB_PAGE.match(head):
        raise damaged(path, "is a web page" if head else "is empty", _DOWNLOAD_AGAIN)


def refuse_text(probe: Probe, paths: Sequence[str], token: np.dtype[Any]) -> None:
    """Refuse files that read as a page or a message. Only tokens of one byte can really look like text."""
    for path, head in zip(paths, probe.heads(paths), strict=True):
        if token.itemsize > 1 and (_WEB_PAGE.match(head) or _MESSAGE.fullmatch(head)):
            raise damaged(path, f"holds text ({head[:40].decode(errors='replace')!r}), not tokens", _DOWNLOAD_AGAIN)
