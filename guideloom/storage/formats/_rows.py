"""Converting users' values to rows of a stored dtype. A value that would change on the way is an error."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import as_array, is_small_float, is_tensor
from guideloom.errors import RecordError, SchemaError

_NUMBERS = "biufc"


def stored_dtype(dtype: np.dtype[Any], field: str = "the stream") -> np.dtype[Any]:
    """Return a dtype as it lies on disk: little-endian and without padding."""
    if dtype.names:
        return np.dtype([(name, stored_dtype(dtype[name].base, repr(name)), dtype[name].shape) for name in dtype.names])
    if is_small_float(dtype):
        return np.dtype(dtype.type)
    if dtype.kind not in "biufcSUMm" or dtype.char in "gG" or not dtype.itemsize:
        raise SchemaError(
            f"The dtype of {field} is {dtype}, which has no portable fixed-size form. Use numbers or fixed-length "
            "strings, with a field such as ('name', 'f4', (3,)) for a small array; other values belong in documents "
            "or span metadata."
        )
    return dtype.newbyteorder("<")


def read_as(stored: np.dtype[Any], given: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the row type to read stored rows as when a user gives a dtype, or None if that dtype does not fit.

    The given dtype is the type of the rows, or of their only field. It may be a small float whose bits were stored as
    integers or raw bytes.
    """
    if stored.names is None:
        is_raw = _is_raw(stored) and stored.itemsize == given.itemsize and not given.names
        return given if stored == given or is_raw or (stored.isnative and _may_hold_bits(stored, given)) else None
    if stored.names != given.names and (given.names or len(stored.names) > 1):
        return None
    fields = []
    for name in stored.names:
        field = stored[name]
        base = read_as(field.base, given[name].base if given.names else given)
        if base is None or (given.names and given[name].shape != field.shape):
            return None
        fields.append((name, base, field.shape))
    return np.dtype(fields)


def _is_raw(dtype: np.dtype[Any]) -> bool:
    return dtype.type is np.void and not dtype.names


