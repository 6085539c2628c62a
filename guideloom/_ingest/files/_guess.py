"""All that is guessed about input: which files are data, and each one's format and header.

These rules decide users' tokens, so they stay as they are. Add none: for a new kind of input, add an option, and an
error that names it. What a file declares itself, its compression and byte-order mark, is for `io._text`.
"""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from guideloom._ingest.files._records import Format, ReadOptions, listed, other_schema
from guideloom._ingest.files._text import COMPRESSED
from guideloom.errors import RecordError

# Telling data from the files that tools and people leave beside it, by name

_SEPARATOR = re.compile(f"[/{re.escape(os.sep)}]")
CLUTTER = re.compile(r"\..*|__pycache__|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini")
RECORDS_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|parquet|arrow|feather|csv|tsv)", re.IGNORECASE)
RECORDS = re.compile(rf".*{RECORDS_SUFFIX.pattern}(\.\w+)?", re.IGNORECASE)
TEXT = re.compile(r".*\.txt(\.\w+)?", re.IGNORECASE)
_DATA_SUFFIX = re.compile(rf"{RECORDS_SUFFIX.pattern}|\.txt", re.IGNORECASE)
ARROW_CACHE = re.compile(r"cache-.*\.arrow")  # What `datasets` leaves beside the data after a map or a shuffle.
_METADATA = re.compile(
    r"((README|LICEN[CS]E)([-_.][a-z]{2}|-[a-z]{3,6}|-[0-9]\.[0-9])?|NOTICE|COPYING|CITATION|CHANGELOG|AUTHORS"
    r"|(MD5|SHA[0-9]+|CHECK)SUMS?)(\.(md|txt|rst|html|cff|bib))?"
    r"|.*\.(md5|sha1|sha256|sha512)|dataset_infos?\.json|_(common_)?metadata|_(started|committed)_\w+",
    re.IGNORECASE,
)


def is_clutter(path: str, pattern: str = "") -> bool:
    """Say whether a path leads through anything hidden or a system's own, which the glob `pattern` does not spell."""
    spelled = list(filter(CLUTTER.fullmatch, _SEPARATOR.split(pattern)))
    clutter = filter(CLUTTER.fullmatch, _SEPARATOR.split(path))
    return any(name not in spelled and not any(fnmatchcase(name, own) for own in spelled) for name in clutter)


def without_metadata_files(paths: list[str]) -> list[str]:
    """Leave out what only describes files of records, or a corpus of .txt files. Elsewhere a README may be a text."""
    if not _DATA_SUFFIX.search("\n".join(paths)):  # Only quicker, among very many images say.
        return paths
    data = [path for path in paths if not is_named_like(_METADATA, path)]
    if any(is_named_like(RECORDS, path) for path in data):
        return data
    if data and all(is_named_like(TEXT, path) for path in data):
        return [path for path in paths if path.lower().endswith(".txt") or not is_named_like(_METADATA, path)]
    return paths


def first_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def is_named_like(kind: re.Pattern[str], path: str) -> bool:
    return bool(kind.fullmatch(os.path.basename(path)))


# A file's line ends and format, from its name and its first bytes

_TWO_OBJECTS = re.compile(rb'\s*\{ ?"[^\n]*\}\s*\n\{ ?"')
_SUFFIXES: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "parquet": "parquet",
    "csv": "csv",
    "tsv": "tsv",
}


def ends_lines_with_cr(head: bytes) -> bool:
    """Say whether lines end in a carriage return alone, as Excel for Mac saves them."""
    return b"\n" not in head and b"\r" in head[:-1]


def file_format(name: str, head: bytes, options: ReadOptions) -> Format:
    format = options.format or _SUFFIXES.get(COMPRESSED.sub("", name).rpartition(".")[2].lower())
    first, _, rest = head.lstrip().partition(b"\n")
    if format is None:  # Taken for text, JSON Lines would be trained on with all their braces.
        key = re.escape(options.text_field.partition(".")[0].encode())
        has_text = first.startswith(b"{") and re.search(rb'"%s"\s*:' % key, first)
        return "jsonl" if has_text or _TWO_OBJECTS.match(head) else "text"
    if format == "jsonl" and not options.format and re.match(rb"\s*\[\s*\{", head):
        return "json"
    if format == "json" and first.startswith(b"{") and (first.rstrip().endswith(b"}") or not rest):
        return "jsonl"
    return format


# A table's delimiter, and its header below any title

_TITLE_LINES = 50  # How far down a header is looked for.


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool
    padded: bool  # Whether a space follows each delimiter, as in a table that was typed.

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, strict=True, skipinitialspace=self.padded)

    def cells(self, line: str) -> list[str]:
        """Split a line, unless its quotes are malformed."""
        with suppress(csv.Error):
            return next(self.rows([line]))
        return []


def header(lines: Iterator[str], format: Format, options: ReadOptions, name: str) -> tuple[list[str], Dialect] | None:
    """Read up to the first line with a cell that names the text field. A blank file has no header."""
    delimiters = ",;\t|" if format == "csv" else "\t,;|"
    widest, above = list[str](), list[str]()
    field, hint = options.text_field, ""
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        dialects = [Dialect(delimiter, format != "tsv-unquoted", f"{delimiter} " in line) for delimiter in delimiters]
        attempts = [(dialect.cells(line), dialect) for dialect in dialects]
        for cells, dialect in sorted(attempts, key=lambda found: -len(found[0])):
            if (at := column(cells, field)) is not None:
                if cells.count(cells[at]) > 1:
                    raise RecordError(f"{name}, line {number}: two columns are named {field!r}. Rename one.")
                padded = len(cells) > 1 and line.count(f"{dialect.delimiter} ") == len(cells) - 1
                dialect = dialect._replace(padded=padded)
                _refuse_row_as_header(above, len(cells), dialect, options, name)
                return cells, dialect
        above.append(line)
        widest = max([widest, *(cells for cells, _ in attempts if line.strip())], key=len)
        hint = hint or other_schema(max((cells for cells, _ in attempts), key=len), field)
    if widest:
        remedy = f"Give {hint}" if hint else f"Name the column with {options.text_option}"
        raise RecordError(
            f"{name} has no header with a column {field!r} in its first {_TITLE_LINES} lines. The widest of them has "
            f"{listed(widest)}. {remedy}."
        )
    return None


def _refuse_row_as_header(above: list[str], width: int, dialect: Dialect, options: ReadOptions, name: str) -> None:
    """A cell of data can say "text" too. Then the real header is among the lines that were taken for a title."""
    for number, line in enumerate(above, 1):
        cells = dialect.cells(line)
        if width > 1:  # A title has fewer cells, or spaces after its commas.
            is_rival = len(cells) == width and all(cell[:1].strip() for cell in cells[1:])
        else:  # A title has several words.
            is_rival = len(line.split()) == 1 and not line.startswith("sep=")
        if is_rival:
            raise RecordError(
                f"{name}, line {number}: this seems to be the header, but {listed(cells)} has no column "
                f"{options.text_field!r}. Name the column with {options.text_option} or, if this line is a title and "
                f"line {len(above) + 1} the header, delete it."
            )


def column(header: list[str], name: str) -> int | None:
    loosely = (at for at, cell in enumerate(header) if cell.strip().casefold() == name.casefold())
    return header.index(name) if name in header else next(loosely, None)
