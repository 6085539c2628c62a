"""Users' values as Arrow tables, and one type for a column that comes in pieces.

A column holds numbers, booleans, text, bytes or times, or lists of one of those to any depth. Anything else becomes
JSON text, and a list of anything else a list of such texts. NaN is stored as missing, since SQL counts it as greater
than every number.
"""

import datetime
import numbers
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guideloom._core import is_tensor
from guideloom._ingest.files import Cell
from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa, pc, pq
from guideloom.storage.columns._cells import CellSurvey, Spelling, parsed
from guideloom.storage.columns._types import (
    TEXT_LIST,
    as_text,
    as_text_lists,
    cast_to,
    common_type,
    for_sql,
    innermost,
    is_list,
    is_storable,
)

# What a field's metadata can say of text, until `common_schema` has seen all of the column.
_CELLS = {b"guideloom": b"cells"}  # It came from CSV, and may spell numbers.
_MIXED = {b"guideloom": b"mixed"}  # It stands for values of several kinds.

_LISTS = (list, tuple, np.ndarray)
# Arrow would convert one of these into another without a word, such as true into 1.0, or 5 into a time.
_FAMILIES: list[Any] = [bool | np.bool_, np.timedelta64, numbers.Number, str, bytes | bytearray, dict, datetime.date]


def table_of(columns: Mapping[str, Any]) -> Any:
    """Make a table of columns that are lists, or arrays of Arrow, NumPy, pandas or torch."""
    converted = {name: _converted(name, values) for name, values in columns.items()}
    schema = pa.schema(pa.field(name, array.type, metadata=note) for name, (array, note) in converted.items())
    return pa.table([array for array, _ in converted.values()], schema=schema)


