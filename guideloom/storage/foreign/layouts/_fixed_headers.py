"""Token files that begin with a fixed header, and have no document boundaries.

llm.c and modded-nanogpt write 256 int32 (magic, version, token count, zeros). LitGPT, Lit-LLaMA and TinyLlama write 24
bytes.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from guideloom.errors import SchemaError
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes
from guideloom.storage.foreign._tables import common_dtype, even_table, stream_schema
from guideloom.storage.shards.read import ShardTable

_LITGPT_MAGIC = b"LITPKDS"
_LITGPT_HEADER = struct.Struct("<7sQBQ")  # Magic, version, dtype code, tokens.
_LITGPT_TOKENS = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_SIZE = 1024
_LLMC_TOKENS = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_OTHERS = {  # These end in .bin too.
    20240326: "model weights",
    20240327: "debugging state",
    20240328: "a tokenizer",
    20240522: "multiple-choice questions",
    20240527: "training state",
    20240803: "model weights",
}


def _has_llmc_magic(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in {*_LLMC_OTHERS, *(magic for magic, _ in _LLMC_TOKENS)}


def _parse_llmc(path: str, head: bytes) -> tuple[np.dtype[Any], int]:
    if not _has_llmc_magic(head) or len(head) < _LLMC_HEADER_SIZE:
        raise damaged(path, "does not begin with an llm.c header")
    magic, version, count = struct.unpack_from("<3I", head)
    if magic in _LLMC_OTHERS:
        raise SchemaError(f"{path} holds {_LLMC_OTHERS[magic]} of llm.c, not tokens. Name the token files with a glob.")
    if (magic, version) not in _LLMC_TOKENS:
        raise damaged(path, f"has an llm.c header of version {version}, which is not known")
    return np.dtype(_LLMC_TOKENS[magic, version]), count


def _parse_litgpt(path: str, head: bytes) -> tuple[np.dtype[Any], int]:
    if not head.startswith(_LITGPT_MAGIC) or len(head) < _LITGPT_HEADER.size:
        raise damaged(path, "does not begin with LitGPT's LITPKDS header")
    _, version, code, count = _LITGPT_HEADER.unpack_from(head)
    if version != 1 or code not in _LITGPT_TOKENS:
        raise damaged(path, f"has a LitGPT header that is not known: version {version}, dtype code {code}")
    return np.dtype(_LITGPT_TOKENS[code]), count


class _FixedHeader(NamedTuple):
    """One kind of header, after which a file holds only tokens."""

    parse: Callable[[str, bytes], tuple[np.dtype[Any], int]]  # Gives the type and the number of a file's tokens.
    header_size: int
    header_name: str  # As errors call it.

    def table(self, probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
        dtypes, counts = zip(*map(self.parse, paths, probe.heads(paths)), strict=True)
        token = common_dtype(paths, dtypes, dtype)
        data = probe.stat(paths)
        expect_sizes(data, [self.header_size + count * token.itemsize for count in counts], lambda _: self.header_name)
        described = even_table(probe, stream_schema(token), {"rows": data}, np.array(counts, np.int64))
        return described._replace(header_sizes=np.full(len(paths), self.header_size, np.int64))


LLMC = ForeignLayout(
    "llm.c",
    _FixedHeader(_parse_llmc, _LLMC_HEADER_SIZE, "its header").table,
    ".bin",
    # Bare tokens can begin with the four bytes of a magic number by chance. The header's padding settles it.
    recognises=lambda probe, path, head: _has_llmc_magic(head),
    has_header=lambda probe, path, head: _has_llmc_magic(head) and not any(head[12:_LLMC_HEADER_SIZE]),
)
LITGPT = ForeignLayout(
    "litgpt",
    _FixedHeader(_parse_litgpt, _LITGPT_HEADER.size, "its LitGPT header").table,
    ".bin",
    has_header=lambda probe, path, head: head.startswith(_LITGPT_MAGIC),
    header_name="a LitGPT header",
)
