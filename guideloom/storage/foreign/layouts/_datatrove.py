"""datatrove's files: bare tokens in `X.ds`, and up to three sidecars.

`X.ds.index` has the end of each document (uint64), `X.ds.loss` a byte for each token, and `X.ds.metadata` the lines
"tokenizer|bytes per token" and "number of tokens".
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from guideloom._core import Ints, running_total
from guideloom._io import Buffers, Files, JoinedBuffers, Plan, both
from guideloom.errors import SchemaError
from guideloom.storage.foreign._boundaries import IndexOffsets
from guideloom.storage.foreign._layout import NOTHING_TO_CHECK, ForeignLayout
from guideloom.storage.foreign._lookalikes import refuse_lookalike
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes, whole_rows
from guideloom.storage.foreign._tables import common_dtype, even_table, indexed_table, required_dtype, stream_schema
from guideloom.storage.shards.read import Extents, FileRows, FileSet, Offsets, RowReader, ShardTable

_METADATA = re.compile(r"(?P<tokenizer>.*)\|(?P<width>[24])\s*\n(?P<count>[0-9]{1,19})(?:\s|$)")
_TOKENS: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}

_TokenCounts = dict[int, tuple[str, int]]  # By the file's number: a sidecar, and the tokens that it counts.


def _metadata(probe: Probe, paths: Sequence[str]) -> tuple[_TokenCounts, dict[int, np.dtype[Any]]]:
    """Read the token count and the token type of each file that has metadata."""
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


def _last_ends(probe: Probe, index: FileSet) -> _TokenCounts:
    """Read where the last document of each file ends."""
    ranges = [(index.path(file), max(0, size - 8), 8) for file, size in enumerate(index.sizes.tolist())]
    return {file: (index.path(file), int.from_bytes(end, "little")) for file, end in enumerate(probe.read(ranges))}


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    data = probe.stat(paths)
    parts = {"rows": data}
    for part, suffix in (("offsets", "index"), ("loss_mask", "loss")):
        names = [f"{path}.{suffix}" for path in paths]
        if probe.all_or_none(names):
            parts[part] = probe.stat(names)
    records = whole_rows(parts["offsets"], np.dtype("<u8")) if "offsets" in parts else None
    counted, dtypes = _metadata(probe, paths)
    ends = {} if records is None else _last_ends(probe, parts["offsets"])
    fields = ("tokens", "loss_mask") if "loss_mask" in parts else ("tokens",)
    if dtype is not None and dtype.names == fields:
        dtype = dtype["tokens"]
    if not dtypes:  # Without metadata, the index still tells the width of a token.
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
    rows = whole_rows(data, token)
    schema = stream_schema(token)
    if "loss_mask" in parts:
        expect_sizes(parts["loss_mask"], rows.tolist(), paths.__getitem__)
        schema = stream_schema(np.dtype([("tokens", token), ("loss_mask", "u1")]))
    if records is None:
        table = even_table(probe, schema, parts, rows)
    else:

        def offsets(files: Mapping[str, Files]) -> Offsets:
            return _DocumentEnds(files["offsets"], records, rows).in_memory_if_small()

        table = indexed_table(probe, schema, parts, rows, records, offsets)
    return table._replace(row_reader=_MaskedRows) if "loss_mask" in parts else table


class _DocumentEnds(IndexOffsets):
    """The file leaves out the first entry, which is 0."""

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        if first.all():
            return (yield from self.integers(shards, 8 * (first - 1), count))
        stored = count - (first == 0).astype(np.int64)
        ends = yield from self.integers(shards, 8 * np.maximum(first - 1, 0), stored)
        return np.insert(ends, running_total(stored)[:-1][first == 0], 0)


class _MaskedRows(RowReader):
    """Reads the parts "rows" and "loss_mask" in one round, and interleaves them into the rows of the schema."""

    def __init__(self, table: ShardTable, files: Mapping[str, Files]) -> None:
        self._dtype = table.schema.dtype
        self._tokens = FileRows(files["rows"], self._dtype["tokens"].itemsize)
        self._masks = FileRows(files["loss_mask"], 1)

    def read_runs(self, extents: Extents) -> Plan[Buffers]:
        tokens, masks = yield from both(self._tokens.read_runs(extents), self._masks.read_runs(extents))
        rows = np.empty(extents.lengths.sum(), self._dtype)
        rows["tokens"], rows["loss_mask"] = tokens.joined(self._dtype["tokens"]), masks.joined()
        return JoinedBuffers(rows.view(np.uint8), extents.lengths * self._dtype.itemsize)


def _has_sidecar(probe: Probe, paths: Sequence[str]) -> bool:
    """Say whether any file has an index or metadata."""
    return any(probe.exist([path + suffix for path in paths for suffix in (".index", ".metadata")]))


def _recognises(probe: Probe, path: str, head: bytes) -> bool:
    if not path.endswith(".ds"):
        return False
    if not head and not _has_sidecar(probe, [path]):  # Nothing says that it should be empty.
        refuse_lookalike(path, head)
    return True


DATATROVE = ForeignLayout(
    "datatrove",
    _table,
    ".ds",
    sidecars=(".ds.index", ".ds.loss", ".ds.metadata"),
    ignored=r"\.ds\.metadata",  # datatrove also writes one for all files together, which has no data file.
    recognises=_recognises,
    is_bare=True,
    why_unverifiable=lambda probe, paths: None if _has_sidecar(probe, paths) else NOTHING_TO_CHECK,
)
