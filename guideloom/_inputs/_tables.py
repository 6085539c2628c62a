"""The reader of CSV and TSV."""

import csv
import io
import re

from guideloom._inputs import _guess
from guideloom._inputs._records import Cell, Format, InputWarning, ReadOptions, Records
from guideloom.errors import RecordError

_UNQUOTED = "if quotes are ordinary characters here, give --format tsv-unquoted"
_JOINED = InputWarning(f"quotes join several lines into one row, though each looks like a row of its own ({_UNQUOTED})")
_ID_LIST = re.compile(r"\[\s*[0-9][0-9,.\s]*\]")
_SPELLED_IDS = InputWarning(
    "its cell spells a list of ids, but is tokenized as text, without any mask (save ids as JSON Lines or Parquet)"
)


class Delimited:
    """Reads a table under its header."""

    def __init__(self, stream: io.BufferedReader, format: Format, options: ReadOptions, name: str) -> None:
        self._stream, self._format, self._options, self._name = stream, format, options, name
        self._line = self._size = 0
        self._row_lines: list[str] = []
        csv.field_size_limit(max(csv.field_size_limit(), min(options.max_record_bytes + 2, 2**31 - 1)))

    def __iter__(self) -> Records:
        found = _guess.header(iter(self._single_line, ""), self._format, self._options, self._name)
        if not found:
            return
        header, dialect = found
        columns = {name: at for name in self._options.fields if (at := _guess.column(header, name)) is not None}
        kept = {name: at for name, at in columns.items() if name not in self._options.main_fields}
        if self._options.keep is None:
            kept = self._other_columns(header, columns[self._options.text_field])
        width = max(at for at, cell in enumerate(header) if cell.strip()) + 1
        ids_at = columns[self._options.text_field] if self._options.reads_masks else None
        rows = dialect.rows(iter(self._next_line, ""))
        while True:
            first, self._size, self._row_lines = self._line + 1, 0, []
            try:
                row = next(rows, None)
            except csv.Error as error:
                reason = f"its quotes or line ends are malformed ({error}; {_UNQUOTED})"
                if self._line > first:  # It has swallowed an unknown number of records.
                    raise RecordError(f"{self._name}, line {first}: {reason}. Correct the file.") from None
                yield first, RecordError(reason)
                continue
            if row is None:
                return
            if self._line > first and _are_rows(self._row_lines, dialect.delimiter, len(header)):
                yield first, _JOINED
            if not any(row) or (width > 1 and (row == header or (len(row) == 1 and row[0].isspace()))):
                continue
            if len(row) < width or any(row[len(header) :]):
                yield first, RecordError(f"it has {len(row):,} cells, but the header has {width:,}")
            else:
                if ids_at is not None and _ID_LIST.fullmatch(row[ids_at]):
                    yield first, _SPELLED_IDS
                record = {name: row[at] for name, at in columns.items()}
                yield first, record | {name: Cell(row[at]) for name, at in kept.items()} if kept else record

    def _other_columns(self, header: list[str], known: int) -> dict[str, int]:
        """Find every column that has a name, apart from one."""
        named = [(cell.strip(), at) for at, cell in enumerate(header) if cell.strip() and at != known]
        columns = dict(named)
        for name, at in named:
            if columns[name] != at:
                raise RecordError(f"{self._name} has two columns that are named {name!r}. Rename one.")
        return columns

    def _single_line(self) -> str:
        self._size, self._row_lines = 0, []
        return self._next_line()

    def _next_line(self) -> str:
        limit = self._options.max_record_bytes
        line = self._stream.readline(limit + 3)
        self._line, self._size = self._line + bool(line), self._size + len(line)
        if self._size > limit + 2:
            raise RecordError(
                f"{self._name}, line {self._line}: {self._options.too_large()}, or a quote is left open ({_UNQUOTED})."
            )
        self._row_lines.append(line.decode(errors="surrogateescape"))
        return self._row_lines[-1]


def _are_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Say whether the lines of one row would each be a whole row, were it not for stray quotes."""
    for line in lines:
        if '""' in line:  # Whatever wrote this did know about quoting.
            return False
        if not line.isspace():
            first = line.partition(delimiter)[0]
            # Texts are full of commas, so those rows must be numbered too. Tabs mostly indent a text.
            starts_a_row = first[:1].strip() if delimiter == "\t" else first.isdecimal()
            if not starts_a_row or line.count(delimiter) != width - 1:
                return False
    return width > 1
