"""The texts that `overlap` looks for, as words."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from guideloom._ingest.files import (
    MISSING,
    ReadOptions,
    field,
    find_files,
    no_field,
    not_unicode,
    open_content,
    sound_records,
)
from guideloom.corpus.marks._mark_report import Place
from guideloom.corpus.marks._words import words_of
from guideloom.errors import RecordError

OnShort: TypeAlias = Literal["error", "skip", "match"]

_MIN_WORDS = 5  # Fewer words in a row are shared by chance.
_MIN_FIELD_WORDS = 9  # A later part of a long text may be a stock answer, so it needs more to count by itself.
_MAX_WORDS = 10**8  # Every worker holds their index, of about 20 bytes a word.


class BenchmarkText(NamedTuple):
    place: Place
    words: list[str]


def read_benchmark_texts(
    paths: list[Any],
    fields: list[str],
    encoding: str | None,
    storage_options: Mapping[str, Any] | None,
    run_length: int,
) -> Iterator[BenchmarkText]:
    """Yield each text, and then each of its pieces that may appear alone but is too short to hold a run."""
    options = ReadOptions.of_fields(fields[0], tuple(fields[1:]), "--text-field", encoding)
    for source in find_files(paths, None, storage_options or {}):
        with open_content(source, options) as content:
            is_plain_text = content.format == "text"
        for line, record in sound_records(source, options):
            values = [record] if isinstance(record, str) else [field(record, name) for name in fields]
            try:
                if MISSING in values:
                    raise no_field(record, fields[values.index(MISSING)])
                text = " ".join(_strings(values))
                text.encode()  # Raises for a lone surrogate.
            except (RecordError, UnicodeError) as error:
                reason = not_unicode(error) if isinstance(error, UnicodeError) else error
                raise RecordError(f"{source.name}, line {line}: {reason}.") from None
            whole = BenchmarkText(Place(file=source.name, line=line), words_of(text))
            yield whole
            pieces = _lines(text, source.name, line) if is_plain_text else _fields(text, values, whole, run_length)
            yield from (piece for piece in pieces if len(piece.words) < min(run_length, len(whole.words)))


def _lines(text: str, file: str, first_line: int) -> Iterator[BenchmarkText]:
    """Yield the lines of plain text, since each line may be a question."""
    for number, line in enumerate(text.splitlines(), first_line):
        if words := words_of(line):
            yield BenchmarkText(Place(file=file, line=number), words)


def _fields(text: str, values: list[Any], whole: BenchmarkText, run_length: int) -> Iterator[BenchmarkText]:
    """Yield the fields or messages of a record, since a question may appear without its answer."""
    strings = list(_strings(values, with_system=False))
    if strings == [text]:
        return
    for number, string in enumerate(strings):
        may_be_stock_answer = number > 0 and len(whole.words) >= run_length
        words = words_of(string)
        if len(words) >= (_MIN_FIELD_WORDS if may_be_stock_answer else _MIN_WORDS):
            yield BenchmarkText(whole.place, words)


def _strings(value: Any, with_system: bool = True) -> Iterator[str]:
    """Yield all the text in a value. Of a message, that is its content."""
    if isinstance(value, dict):
        if with_system or value.get("role") != "system":
            yield from _strings(value.get("content", list(value.values())), with_system)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, with_system)
    elif value is not None:
        yield value.decode() if isinstance(value, bytes) else str(value)


def texts_to_match(
    texts: Iterator[BenchmarkText], run_length: int, short: OnShort, places: list[Place]
) -> Iterator[list[str]]:
    """Yield the words of the texts that can be told from chance, and add their places to `places`."""
    min_words = 1 if short == "match" else min(_MIN_WORDS, run_length)
    too_short: list[BenchmarkText] = []
    total = 0
    for text in texts:
        if len(text.words) >= min_words:
            total += len(text.words)
            if total > _MAX_WORDS:
                raise ValueError(f"The texts have more than {_MAX_WORDS:,} words. Make a column for each part of them.")
            places.append(text.place)
            yield text.words
        elif text.words:
            too_short.append(text)
    if too_short and (short == "error" or not places):
        first = too_short[0]
        example = " ".join(first.words)[:100]
        raise ValueError(
            f"{len(too_short):,} of the texts have fewer than {min_words} words, such as {example!r} "
            f"({first.place}). Documents share so few by chance. Give --short skip to leave those texts out, or "
            "--short match to mark every document that has one. --text-field joins several fields into one text."
        )
    if not places:
        raise ValueError("The texts have no words, so nothing could match. Check the files, and --text-field.")
