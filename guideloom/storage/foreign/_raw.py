"""Bare tokens with no header, as nanoGPT and Dolma write them.

Beside `X.npy`, Dolma and OLMo keep `X.csv.gz`, with a line for each document (start, end, ...). A compressed list
cannot be searched, so the boundaries are read on opening, and take 16 bytes a document.
"""

import csv
import gzip
import io
import os
import re
import zlib
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import xxhash

from guideloom._core import Ints
from guideloom._io import Files
from guideloom.errors import SchemaError
from guideloom.storage.foreign import _headers, _litdata, _npy
from guideloom.storage.foreign._assemble import DType, even_table, indexed_table, required_dtype, stream_schema
from guideloom.storage.foreign._boundaries import InMemoryOffsets
from guideloom.storage.foreign._probe import PAGE, RECOPY, Probe, damaged, whole_rows
from guideloom.storage.shards import Offsets, ShardTable

_QUICK_BYTES = 32 * 2**20  # Sidecars that are larger, all told, are read only if the layout is asked for by name.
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
    """Keep a file that only its name suggests to be tokens from being trained on."""
    for magic, what in _NOT_TOKENS.items():
        if head.startswith(magic):
            raise SchemaError(f"{path} seems to be {what}. If it does hold bare tokens, pass layout='raw'.")
    if not head or _WEB_PAGE.match(head):
        raise damaged(path, "is a web page" if head else "is empty", _DOWNLOAD_AGAIN)


def refuse_text(probe: Probe, paths: Sequence[str], token: DType) -> None:
    """Refuse files that read as a page or a message. Only tokens of one byte can look like that."""
    for path, head in zip(paths, probe.heads(paths), strict=True):
        if token.itemsize > 1 and (_WEB_PAGE.match(head) or _MESSAGE.fullmatch(head)):
            raise damaged(path, f"holds text ({head[:40].decode(errors='replace')!r}), not tokens", _DOWNLOAD_AGAIN)


def _token_type(probe: Probe, paths: Sequence[str], dtype: DType | None) -> DType:
    for path, head in zip(paths, probe.heads(paths), strict=True):
        if head.startswith(_npy.MAGIC) or (_headers.is_llmc(head) and not any(head[12:1024])):
            raise SchemaError(f"{path} has a header, which would be read as tokens. Leave layout out.")
        if head.startswith(_headers.LITGPT_MAGIC) or _litdata.recognises(probe, path, head):
            tool = "LitGPT" if head.startswith(_headers.LITGPT_MAGIC) else "LitData"
            raise SchemaError(f"{path} has a {tool} header, which would be read as tokens. Leave layout out.")
    hint = "nanoGPT writes 'uint16', and Dolma 'uint32' if the vocabulary is larger than 65,536."
    if paths[0].endswith(".bin"):
        hint += " Megatron's files need their .idx instead."
    return required_dtype(dtype, paths[0], hint)


def _unwritten(probe: Probe, paths: Sequence[str]) -> list[str]:
    """Find the files of zeros that Dolma leaves when a writer is given no document."""
    large = {path: size for path, size in zip(paths, probe.stat(paths).sizes.tolist(), strict=True) if size > PAGE}
    return [
        path
        for path, size in large.items()
        if path.endswith(".npy")
        and not any(probe.heads([path])[0])
        and not any(b"".join(probe.pages([(path, size // 2), (path, size - PAGE)])))
    ]


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    token, data = _token_type(probe, paths, dtype), probe.stat(paths)
    if zeros := _unwritten(probe, paths):
        raise damaged(zeros[0], "seems to hold only zeros, as a file does that Dolma never wrote to", "Leave it out.")
    return even_table(probe, stream_schema(token), {"rows": data}, whole_rows(data, token))


def dolma_sidecars(paths: Sequence[str]) -> list[str]:
    return [f"{os.path.splitext(path)[0]}.csv.gz" for path in paths]


def is_quick(probe: Probe, names: Sequence[str]) -> bool:
    return bool(probe.stat(names).sizes.sum() <= _QUICK_BYTES)


def _entries(path: str, data: bytes) -> Ints:
    entries = array("q", [0])
    lines = csv.reader(io.TextIOWrapper(gzip.GzipFile(fileobj=io.BytesIO(data)), "utf-8-sig", "replace", newline=""))
    try:
        for start, end, *_ in filter(None, lines):
            if not entries[-1] == int(start) <= int(end):
                raise damaged(path, f"has a document on line {lines.line_num:,} that does not follow the one before")
            entries.append(int(end))
    except (ValueError, OverflowError, csv.Error):
        raise damaged(path, f"does not have a start and an end, as 0,1234, on line {lines.line_num:,}") from None
    except (OSError, EOFError, zlib.error):
        raise damaged(path, "is cut short, or is not compressed with gzip") from None
    return np.frombuffer(entries, np.int64)


def dolma_table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    names = dolma_sidecars(paths)
    if not probe.all_or_none(names):
        return table(probe, paths, dtype)
    token, data = _token_type(probe, paths, dtype), probe.stat(paths)
    rows, unwritten, sizes = whole_rows(data, token), _unwritten(probe, paths), probe.stat(names).sizes.tolist()
    lists: list[Ints] = []
    for first in range(0, len(names), 16):
        ranges = [(name, 0, size) for name, size in zip(names[first : first + 16], sizes[first:], strict=False)]
        lists += map(_entries, names[first : first + 16], probe.read(ranges))
    for file, (path, entries) in enumerate(zip(paths, lists, strict=True)):
        if len(entries) == 1 and path in unwritten:
            rows[file] = 0
        elif entries[-1] != rows[file]:
            reason = f"holds {rows[file]:,} of {token}, but {names[file]} lists {entries[-1]:,} tokens"
            raise damaged(path, reason, f"Check the dtype, or else: {RECOPY}")
    records, joined = np.array([len(entries) - 1 for entries in lists], np.int64), np.concatenate(lists, dtype="<i8")

    def offsets(files: Mapping[str, Files]) -> Offsets:
        return InMemoryOffsets(files["rows"], records, rows, joined)

    checksum = xxhash.xxh3_128_hexdigest(joined.data)
    return indexed_table(probe, stream_schema(token), {"rows": data}, rows, records, offsets, also=checksum)