def _converted(name: str, values: Any) -> tuple[Any, dict[bytes, bytes] | None]:
    """Return a column as an Arrow array, and the metadata for its field."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _storable(name, values), None
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    if hasattr(values, "__array__"):
        array = values if hasattr(values, "iloc") or np.ma.isMaskedArray(values) else np.asarray(values)
        if array.ndim != 1:
            raise ColumnError(f"The values of {name!r} have the shape {array.shape}. Give one value for each record.")
        # Arrow ends NumPy's strings at their first zero, and objects need the checks below.
        if not (isinstance(array.dtype, np.dtype) and array.dtype.kind in "SUO"):
            with suppress(pa.ArrowException, OverflowError, UnicodeError):
                return _storable(name, pa.array(array, from_pandas=True)), None
        values = array.tolist()
    return _of_objects(name, values)


def _of_objects(name: str, values: Any) -> tuple[Any, dict[bytes, bytes] | None]:
    kinds = _kinds(values)
    if Cell in kinds:
        return as_text(values), _CELLS
    if len(kinds) > 1:
        values = [None if _is_missing(value) else value for value in values]
        kinds = _kinds(values)
    are_lists = bool(kinds) and all(issubclass(kind, _LISTS) for kind in kinds)
    if datetime.date in kinds and any(issubclass(kind, datetime.datetime) for kind in kinds):
        midnight = datetime.time()
        values = [datetime.datetime.combine(at, midnight) if type(at) is datetime.date else at for at in values]
    if _are_of_one_family(values):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if is_storable((array := pa.array(values, from_pandas=True)).type):
                return _storable(name, array), None
    if kinds == {int}:
        with suppress(pa.ArrowException, OverflowError):  # Hashes, mostly.
            return pa.array(values, pa.uint64()), None
    if are_lists:
        return as_text_lists(values), None
    is_mixed = len(kinds) > 1 or int in kinds or datetime.datetime in kinds
    return as_text(values), _MIXED if is_mixed else None


def _kinds(values: Iterable[Any]) -> set[type]:
    return {*map(type, values)} - {type(None)}


def _is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float | np.floating) and value != value
    return is_nan or type(value).__name__ in ("NAType", "NaTType")  # The missing values of pandas.


def _are_of_one_family(values: Any) -> bool:
    """Say whether Arrow would keep these values, and the items of any lists, as they are."""
    kinds = _kinds(values)
    if kinds == {np.ndarray} and all(each is None or each.dtype.kind in "iuf" for each in values):
        return True
    if kinds and all(issubclass(kind, _LISTS) for kind in kinds):
        lists = (each.ravel() if isinstance(each, np.ndarray) else each for each in values if each is not None)
        return _are_of_one_family(list(chain.from_iterable(lists)))
    families = {next((family for family in _FAMILIES if issubclass(kind, family)), kind) for kind in kinds}
    if families == {datetime.date}:  # Dates, times with a zone and times without one do not mix.
        zones = {getattr(value, "tzinfo", "a date") for value in values if value is not None}
        return len({zone if zone in (None, "a date") else "a zone" for zone in zones}) == 1
    if families == {datetime.time}:
        return all(value is None or value.tzinfo is None for value in values)
    return len(families) <= 1 and dict not in families


def _storable(name: str, array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if not is_storable(array.type):
        return as_text_lists(array.to_pylist()) if is_list(array.type) else as_text(array.to_pylist())
    array = array.cast(TEXT if array.type == pa.string() else for_sql(array.type))
    items = innermost(array.type)
    if pa.types.is_decimal256(items) or pa.types.is_interval(items):
        raise ColumnError(f"The values of {name!r} are {items}, which no column can hold. Cast them to another type.")
    if pa.types.is_floating(array.type):
        return pc.if_else(pc.is_nan(array), None, array)
    return array


def common_schema(tables: Iterable[Any], spelling: Spelling | None = None, keys: Collection[str] = ()) -> Any:
    """Find a type for each column that holds its values in all the tables. A column without values has the type null.

    If no type fits, or the meaning of CSV cells is in doubt, the column becomes text, with a warning. Given a
    `spelling`, by which the user could have settled the doubt, that is an error. `keys` may be text without either.
    """
    decimal = spelling.decimal if spelling else None
    kinds: dict[str, set[Any]] = defaultdict(set)
    surveys: dict[str, CellSurvey] = defaultdict(lambda: CellSurvey(decimal))
    mixed, signed = set(), set()
    for table in tables:
        for field, values in zip(table.schema, table.columns, strict=True):
            kind = field.type
            if field.metadata == _MIXED:
                mixed.add(field.name)
            elif field.metadata == _CELLS:
                surveys[field.name].add(values)
                kind = parsed(values, decimal).type
            elif kind == TEXT and 0 < values.null_count == len(values):  # No values say nothing of the type.
                kind = pa.null()
            elif pa.types.is_signed_integer(kind) and (pc.min(values).as_py() or 0) < 0:
                signed.add(field.name)
            kinds[field.name].add(kind)
    fields = []
    for name, found in kinds.items():
        kind = common_type(found)
        doubt = surveys[name].doubt() if name in surveys else None
        if kind is None and all(map(is_list, found - {pa.null()})):
            kind = TEXT_LIST
        if name in mixed or (kind is None and name not in surveys) or (kind == pa.uint64() and name in signed):
            doubt = "has values of several kinds. Give them all one, or name those that are no value with --missing"
        if spelling and name in spelling.as_text:
            kind = TEXT
        elif doubt:
            kind = TEXT
            if name not in keys:
                _report(name, doubt, refuse=spelling is not None)
        fields.append(pa.field(name, TEXT if kind is None else kind))
    return pa.schema(fields)


def _report(name: str, doubt: str, *, refuse: bool) -> None:
    if refuse:
        raise ColumnError(f"The field {name!r} {doubt}. If it is meant as text, give --as-text {name}.")
    warnings.warn(
        f"The field {name!r} {doubt.partition('. ')[0]}, so it is stored as text, which no condition compares with a "
        "number. `annotate` reads it from a file with --decimal and --missing.",
        stacklevel=1,
    )


def conformed(table: Any, schema: Any, decimal: str | None = None) -> Any:
    """Give a table the columns and types of a schema. The columns that it lacks are filled with nulls."""
    present = {field.name: (field, values) for field, values in zip(table.schema, table.columns, strict=True)}
    columns = []
    for field in schema:
        own, values = present.get(field.name) or (field, pa.chunked_array([pa.nulls(len(table))]))
        if own.metadata == _CELLS:
            values = pc.if_else(pc.equal(values, ""), None, values) if field.type == TEXT else parsed(values, decimal)
        columns.append(cast_to(values, field.type, field.name))
    return pa.table(columns, schema=schema)


def boolean_schema(name: str) -> Any:
    return pa.schema([(name, pa.bool_())])


def to_numpy(values: Any) -> NDArray[Any]:
    """Convert a column. A missing value is NaN among floats, None among objects, and masked among other types."""
    kind = values.type
    if values.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = values.fill_null(pa.scalar(0).cast(kind))
        return np.ma.MaskedArray(filled.to_numpy(), values.is_null().to_numpy(), copy=True)
    array: NDArray[Any] = np.require(values.to_numpy(), requirements="W")
    return array


def to_parquet(table: Any) -> bytes:
    sink = pa.BufferOutputStream()
    texts = [field.name for field in table.schema if field.type == TEXT]
    is_numbered = any(field.name == "record" and field.type == pa.int64() for field in table.schema)
    encodings = {"record": "DELTA_BINARY_PACKED"} if is_numbered else None
    pq.write_table(table, sink, compression="zstd", use_dictionary=texts, column_encoding=encodings)
    return bytes(sink.getvalue())


def from_parquet(data: bytes, name: str | None = None, as_dictionary: bool = False) -> Any:
    """Read a table that `to_parquet` wrote, or only one of its columns."""
    file = pq.ParquetFile(pa.BufferReader(data), read_dictionary=[name] if as_dictionary else None)
    return file.read(None if name is None else [name], use_threads=False)
