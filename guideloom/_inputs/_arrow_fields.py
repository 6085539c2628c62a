"""The rows of an Arrow file with all their fields: numbers as arrays of their own type, and media as their bytes."""

import json
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from guideloom._inputs._arrow import open_arrow
from guideloom._inputs._files import InputFile
from guideloom._inputs._records import NOTHING, Records, listed
from guideloom._util import require
from guideloom.errors import RecordError

_ARRAY = "datasets.features.features.Array"  # How the names of Array2D to Array5D begin.


def class_names(source: InputFile) -> dict[str, list[str]]:
    """Return the names of the classes, for each column that `datasets` declares as a `ClassLabel`."""
    with open_arrow(source) as (schema, _), suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        labels = {name: each for name, each in features.items() if isinstance(each, dict)}
        return {name: each["names"] for name, each in labels.items() if each.get("_type") == "ClassLabel"}
    return {}


def arrow_records(source: InputFile, advance: Callable[[int], None]) -> Records:
    """Read every row. Its number, from 1, stands for its line."""
    number = 0
    with open_arrow(source, advance) as (schema, batches):
        if len(set(schema.names)) < len(schema):
            raise RecordError(f"Two columns of {source.name} have one name: {listed(schema.names)}. Rename one.")
        media = [column.name for column in schema if _is_media(column.type)]
        for batch in batches:
            try:
                rows = _rows(schema, batch.columns, len(batch))
            except (OverflowError, ValueError) as error:  # Such as a date beyond the year 9999.
                raise RecordError(f"{source.name} cannot be read after row {number:,} ({error}).") from None
            for row in rows:
                number += 1
                yield number, _with_bytes(row, media)
    if not number:
        yield 1, NOTHING


def _is_media(kind: Any) -> bool:
    """An image, a sound or a video of `datasets` is its file's bytes and its name."""
    return require("pyarrow", "text").types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}


def _with_bytes(row: dict[str, Any], media: list[str]) -> dict[str, Any] | RecordError:
    for name in media:
        if (file := row[name]) is not None:
            if file["bytes"] is None and file["path"] is not None:  # A path in a data file is never opened.
                return RecordError(f"its {name!r} only names a file (`save_to_disk` puts the files' bytes in)")
            row[name] = file["bytes"]
            if file["path"] is not None:
                row[f"{name}.path"] = file["path"]
    return row


def _rows(fields: Any, arrays: list[Any], count: int) -> list[dict[str, Any]]:
    columns = {field.name: _values(array, _is_tensor(field)) for field, array in zip(fields, arrays, strict=True)}
    return [{name: values[at] for name, values in columns.items()} for at in range(count)]


def _is_tensor(field: Any) -> bool:
    """The type's name is in the metadata, unless `datasets` has been imported and has registered it."""
    name = (
        getattr(field.type, "extension_name", "") or (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    )
    return name.startswith(_ARRAY)


def _values(array: Any, is_tensor: bool) -> list[Any]:
    arrow = require("pyarrow", "text")
    kind, types = array.type, arrow.types
    if isinstance(kind, arrow.FixedShapeTensorType):
        return [value.to_numpy() if value.is_valid else None for value in array]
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


def _lists(array: Any, is_tensor: bool) -> list[Any]:
    """A list of numbers becomes an array, unless one is missing."""
    types, items = require("pyarrow", "text").types, array.flatten()
    lengths = require("pyarrow.compute", "text").list_value_length(array).fill_null(0).to_pylist()
    edges = pairwise(accumulate(lengths, initial=0))
    if types.is_integer(items.type) or types.is_floating(items.type) or types.is_boolean(items.type):
        parts = (items[start:stop] for start, stop in edges)
        return [part.to_pylist() if part.null_count else part.to_numpy(zero_copy_only=False) for part in parts]
    inner = _values(items, is_tensor or _is_tensor(array.type.value_field))
    lists = [inner[start:stop] for start, stop in edges]
    return [np.stack(each) if is_tensor and {*map(type, each)} == {np.ndarray} else each for each in lists]
