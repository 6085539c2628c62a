"""Users' values as Arrow tables, and one type for a column that comes in pieces.

A column holds numbers, booleans, text, bytes or times, or lists of one of those. Anything else becomes JSON text. NaN
is stored as missing, since SQL counts it as greater than every number.
"""

import json
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._columns._arrow import TEXT, pa, pc, pq
from guideloom._inputs import Cell
from guideloom._util import is_tensor
from guideloom.errors import ColumnError

# What a field's metadata can say of text, until `common_schema` has seen all of the column.
_CELLS = {b"guideloom": b"cells"}  # It came from CSV, and may spell numbers.
_MIXED = {b"guideloom": b"mixed"}  # It stands for values of several kinds.

_NO_VALUE = ["", "na", "n/a", "nan", "null", "none", "#n/a"]
_INTEGER = "-?(0|[1-9][0-9]{0,17})"  # With a leading zero or more digits, it is a code rather than a number.
_SPELLINGS = [
    (pa.bool_(), "true|false"),
    (pa.int64(), _INTEGER),
    (pa.float64(), r"[+-]?(((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)"),
]


def table_of(columns: Mapping[str, Any]) -> Any:
    """Make a table of columns that are lists, or arrays of Arrow, NumPy, pandas or torch."""
    converted = {name: _converted(name, values) for name, values in columns.items()}
    schema = pa.schema(pa.field(name, array.type, metadata=note) for name, (array, note) in converted.items())
    return pa.table([array for array, _ in converted.values()], schema=schema)


def _converted(name: str, values: Any) -> tuple[Any, dict[bytes, bytes] | None]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _storable(values), None
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    if hasattr(values, "__array__"):
        array = values if hasattr(values, "iloc") or np.ma.isMaskedArray(values) else np.asarray(values)
        if array.ndim != 1:
            raise ColumnError(f"The values of {name!r} have the shape {array.shape}. Give one value for each record.")
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            return _storable(pa.array(array, from_pandas=True)), None
        values = array.tolist()
    kinds = {*map(type, values)} - {type(None)}
    if Cell in kinds:
        return _as_text(values), _CELLS
    if dict not in kinds and not (bool in kinds and len(kinds) > 1):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if _is_storable((array := pa.array(values, from_pandas=True)).type):
                return _storable(array), None
    if kinds == {int}:
        with suppress(pa.ArrowException, OverflowError):  # Hashes, mostly.
            return pa.array(values, pa.uint64()), None
    return _as_text(values), _MIXED if len(kinds) > 1 or int in kinds else None


def _is_storable(kind: Any) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    inner = kind.value_type if is_list else kind
    return not pa.types.is_nested(inner) and not isinstance(inner, pa.BaseExtensionType)


def _storable(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if not _is_storable(array.type):
        return _as_text(array.to_pylist())
    if array.type in (pa.string(), pa.string_view()):
        return array.cast(TEXT)
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float32()) if array.type == pa.float16() else array
        return pc.if_else(pc.is_nan(array), None, array)
    return array


def _as_text(values: Iterable[Any]) -> Any:
    def text(value: Any) -> bytes | None:
        if value is None or (isinstance(value, float) and np.isnan(value)):
            return None
        if isinstance(value, dict | list | bool):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return str(value).encode(errors="backslashreplace")

    return pa.array(map(text, values), TEXT)


def _parsed_cells(cells: Any) -> Any:
    """Return the booleans or numbers that all of the cells spell, or else the cells."""
    plain = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    plain = pc.if_else(pc.is_in(plain, pa.array(_NO_VALUE, TEXT)), None, plain)
    if plain.null_count == len(plain):
        return pa.nulls(len(plain))
    for kind, pattern in _SPELLINGS:
        if pc.all(pc.match_substring_regex(plain, f"^({pattern})$")).as_py():
            return plain.cast(kind)
    return cells


def _are_mostly_numbers(cells: Any) -> bool:
    return bool(pc.mean(pc.match_substring_regex(cells, r"^[+-]?(0|[1-9][0-9]*)([.,][0-9]+)*$")).as_py() > 0.5)