def _may_hold_bits(carrier: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Say whether `dtype` is a small float, and `carrier` a type in which other tools store its bits."""
    return is_small_float(dtype) and carrier.itemsize == dtype.itemsize and (carrier.kind in "iu" or _is_raw(carrier))


def cast(values: Any, dtype: np.dtype[Any], field: str) -> NDArray[Any]:
    """Convert values exactly. The one change allowed is rounding a float to a narrower float."""
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        raise RecordError(f"{field} is a masked array, and its mask would be lost. Store the mask as a field.")
    try:
        array = as_array(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RecordError(f"{field} is not a regular array: {error}") from None
    if is_tensor(values) or (isinstance(values, list | tuple) and values and is_tensor(values[0])):
        values = array
    if array.dtype.kind in "SU" and dtype.kind in "SU" and not isinstance(values, np.ndarray):
        check_text(values, field, width=dtype.itemsize // (4 if dtype.kind == "U" else 1))
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False) if array.size else np.empty(array.shape, dtype)
    if dtype.names:
        fields = {name: array[name] for name in array.dtype.names or ()}
        return join_fields(fields, dtype) if fields else _refuse(field, array.flat[0], dtype)
    if is_small_float(array.dtype):
        return cast(array.astype(np.float32), dtype, field)
    if is_small_float(dtype):
        return _to_small_floats(array, dtype, field)
    source = array.dtype.kind
    target = dtype.kind
    if source in "iu" and target in "iu":
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                _refuse(field, extreme, dtype)
        return array.astype(dtype)
    if source != target and (source not in _NUMBERS or target not in _NUMBERS or source == "c"):
        odd = (value for value in array.flat if not isinstance(value, int) or abs(value) >= 2**63)
        _refuse(field, next(odd, array.flat[0]), dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if source in "fc" and target in "fc":
            changed = np.isfinite(array) & ~np.isfinite(result)
        elif source == "f" and not isinstance(values, np.ndarray):
            array = np.asarray(values, object)  # A list that mixes ints and floats has been rounded already.
            changed = result.astype(object) != array
        else:
            back = (result.real if target == "c" else result).astype(array.dtype)
            changed = ((back != array) | (result != array)) & ~((result != result) & (source in "Mm"))
    if changed.any():
        _refuse(field, array.flat[changed.argmax()], dtype)
    return result


def _to_small_floats(array: NDArray[Any], dtype: np.dtype[Any], field: str) -> NDArray[Any]:
    if _may_hold_bits(array.dtype, dtype):
        raise RecordError(
            f"{field} is {array.dtype}, and its type is {dtype}. If it holds the bits of such floats, pass "
            f"array.view(ml_dtypes.{dtype}), or the tensor itself. If it holds numbers, pass array.astype('float32')."
        )
    if array.dtype.kind not in "biuf":
        _refuse(field, array.flat[0], dtype)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        back = result.astype(np.float32)
        if array.dtype.kind == "f":  # Most of these types have no infinity, and make NaN of what they cannot hold.
            changed = (np.isnan(back) != np.isnan(array)) | (np.isinf(back) != np.isinf(array))
        else:
            changed = (back != array) | (back.astype(array.dtype) != array)
    if changed.any():
        _refuse(field, array.flat[changed.argmax()], dtype)
    return result


def check_text(values: Any, field: str, width: int | None = None) -> None:
    """Refuse Python values that an array of NumPy's strings would not give back.

    NumPy pads with zeros, and drops all trailing zeros on reading. Only a value that fills the `width` is safe.
    """
    items = np.asarray(values, object).ravel().tolist()
    if len({isinstance(item, str) for item in items}) > 1 or not all(isinstance(item, str | bytes) for item in items):
        raise RecordError(f"{field} mixes strings with values of another type, which would become strings too.")
    for item in items:
        if item[-1:] in ("\0", b"\0") and len(item) != width:
            raise RecordError(
                f"{field} holds a value that ends in a zero byte, which NumPy's strings drop. "
                "Store bytes as np.frombuffer(value, 'uint8'), or use DocumentFieldsFormat."
            )


def _refuse(field: str, value: Any, dtype: np.dtype[Any]) -> Any:
    shown = repr(value.item() if isinstance(value, np.generic) else value)[:80]
    raise RecordError(f"{field} holds {shown}, which {dtype} cannot store. Correct the value, or choose another dtype.")


def join_fields(fields: Mapping[str, Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Interleave one array for each field into rows."""
    names = dtype.names or ()
    if len(fields) != len(names) or not all(map(fields.__contains__, names)):
        missing = [name for name in names if name not in fields]
        unknown = [key for key in fields if key not in names]
        problems = [f"{word} {keys}" for word, keys in (("lacks", missing), ("has the unknown", unknown)) if keys]
        raise RecordError(f"The record {' and '.join(problems)}. Its fields must be exactly {list(names)}.")
    columns = {}
    for name in names:
        field = dtype[name]
        column = fields[name]
        if type(column) is not np.ndarray or column.dtype != field.base:
            column = cast(column, field.base, f"Field {name!r}")
        if column.shape == (0,):
            column = column.reshape(0, *field.shape)
        if not column.ndim or column.shape[1:] != field.shape:
            wanted = ", ".join(["rows", *map(str, field.shape)])
            raise RecordError(f"Field {name!r} has the shape {column.shape}, but must have the shape ({wanted}).")
        columns[name] = column
    if len(names) == 1 and column.ndim == 1:
        return np.ndarray(len(column), dtype, np.ascontiguousarray(column))
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise RecordError(f"The fields of a record must be equally long, but their lengths are {lengths}.")
    rows = np.empty(len(column), dtype)
    for name, column in columns.items():
        rows[name] = column
    return rows


def as_rows(data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return contiguous 1-D rows of a stored dtype, from a mapping of fields or anything like an array."""
    if type(data) is np.ndarray and data.dtype == dtype and data.ndim == 1:
        return np.ascontiguousarray(data)
    if type(data) is dict or isinstance(data, Mapping):
        if not dtype.names:
            raise RecordError(f"The record has the fields {list(data)}, but rows of {dtype} have none. Pass an array.")
        return join_fields(data, dtype)
    if dtype.names and not getattr(getattr(data, "dtype", None), "names", None):
        raise RecordError(f"A record must be a dict with the fields {list(dtype.names)}, not {type(data).__name__}.")
    rows = cast(data, dtype, "The record")
    if rows.ndim != 1:
        raise RecordError(f"A record must be one-dimensional, but this one has the shape {rows.shape}.")
    return np.ascontiguousarray(rows)


def split_fields(rows: NDArray[Any]) -> Any:
    """Return a dict of views, one for each field. Rows without fields stay as they are."""
    names = rows.dtype.names
    return {name: rows[name] for name in names} if names else rows


def only_field(dtype: np.dtype[Any]) -> str | None:
    """Return the name of a row's only field, if that field is one value. The rows can then be viewed as an array."""
    names = dtype.names or ()
    return names[0] if len(names) == 1 and dtype[0].itemsize == dtype.itemsize and not dtype[0].shape else None


def as_bytes(buffer: Any, source: str) -> memoryview:
    """Return any buffer as a flat view of bytes, so that `len` counts bytes and not items."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise RecordError(f"{source} must be bytes or another buffer, not {type(buffer).__name__}.") from None
    if view.format == "B" and view.ndim == 1 and view.c_contiguous:
        return view
    if getattr(getattr(buffer, "dtype", None), "hasobject", False):
        raise RecordError(f"{source} is an array of Python objects, whose bytes are only addresses. Encode them.")
    return memoryview(view.tobytes())


def token_field(path: str, dtype: np.dtype[Any]) -> str | None:
    """Name the field that holds the tokens, or return None if the rows are plain integers."""
    names = [name for name in dtype.names or () if name != "loss_mask"]
    field = "tokens" if "tokens" in names else names[0] if len(names) == 1 else None
    if (dtype if field is None else dtype[field]).kind not in "iu":
        raise SchemaError(
            f"{path} has rows of {dtype}, but tokens must be one integer a row, in a field named 'tokens' or in the "
            "only one. For other data, use StreamDataset."
        )
    mask = dtype["loss_mask"] if "loss_mask" in (dtype.names or ()) else None
    if mask is not None and (mask.kind not in "biuf" or is_small_float(mask)):
        raise SchemaError(f"{path} has a loss_mask of {mask}, but it must be one number a row, such as uint8.")
    return field
