"""The reader of CSV and TSV."""

import csv
import io
import re

from guideloom._ingest.files import _guess
from guideloom._ingest.files._options import InputFormat, ReadOptions
from guideloom._ingest.files._records import HAS_NULS, Cell, InputWarning, Records
from guideloom.errors import RecordError

_UNQUOTED = "if quotes are ordinary characters here, give --format tsv-unquoted"
_JOINED = InputWarning(f"with --format csv, quotes make one row of lines that each look like a row ({_UNQUOTED})")
_ID_LIST = re.compile(r"\[\s*[0-9]+[,\s][0-9,.\s]*\]")  # As Python and NumPy print them.
_NUMBERS = re.compile(r"[\[({]\s*[0-9][0-9,.\s]*[\])}]|[0-9]+([,;\s]+[0-9]+){2,}")


class CsvReader:
    """Yields the rows of a CSV or TSV file as records, with the fields that its header names."""

    def __init__(self, stream: io.BufferedReader, format: InputFormat, options: ReadOptions, name: str) -> None:
        self._stream, self._format, self._options, self._name = stream, format, options, name
        self._line = 0  # The number of the last line that was read.
        self._size = 0  # The bytes of the current row so far.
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
        text_at = columns[self._options.text_field]
        is_first_row = True
        rows = dialect.rows(iter(self._next_line, ""))
        while True:
            first = self._line + 1
            self._begin_row()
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
                yield first, self._about_joined_rows(first)
            if not any(row) or (width > 1 and (row == header or (len(row) == 1 and row[0].isspace()))):
                continue
            if len(row) < width or any(row[len(header) :]):
                yield first, RecordError(f"it has {len(row):,} cells, but the header has {width:,}")
            elif self._options.encoding is None and "\0" in row[text_at]:
                yield first, RecordError(HAS_NULS)
            else:
                self._refuse_ids(row[text_at], first, is_first_row)
                is_first_row = False
                record = {name: row[at] for name, at in columns.items()}
                yield first, record | {name: Cell(row[at]) for name, at in kept.items()} if kept else record

    def _about_joined_rows(self, line: int) -> InputWarning:
        """Raise for rows that stray quotes seem to have joined, or return a warning if the user gave `--format csv`."""
        if self._options.format == "csv":  # The user says that the table is quoted.
            return _JOINED
        remedy = "Correct the quotes, or save the table as JSON Lines."
        if self._options.makes_documents:
            remedy = "If quotes are ordinary characters here, give --format tsv-unquoted, and otherwise --format csv."
        raise RecordError(
            f"{self._name}, line {line}: quotes join several lines into one row, though each looks like a row of its "
            f"own. {remedy}"
        )

    def _refuse_ids(self, cell: str, line: int, is_first_row: bool) -> None:
        """Raise if a cell spells token ids. A table has no lists, so the ids would be tokenized as text."""
        options = self._options
        if not options.makes_documents or options.chat or options.text_field == "text":
            return
        if _NUMBERS.fullmatch(cell) if options.reads_masks else is_first_row and _ID_LIST.fullmatch(cell):
            raise RecordError(
                f"{self._name}, line {line}: its {options.text_field!r} spells a list of ids, which would be tokenized "
                "as text. Save the table as JSON Lines or Parquet, with ids as lists."
            )

    def _other_columns(self, header: list[str], known: int) -> dict[str, int]:
        """Return the position of every named column, apart from the column at `known`."""
        named = [(cell.strip(), at) for at, cell in enumerate(header) if cell.strip() and at != known]
        columns = dict(named)
        for name, at in named:
            if columns[name] != at:
                raise RecordError(f"{self._name} has two columns that are named {name!r}. Rename one.")
        return columns

    def _single_line(self) -> str:
        """Return the next line, as a row of its own."""
        self._begin_row()
        return self._next_line()

    def _begin_row(self) -> None:
        self._size = 0
        self._row_lines = []

    def _next_line(self) -> str:
        """Return the next line of the current row, or "" at the file's end."""
        limit = self._options.max_record_bytes
        line = self._stream.readline(limit + 3)
        self._line += bool(line)
        self._size += len(line)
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
