"""`overlap`: marking the documents that share a run of words with a benchmark, or any other texts."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from guideloom._inputs import MISSING, ReadOptions, field, find_files, no_field, not_unicode, sound_records
from guideloom._tokenizers import IdsOnly, Tokenizer
from guideloom._util import Ints, whole_number
from guideloom.corpus._marking import MarkExample, Marking, MarkReport, Place, storage_to_mark
from guideloom.corpus._parts import Part, read_part
from guideloom.corpus._runners import Progress
from guideloom.corpus._words import RunIndex, words_of
from guideloom.errors import RecordError, SchemaError
from guideloom.io import run
from guideloom.storage import Storage, stored_tokenizer
from guideloom.storage_format import token_field

_MAX_WORDS = 10**8  # In the texts. Every worker holds their index, of about 20 bytes a word.


def overlap(
    dataset: Any,
    texts: Any,
    *,
    column: str,
    words: int = 13,
    text_field: str | Sequence[str] = "text",
    tokenizer: Any = None,
    encoding: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> MarkReport:
    """Write a column that is true where a document shares a run of words with one of some texts.

    Case, accents, punctuation and spacing make no difference. Run again after an interruption, it goes on where it
    stopped. This needs the extra `select`.

    Args:
        dataset: A path or a storage of tokens.
        texts: A file, folder, glob or URL, or a list of them, in any format that `build` reads.
        column: The column's name.
        words: How many words in a row must be shared. A shorter text cannot match, which gives a warning.
        text_field: The key of a record's text. The texts of several keys, or of a list, are joined in order.
        tokenizer: What decodes the dataset, as for `build`, if the dataset does not say.
        encoding: The encoding of files that are not in UTF-8, UTF-16 or UTF-32.
        overwrite: Whether a column that other work made may be replaced.
        workers: As for `build`.
        executor: As for `build`.
        scheduler: As for `build`.
        storage_options: Passed to fsspec, for the dataset and the texts that are URLs.
        progress: Is called with the bytes done and their total.
    """
    storage, words = storage_to_mark(dataset, storage_options), whole_number("words", words, 1, 1000)
    paths = [texts] if isinstance(texts, str | os.PathLike) else list(texts)
    fields = [text_field] if isinstance(text_field, str) else list(text_field)
    if not paths or not fields or not all(isinstance(name, str) and name for name in fields):
        raise ValueError("texts must name at least one file, and text_field at least one key.")
    decoder, places = _tokenizer(storage, tokenizer), list[Place]()
    options = ReadOptions.of_fields(fields[0], tuple(fields[1:]), "--text-field", encoding)
    index = RunIndex(_long_texts(_texts(paths, fields, options, storage_options), words, places), words)
    marking = Marking([storage], column, "overlap", [index.identity(), decoder.fingerprint], overwrite)
    parts = marking.parts()
    with marking.runner(workers, executor, scheduler) as runner:
        runner.run(partial(_search, marking, decoder, index), marking.waiting("marks", parts), progress)

    def example(document: Place, match: Ints) -> MarkExample:
        text, shared = index.run_at(int(match[0]))
        return MarkExample(document, places[text], shared)

    return marking.finish(parts, 3, example)[0]


def _tokenizer(storage: Storage[Any, Any], given: Any) -> Tokenizer:
    with storage._described() as (source, _):
        schema, start = source.shards.table.schema, np.zeros(min(1, source.num_rows), np.int64)
        extents = run(source.extents(start, min(40, source.num_rows)))
        first_rows = run(source.shards.rows.read_runs(extents)).joined(schema.dtype)
    if schema.kind == "documents":
        raise SchemaError(f"{storage.storage_dir} holds {schema}, but overlap needs a stream of tokens.")
    name = token_field(storage.storage_dir, schema.dtype)
    tokenizer = stored_tokenizer(storage._location, schema.attributes, given)
    if tokenizer is None or isinstance(tokenizer, IdsOnly):
        raise SchemaError(f"{storage.storage_dir} does not say how its ids become text. Give --tokenizer.")
    if "tokenizer" not in schema.attributes and len(ids := first_rows[name] if name else first_rows):
        warnings.warn(
            f"{storage.storage_dir} names no tokenizer, and with a wrong one nothing would match. Check that this is "
            f"how it begins: {tokenizer.decode(ids.clip(0, tokenizer.vocab_size - 1).tolist())!r}",
            stacklevel=3,
        )
    return tokenizer


def _texts(
    paths: list[Any], fields: list[str], options: ReadOptions, storage_options: Mapping[str, Any] | None
) -> Iterator[tuple[Place, str]]:
    for source in find_files(paths, None, storage_options or {}):
        for line, record in sound_records(source, options):
            values = [record] if isinstance(record, str) else [field(record, name) for name in fields]
            try:
                if MISSING in values:
                    raise no_field(record, fields[values.index(MISSING)])
                text = " ".join(_strings(values))
                text.encode()
            except (RecordError, UnicodeError) as error:
                reason = not_unicode(error) if isinstance(error, UnicodeError) else error
                raise RecordError(f"{source.name}, line {line}: {reason}.") from None
            yield Place(file=source.name, line=line), text


def _strings(value: Any) -> Iterator[str]:
    """Yield all the text in a value. Of a message, that is its content."""
    if isinstance(value, dict):
        yield from _strings(value.get("content", list(value.values())))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
    elif value is not None:
        yield value.decode() if isinstance(value, bytes) else str(value)


def _long_texts(texts: Iterable[tuple[Place, str]], length: int, places: list[Place]) -> Iterator[list[str]]:
    """Yield the words of the texts that have enough, and list their places."""
    short, total = [], 0
    for place, text in texts:
        if len(words := words_of(text)) < length:
            short.append(place)
            continue
        if (total := total + len(words)) > _MAX_WORDS:
            raise ValueError(f"The texts have more than {_MAX_WORDS:,} words. Make a column for each part of them.")
        places.append(place)
        yield words
    remedy = "A lower --words finds them."
    if not places:
        raise ValueError(f"None of the {len(short):,} texts has {length} words, so nothing could match. {remedy}")
    if short:
        warnings.warn(
            f"{len(short):,} of {len(short) + len(places):,} texts have fewer than {length} words and cannot match, "
            f"such as {short[0]}. {remedy}",
            stacklevel=1,
        )


def _search(
    marking: Marking,
    tokenizer: Tokenizer,
    index: RunIndex,
    part: Part,
    advance: Callable[[int], None],
    threads: int | None,
) -> None:
    marks = []
    with marking.open(part.dataset) as source:
        path = marking.storages[part.dataset].storage_dir
        name = token_field(path, source.shards.dtype)
        for first, rows, edges in read_part(source, part, advance):
            ids = rows[name] if name else rows
            if len(ids) and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
                raise SchemaError(
                    f"{path} has ids from {ids.min()} to {ids.max()}, but {tokenizer.name} has only "
                    f"{tokenizer.vocab_size:,}. Give the tokenizer that made the data with --tokenizer."
                )
            texts = (tokenizer.decode(ids[start:stop].tolist()) for start, stop in pairwise(edges.tolist()))
            matches = index.first_matches(map(words_of, texts))
            marks += [(first + at, edges[at + 1] - edges[at], place) for at, place in matches.items()]
    marking.save("marks", part, marks)
