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
from guideloom.corpus.marks._marking import Place
from guideloom.corpus.marks._words import words_of
from guideloom.errors import RecordError

Short: TypeAlias = Literal["error", "skip", "match"]

MIN_WORDS = 5  # Fewer words in a row are shared by chance.
_MIN_FIELD_WORDS = 9  # A later part of a long text may be a stock answer, so it needs more to count by itself.
_MAX_WORDS = 10**8  # Every worker holds their index, of about 20 bytes a word.


class Text(NamedTuple):
    place: Place
    words: list[str]


def read_texts(
    paths: list[Any],
    fields: list[str],
    encoding: str | None,
    storage_options: Mapping[str, Any] | None,
    run_length: int,
) -> Iterator[Text]:
    """Yield each text. Parts of one that are too short for a run, and may stand alone, follow as texts of their own."""
    options = ReadOptions.of_fields(fields[0], tuple(fields[1:]), "--text-field", encoding)
    for source in find_files(paths, None, storage_options or {}):
        with open_content(source, options) as content:
            is_plain_text = content.format == "text"
        for line, record in sound_records(source, options):
            place = Place(file=source.name, line=line)
            values = [record] if isinstance(record, str) else [field(record, name) for name in fields]
            try:
                if MISSING in values:
                    raise no_field(record, fields[values.index(MISSING)])
                text = " ".join(_strings(values))
                text.encode()
            except (RecordError, UnicodeError) as error:
                reason = not_unicode(error) if isinstance(error, UnicodeError) else error
                raise RecordError(f"{source.name}, line {line}: {reason}.") from None
            whole = Text(place, words_of(text))
            yield whole
            if is_plain_text:  # Each line may be a question.
                lines = enumerate(text.splitlines(), line)
                parts = [Text(Place(file=source.name, line=number), words_of(each)) for number, each in lines]
                first_least = least = 1
            else:  # A question may appear without its answer.
                strings = list(_strings(values, with_system=False))
                parts = [Text(place, words_of(each)) for each in strings] if strings != [text] else []
                first_least, least = MIN_WORDS, MIN_WORDS if len(whole.words) < run_length else _MIN_FIELD_WORDS
            for number, part in enumerate(parts):
                if (least if number else first_least) <= len(part.words) < min(run_length, len(whole.words)):
                    yield part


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


def texts_to_match(texts: Iterator[Text], run_length: int, short: Short, places: list[Place]) -> Iterator[list[str]]:
    """Yield the words of the texts that can be told from chance, and add their places to `places`."""
    least = 1 if short == "match" else min(MIN_WORDS, run_length)
    too_short: list[Text] = []
    total = 0
    for text in texts:
        if len(text.words) >= least:
            if (total := total + len(text.words)) > _MAX_WORDS:
                raise ValueError(f"The texts have more than {_MAX_WORDS:,} words. Make a column for each part of them.")
            places.append(text.place)
            yield text.words
        elif text.words:
            too_short.append(text)
    if too_short and (short == "error" or not places):
        first = too_short[0]
        raise ValueError(
            f"{len(too_short):,} of the texts have fewer than {least} words, such as {' '.join(first.words)[:100]!r} "
            f"({first.place}). Documents share so few by chance. Give --short skip to leave those texts out, or "
            "--short match to mark every document that has one. --text-field joins several fields into one text."
        )
    if not places:
        raise ValueError("The texts have no words, so nothing could match. Check the files, and --text-field.")
