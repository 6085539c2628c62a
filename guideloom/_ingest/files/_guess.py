"""All that is guessed about input: which files are data, and each one's format and header.

These rules decide users' tokens, so they stay as they are. Add none: for a new kind of input, add an option, and an
error that names it. What a file declares itself, its compression and byte-order mark, is for `_decoding`.
"""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

from guideloom._ingest.files._decoding import COMPRESSED
from guideloom._ingest.files._options import InputFormat, ReadOptions
from guideloom._ingest.files._records import listed, other_schema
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
    """Say whether a path has a hidden or system name in it, such as .git or __MACOSX, that the glob does not spell."""
    spelled = list(filter(CLUTTER.fullmatch, _SEPARATOR.split(pattern)))
    clutter = filter(CLUTTER.fullmatch, _SEPARATOR.split(path))
    return any(name not in spelled and not any(fnmatchcase(name, own) for own in spelled) for name in clutter)


def without_metadata_files(paths: list[str]) -> list[str]:
    """Leave out READMEs, checksums and the like, beside files of records or .txt files. Elsewhere they may be texts."""
    if not _DATA_SUFFIX.search("\n".join(paths)):  # A short cut, for folders of very many images.
        return paths
    data = [path for path in paths if not is_named_like(_METADATA, path)]
    if any(is_named_like(RECORDS, path) for path in data):
        return data
    if data and all(is_named_like(TEXT, path) for path in data):
        return [path for path in paths if path.lower().endswith(".txt") or not is_named_like(_METADATA, path)]
    return paths


def first_few(names: list[str]) -> str:
    """Return up to three names for a message, with a count of the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def is_named_like(kind: re.Pattern[str], path: str) -> bool:
    return bool(kind.fullmatch(os.path.basename(path)))


# A file's line ends and format, from its name and its first bytes

_TWO_OBJECTS = re.compile(rb'\s*\{ ?"[^\n]*\}\s*\n\{ ?"')
_SUFFIXES: dict[str, InputFormat] = {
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


def file_format(name: str, head: bytes, options: ReadOptions) -> InputFormat:
    """Return the format that the user gave, or else the format that the file's name and first bytes suggest."""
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
    """How a table's lines are split into cells."""

    delimiter: str
    quoted: bool
    padded: bool  # Whether a space follows each delimiter, as in a table that was typed.

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, quoting=quoting, strict=True, skipinitialspace=self.padded)

    def cells(self, line: str) -> list[str]:
        """Split one line. A line with malformed quotes has no cells."""
        with suppress(csv.Error):
            return next(self.rows([line]))
        return []


def header(
    lines: Iterator[str], format: InputFormat, options: ReadOptions, name: str
) -> tuple[list[str], Dialect] | None:
    """Read up to the first line with a cell that names the text field. Return its cells, and the table's dialect.

    A blank file has no header, and gives None.
    """
    delimiters = ",;\t|" if format == "csv" else "\t,;|"
    field = options.text_field
    above: list[str] = []  # The lines that were taken for a title.
    widest: list[str] = []  # The most cells that any of those lines has, for the error.
    hint = ""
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
    """Raise if a line above the supposed header looks like the real header: a cell of data can say "text" too."""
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
    """Return the position of a column. An exact name wins over a name that differs in case or surrounding spaces."""
    loosely = (at for at, cell in enumerate(header) if cell.strip().casefold() == name.casefold())
    return header.index(name) if name in header else next(loosely, None)
