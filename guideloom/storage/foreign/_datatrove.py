"""datatrove's files: bare tokens in `X.ds`, and up to three sidecars.

`X.ds.index` has the end of each document (uint64), `X.ds.loss` a byte for each token, and `X.ds.metadata` the lines
"tokenizer|bytes per token" and "number of tokens".
"""

import re
from collections.abc import Sequence

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Plan
from guideloom.errors import SchemaError
from guideloom.storage.foreign._assemble import (
    DType,
    common_dtype,
    even_table,
    indexed_table,
    required_dtype,
    stream_schema,
)
from guideloom.storage.foreign._boundaries import IndexOffsets
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes, whole_rows
from guideloom.storage.shards import FileSet, ShardTable

_METADATA = re.compile(r"(?P<tokenizer>.*)\|(?P<width>[24])\s*\n(?P<count>[0-9]{1,19})(?:\s|$)")
_TOKENS: dict[int, DType] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}

_Counts = dict[int, tuple[str, int]]  # For some files: a sidecar, and the number of tokens that it speaks of.


def _metadata(probe: Probe, paths: Sequence[str]) -> tuple[_Counts, dict[int, DType]]:
    names = [f"{path}.metadata" for path in paths]
    present = {file: names[file] for file, found in enumerate(probe.exist(names)) if found}
    counts, dtypes, tokenizers = {}, {}, {}
    for (file, name), text in zip(present.items(), probe.heads([*present.values()]), strict=True):
        match = _METADATA.match(text.decode("utf-8-sig", "replace"))
        if not match:
            raise damaged(name, "does not hold the lines 'tokenizer|bytes per token' and 'number of tokens'")
        counts[file], dtypes[file] = (name, int(match["count"])), _TOKENS[int(match["width"])]
        tokenizers[match["tokenizer"]] = name
    if len(tokenizers) > 1:
        (one, first), (other, second), *_ = tokenizers.items()
        raise SchemaError(f"{first} names the tokenizer {one!r}, but {second} names {other!r}. Open them separately.")
    return counts, dtypes


def _last_ends(probe: Probe, index: FileSet) -> _Counts:
    ranges = [(index.path(file), max(0, size - 8), 8) for file, size in enumerate(index.sizes.tolist())]
    return {file: (index.path(file), int.from_bytes(end, "little")) for file, end in enumerate(probe.read(ranges))}


def table(probe: Probe, paths: Sequence[str], dtype: DType | None) -> ShardTable:
    parts = {"rows": (data := probe.stat(paths))}
    for part, suffix in (("offsets", "index"), ("loss_mask", "loss")):
        if probe.all_or_none(names := [f"{path}.{suffix}" for path in paths]):
            parts[part] = probe.stat(names)
    records = whole_rows(parts["offsets"], np.dtype("<u8")) if "offsets" in parts else None
    counted, dtypes = _metadata(probe, paths)
    ends = {} if records is None else _last_ends(probe, parts["offsets"])
    fields = ("tokens", "loss_mask") if "loss_mask" in parts else ("tokens",)
    if dtype is not None and dtype.names == fields:
        dtype = dtype["tokens"]
    if not dtypes:  # The index tells the width as well.
        for file, (name, count) in ends.items():
            if count and int(data.sizes[file]) not in (2 * count, 4 * count):
                raise damaged(paths[file], f"has {data.sizes[file]:,} bytes, but {name} lists {count:,} tokens")
            if count:
                dtypes[file] = _TOKENS[int(data.sizes[file]) // count]
    if dtypes:
        token = common_dtype([paths[file] for file in dtypes], [*dtypes.values()], dtype)
    else:
        token = required_dtype(dtype, paths[0], "'uint16', or 'uint32' if the vocabulary is larger than 65,536.")
    for file, (name, count) in [*counted.items(), *ends.items()]:
        if int(data.sizes[file]) != count * token.itemsize:
            raise damaged(paths[file], f"has {data.sizes[file]:,} bytes, but {name} lists {count:,} tokens of {token}")
    rows, schema = whole_rows(data, token), stream_schema(token)
    if "loss_mask" in parts:
        expect_sizes(parts["loss_mask"], rows.tolist(), paths.__getitem__)
        schema = stream_schema(np.dtype([("tokens", token), ("loss_mask", "u1")]))
    if records is None:
        return even_table(probe, schema, parts, rows)
    return indexed_table(
        probe, schema, parts, rows, records, lambda files: _Ends(files["offsets"], records, rows).in_memory_if_small()
    )


class _Ends(IndexOffsets):
    """The file leaves out the first entry, which is 0."""

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        if first.all():
            return (yield from self.integers(shards, 8 * (first - 1), count))
        stored = count - (first == 0).astype(np.int64)
        ends = yield from self.integers(shards, 8 * np.maximum(first - 1, 0), stored)
        return np.insert(ends, running_total(stored)[:-1][first == 0], 0)
