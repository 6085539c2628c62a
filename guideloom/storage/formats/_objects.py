"""Document formats for Python objects."""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar

import msgspec
import numpy as np

from guideloom._core import is_small_float
from guideloom._core.workers import pickled
from guideloom.errors import RecordError
from guideloom.storage.formats._base import DocumentStorageFormat

MAX_DEPTH = 200


def undecodable(name: str, shard: int, error: Exception) -> RecordError:
    return RecordError(f"A record of shard {shard} is not valid {name} ({error}). Run `guideloom verify` on the data.")


class DocumentPickleFormat(DocumentStorageFormat[Any, Any]):
    """Stores any Python object. Reading runs code from the data, so use it only on data that you trust."""

    def pack(self, data: Any) -> bytes:
        """Pickle one object."""
        try:
            return pickle.dumps(data, protocol=5)
        except TypeError:  # A record of another format may hold memoryviews.
            return pickled(data)

    def unpack(self, encoded_data: memoryview, shard: int) -> Any:
        """Unpickle one object."""
        try:
            return pickle.loads(encoded_data)
        except (pickle.UnpicklingError, EOFError) as error:
            raise undecodable("pickle", shard, error) from None


class _PlainFormat(DocumentStorageFormat[Any, Any]):
    """Checks values before it encodes them. msgspec would silently turn NaN into null, and change dates and sets."""

    _name: ClassVar[str]
    _leaves: ClassVar[frozenset[type]]
    _keys: ClassVar[frozenset[type]]
    _encode: ClassVar[Callable[..., bytes]]
    _decode: ClassVar[Callable[..., Any]]

    def pack(self, data: Any) -> bytes:
        """Encode one value, or name the part of it that would not come back."""
        return self._pack_all((data,))[0]

    def _pack_all(self, values: Sequence[Any]) -> list[bytes]:
        flat = (  # The usual span metadata, which can be checked without a step of Python for each.
            {*map(type, values)} == {dict}
            and self._keys.issuperset(map(type, chain.from_iterable(values)))
            and self._leaves.issuperset(map(type, chain.from_iterable(map(dict.values, values))))
        )
        try:
            return list(map(type(self)._encode, values if flat else [self._plain(value, ()) for value in values]))
        except (OverflowError, UnicodeError) as error:
            raise RecordError(f"The record cannot be stored as {self._name}: {error}.") from None

    def unpack(self, encoded_data: memoryview, shard: int) -> Any:
        """Decode one value."""
        try:
            return type(self)._decode(encoded_data)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise undecodable(self._name, shard, error) from None

    def _plain(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if kind in self._leaves or (kind is float and math.isfinite(value)):
            return value
        if len(path) >= MAX_DEPTH:
            raise RecordError(f"The record is nested more than {MAX_DEPTH} deep, or contains itself.")
        if isinstance(value, Mapping):
            if not self._keys.issuperset(map(type, value)):
                raise self._refusal(next(key for key in value if type(key) not in self._keys), path, "the key ")
            return {key: self._plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if self._leaves.issuperset(map(type, value)):
                return list(value)
            return [self._plain(item, (*path, place)) for place, item in enumerate(value)]
        if isinstance(value, np.ndarray | np.generic) and (
            is_small_float(value.dtype) or (value.dtype.kind in "biufUS" and value.dtype.char != "g")
        ):
            return self._plain(value.tolist(), path)
        raise self._refusal(value, path)

    def _refusal(self, value: Any, path: tuple[Any, ...], what: str = "") -> RecordError:
        place = "".join(f"[{step!r}]" for step in path)
        return RecordError(
            f"record{place} holds {what}{repr(value)[:80]}, which {self._name} would not give back. "
            "Convert it first, or choose another format."
        )


class DocumentJsonFormat(_PlainFormat):
    """Stores dicts with string keys, lists, strings, finite numbers, booleans and None, as UTF-8 JSON.

    Tuples and NumPy arrays come back as lists. Anything else is an error.
    """

    _name = "JSON"
    _leaves = frozenset({str, int, bool, type(None)})
    _keys = frozenset({str})
    _encode = msgspec.json.encode
    _decode = msgspec.json.decode


class DocumentMsgpackFormat(_PlainFormat):
    """Stores what `DocumentJsonFormat` does, and also bytes, NaN and integer keys, as MessagePack."""

    _name = "MessagePack"
    _leaves = frozenset({str, bytes, int, float, bool, type(None)})
    _keys = frozenset({str, bytes, int})
    _encode = msgspec.msgpack.encode
    _decode = msgspec.msgpack.decode
