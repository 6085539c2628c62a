"""Readers of CSV, TSV and Parquet."""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import msgspec

from guideloom._support import require
from guideloom.corpus._content import Metered
from guideloom.corpus._records import Format, Reading, Records, listed, not_unicode
from guideloom.corpus._sources import Source
from guideloom.errors import GuideLoomError, RecordError

_TITLE_LINES = 50  # How far down a header is looked for.
_BATCH_BYTES = 2**20


class Delimited:
    """Reads a table under its header, which is the first line with a cell that names the text field."""

    def __init__(self, stream: io.BufferedReader, format: Format, reading: Reading, name: str) -> None:
        self._stream, self._reading, self._name = stream, reading, name
        self._delimiters = ",;\t|" if format == "csv" else "\t,;|"
        self._quoted = format != "tsv-unquoted"
        self._padded = False  # Whether a space follows each delimiter, as in a table that was typed.
        self._line = self._size = 0
        csv.field_size_limit(max(csv.field_size_limit(), min(reading.max_record_bytes + 2, 2**31 - 1)))

    def __iter__(self) -> Records:
        lines = iter(self._next_line, "")
        if not (found := self._header(lines)):
            return
        header, delimiter = found
        columns = {name: at for name in self._reading.fields if (at := _column(header, name)) is not None}
        width = max(at for at, cell in enumerate(header) if cell.strip()) + 1
        rows = self._rows(lines, delimiter)
        while True:
            first, self._size = self._line + 1, 0
            try:
                row = next(rows, None)
            except csv.Error as error:
                reason = f"its quotes or line ends are malformed ({error}; for a TSV without quoting, see --format)"
                if self._line > first:  # It has swallowed an unknown number of records.
                    raise RecordError(f"{self._name}, line {first}: {reason}. Correct the file.") from None
                yield first, RecordError(reason)
                continue
            if row is None:
                return
            if not any(row) or (width > 1 and (row == header or (len(row) == 1 and row[0].isspace()))):
                continue
            if len(row) < width or any(row[len(header) :]):
                yield first, RecordError(f"it has {len(row):,} cells, but the header has {width:,}")
            else:
                yield first, {name: row[at] for name, at in columns.items()}

    def _rows(self, lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=self._padded)

    def _next_line(self) -> str:
        limit = self._reading.max_record_bytes
        line = self._stream.readline(limit + 3)
        self._line, self._size = self._line + bool(line), self._size + len(line)
        if self._size > limit + 2:
            raise RecordError(f"{self._name}, line {self._line}: {self._reading.too_large()}, or a quote is left open.")
        return line.decode(errors="surrogateescape")

    def _header(self, lines: Iterator[str]) -> tuple[list[str], str] | None:
        name, widest, above = self._reading.text_field, list[str](), list[str]()
        for line in lines:
            self._size, readings = 0, []
            for delimiter in self._delimiters:
                self._padded = f"{delimiter} " in line
                with suppress(csv.Error):
                    readings.append((next(self._rows(iter([line]), delimiter)), delimiter))
            for header, delimiter in sorted(readings, key=lambda found: -len(found[0])):
                if (at := _column(header, name)) is not None:
                    if header.count(header[at]) > 1:
                        raise RecordError(
                            f"{self._name}, line {self._line}: two columns are named {name!r}. Rename one."
                        )
                    self._padded = len(header) > 1 and line.count(f"{delimiter} ") == len(header) - 1
                    self._refuse_row_as_header(above, header, delimiter)
                    return header, delimiter
            above.append(line)
            widest = max([widest, *(cells for cells, _ in readings if line.strip())], key=len)
            if self._line >= _TITLE_LINES:
                break
        if widest:
            raise RecordError(
                f"{self._name} has no header with a column {name!r} in its first {_TITLE_LINES} lines. The widest of "
                f"them has {listed(widest)}. Name the column with --text-field."
            )
        return None

    def _refuse_row_as_header(self, above: list[str], header: list[str], delimiter: str) -> None:
        """A cell of data can say "text" too. Then the real header is among the lines that were taken for a title."""
        for number, line in enumerate(above, 1):
            cells: list[str] = []
            with suppress(csv.Error):
                cells = next(self._rows(iter([line]), delimiter))
            if len(header) > 1:  # A title has fewer cells, or spaces after its commas.
                is_rival = len(cells) == len(header) and all(cell[:1].strip() for cell in cells[1:])
            else:  # A title has several words.
                is_rival = len(line.split()) == 1 and not line.startswith("sep=")
            if is_rival:
                raise RecordError(
                    f"{self._name}, line {number}: this seems to be the header, but {listed(cells)} has no column "
                    f"{self._reading.text_field!r}. Name the column with --text-field or, if this line is a title "
                    f"and line {self._line} the header, delete it."
                )


def _column(header: list[str], name: str) -> int | None:
    loosely = (at for at, cell in enumerate(header) if cell.strip().casefold() == name.casefold())
    return header.index(name) if name in header else next(loosely, None)


@contextmanager
def open_parquet(source: Source, advance: Callable[[int], None] = lambda _: None) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "text"), require("pyarrow.parquet", "text")
    # With a buffer, a column is read page by page rather than whole.
    options = {"buffer_size": _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with source.open() as file:
        try:
            yield parquet.ParquetFile(Metered(source, file, advance), **options)
        except GuideLoomError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise RecordError(f"{source.name} is truncated, damaged or not Parquet ({error}). Copy it again.") from None


def parquet_rows(file: Any, reading: Reading, name: str, start: int, end: int | None) -> Records:
    """Read the row groups from `start` to `end`. A row's number, from 1, stands for its line."""
    names, metadata = file.schema_arrow.names, file.metadata
    columns = [field if field in names else field.partition(".")[0] for field in reading.fields]
    if columns[0] not in names:
        raise RecordError(f"{name} has no column {columns[0]!r}, but {listed(names)}. Name one with --text-field.")
    if names.count(columns[0]) > 1:
        raise RecordError(f"{name} has two columns that are named {columns[0]!r}. Rename one.")
    columns = [column for column in names if column in columns]
    number = 1 + sum(metadata.row_group(group).num_rows for group in range(start))
    for group in range(start, metadata.num_row_groups if end is None else end):
        sizes = metadata.row_group(group)
        count = min(1024, 1 + _BATCH_BYTES * sizes.num_rows // max(1, sizes.total_byte_size))
        batches = file.iter_batches(count, [group], columns, use_threads=False)
        yield from enumerate(chain.from_iterable(_python_rows(batch, reading) for batch in batches), number)
        number += sizes.num_rows


def _python_rows(batch: Any, reading: Reading) -> list[Any]:
    """Convert a batch or, where that fails, each of its rows."""
    try:
        rows: list[Any] = batch.to_pylist()
    except (UnicodeError, OverflowError) as error:
        if len(batch) > 1:
            return [row for at in range(len(batch)) for row in _python_rows(batch.slice(at, 1), reading)]
        return [not_unicode(error) if isinstance(error, UnicodeError) else RecordError(f"it cannot be read ({error})")]
    for column in batch.schema:
        if hasattr(column.type, "key_type"):  # A map, which comes as a list of pairs.
            for row in rows:
                row[column.name] = dict(row[column.name] or ())
    if batch.nbytes <= reading.max_record_bytes:
        return rows
    # Arrow cannot tell one row's size: a slice counts all of a dictionary, or of a buffer that its rows share.
    sizes = (len(msgspec.msgpack.encode(row, enc_hook=str)) for row in rows)
    return [r if size <= reading.max_record_bytes else reading.too_large() for r, size in zip(rows, sizes, strict=True)]
