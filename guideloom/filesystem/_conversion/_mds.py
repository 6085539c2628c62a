"""MDS samples as a source: a stream if one column holds tokens, and otherwise documents with every column."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from guideloom._layouts import DType, Probe, agreed, check_sign, fingerprint, needed, stream_of, tokens_of
from guideloom._shards import Schema
from guideloom.errors import RecordError, SchemaError
from guideloom.filesystem._conversion._chunks import Chunk, Source
from guideloom.filesystem._conversion._mds_shards import Dataset
from guideloom.storage_format import DocumentMsgpackFormat, DocumentNumpyFormat, join_fields

_Pack: TypeAlias = Callable[[dict[str, memoryview]], NDArray[Any]]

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


def _array(encoding: str, data: memoryview) -> NDArray[Any]:
    """What the encoding leaves out of "ndarray:dtype:shape" stands before the values."""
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
def _naming(path: str, sample: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, RecursionError) as error:
        raise RecordError(f"Sample {sample:,} of {path} cannot be converted: {str(error)[:300]}") from None


def _documents(columns: dict[str, str]) -> tuple[Schema, _Pack]:
    arrays = [encoding.startswith("ndarray") for encoding in columns.values() if encoding not in _NUMBERS]
    name, stored = ("arrays", DocumentNumpyFormat()) if arrays and all(arrays) else ("msgpack", DocumentMsgpackFormat())

    def pack(sample: dict[str, memoryview]) -> NDArray[Any]:
        return np.frombuffer(stored.pack({key: _value(columns[key], data) for key, data in sample.items()}), np.uint8)

    return Schema("documents", "|u1", name), pack


def _stream(path: str, dataset: Dataset, column: str, dtype: DType | None) -> tuple[Schema, _Pack]:
    columns = dataset.shards[0].columns
    fields = {"tokens": column} | {name: name for name in columns.keys() & {"loss_mask"} - {column}}
    for name in fields.values():
        if name not in columns or not columns[name].startswith(("ndarray", "bytes")):
            raise SchemaError(f"{path} has no column {name!r} of arrays or bytes. Its columns are {columns}.")
    if columns[column] == "bytes":
        token = tokens_of(needed(dtype, f"The column {column!r} of {path}", "llm-foundry writes 'int64'."))[0]
    else:
        found = _NUMBERS.get([*columns[column].split(":"), ""][1], _NUMBERS["int"])
        for shard in islice((number for number, shard in enumerate(dataset.shards) if shard.samples), 1):
            sample = next(dataset.samples(shard))
            with _naming(dataset.paths[shard], 0):
                found = _array(columns[column], sample[column]).dtype
        token = agreed([path], [found], dtype)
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

    return stream_of(row), pack


def mds_source(path: str, probe: Probe, index: str, dtype: DType | None, column: str | None) -> Source:
    dataset = Dataset(probe, index)
    columns = dataset.shards[0].columns
    names = [name for name in columns if name != "loss_mask"]
    if column is None and names in (["tokens"], ["input_ids"]) and columns[names[0]].startswith(("ndarray", "bytes")):
        column = names[0]
    if column is None and dtype is not None:
        raise SchemaError(f"{path} has the columns {columns}. Say with column which one dtype is meant for.")
    schema, pack = _documents(columns) if column is None else _stream(path, dataset, column, dtype)

    def records(shard: int) -> Iterator[NDArray[Any]]:
        for number, sample in enumerate(dataset.samples(shard)):
            with _naming(dataset.paths[shard], number):
                record = pack(sample)
            yield record

    def chunks(shard: int) -> Iterator[Chunk]:
        source = records(shard)
        while batch := list(islice(source, 1024)):
            yield Chunk(np.frombuffer(b"".join(map(np.ndarray.tobytes, batch)), schema.dtype), list(map(len, batch)))

    identity = fingerprint(probe, {"index": probe.part([index]), "rows": dataset.part}, column)
    return Source(path, schema, identity, [shard.raw_data.bytes for shard in dataset.shards], chunks)
