"""The document format for dicts of anything plain. docs/format.md gives its bytes.

A record is a MessagePack header and then its blocks: the bytes and the arrays, in the order in which the header names
them. So one call decodes the header, and each block is a view of the record.
"""

import math
import struct
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext, decode, encode

from guideloom._core import as_dtype, dtype_name
from guideloom.errors import RecordError
from guideloom.storage.formats._arrays import padding, stored_array
from guideloom.storage.formats._base import DocumentStorageFormat
from guideloom.storage.formats._objects import MAX_DEPTH, undecodable
from guideloom.storage.formats._rows import as_bytes, stored_dtype

_BYTES, _ARRAY, _SCALAR, _TUPLE = range(4)  # MessagePack's extension codes.
_MICROSECOND = timedelta(microseconds=1)

# The types that are stored as text: each type's code, and its functions to text and from text.
_AS_TEXT: dict[type, tuple[int, Callable[[Any], str], Callable[[str], Any]]] = {
    int: (4, hex, partial(int, base=16)),  # Only beyond 64 bits.
    complex: (5, repr, complex),
    Decimal: (6, str, Decimal),
    datetime: (7, datetime.isoformat, datetime.fromisoformat),
    date: (8, date.isoformat, date.fromisoformat),
    time: (9, time.isoformat, time.fromisoformat),
    timedelta: (10, lambda span: str(span // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
}
_FROM_TEXT = {code: parse for code, _, parse in _AS_TEXT.values()}
_AS_THEY_ARE = frozenset({str, float, bool, type(None)})
_UINT32, _UINT64 = struct.Struct("<I"), struct.Struct("<Q")
_MAX_HEADER = 2**32 - 1
_DAMAGE = (msgspec.DecodeError, struct.error, ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError)


class DocumentFieldsFormat(DocumentStorageFormat[Mapping[str, Any], dict[str, Any]]):
    """Stores a dict of arrays, numbers, strings, bytes, dates and None, also within lists, tuples and dicts.

    Each comes back as what it was, except that nothing large is copied: bytes are a read-only `memoryview`, and
    arrays, those of torch and JAX too, are read-only NumPy arrays. Anything else is an error. Reading runs no code.
    """

    def pack(self, data: Mapping[str, Any]) -> bytes:
        """Encode one record, or name the part of it that would not come back."""
        if not isinstance(data, Mapping) or not all(isinstance(name, str) for name in data):
            raise RecordError(f"A record must be a dict from names to values, not {repr(data)[:80]}.")
        blocks: list[Any] = []
        try:
            header = encode(_described(data, (), blocks))
        except (OverflowError, UnicodeError, msgspec.EncodeError) as error:
            raise RecordError(f"The record cannot be stored: {error}.") from None
        if len(header) > _MAX_HEADER:
            raise RecordError("The record holds more than 4 GiB besides its bytes and arrays. Split it.")
        return b"".join([_UINT32.pack(len(header)), header, bytes(padding(4 + len(header))), *blocks])

    def unpack(self, encoded_data: memoryview, shard: int) -> dict[str, Any]:
        """Decode one record."""
        try:
            end = 4 + _UINT32.unpack_from(encoded_data)[0]
            blocks = _Blocks(encoded_data, end + padding(end))
            record = decode(encoded_data[4:end], ext_hook=blocks.value)
            if type(record) is not dict or blocks.end != len(encoded_data):
                raise ValueError(f"its header does not describe a dict of {len(encoded_data):,} bytes")
        except _DAMAGE as error:
            raise undecodable("field data", shard, error) from None
        return record


def _described(value: Any, path: tuple[Any, ...], blocks: list[Any]) -> Any:
    """Return what stands for a value in the header, and add its bytes and arrays to `blocks`."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is int and -(2**63) <= value < 2**63:
        # Always eight bytes: records that differ only in their labels are then of one size, and so are stacked.
        return msgspec.Raw(b"\xd3" + value.to_bytes(8, signed=True))
    if kind in _AS_TEXT:
        code, as_text, _ = _AS_TEXT[kind]
        return Ext(code, as_text(value).encode())
    if isinstance(value, bytes | bytearray | memoryview):
        block = as_bytes(value, _place(path))
        blocks += block, bytes(padding(len(block)))
        return Ext(_BYTES, _UINT64.pack(len(block)))
    if kind is np.str_:
        return str(value)
    if isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
        array = stored_array(value, _place(path))
        blocks += np.ascontiguousarray(array).reshape(-1).view(np.uint8), bytes(padding(array.nbytes))
        return Ext(_SCALAR if isinstance(value, np.generic) else _ARRAY, encode((dtype_name(array.dtype), array.shape)))
    if len(path) >= MAX_DEPTH:
        raise RecordError(f"The record is nested more than {MAX_DEPTH} deep, or contains itself.")
    if isinstance(value, Mapping):
        return {_key(key, path): _described(item, (*path, key), blocks) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = value if _is_flat(value) else [_described(item, (*path, at), blocks) for at, item in enumerate(value)]
        return Ext(_TUPLE, encode(items)) if isinstance(value, tuple) else items
    raise RecordError(
        f"{_place(path)} holds {repr(value)[:80]}, which would not come back as it is. Convert it to an array, a "
        "number, a string or bytes. For an image or a sound, store the bytes of its file."
    )


def _is_flat(values: list[Any] | tuple[Any, ...]) -> bool:
    """Say whether MessagePack takes these as they are, so that a long list needs no step of Python for each."""
    kinds = {*map(type, values)}
    return kinds <= _AS_THEY_ARE or (kinds == {int} and min(values) >= -(2**63) and max(values) < 2**63)


def _key(key: Any, path: tuple[Any, ...]) -> str | int:
    if type(key) not in (str, int, np.str_):
        raise RecordError(f"{_place(path)} has the key {repr(key)[:80]}. Keys must be strings or Python's integers.")
    return key if type(key) is int else str(key)


def _place(path: tuple[Any, ...]) -> str:
    return "record" + "".join(f"[{step!r}]" for step in path)


class _Blocks:
    """Takes a record's blocks in turn, as its header is decoded. The next one starts at `end`."""

    __slots__ = "_record", "end"

    def __init__(self, record: memoryview, start: int) -> None:
        self._record, self.end = record, start

    def value(self, code: int, data: memoryview) -> Any:
        if code == _BYTES:
            return self._take(_UINT64.unpack(data)[0])
        if code in (_ARRAY, _SCALAR):
            dtype, shape, size = _parse_array(bytes(data))
            array = np.ndarray(shape, dtype, self._take(size))
            return array if code == _ARRAY else array[()]
        if code == _TUPLE:
            return decode(data, type=tuple, ext_hook=self.value)
        if code not in _FROM_TEXT:
            raise ValueError(f"it holds a value of the unknown type {code}")
        return _FROM_TEXT[code](str(data, "ascii"))

    def _take(self, size: int) -> memoryview:
        start, self.end = self.end, self.end + size + padding(size)
        return self._record[start : start + size]


@lru_cache(maxsize=1024)
def _parse_array(description: bytes) -> tuple[np.dtype[Any], list[int], int]:
    name, shape = decode(description, type=tuple[str, list[int]])
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise ValueError("it holds an array of an impossible shape")
    dtype = stored_dtype(as_dtype(name))
    return dtype, shape, math.prod(shape) * dtype.itemsize
