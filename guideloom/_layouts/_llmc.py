"""The shards of llm.c and modded-nanogpt: 256 int32 (magic, version, token count, zeros), then tokens."""

import struct
from collections.abc import Sequence

import numpy as np

from guideloom._layouts._assemble import DType, agreed, even_table, expect_sizes, stream_of
from guideloom._layouts._probe import Probe, damaged
from guideloom._shards import ShardTable
from guideloom.errors import SchemaError

_HEADER = 1024
_TOKENS: dict[tuple[int, int], DType] = {(20240520, 1): np.dtype("<u2"), (20240801, 7): np.dtype("<u4")}
_OTHERS = {  # These end in .bin too.
    20240326: "model weights",
    20240327: "debugging state",
    20240328: "a tokenizer",
    20240522: "multiple-choice questions",
    20240527: "training state",
    20240803: "model weights",
}


def recognises(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in {*_OTHERS, *(magic for magic, _ in _TOKENS)}


def _parse(path: str, head: bytes) -> tuple[DType, int]:
    if not recognises(head) or len(head) < _HEADER:
        raise damaged(path, "does not begin with an llm.c header")
    magic, version, count = struct.unpack_from("<3I", head)
    if magic in _OTHERS:
        raise SchemaError(f"{path} holds {_OTHERS[magic]} of llm.c, not tokens. Name the token files with a glob.")
    if (magic, version) not in _TOKENS:
        raise damaged(path, f"has an llm.c header of version {version}, which is not known")
    return _TOKENS[magic, version], count


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    dtypes, counts = zip(*map(_parse, paths, probe.heads(paths)), strict=True)
    token, data = agreed(paths, dtypes, dtype), probe.part(paths)
    expect_sizes(data, [_HEADER + count * token.itemsize for count in counts], lambda _: "its header")
    described = even_table(probe, stream_of(token), {"rows": data}, np.array(counts, np.int64))
    return described._replace(header_sizes=np.full(len(paths), _HEADER, np.int64))