def common_schema(tables: Iterable[Any]) -> Any:
    """Find a type for each column that holds its values in all of the tables. Failing that, it is text."""
    kinds: dict[str, set[Any]] = {}
    mixed, of_cells, signed = set(), set(), set()
    for table in tables:
        for field, values in zip(table.schema, table.columns, strict=True):
            kind = field.type
            if field.metadata == _MIXED:
                mixed.add(field.name)
            elif field.metadata == _CELLS:
                of_cells.add(field.name)
                kind = _parsed_cells(values).type
                if kind == TEXT and _are_mostly_numbers(values):
                    mixed.add(field.name)
            elif kind == TEXT and 0 < values.null_count == len(values):  # No values say nothing of the type.
                kind = pa.null()
            elif pa.types.is_signed_integer(kind) and (pc.min(values).as_py() or 0) < 0:
                signed.add(field.name)
            kinds.setdefault(field.name, set()).add(kind)
    fields = []
    for name, found in kinds.items():
        kind = _common_type(found)
        if pa.uint64() in found and kind == pa.int64():
            kind = None if name in signed else pa.uint64()
        if name in mixed or (kind is None and name not in of_cells):
            warnings.warn(
                f"The values of {name!r} are of several kinds, or are numbers that cannot be read, so all are stored "
                "as text. In a condition, TRY_CAST(... AS DOUBLE) gives those that are plain numbers.",
                stacklevel=1,
            )
        fields.append(pa.field(name, kind or TEXT))
    return pa.schema(fields)


def _common_type(kinds: set[Any]) -> Any:
    schemas = [pa.schema([("", kind)]) for kind in kinds - {pa.null()}] or [pa.schema([("", TEXT)])]
    with suppress(pa.ArrowException):
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def conformed(table: Any, schema: Any) -> Any:
    """Give a table the columns and types of a schema. Those that it lacks have no values."""
    return pa.table([_conformed_column(table, field) for field in schema], schema=schema)


def _conformed_column(table: Any, field: Any) -> Any:
    if field.name not in table.column_names or table[field.name].null_count == len(table):
        return pa.nulls(len(table), field.type)
    values = table[field.name]
    if table.field(field.name).metadata == _CELLS:
        values = pc.if_else(pc.equal(values, ""), None, values) if field.type == TEXT else _parsed_cells(values)
    if field.type == TEXT and values.type not in (TEXT, pa.string()):
        return _as_text(values.to_pylist())
    if values.type == pa.float32() and field.type == pa.float64():
        values = values.cast(TEXT)  # So that 0.7 stays 0.7, and is not just below it.
    try:
        return values.cast(field.type)
    except pa.ArrowException as error:
        raise ColumnError(f"The values of {field.name!r} fit no one type ({error}). Give them all as text.") from None


def boolean_field(name: str) -> Any:
    return pa.field(name, pa.bool_())


def to_numpy(values: Any) -> NDArray[Any]:
    """Missing values become NaN among floats and None among objects. Any other array that lacks some is masked."""
    kind = values.type
    if values.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = values.fill_null(pa.scalar(0).cast(kind))
        return np.ma.MaskedArray(filled.to_numpy(), values.is_null().to_numpy(), copy=True)
    array: NDArray[Any] = np.require(values.to_numpy(), requirements="W")
    return array


def to_parquet(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    texts = [field.name for field in table.schema if field.type == TEXT]
    encodings = {"record": "DELTA_BINARY_PACKED"}
    pq.write_table(table, sink, compression="zstd", use_dictionary=texts, column_encoding=encodings)
    return bytes(sink.getvalue())


def from_parquet(data: bytes, name: str | None = None, as_dictionary: bool = False) -> Any:
    """Read a table that `to_parquet` wrote, or only one of its columns."""
    file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=[name] if as_dictionary else None)
    return file.read(None if name is None else [name], use_threads=False)
