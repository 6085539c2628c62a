"""The reader of Parquet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import msgspec

from guideloom._inputs._content import CountingFile
from guideloom._inputs._files import InputFile
from guideloom._inputs._records import ReadOptions, Records, listed, not_unicode, other_schema
from guideloom._util import require
from guideloom.errors import GuideLoomError, RecordError

_BATCH_BYTES = 2**20


@contextmanager
def open_parquet(source: InputFile, advance: Callable[[int], None] = lambda _: None) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "text"), require("pyarrow.parquet", "text")
    # With a buffer, a column is read page by page rather than whole.
    options = {"buffer_size": _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with source.open() as file:
        try:
            yield parquet.ParquetFile(CountingFile(source, file, advance), **options)
        except GuideLoomError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise RecordError(f"{source.name} is truncated, damaged or not Parquet ({error}). Copy it again.") from None


def parquet_rows(file: Any, options: ReadOptions, name: str, start: int, end: int | None) -> Records:
    """Read the row groups from `start` to `end`. A row's number, from 1, stands for its line."""
    names, metadata = file.schema_arrow.names, file.metadata
    columns = [field if field in names else field.partition(".")[0] for field in options.fields]
    if columns[0] not in names:
        remedy = f"Give {hint}" if (hint := other_schema(names, columns[0])) else f"Name one with {options.text_option}"
        raise RecordError(f"{name} has no column {columns[0]!r}, but {listed(names)}. {remedy}.")
    if names.count(columns[0]) > 1:
        raise RecordError(f"{name} has two columns that are named {columns[0]!r}. Rename one.")
    columns = [column for column in names if column in columns]
    number = 1 + sum(metadata.row_group(group).num_rows for group in range(start))
    for group in range(start, metadata.num_row_groups if end is None else end):
        sizes = metadata.row_group(group)
        count = min(1024, 1 + _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size))
        batches = file.iter_batches(count, [group], columns, use_threads=False)
        yield from enumerate(chain.from_iterable(_python_rows(batch, options) for batch in batches), number)
        number += sizes.num_rows


def _as_json(value: Any, kind: Any) -> Any:
    """Restore nested data. In Parquet a struct has every field that any row has, and a map is a list of pairs."""
    if value is None or not kind.num_fields:
        return value
    if hasattr(kind, "key_type"):
        return {key: _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, dict):
        return {key: _as_json(item, kind.field(key).type) for key, item in value.items() if item is not None}
    return [_as_json(item, kind.value_type) for item in value]


def _python_rows(batch: Any, options: ReadOptions) -> list[Any]:
    """Convert a batch or, where that fails, each of its rows."""
    try:
        rows: list[Any] = batch.to_pylist()
    except (UnicodeError, OverflowError) as error:
        if len(batch) > 1:
            return [row for at in range(len(batch)) for row in _python_rows(batch.slice(at, 1), options)]
        return [not_unicode(error) if isinstance(error, UnicodeError) else RecordError(f"it cannot be read ({error})")]
    for column in batch.schema:
        if options.chat and column.type.num_fields:
            for row in rows:
                row[column.name] = _as_json(row[column.name], column.type)
        elif hasattr(column.type, "key_type"):  # A map, which comes as a list of pairs.
            for row in rows:
                row[column.name] = dict(row[column.name] or ())
    if batch.nbytes <= options.max_record_bytes:
        return rows
    # Arrow cannot tell one row's size: a slice counts all of a dictionary, or of a buffer that its rows share.
    sizes = (len(msgspec.msgpack.encode(row, enc_hook=str)) for row in rows)
    return [r if size <= options.max_record_bytes else options.too_large() for r, size in zip(rows, sizes, strict=True)]
