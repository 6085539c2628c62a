"""The reader of CSV and TSV."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from guideloom.corpus._records import Format, Reading, Records, listed
from guideloom.errors import RecordError

_TITLE_LINES = 50  # How far down a header is looked for.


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
