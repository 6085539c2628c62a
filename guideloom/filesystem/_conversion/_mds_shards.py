"""The files of MosaicML's MDS: `index.json`, and shards that may be compressed as a whole.

A shard is a count and then offsets (uint32, one more than the count), a description that repeats the index's, and the
samples. A sample is the size (uint32) of each column that has no fixed one, and then the columns.
"""

import bz2
import hashlib
import struct
import zlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import xxhash

from guideloom._layouts import Probe, damaged, expect_sizes
from guideloom._util import require
from guideloom.errors import SchemaError

_MAX_INDEX = 2**30
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_ARROW_CODECS = {"br": "brotli", "snappy": "snappy", "zstd": "zstd"}
_HASHES = {
    **{name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake")},
    **{name: getattr(xxhash, name) for name in xxhash.algorithms_available},
}


class _File(msgspec.Struct):
    basename: str
    bytes: _Size
    hashes: dict[str, str] = msgspec.field(default_factory=dict)


class Shard(msgspec.Struct):
    version: Literal[2]
    format: Literal["mds"]
    samples: _Size
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[_Size | None]
    raw_data: _File
    zip_data: _File | None = None
    compression: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        return dict(zip(self.column_names, self.column_encodings, strict=True))


class _Index(msgspec.Struct):
    version: Literal[2]
    shards: Annotated[list[Shard], msgspec.Meta(min_length=1)]


class Dataset:
    def __init__(self, probe: Probe, index: str) -> None:
        self._probe, self._folder = probe, index.removesuffix("index.json")
        try:
            self.shards = msgspec.json.decode(
                probe.read([(index, 0, _MAX_INDEX)])[0].removeprefix(b"\xef\xbb\xbf"), type=_Index
            ).shards
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise damaged(index, f"is not an index of MDS shards, version 2 ({str(error)[:200]})") from None
        for shard in self.shards:
            if not len({*shard.column_names}) == len(shard.column_encodings) == len(shard.column_sizes):
                raise damaged(index, f"does not describe each column of {shard.raw_data.basename!r} once")
            if shard.columns != self.shards[0].columns:
                raise SchemaError(f"{index} lists shards with other columns than its first. Convert them separately.")
            for file in filter(None, (shard.raw_data, shard.zip_data)):
                if {"..", ""} & {*file.basename.replace("\\", "/").split("/")}:
                    raise damaged(index, f"names {file.basename[:200]!r}, which lies outside its directory")
        # A reader of MDS unpacks shards beside the index, and may delete the packed ones.
        packed = probe.exist([self._folder + (shard.zip_data or shard.raw_data).basename for shard in self.shards])
        plain = probe.exist([self._folder + shard.raw_data.basename for shard in self.shards])
        self._files = [
            shard.zip_data if shard.zip_data and (has_packed or not has_plain) else shard.raw_data
            for shard, has_packed, has_plain in zip(self.shards, packed, plain, strict=True)
        ]
        self.paths = [self._folder + file.basename for file in self._files]
        self.part = probe.part(self.paths)
        expect_sizes(self.part, [file.bytes for file in self._files], lambda _: index)

    def samples(self, number: int) -> Iterator[dict[str, memoryview]]:
        """Give the bytes of each sample's columns."""
        shard, path, data = self.shards[number], self.paths[number], self._content(number)
        start = 4 * shard.samples + 8
        head = np.frombuffer(data, "<u4", min(start, len(data)) // 4).astype(np.int64)
        if len(data) < start or head[0] != shard.samples or head[1] < start or head[-1] != len(data):
            raise damaged(path, f"does not hold the {shard.samples:,} samples that index.json lists")
        variable = struct.Struct(f"<{shard.column_sizes.count(None)}I")
        for sample, (first, end) in enumerate(pairwise(head[1:].tolist())):
            position, columns = first + variable.size, {}
            if position <= end <= len(data):
                sizes = iter(variable.unpack_from(data, first))
                for name, fixed in zip(shard.column_names, shard.column_sizes, strict=True):
                    size = next(sizes) if fixed is None else fixed
                    columns[name], position = data[position : position + size], position + size
            if position != end or not columns:
                raise damaged(path, f"has sizes that do not add up in sample {sample:,}")
            yield columns

    def _content(self, number: int) -> memoryview:
        shard, file, path = self.shards[number], self._files[number], self.paths[number]
        data = self._probe.read([(path, 0, file.bytes)])[0]
        for name in file.hashes.keys() & _HASHES.keys():
            if _HASHES[name](data).hexdigest() != file.hashes[name]:
                raise damaged(path, f"does not match its {name} checksum")
        if file is not shard.raw_data:
            data = _decompress(path, data, (shard.compression or "").partition(":")[0], shard.raw_data.bytes)
        return memoryview(data)


def _decompress(path: str, data: bytes, codec: str, size: int) -> bytes:
    """Unpack to the size that the index gives, and no further."""
    if codec not in ("gz", "bz2", *_ARROW_CODECS):
        raise SchemaError(f"{path} is compressed with {codec[:40]!r}, which is not known. Decompress it first.")
    arrow = require("pyarrow", "text") if codec in _ARROW_CODECS else None
    try:
        if arrow:
            return bytes(arrow.decompress(data, size, _ARROW_CODECS[codec], asbytes=True))
        stream: Any = zlib.decompressobj(31) if codec == "gz" else bz2.BZ2Decompressor()
        content: bytes = stream.decompress(data, size + 1)
        if stream.eof and len(content) == size:
            return content
    except (OSError, ValueError, zlib.error):
        pass
    raise damaged(path, f"does not decompress to the {size:,} bytes that index.json lists")
