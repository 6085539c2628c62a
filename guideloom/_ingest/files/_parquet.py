"""The records of Parquet and Arrow files, with only the fields that a build asks for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from guideloom._core import require
from guideloom._ingest.files._arrow import holds_json, with_json_decoded
from guideloom._ingest.files._input_file import CountingFile, InputFile
from guideloom._ingest.files._options import ReadOptions
from guideloom._ingest.files._records import Records, listed, not_unicode, other_schema
from guideloom.errors import GuideLoomError, RecordError

_BATCH_BYTES = 2**20


@contextmanager
def open_parquet(source: InputFile, advance: Callable[[int], None] = lambda _: None) -> Iterator[Any]:
    """Give pyarrow's `ParquetFile`. Any damage that shows within the block is a `RecordError` that names the file."""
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
    metadata = file.metadata
    columns = _columns(file.schema_arrow.names, options, name)
    number = 1 + sum(metadata.row_group(group).num_rows for group in range(start))
    for group in range(start, metadata.num_row_groups if end is None else end):
        sizes = metadata.row_group(group)
        count = min(1024, 1 + _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size))
        yield from enumerate(_rows(file.iter_batches(count, [group], columns, use_threads=False), options), number)
        number += sizes.num_rows


def arrow_rows(schema: Any, batches: Iterable[Any], options: ReadOptions, name: str) -> Records:
    """Read the batches that `open_arrow` gave. A row's number, from 1, stands for its line."""
    columns = _columns(schema.names, options, name)
    return enumerate(_rows((batch.select(columns) for batch in batches), options), 1)


def _columns(names: list[str], options: ReadOptions, name: str) -> list[str]:
    """Choose the columns that hold the wanted fields."""
    columns = [field if field in names else field.partition(".")[0] for field in options.fields]
    if columns[0] not in names:
        hint = other_schema(names, columns[0])
        remedy = f"Give {hint}" if hint else f"Name one with {options.text_option}"
        raise RecordError(f"{name} has no column {columns[0]!r}, but {listed(names)}. {remedy}.")
    if names.count(columns[0]) > 1:
        raise RecordError(f"{name} has two columns that are named {columns[0]!r}. Rename one.")
    return [column for column in names if column in columns]


def _rows(batches: Iterable[Any], options: ReadOptions) -> Iterator[Any]:
    kept = {part for path in options.keep or () for part in (path, path.partition(".")[0])}
    if options.chat:  # Its numbers become tokens, which must not change.
        kept -= {path.partition(".")[0] for path in options.main_fields}
    for batch in batches:
        yield from _python_rows(_with_decimal_floats(batch, kept) if kept else batch, options)


def _with_decimal_floats(batch: Any, names: set[str]) -> Any:
    """Widen these columns' float32 by way of text. As Python's float, a score of 0.7 would be just below 0.7."""
    arrow = require("pyarrow", "text")

    def replaced(kind: Any, new: Any) -> Any:
        if arrow.types.is_struct(kind):
            return arrow.struct([field.with_type(replaced(field.type, new)) for field in kind])
        if arrow.types.is_list(kind):
            return arrow.list_(kind.value_field.with_type(replaced(kind.value_type, new)))
        return new if kind == arrow.float32() else kind

    for at, field in enumerate(batch.schema):
        if field.name in names and (widened := replaced(field.type, arrow.float64())) != field.type:
            batch = batch.set_column(at, field.name, batch[at].cast(replaced(field.type, arrow.string())).cast(widened))
    return batch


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
    """Convert a batch to dicts. If that fails, convert row by row, with an error in the place of each bad row."""
    try:
        rows: list[Any] = batch.to_pylist()
        for column in filter(holds_json, batch.schema):
            for row in rows:
                row[column.name] = with_json_decoded(row[column.name], column)
                if options.is_too_deep(row):
                    raise options.too_deep()
    except (UnicodeError, OverflowError, RecordError) as error:
        if len(batch) > 1:
            return [row for at in range(len(batch)) for row in _python_rows(batch.slice(at, 1), options)]
        if isinstance(error, OverflowError):
            return [RecordError(f"it cannot be read ({error})")]
        return [not_unicode(error) if isinstance(error, UnicodeError) else error]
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
