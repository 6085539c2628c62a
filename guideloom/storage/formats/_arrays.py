"""The document format for dicts of arrays. docs/format.md gives its bytes."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from guideloom._core import as_array, as_dtype, dtype_name, is_tensor
from guideloom.errors import RecordError, SchemaError
from guideloom.storage.formats._base import DocumentStorageFormat
from guideloom.storage.formats._objects import undecodable
from guideloom.storage.formats._rows import check_text, stored_dtype

_ALIGNMENT = 16


def padding(size: int) -> int:
    return -size % _ALIGNMENT


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple[list[tuple[str, np.dtype[Any], list[int], int]], int]:
    """Return each array's name, dtype, shape and offset, and the record's size."""
    arrays = []
    offset = 4 + len(header)
    for name, text, shape in msgspec.json.decode(header, type=list[tuple[str, str, list[int]]]):
        dtype = stored_dtype(as_dtype(text))
        offset += padding(offset)
        arrays.append((name, dtype, shape, offset))
        offset += math.prod(shape) * dtype.itemsize
    return arrays, offset + padding(offset)


def _check_integers(values: Any, floats: NDArray[Any]) -> None:
    """Refuse integers that were rounded when NumPy chose floats for a list, as it does for [-1, 2**63 + 1]."""
    large = np.abs(floats.astype(np.float64)) >= 2**53
    for value in np.asarray(values, object)[large] if large.any() else ():
        if isinstance(value, int | np.integer) and int(value) != int(float(value)):
            raise ValueError(f"It holds {value}, which would be rounded to a float. Give an array of an integer dtype.")


def stored_array(value: Any, what: str) -> NDArray[Any]:
    """Return an array as a document holds it. `what` names it in errors."""
    try:
        array = as_array(value)
        if array.dtype.names or (isinstance(value, np.ndarray) and hasattr(value, "mask")):
            raise SchemaError("It has fields or a mask. Store each as an array of its own.")
        if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
            check_text(value, "It")
        if array.dtype.kind == "f" and isinstance(value, list | tuple) and value and not is_tensor(value[0]):
            _check_integers(value, array)
        return array.astype(stored_dtype(array.dtype, "the array"), copy=False)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RecordError(f"{what} cannot be stored. {error}") from None


class DocumentNumpyFormat(DocumentStorageFormat[Mapping[str, Any], dict[str, NDArray[Any]]]):
    """Stores a dict of arrays of any shape, and reads them as views without a copy."""

    def pack(self, data: Mapping[str, Any]) -> bytearray:
        """Lay the arrays out behind a header that describes them."""
        if not isinstance(data, Mapping) or not all(isinstance(name, str) for name in data):
            raise RecordError(f"A record must be a dict from names to arrays, not {repr(data)[:80]}.")
        arrays = {name: stored_array(value, f"Field {name!r}") for name, value in data.items()}
        header = msgspec.json.encode([(name, dtype_name(array.dtype), array.shape) for name, array in arrays.items()])
        record = bytearray(len(header).to_bytes(4, "little") + header)
        for array in arrays.values():
            record += bytes(padding(len(record))) + array.tobytes()
        return record + bytes(padding(len(record)))

    def unpack(self, encoded_data: memoryview, shard: int) -> dict[str, NDArray[Any]]:
        """Return a read-only view of each array."""
        try:
            arrays, size = _parse_header(bytes(encoded_data[4 : 4 + int.from_bytes(encoded_data[:4], "little")]))
            if size != len(encoded_data):
                raise ValueError(f"{len(encoded_data):,} bytes where its header says {size:,}")
            return {name: np.ndarray(shape, dtype, encoded_data, offset) for name, dtype, shape, offset in arrays}
        except (ValueError, TypeError, SyntaxError, OverflowError) as error:
            raise undecodable("array data", shard, error) from None
