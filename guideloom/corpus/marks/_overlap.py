"""`overlap`: marking the documents that share a run of words with a benchmark, or any other texts."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from guideloom._core import Ints, Progress, whole_number
from guideloom._ingest.tokenizers import IdsOnly, Tokenizer
from guideloom._io import run
from guideloom.corpus.marks._benchmark import Short, read_texts, texts_to_match
from guideloom.corpus.marks._marking import MarkExample, Marking, MarkReport, Place, storage_to_mark
from guideloom.corpus.marks._words import RunIndex, words_of
from guideloom.errors import SchemaError
from guideloom.storage import Part, Storage, read_part, stored_tokenizer
from guideloom.storage.formats import token_field


def overlap(
    dataset: Any,
    texts: Any,
    *,
    column: str,
    words: int = 13,
    short: Short = "error",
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
        texts: A file, folder, glob or URL, or a list of them, in any format that `build` reads. In plain text, each
            line counts as a text too.
        column: The column's name.
        words: How many words in a row must be shared. A shorter text must be there whole.
        short: What to do with a text of under 5 words, which documents share by chance: "error", "skip" or "match".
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
    if short not in get_args(Short):
        raise ValueError(f"short must be 'error', 'skip' or 'match', not {short!r}.")
    decoder, places = _tokenizer(storage, tokenizer), list[Place]()
    found = read_texts(paths, fields, encoding, storage_options, words)
    index = RunIndex(texts_to_match(found, words, short, places), words)
    marking = Marking([storage], column, "overlap", [index.identity(), decoder.fingerprint], overwrite)
    parts = marking.parts()

    def example(document: Place, match: Ints) -> MarkExample:
        text, shared = index.run_at(int(match[0]))
        return MarkExample(document, places[text], shared)

    with marking.running(workers, executor, scheduler) as runner:
        runner.run(partial(_search, marking, decoder, index), marking.waiting("marks", parts), progress)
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
