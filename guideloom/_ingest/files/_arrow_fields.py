"""The rows of an Arrow file with all their fields: numbers as arrays of their own type, and media as their bytes."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from guideloom._core import require
from guideloom._ingest.files._arrow import extension_name, holds_json, inner_fields, open_arrow, with_json_decoded
from guideloom._ingest.files._input_file import InputFile
from guideloom._ingest.files._records import NOTHING, Records, listed
from guideloom.errors import RecordError

_ARRAY = "datasets.features.features.Array"  # How the names of Array2D to Array5D begin.


def class_names(source: InputFile) -> dict[str, list[str]]:
    """Return the names of the classes, for each column that `datasets` declares as a `ClassLabel`."""
    with open_arrow(source) as (schema, _), suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict)}
        return {name: each["names"] for name, each in labels.items() if each.get("_type") == "ClassLabel"}
    return {}


def needs_decoding(source: InputFile) -> bool:
    """Say whether a file has JSON, media within lists or structs, or permuted tensors.

    Release 0.2.0 misread those, so shards that it made from such a file must not be kept.
    """

    def is_affected(field: Any) -> bool:
        inner = inner_fields(field)
        is_permuted = bool(getattr(field.type, "permutation", None))
        return is_permuted or any(_is_media(each.type) or is_affected(each) for each in inner)

    with open_arrow(source) as (schema, _):
        return any(holds_json(column) or is_affected(column) for column in schema)


def arrow_records(source: InputFile, advance: Callable[[int], None]) -> Records:
    """Read every row. Its number, from 1, stands for its line."""
    number = 0
    with open_arrow(source, advance) as (schema, batches):
        if len(set(schema.names)) < len(schema):
            raise RecordError(f"Two columns of {source.name} have one name: {listed(schema.names)}. Rename one.")
        json_columns, media = list(filter(holds_json, schema)), list(filter(_holds_media, schema))
        for batch in batches:
            try:
                rows = _rows(schema, batch.columns, len(batch))
            except (OverflowError, ValueError) as error:  # Such as a date beyond the year 9999.
                raise RecordError(f"{source.name} cannot be read after row {number:,} ({error}).") from None
            for row in rows:
                number += 1
                yield number, _decoded(row, json_columns, media)
    if not number:
        yield 1, NOTHING


def _is_media(kind: Any) -> bool:
    """Say whether a type is an image, a sound or a video of `datasets`: a struct of a file's bytes and its path."""
    return require("pyarrow", "text").types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}


def _holds_media(field: Any) -> bool:
    return _is_media(field.type) or any(map(_holds_media, inner_fields(field)))


def _decoded(row: dict[str, Any], json_columns: list[Any], media: list[Any]) -> dict[str, Any] | RecordError:
    try:
        for column in json_columns:
            row[column.name] = with_json_decoded(row[column.name], column)
        _put_bytes(row, media)
    except RecordError as error:
        return error
    return row


def _put_bytes(row: dict[str, Any], fields: list[Any]) -> None:
    """Replace the media in these fields by their bytes, and put their names into `FIELD.path`."""
    for field in fields:
        row[field.name], paths = _bytes_and_paths(row[field.name], field, field.name)
        if paths is not None:
            row[f"{field.name}.path"] = paths


def _bytes_and_paths(value: Any, field: Any, name: str) -> tuple[Any, Any]:
    """Split a value that holds media into the same structure of bytes, and the media's paths or None."""
    if value is None or isinstance(value, tuple):  # The entries of a map stay as they are.
        return value, None
    if _is_media(field.type):
        if value["bytes"] is None and value["path"] is not None:  # A path in a data file is never opened.
            raise RecordError(f"its {name!r} only names a file (`save_to_disk` puts the files' bytes in)")
        return value["bytes"], value["path"]
    if isinstance(value, dict):
        _put_bytes(value, list(filter(_holds_media, inner_fields(field))))
        return value, None
    items = [_bytes_and_paths(item, inner_fields(field)[0], name) for item in value]
    paths = [path for _, path in items]
    return [data for data, _ in items], paths if any(paths) else None


def _rows(fields: Any, arrays: list[Any], count: int) -> list[dict[str, Any]]:
    columns = {field.name: _values(array, _is_tensor(field)) for field, array in zip(fields, arrays, strict=True)}
    return [{name: values[at] for name, values in columns.items()} for at in range(count)]


def _is_tensor(field: Any) -> bool:
    return extension_name(field).startswith(_ARRAY)


def _values(array: Any, is_tensor: bool) -> list[Any]:
    """Convert a column to a list of values. Numbers keep their type where NumPy has it and Python does not."""
    arrow = require("pyarrow", "text")
    kind, types = array.type, arrow.types
    if isinstance(kind, arrow.FixedShapeTensorType):
        return _tensors(array)
    if isinstance(kind, arrow.BaseExtensionType):
        return _values(array.storage, is_tensor)
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode(), is_tensor)
    values: Any
    if types.is_struct(kind):
        values = _rows(kind, array.flatten(), len(array))
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        values = _lists(array, is_tensor)
    elif kind in (arrow.float16(), arrow.float32()) or (getattr(kind, "unit", "") == "ns" and not types.is_time(kind)):
        values = array.to_numpy(zero_copy_only=False)  # Python has no such type, but NumPy does.
    else:
        return list(array.to_pylist())
    return [value if is_valid else None for value, is_valid in zip(values, array.is_valid().to_pylist(), strict=True)]


def _tensors(array: Any) -> list[Any]:
    """Give each tensor its axes in their logical order. pyarrow's own methods get some permutations wrong."""
    shape = array.type.shape
    axes = array.type.permutation or list(range(len(shape)))
    if np.argsort(axes).tolist() != axes:
        raise ValueError(
            f"its tensors have the permutation {axes}, which pyarrow writes in another sense than Arrow's format says: "
            "write them again after np.ascontiguousarray"
        )
    numbers = array.storage.flatten()  # Without those of missing tensors.
    if numbers.null_count:
        raise ValueError("a tensor lacks some of its values")
    tensors = iter(numbers.to_numpy(zero_copy_only=False).reshape(len(array) - array.null_count, *shape))
    return [next(tensors).transpose(axes) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def _lists(array: Any, is_tensor: bool) -> list[Any]:
    """Convert a column of lists. A list of numbers becomes an array, unless one of its numbers is missing."""
    types = require("pyarrow", "text").types
    items = array.flatten()
    lengths = require("pyarrow.compute", "text").list_value_length(array).fill_null(0).to_pylist()
    edges = pairwise(accumulate(lengths, initial=0))
    if types.is_integer(items.type) or types.is_floating(items.type) or types.is_boolean(items.type):
        parts = (items[start:stop] for start, stop in edges)
        return [part.to_pylist() if part.null_count else part.to_numpy(zero_copy_only=False) for part in parts]
    inner = _values(items, is_tensor or _is_tensor(array.type.value_field))
    lists = [inner[start:stop] for start, stop in edges]
    return [np.stack(each) if is_tensor and {*map(type, each)} == {np.ndarray} else each for each in lists]
