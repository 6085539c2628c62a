"""The packed files of LitGPT, Lit-LLaMA and TinyLlama: a header of 24 bytes, then tokens with no boundaries."""

import struct
from collections.abc import Sequence

import numpy as np

from guideloom._layouts._assemble import DType, agreed, even_table, expect_sizes, stream_of
from guideloom._layouts._probe import Probe, damaged
from guideloom._shards import ShardTable

MAGIC = b"LITPKDS"
_HEADER = struct.Struct("<7sQBQ")  # Magic, version, dtype code, tokens.
_TOKENS: dict[int, DType] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}


def _parse(path: str, head: bytes) -> tuple[DType, int]:
    if not head.startswith(MAGIC) or len(head) < _HEADER.size:
        raise damaged(path, "does not begin with LitGPT's LITPKDS header")
    _, version, code, count = _HEADER.unpack_from(head)
    if version != 1 or code not in _TOKENS:
        raise damaged(path, f"has a LitGPT header that is not known: version {version}, dtype code {code}")
    return _TOKENS[code], count


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    dtypes, counts = zip(*map(_parse, paths, probe.heads(paths)), strict=True)
    token, data = agreed(paths, dtypes, dtype), probe.part(paths)
    expect_sizes(data, [_HEADER.size + count * token.itemsize for count in counts], lambda _: "its LitGPT header")
    described = even_table(probe, stream_of(token), {"rows": data}, np.array(counts, np.int64))
    return described._replace(header_sizes=np.full(len(paths), _HEADER.size, np.int64))
