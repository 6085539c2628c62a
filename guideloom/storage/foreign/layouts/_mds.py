"""MosaicML's MDS, which is only converted: to a stream if one column holds tokens, and otherwise to documents.

Its files are `index.json`, and shards that may be compressed as a whole. A shard is a count and then offsets (uint32,
one more than the count), a description that repeats the index's, and the samples. A sample is the size (uint32) of each
column that has no fixed size, and then the columns.
"""

import bz2
import hashlib
import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from guideloom._core import require
from guideloom.errors import RecordError, SchemaError
from guideloom.storage.foreign._layout import Converter, ForeignLayout
from guideloom.storage.foreign._probe import Probe, damaged, expect_sizes
from guideloom.storage.foreign._signs import check_sign
from guideloom.storage.foreign._tables import (
    common_dtype,
    required_dtype,
    sampled_fingerprint,
    stream_schema,
    with_fields,
)
from guideloom.storage.formats import DocumentMsgpackFormat, DocumentNumpyFormat, join_fields
from guideloom.storage.shards import Schema
from guideloom.storage.shards.directory import Directory
from guideloom.storage.shards.read import ShardTable
from guideloom.storage.shards.write import Chunk, ChunkSource

_INDEX = "index.json"
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_ARROW_CODECS = {"br": "brotli", "snappy": "snappy", "zstd": "zstd"}
_HASHES = {
    **{name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake")},
    **{name: getattr(xxhash, name) for name in xxhash.algorithms_available},
}
_MakeRows: TypeAlias = Callable[[dict[str, memoryview]], NDArray[Any]]
_CODES = {8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32", 33: "int32", 34: "float32"}
_CODES |= {64: "uint64", 65: "int64", 66: "float64"}
_NUMBERS = {name: np.dtype(name).newbyteorder("<") for name in _CODES.values()} | {"int": np.dtype("<i8")}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "str": str,
    "str_decimal": str,
    "str_int": int,
    "str_float": float,
    "json": json.loads,
}


class _MdsFile(msgspec.Struct):
    basename: str
    bytes: _Size
    hashes: dict[str, str] = msgspec.field(default_factory=dict)


class _MdsShard(msgspec.Struct):
    version: Literal[2]
    format: Literal["mds"]
    samples: _Size
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[_Size | None]
    raw_data: _MdsFile
    zip_data: _MdsFile | None = None
    compression: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        return dict(zip(self.column_names, self.column_encodings, strict=True))


class _MdsIndex(msgspec.Struct):
    version: Literal[2]
    shards: Annotated[list[_MdsShard], msgspec.Meta(min_length=1)]


class _MdsDataset:
    """The shards that an index lists. The constructor checks the index, and the sizes of the files."""

    def __init__(self, probe: Probe, index: str) -> None:
        self._probe = probe
        self._folder = index.removesuffix(_INDEX)
        self.shards = probe.read_index(index, _MdsIndex, "MDS shards, version 2").shards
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
        self.file_set = probe.stat(self.paths)
        expect_sizes(self.file_set, [file.bytes for file in self._files], lambda _: index)

    def samples(self, number: int) -> Iterator[dict[str, memoryview]]:
        """Yield each sample of a shard, as the bytes of its columns."""
        shard, path = self.shards[number], self.paths[number]
        data = self._content(number)
        start = 4 * shard.samples + 8
        head = np.frombuffer(data, "<u4", min(start, len(data)) // 4).astype(np.int64)
        if len(data) < start or head[0] != shard.samples or head[1] < start or head[-1] != len(data):
            raise damaged(path, f"does not hold the {shard.samples:,} samples that index.json lists")
        variable = struct.Struct(f"<{shard.column_sizes.count(None)}I")
        for sample, (first, end) in enumerate(pairwise(head[1:].tolist())):
            position = first + variable.size
            columns = {}
            if position <= end <= len(data):
                sizes = iter(variable.unpack_from(data, first))
                for name, fixed in zip(shard.column_names, shard.column_sizes, strict=True):
                    size = next(sizes) if fixed is None else fixed
                    columns[name] = data[position : position + size]
                    position += size
            if position != end or not columns:
                raise damaged(path, f"has sizes that do not add up in sample {sample:,}")
            yield columns

    def _content(self, number: int) -> memoryview:
        """Read a whole shard, check it against its checksums, and decompress it."""
        shard, file, path = self.shards[number], self._files[number], self.paths[number]
        data = self._probe.read([(path, 0, file.bytes)])[0]
        for name in file.hashes.keys() & _HASHES.keys():
            if _HASHES[name](data).hexdigest() != file.hashes[name]:
                raise damaged(path, f"does not match its {name} checksum")
        if file is not shard.raw_data:
            data = _decompress(path, data, (shard.compression or "").partition(":")[0], shard.raw_data.bytes)
        return memoryview(data)


def _decompress(path: str, data: bytes, codec: str, size: int) -> bytes:
    """Decompress a shard to the `size` that the index gives, and no further."""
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


def _array(encoding: str, data: memoryview) -> NDArray[Any]:
    """Decode an array. Its encoding is "ndarray:dtype:shape", and what that leaves out stands before the values."""
    _, name, shape = [*encoding.split(":"), "", ""][:3]
    if not name:
        name, data = _CODES[data[0]], data[1:]
    if shape:
        return np.frombuffer(data, _NUMBERS[name]).reshape([int(size) for size in shape.split(",")])
    dimensions = np.frombuffer(data, f"<u{2 ** (data[0] % 4)}", data[0] // 4, 1)
    return np.frombuffer(data[1 + dimensions.nbytes :], _NUMBERS[name]).reshape(dimensions.tolist())


def _value(encoding: str, data: memoryview) -> Any:
    """Decode a column. Images, pickles and whatever else is not known stay bytes."""
    if encoding.startswith("ndarray"):
        return _array(encoding, data)
    if encoding in _NUMBERS:
        return np.frombuffer(data, _NUMBERS[encoding]).reshape(())
    return _TEXTS[encoding](str(data, "utf-8")) if encoding in _TEXTS else bytes(data)


@contextmanager
def _naming_the_sample(path: str, sample: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, RecursionError) as error:
        raise RecordError(f"Sample {sample:,} of {path} cannot be converted: {str(error)[:300]}") from None


def _documents(columns: dict[str, str]) -> tuple[Schema, _MakeRows]:
    """Return the schema for samples that keep all their columns, and the function that encodes a sample."""
    arrays = [encoding.startswith("ndarray") for encoding in columns.values() if encoding not in _NUMBERS]
    name, stored = ("arrays", DocumentNumpyFormat()) if arrays and all(arrays) else ("msgpack", DocumentMsgpackFormat())

    def pack(sample: dict[str, memoryview]) -> NDArray[Any]:
        return np.frombuffer(stored.pack({key: _value(columns[key], data) for key, data in sample.items()}), np.uint8)

    return Schema("documents", "|u1", name), pack


def _stream(path: str, dataset: _MdsDataset, column: str, dtype: np.dtype[Any] | None) -> tuple[Schema, _MakeRows]:
    """Return the schema for a column of tokens, and the function that turns a sample into rows."""
    columns = dataset.shards[0].columns
    fields = {"tokens": column} | {name: name for name in columns.keys() & {"loss_mask"} - {column}}
    for name in fields.values():
        if name not in columns or not columns[name].startswith(("ndarray", "bytes")):
            raise SchemaError(f"{path} has no column {name!r} of arrays or bytes. Its columns are {columns}.")
    if columns[column] == "bytes":
        token = with_fields(required_dtype(dtype, f"The column {column!r} of {path}", "llm-foundry writes 'int64'."))[0]
    else:
        found = _NUMBERS.get([*columns[column].split(":"), ""][1], _NUMBERS["int"])
        if filled := [number for number, shard in enumerate(dataset.shards) if shard.samples]:
            sample = next(dataset.samples(filled[0]))
            with _naming_the_sample(dataset.paths[filled[0]], 0):
                found = _array(columns[column], sample[column]).dtype
        token = common_dtype([path], [found], dtype)
    row = np.dtype([("tokens", token), ("loss_mask", "u1")][: len(fields)])

    def pack(sample: dict[str, memoryview]) -> NDArray[Any]:
        values = {
            field: np.frombuffer(sample[name], row[field])
            if columns[name] == "bytes"
            else _array(columns[name], sample[name])
            for field, name in fields.items()
        }
        if columns[column] == "bytes" and dtype is not None and dtype.kind == "i":
            check_sign(f"the column {column!r}", values["tokens"])
        return join_fields(values, row)

    return stream_schema(row), pack


@contextmanager
def _open_source(
    path: str, probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None, column: str | None
) -> Iterator[ChunkSource]:
    index = paths[0]
    chosen_field = column and "tokens"  # What the user's column is called in the rows.
    dataset = _MdsDataset(probe, index)
    columns = dataset.shards[0].columns
    names = [name for name in columns if name != "loss_mask"]
    if column is None and names in (["tokens"], ["input_ids"]) and columns[names[0]].startswith(("ndarray", "bytes")):
        column = names[0]
    if column is None and dtype is not None:
        raise SchemaError(f"{path} has the columns {columns}. Say with column which one dtype is meant for.")
    schema, pack = _documents(columns) if column is None else _stream(path, dataset, column, dtype)

    def records(shard: int) -> Iterator[NDArray[Any]]:
        for number, sample in enumerate(dataset.samples(shard)):
            with _naming_the_sample(dataset.paths[shard], number):
                record = pack(sample)
            yield record

    def chunks(shard: int) -> Iterator[Chunk]:
        source = records(shard)
        while batch := list(islice(source, 1024)):
            yield Chunk(np.frombuffer(b"".join(map(np.ndarray.tobytes, batch)), schema.dtype), list(map(len, batch)))

    identity = sampled_fingerprint(probe, {"index": probe.stat([index]), "rows": dataset.file_set}, column)
    sizes = [shard.raw_data.bytes for shard in dataset.shards]
    yield ChunkSource(path, schema, identity, sizes, chunks, column=chosen_field)


def _find_index(probe: Probe, directory: Directory, names: Sequence[str] | None) -> list[str]:
    """Return the index alone, if the directory is in MDS. LitData's index has the same name."""
    index = directory.file(_INDEX)
    has_shards = any(re.match(r"shard\.[0-9]+\.mds", name) for name in names or ())
    if has_shards or (probe.exist([index])[0] and b'"shards"' in probe.heads([index])[0]):
        return [index]
    return []


def _refuse_reading(probe: Probe, paths: Sequence[str], dtype: np.dtype[Any] | None) -> ShardTable:
    raise SchemaError(f"{os.path.dirname(paths[0])} is in MDS, which is not read in place. Run `guideloom convert`.")


MDS = ForeignLayout(
    "mds",
    _refuse_reading,
    find_in_directory=_find_index,
    why_unverifiable=lambda probe, paths: "is checked as it is converted",
    converter=Converter(_open_source, takes_column=True),
)
