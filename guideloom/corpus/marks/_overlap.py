"""`overlap`: marking the documents that share a run of words with a benchmark, or any other texts."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from guideloom._core import ProgressArgument, shown, whole_number
from guideloom._ingest.tokenizers import IdsOnly, Tokenizer
from guideloom._io import run
from guideloom.corpus.jobs import Advance, RunnerOptions, whole_dataset
from guideloom.corpus.marks._benchmark_texts import OnShort, read_benchmark_texts, texts_to_match
from guideloom.corpus.marks._mark_report import MarkExample, MarkReport, Place
from guideloom.corpus.marks._marking import MARKS, Marking
from guideloom.corpus.marks._words import RunIndex, words_of
from guideloom.errors import SchemaError
from guideloom.storage import Storage, StorageSpec, stored_tokenizer
from guideloom.storage.formats import token_field
from guideloom.storage.reading import Part, read_part


def overlap(
    dataset: Any,
    texts: Any,
    *,
    column: str,
    words: int = 13,
    short: OnShort = "error",
    text_field: str | Sequence[str] = "text",
    tokenizer: Any = None,
    encoding: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: ProgressArgument = None,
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
        progress: As for `build`.
    """
    spec = whole_dataset(dataset, storage_options)
    words = whole_number("words", words, 1, 1000)
    runner_options = RunnerOptions(workers, executor, scheduler)
    if isinstance(texts, Storage):
        raise TypeError(f"texts must name files of texts, not {texts!r}.")
    paths = [texts] if isinstance(texts, str | os.PathLike) else list(texts)
    fields = [text_field] if isinstance(text_field, str) else list(text_field)
    if not paths or not fields or not all(isinstance(name, str) and name for name in fields):
        raise ValueError("texts must name at least one file, and text_field at least one key.")
    if short not in get_args(OnShort):
        raise ValueError(f"short must be 'error', 'skip' or 'match', not {short!r}.")
    with shown(progress, "Searching") as progress:
        tokenizer = _tokenizer(spec, tokenizer)
        places: list[Place] = []
        benchmark = read_benchmark_texts(paths, fields, encoding, storage_options, words)
        index = RunIndex(texts_to_match(benchmark, words, short, places), words)
        marking = Marking([spec], column, "overlap", [index.identity(), tokenizer.fingerprint], overwrite)
        parts = marking.datasets.parts()
        with marking.running(runner_options) as runner:
            runner.run(partial(_search, marking, tokenizer, index), marking.results.unfinished(MARKS, parts), progress)
            (report,) = marking.finish(parts, partial(_example, index, places))
    return report


def _example(index: RunIndex, places: list[Place], document: Place, run_start: int) -> MarkExample:
    text_number, shared_words = index.run_at(run_start)
    return MarkExample(document, places[text_number], shared_words)


def _tokenizer(spec: StorageSpec, given: Any) -> Tokenizer:
    """Return the tokenizer that decodes a dataset. If only the user names it, warn with a sample of the result."""
    with spec.records_and_store() as (source, _):
        schema = source.shards.table.schema
        starts = np.zeros(min(1, source.num_rows), np.int64)
        extents = run(source.extents(starts, min(40, source.num_rows)))
        first_rows = run(source.shards.rows.read_runs(extents)).joined(schema.dtype)
    if schema.kind == "documents":
        raise SchemaError(f"{spec.path} holds {schema}, but overlap needs a stream of tokens.")
    name = token_field(spec.path, schema.dtype)
    tokenizer = stored_tokenizer(spec.location, schema.attributes, given)
    if tokenizer is None or isinstance(tokenizer, IdsOnly):
        raise SchemaError(f"{spec.path} does not say how its ids become text. Give --tokenizer.")
    ids = first_rows[name] if name else first_rows
    if "tokenizer" not in schema.attributes and len(ids):
        warnings.warn(
            f"{spec.path} names no tokenizer, and with a wrong one nothing would match. Check that this is "
            f"how it begins: {tokenizer.decode(ids.clip(0, tokenizer.vocab_size - 1).tolist())!r}",
            stacklevel=3,
        )
    return tokenizer


def _search(
    marking: Marking, tokenizer: Tokenizer, index: RunIndex, part: Part, advance: Advance, threads: int | None
) -> None:
    marks = []
    with marking.datasets.open(part.dataset) as source:
        path = marking.datasets.specs[part.dataset].path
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
            marks += [(first + at, edges[at + 1] - edges[at], run_start) for at, run_start in matches.items()]
    marking.save_marks(part, marks)
