"""LitData's chunks of tokens, as its `TokensLoader` writes them. `index.json` beside them lists them and their dtype.

A chunk is its number of items (uint32), the byte offset of each item and of the end (uint32), and then the items. Our
records are its items.
"""

import os
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from guideloom._core import Ints
from guideloom._io import Files, Plan, Ranges
from guideloom.errors import SchemaError
from guideloom.storage.foreign._boundaries import IndexOffsets
from guideloom.storage.foreign._layout import ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes
from guideloom.storage.foreign._tables import common_dtype, indexed_table, stream_schema
from guideloom.storage.shards.read import Offsets, ShardTable

_INDEX = "index.json"
_CHUNK_NAME = re.compile(r"chunk-[0-9]+-[0-9]+(\.[^.]+)?\.bin")
_NUMPY = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]))
_TORCH = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
_TOKENS: dict[str, np.dtype[Any]] = {
    **{f"no_header_numpy:{code}": np.dtype(name) for code, name in _NUMPY.items()},
    **{f"no_header_tensor:{code}": np.dtype(name) for code, name in _TORCH.items()},
}
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _ListedChunk(msgspec.Struct):
    filename: str
    chunk_size: _Count  # Items.
    dim: _Count | None = None  # Tokens. Only chunks of bare tokens have it.


class _LitDataConfig(msgspec.Struct):
    data_format: list[str] | None = None
    compression: Any = None
    encryption: Any = None


class _LitDataIndex(msgspec.Struct):
    chunks: list[_ListedChunk]
    config: _LitDataConfig


class _LitDataChunk(NamedTuple):
    dtype: np.dtype[Any]
    items: int
    tokens: int


def _header_size(items: Any) -> Any:
    return 4 * (items + 2)


def _folder(path: str) -> str:
    return path.removesuffix(os.path.basename(path))


def _is_chunk(probe: Probe, path: str, head: bytes) -> bool:
    """Recognise a chunk by its name and its index, even if it is compressed, or else by offsets that span the file."""
    if _CHUNK_NAME.fullmatch(os.path.basename(path)):
        index = _folder(path) + _INDEX
        if probe.exist([index])[0] and b'"chunks"' in probe.heads([index])[0]:
            return True
    items, start = struct.unpack_from("<2I", head.ljust(8, b"\0"))
    if not items or start != _header_size(items):
        return False
    return int.from_bytes(probe.read([(path, start - 4, 4)])[0], "little") == int(probe.stat([path]).sizes[0])


def _read_index(probe: Probe, folder: str) -> dict[str, _LitDataChunk]:
    """Return what a folder's index says of each chunk, by path."""
    path = folder + _INDEX
    if not probe.exist([path])[0]:
        raise damaged(path, "is missing, and the LitData chunks beside it cannot be read without it")
    index = probe.read_index(path, _LitDataIndex, "LitData chunks")
    config = index.config
    dtype = _TOKENS.get(",".join(config.data_format or ()))
    if dtype is None or config.compression or config.encryption or any(chunk.dim is None for chunk in index.chunks):
        raise SchemaError(
            f"{path} lists LitData chunks that are compressed, encrypted or not bare tokens, so they are not read in "
            "place. Read them with litdata.StreamingDataset, and write its items with sync_writer."
        )
    chunks = {folder + chunk.filename: _LitDataChunk(dtype, chunk.chunk_size, chunk.dim or 0) for chunk in index.chunks}
    for name, found in zip(chunks, probe.exist(list(chunks)), strict=True):
        if not found:
            raise damaged(name, f"is missing, though LitData's {_INDEX} lists it")
    return chunks


def _table(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    listed: dict[str, _LitDataChunk] = {}
    for folder in dict.fromkeys(map(_folder, paths)):
        listed |= _read_index(probe, folder)
    for path in paths:
        if path not in listed:
            raise damaged(path, f"is not listed in LitData's {_INDEX}", "Remove it, or name the others with a glob.")
    chunks = [listed[path] for path in paths]
    data = probe.stat(paths)
    token = common_dtype(paths, [chunk.dtype for chunk in chunks], dtype)
    records, rows = np.array([(chunk.items, chunk.tokens) for chunk in chunks], np.int64).T.copy()
    headers = _header_size(records)
    expect_sizes(data, (headers + rows * token.itemsize).tolist(), lambda _: f"LitData's {_INDEX}")
    ends = probe.read([(path, header - 4, 4) for path, header in zip(paths, headers.tolist(), strict=True)])
    for file, (head, end) in enumerate(zip(probe.heads(paths), ends, strict=True)):
        if struct.unpack("<3I", head[:8] + end) != (records[file], headers[file], data.sizes[file]):
            raise damaged(paths[file], f"has a header that does not fit LitData's {_INDEX}")

    def offsets(files: Mapping[str, Files]) -> Offsets:
        return _ItemStarts(files["rows"], records, rows, token.itemsize).in_memory_if_small(int(headers.sum()))

    described = indexed_table(probe, stream_schema(token), {"rows": data}, rows, records, offsets)
    return described._replace(header_sizes=headers)


class _ItemStarts(IndexOffsets):
    """The byte offsets in each chunk's header, as offsets in tokens."""

    def __init__(self, files: Files, counts: Ints, totals: Ints, itemsize: int) -> None:
        super().__init__(files, counts, totals)
        self._itemsize = itemsize

    def entries(self, shards: Ints, first: Ints, count: Ints | int) -> Plan[Ints]:
        counts = np.broadcast_to(count, len(shards))
        stored = yield from Ranges(self.files, shards, 4 * (first + 1), 4 * counts).read()
        owner = np.repeat(shards, counts)
        starts = stored.joined("<u4") - _header_size(self.counts[owner])
        self.refuse(owner, starts % self._itemsize != 0)
        entries: Ints = starts // self._itemsize
        return entries


LITDATA = ForeignLayout("litdata", _table, ".bin", has_header=_is_chunk, header_name="a LitData header")
