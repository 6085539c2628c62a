"""The user's side of a join, from files or from memory, as Arrow tables of some rows each."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from guideloom._core import groups
from guideloom._ingest.files import (
    MISSING,
    InputFile,
    ReadOptions,
    field,
    find_files,
    holds_json,
    kept_value,
    listed,
    not_unicode,
    open_arrow,
    open_content,
    open_parquet,
    sound_records,
    with_json_decoded,
)
from guideloom._io import Url
from guideloom.errors import ColumnError, RecordError
from guideloom.storage.columns._arrow import TEXT, pa, pc
from guideloom.storage.columns._cells import Spelling
from guideloom.storage.columns._names import add_name
from guideloom.storage.columns._values import common_schema, conformed, table_of

_ROWS = 2**14
_INDEX = re.compile("__index_level_[0-9]+__")  # What pandas stores of an index that has no name.


class GivenTable:
    """Reads the table that a user gave to a join.

    `keys` and `keep` map column names to the paths of fields. Without `keep`, every field but the keys is a column.
    """

    def __init__(
        self,
        table: Any,
        keys: dict[str, str],
        keep: dict[str, str] | None,
        spelling: Spelling,
        encoding: str | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        self._table = table
        self._keys = keys
        self._keeps_all = keep is None
        self._storage_options = storage_options
        self._paths = dict(keys)
        for name, path in (keep or {}).items():
            add_name(self._paths, name, path)
        first, *others = self._paths.values()
        self._options = ReadOptions.of_fields(first, None if keep is None else tuple(others), "--on", encoding)
        self._found: set[str] = set()  # The columns whose field some row has.
        self._fields: list[str] = []  # Of the first row, for errors.
        self.spelling = spelling
        # `pieces` finds these out.
        self.name = "the table"
        self.is_empty = False
        self.num_inputs = 1
        self._files = _files_named(table)
        self.is_in_files = self._files is not None

    def pieces(self, on_read: Callable[[int], None]) -> Iterator[Any]:
        """Yield the table in pieces, and call `on_read` with the number of inputs that are read."""
        if self._files:
            sources = find_files(self._files, None, self._storage_options or {})
            self.name = ", ".join(Url(os.fspath(path)).path for path in self._files[:3])
            self.name += " and more" if len(self._files) > 3 else ""
            self.num_inputs = len(sources)
            for done, source in enumerate(sources):
                on_read(done)
                yield from self._of_file(source)
        else:
            yield from map(self._of_batch, _in_memory(self._table).to_batches(16 * _ROWS))
        on_read(self.num_inputs)
        if not self._fields:
            if self._keeps_all or len(self._paths) > len(self._keys):
                raise ColumnError(f"There are no rows in {self.name}.")
            warnings.warn(f"There are no rows in {self.name}, so nothing is marked.", stacklevel=1)
            self.is_empty = True
            yield table_of({name: [] for name in self._keys})
            return
        for name, path in self._paths.items():
            if name not in self._found:
                raise self._no_field(self.name, name, path)
        for name in self.spelling.as_text - self._paths.keys():
            raise ColumnError(f"--as-text names {name!r}, but the columns are {listed(self._paths)}.")

    def _no_field(self, place: str, name: str, path: str) -> ColumnError:
        advice = f"If the key has another name there, give --on {name}=NAME." if name in self._keys else "See --keep."
        return ColumnError(f"There is no field {path!r} in {place}, but {listed(self._fields)}. {advice}")

    def _of_file(self, source: InputFile) -> Iterator[Any]:
        with open_content(source, self._options) as content:
            format = content.format
        if format == "arrow":
            with open_arrow(source) as (_, batches):
                yield from map(self._of_batch, batches)
            return
        if format == "parquet":
            with open_parquet(source) as file:
                names = file.schema_arrow.names
                self._fields = self._fields or names
                wanted = {part for path in self._paths.values() for part in (path, path.partition(".")[0])}
                columns = None if self._keeps_all else [name for name in names if name in wanted]
                yield from map(self._of_batch, file.iter_batches(4 * _ROWS, columns=columns))
            return
        rows = (self._row(source, line, record) for line, record in sound_records(source, self._options))
        for some in groups(rows, _ROWS):
            yield table_of({name: [row.get(name) for row in some] for name in self._paths})

    def _row(self, source: InputFile, line: int, record: Any) -> dict[str, Any]:
        if not isinstance(record, dict):
            raise RecordError(f"{source.name}, line {line} has no fields. Give a file of Parquet, JSON or CSV.")
        self._fields = self._fields or list(record)
        try:
            paths = self._keys if self._keeps_all else self._paths
            row = {name: value for name, path in paths.items() if (value := field(record, path)) is not MISSING}
            if self._keeps_all:
                self._flatten(record, "", row)
            self._found.update(row)
            if missing := self.spelling.missing:
                row = {name: value for name, value in row.items() if str(value).strip() not in missing}
            return {name: kept_value(value) for name, value in row.items()}
        except UnicodeError as error:
            raise RecordError(f"{source.name}, line {line}: {not_unicode(error)}.") from None

    def _flatten(self, record: dict[str, Any], prefix: str, row: dict[str, Any]) -> None:
        for name, value in record.items():
            if isinstance(value, dict):
                self._flatten(value, f"{prefix}{name}.", row)
            elif (value is not None or not prefix) and prefix + name not in self._keys.values():
                add_name(self._paths, name, prefix + name)
                row[name] = value

    def _of_batch(self, batch: Any) -> Any:
        self._fields = self._fields or batch.schema.names
        if len(set(batch.schema.names)) < batch.num_columns:
            raise ColumnError(f"Two columns of {self.name} have one name: {listed(batch.schema.names)}. Rename one.")
        arrays = {}
        if any(map(holds_json, batch.schema)):
            batch = pa.table(list(map(_decoded, batch.schema, batch.columns)), batch.schema.names)
        for path, name, array in _arrays(batch.schema, batch.columns, ""):
            arrays[path] = array
            is_value = not (pa.types.is_struct(array.type) or path in self._keys.values() or _INDEX.fullmatch(path))
            if self._keeps_all and is_value:
                add_name(self._paths, name, path)
        columns = {name: arrays[path] for name, path in self._paths.items() if path in arrays}
        for name, path in self._keys.items():
            if name not in columns:
                raise self._no_field(self.name, name, path)
        self._found.update(columns)
        if self.spelling.missing:
            columns = {name: _without(self.spelling.missing, values) for name, values in columns.items()}
        return table_of(columns)


def _files_named(table: Any) -> list[Any] | None:
    paths = [table] if isinstance(table, str | os.PathLike) else table
    if isinstance(paths, list | tuple) and paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return list(paths)
    return None


def _without(missing: frozenset[str], values: Any) -> Any:
    """Replace the values that are spelled as one of `missing` by null."""
    with suppress(pa.ArrowException):  # Lists have no spelling.
        is_missing = pc.is_in(pc.utf8_trim_whitespace(values.cast(TEXT)), pa.array(sorted(missing), TEXT))
        return pc.if_else(is_missing, None, values)
    return values


def _arrays(fields: Any, arrays: list[Any], prefix: str) -> Iterator[tuple[str, str, Any]]:
    """Yield the path, name and values of each column, and of each field within one."""
    for each, array in zip(fields, arrays, strict=True):
        yield prefix + each.name, each.name, array
        if pa.types.is_struct(each.type):
            yield from _arrays(each.type, array.flatten(), f"{prefix}{each.name}.")


def _in_memory(table: Any) -> Any:
    if isinstance(table, Mapping):
        return _settled(table_of(table))
    if hasattr(table, "iloc"):  # A pandas index is a column only if it has a name.
        table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
        if table.columns.has_duplicates:
            raise ColumnError(f"Two columns of the table have one name: {listed(table.columns)}. Rename one.")
        return pa.table({str(name): _column_of(str(name), values) for name, values in table.items()})
    if hasattr(table, "__arrow_c_stream__"):
        return pa.table(table)
    raise TypeError(
        f"table must be a path or a list of them, an Arrow table, a DataFrame or a dict of columns, not {type(table)}."
    )


def _decoded(column: Any, values: Any) -> Any:
    """Decode a column that Arrow declares as JSON."""
    if not holds_json(column):
        return values
    return _column_of(column.name, [with_json_decoded(value, column) for value in values.to_pylist()])


def _column_of(name: str, values: Any) -> Any:
    """Convert a list, or a column of a DataFrame. Dicts become a struct, whose fields become columns."""
    if any(isinstance(value, dict) for value in islice(values, _ROWS)):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, from_pandas=True)
    return _settled(table_of({name: values})).column(0)


def _settled(table: Any) -> Any:
    """Give each column its final type, as a table that comes in one piece."""
    return conformed(table, common_schema([table]))
