"""The Arrow types of columns: which can be stored, which type holds several others, and which survive DuckDB."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from guideloom.errors import ColumnError
from guideloom.storage.columns._arrow import TEXT, pa
from guideloom.storage.columns._commit import Column

TEXT_LIST = pa.list_(TEXT)


def stored_field(column: Column) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(column.arrow_schema)).field(0)


def is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def innermost(kind: Any) -> Any:
    """Return the type of the items within any depth of lists."""
    return innermost(kind.value_type) if is_list(kind) else kind


def _with_items(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Change the type of the items within any depth of lists."""
    if not is_list(kind):
        return change(kind)
    items = _with_items(kind.value_type, change)
    if items == kind.value_type:
        return kind
    return pa.large_list(items) if pa.types.is_large_list(kind) else pa.list_(items)


def is_storable(kind: Any) -> bool:
    items = innermost(kind)
    return not pa.types.is_nested(items) and not isinstance(items, pa.BaseExtensionType)


def for_sql(kind: Any) -> Any:
    """Replace a type that DuckDB lacks by a type that holds the same values, if there is one."""

    def change(items: Any) -> Any:
        if pa.types.is_dictionary(items):
            return change(items.value_type)
        if pa.types.is_decimal(items) and items.precision <= 38:
            return pa.decimal128(items.precision, items.scale)
        replacements = {pa.float16(): pa.float32(), pa.string_view(): TEXT, pa.binary_view(): pa.large_binary()}
        return replacements.get(items, items)

    return _with_items(kind, change)


def carrier(kind: Any) -> Any:
    """Return a type in which values pass through DuckDB unchanged. Times go as integers, to keep their unit."""

    def change(items: Any) -> Any:
        if pa.types.is_temporal(items):
            return pa.int32() if items.bit_width == 32 else pa.int64()
        return TEXT if pa.types.is_null(items) else items

    return _with_items(kind, change)


def with_text_for_null(kind: Any) -> Any:
    """Replace the type null by text, which is how a column without values is stored."""
    return _with_items(kind, lambda items: TEXT if pa.types.is_null(items) else items)


def common_type(kinds: set[Any]) -> Any:
    """Return the type that holds the values of all of these, or None."""
    kinds = kinds - {pa.null()} or {pa.null()}
    if any(pa.types.is_timestamp(kind) and kind.tz is None for kind in kinds):
        kinds = {kind for kind in kinds if not pa.types.is_date(kind)}  # A date stands for its midnight.
    if len(kinds) > 1 and all(pa.types.is_timestamp(kind) and kind.tz for kind in kinds):
        kinds = {pa.timestamp(kind.unit, "UTC") for kind in kinds}
    with suppress(pa.ArrowException):
        schemas = [pa.schema([("", kind)]) for kind in kinds]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return pa.uint64() if pa.uint64() in kinds and kind == pa.int64() else kind
    return None


def _spelled(value: Any) -> bytes | None:
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return None
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="backslashreplace")


def as_text(values: Iterable[Any]) -> Any:
    """Spell each value as text, and objects as JSON."""
    return pa.array(map(_spelled, values), TEXT)


def as_text_lists(values: Iterable[Any]) -> Any:
    """Spell each item of each list as text. The lists keep their lengths."""
    return pa.array([None if items is None else list(map(_spelled, items)) for items in values], TEXT_LIST)


def cast_to(values: Any, kind: Any, name: str) -> Any:
    """Give a column's values a type that `common_type` found for them, or text."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.chunked_array([pa.nulls(len(values), kind)])
    if kind == TEXT and values.type != pa.string():
        return pa.chunked_array([as_text(values.to_pylist())])
    if kind == TEXT_LIST:
        return pa.chunked_array([as_text_lists(values.to_pylist())])
    if values.type == pa.float32() and kind == pa.float64():
        values = values.cast(TEXT)  # So that 0.7 stays 0.7, and is not just below it.
    try:
        return values.cast(kind)
    except pa.ArrowException as error:
        raise ColumnError(f"The values of {name!r} fit no one type ({error}). Give them all as text.") from None
