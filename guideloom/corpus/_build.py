"""`build`: its arguments, checked and put together."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import chain, islice
from numbers import Real
from typing import Any, Literal, get_args

import xxhash

from guideloom._columns import checked_name, named_paths
from guideloom._inputs import (
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    Format,
    ReadOptions,
    SplitText,
    checked_encoding,
    find_files,
    warn_of_suspect_files,
)
from guideloom._shards import Location
from guideloom._tokenizers import KEYS, MASKS_VERSION, Chat, SchemaName, Tokenizer, TrainOn, load_tokenizer
from guideloom._util import flag, require, whole_number
from guideloom.corpus import _splits
from guideloom.corpus._driver import Build
from guideloom.corpus._job import Job
from guideloom.corpus._output import Output
from guideloom.corpus._runners import Progress, runner_for
from guideloom.corpus._splits import ShardInput
from guideloom.corpus._summary import BuildSummary
from guideloom.corpus._tokenize import TokenEncoder, look_for_masks
from guideloom.errors import UnfinishedError


def build(
    inputs: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    eos_token: str | int | None = None,
    text_field: str | None = None,
    id_field: str = "id",
    keep: str | Iterable[str] = (),
    format: Format | None = None,
    encoding: str | None = None,
    split_text: SplitText = "file",
    split_on: str | None = None,
    chat: bool = False,
    schema: SchemaName | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    train_on: TrainOn = "all",
    validation: float = 0.0,
    on_error: Literal["stop", "skip"] = "stop",
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_depth: int = MAX_DEPTH,
    shard_bytes: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    task: int | None = None,
    tasks: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> BuildSummary:
    """Tokenize a corpus into a sealed `StreamStorage`, one record for each document, each ending in end-of-text.

    The bytes never depend on workers, executor or restarts. Run again, it keeps the shards that are finished.

    Args:
        inputs: A file, folder, glob or URL, or a list of them. Any other iterable gives the records themselves: dicts,
            texts, lists of ids or conversations. A list of strings names files, so pass texts as `iter(texts)`.
        output: The dataset's directory or URL.
        tokenizer: "bytes"; a Hugging Face name, tokenizer.json or folder; "tiktoken:NAME"; "ids:SIZE" for ids whose
            tokenizer is not at hand; or an object of tokenizers, transformers or tiktoken.
        eos_token: The token that ends each document, as text or id, if not the tokenizer's own.
        text_field: The key of a record's text, ids or messages, with dots for nested keys. "text", or the schema's.
        id_field: The key of a record's id, which is kept with its file and line.
        keep: Fields to store as columns, such as ["score", "meta.language"]. Each is named by its last part, or as in
            "language=meta.lang". This needs the extra `select`.
        format: The format of all files, if their names and content should not decide.
        encoding: The encoding of files that are not in UTF-8, UTF-16 or UTF-32.
        split_text: What counts as one document in plain text.
        split_on: The text that stands between the documents of a plain text file, such as "<|endoftext|>".
        chat: Whether records are conversations. A `loss_mask` field then marks the assistant's tokens.
        schema: The shape of fine-tuning records: "messages" (as with `chat`), "sharegpt", "alpaca",
            "prompt-completion" or "preference". In the last two, texts are joined without a template, unless `chat`,
            `chat_template` or `template_kwargs` is given.
        chat_template: A Jinja template, or its file, to use instead of the tokenizer's.
        template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        train_on: Whether "all" answers of a conversation are learned, or only the "last".
        validation: The fraction of documents that goes to `output/validation`, chosen by a hash of each text.
        on_error: Whether a bad record stops the build, or is counted, listed and left out.
        max_record_bytes: A larger record is a bad one.
        max_depth: A record that is nested more deeply is a bad one. At most 300.
        shard_bytes: The input that goes into one shard. By default it grows with the corpus, from 4 MiB to 1 GiB.
        workers: Local processes, by default a few more than usable CPUs. With an executor, how many it has.
        executor: Runs the shards instead of local processes. Its workers must reach the inputs and the output.
        scheduler: The address of a Dask scheduler to run them on.
        task: This job's number among `tasks` independent ones, from 0. The last to finish seals the dataset.
        tasks: The number of those jobs.
        overwrite: Whether a finished dataset, or work done with other settings, may be replaced.
        storage_options: Passed to fsspec, for the inputs and the output that are URLs.
        progress: Is called, from another thread too, with the input bytes done and their total, or None.
    """
    if (task is None) != (tasks is None):
        raise ValueError("task and tasks go together: give this job's number, from 0, and the number of jobs.")
    tasks = whole_number("tasks", 1 if tasks is None else tasks, 1)
    task = whole_number("task", task or 0, 0, tasks - 1)
    if isinstance(validation, bool) or not isinstance(validation, Real) or not 0 <= validation < 1:
        raise ValueError(f"validation must be a fraction from 0 to below 1, such as 0.01, not {validation!r}.")
    templated = flag("chat", chat) or chat_template is not None or template_kwargs is not None
    chat = chat or schema is not None
    schema = _choice("schema", schema, (None, *get_args(SchemaName))) or "messages"
    if chat_template is not None and not chat:
        raise ValueError("A chat template is for conversations. Give --chat too.")
    if (_choice("train_on", train_on, get_args(TrainOn)) != "all" or template_kwargs is not None) and not chat:
        raise ValueError("--train-on and --template-kwargs are for conversations. Give --chat or --schema too.")
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise TypeError(f"output must be a path or a URL, not {output!r}.")
    shard_bytes = None if shard_bytes is None else whole_number("shard_bytes", shard_bytes, 1)
    skip, overwrite = _choice("on_error", on_error, ("stop", "skip")) == "skip", flag("overwrite", overwrite)
    kept = {checked_name(name): path for name, path in named_paths("keep", keep).items()}
    if kept:
        require("pyarrow", "select")
    options = ReadOptions(
        _key("text_field", (KEYS[schema][0] if chat else "text") if text_field is None else text_field),
        _key("id_field", id_field),
        bool(chat),
        _choice("format", format, (None, *get_args(Format))),
        checked_encoding(encoding),
        _choice("split_text", split_text, get_args(SplitText)),
        whole_number("max_record_bytes", max_record_bytes, 1, 2**40),
        whole_number("max_depth", max_depth, 1, 300),
        split_on=None if split_on is None else _separator(split_on),
        schema=schema,
        keep=tuple(kept.values()),
    )
    output = os.fspath(output)
    location = Location(output, storage_options)
    paths, items = _paths_or_items(inputs)
    if split_on is not None and (split_text != "file" or format not in (None, "text") or chat or items is not None):
        raise ValueError(
            "split_on cuts files of plain text. It does not go with --split-text, --chat, another --format or an "
            "iterable of records."
        )
    files = find_files(paths, location.path, storage_options or {})
    warn_of_suspect_files([source.name for source in files if not source.is_marker])
    limits = [options.max_record_bytes, options.max_depth] if skip else None
    tokenizer = _tokenizer(tokenizer, eos_token)
    renderer = Chat(tokenizer, schema, chat_template, template_kwargs, train_on, templated) if chat else None
    shards: Iterable[ShardInput]
    if items is None:
        shards = _splits.shards_of_files(files, options, shard_bytes or _splits.default_shard_bytes(files))
    else:
        shards = _splits.shards_of_items(items, options, shard_bytes or _splits.ITEMS_SHARD_BYTES)
    masked, shards = look_for_masks(shards, options) if options.reads_masks else (options.chat, shards)
    encoder = TokenEncoder(options, tokenizer, renderer, masked)
    directory = Output(location, _settings(encoder, float(validation), kept), limits, MASKS_VERSION if chat else 0)
    older_masks = not overwrite and directory.keep_older_masks()
    with runner_for(workers, executor, scheduler, [output], light=items is None) as runner:
        job = Job(directory, options, encoder, float(validation), skip)
        this_build = Build(directory, tokenizer.definition, task, tasks, overwrite)
        runner.run(job, this_build.plan(shards, runner), progress)
    files_now = find_files(paths, location.path, storage_options or {})
    if changed := {source[:3] for source in files} ^ {source[:3] for source in files_now}:
        raise UnfinishedError(f"{min(name for name, *_ in changed)} changed during the build. Run the build again.")
    summary = this_build.seal()
    if older_masks:
        warnings.warn(
            f"{output} is kept as an earlier GuideLoom built it. On some chat templates, that one left the end of an "
            "answer unlearned. Give --overwrite to build it anew.",
            stacklevel=2,
        )
    _warn_of_skipped(summary)
    if summary.complete:
        _warn_if_empty(summary, float(validation))
    return summary


def _warn_of_skipped(summary: BuildSummary) -> None:
    """A cause that takes a twentieth of the records is no accident, and what is left is no longer the same data."""
    records = summary.documents + summary.validation_documents + summary.skipped
    for cause, count in summary.skipped_by_cause.items():
        if count >= max(10, records / 20):
            warnings.warn(
                f"{count:,} of {records:,} records ({count / records:.0%}) were skipped for one cause: {cause}.",
                stacklevel=3,
            )


def _warn_if_empty(summary: BuildSummary, validation: float) -> None:
    if not summary.documents:
        held_out = f", and {summary.validation_documents:,} went to the validation set" if validation else ""
        warnings.warn(
            f"The dataset has no documents: {summary.empty:,} texts or files were empty, {summary.skipped:,} records "
            f"were skipped{held_out}. Check the inputs and the options.",
            stacklevel=3,
        )
    elif validation and not summary.validation_documents:
        warnings.warn(
            f"The validation set has no documents: none of the {summary.documents:,} fell into a share of "
            f"{validation}. Raise --validation.",
            stacklevel=3,
        )


def _tokenizer(given: Any, eos_token: str | int | None) -> Tokenizer:
    tokenizer = load_tokenizer(given, eos_token)
    if tokenizer.eos_id is None:
        raise ValueError(
            f"The tokenizer {tokenizer.name!r} does not say which token ends a text. Give it, or its id, with "
            f"--eos-token. Its special tokens include {sorted(tokenizer.special_tokens)[:10]}."
        )
    return tokenizer


def _settings(encoder: TokenEncoder, validation: float, kept: dict[str, str]) -> dict[str, Any]:
    """Return what a rerun must agree on. Builds store these names and values."""
    tokenizer, chat = encoder.tokenizer, encoder.chat
    own_masks = {"the records' own loss mask": True} if encoder.masked else {}
    return {
        "tokenizer": tokenizer.name,
        "the tokenizer's hash": xxhash.xxh3_64_hexdigest(tokenizer.definition or tokenizer.fingerprint.encode()),
        "eos_token": tokenizer.eos_id,
        "the chat template's hash": None,
        "validation": validation,
        **encoder.options.settings(),
        **({"keep": [f"{name}={path}" for name, path in kept.items()]} if kept else {}),
        **(chat.settings() if chat else own_masks),
    }


def _paths_or_items(inputs: Any) -> tuple[list[Any], Iterable[Any] | None]:
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    if isinstance(inputs, Mapping | bytes) or (hasattr(inputs, "iloc") and inputs.ndim > 1):  # A DataFrame has `iloc`.
        raise TypeError(f"Iterating over a {type(inputs).__name__} gives no records. Pass paths, or its rows as dicts.")
    items = iter(inputs)
    first = list(islice(items, 1))
    is_collection = isinstance(inputs, list | tuple | set)
    if is_collection and not first:
        raise ValueError("inputs is empty. Name at least one file.")
    if first and isinstance(first[0], (str | os.PathLike) if is_collection else os.PathLike):
        # A set has no order, and that of Path.glob differs between disks.
        return list(inputs) if isinstance(inputs, list | tuple) else sorted(chain(first, items), key=os.fspath), None
    if first and isinstance(first[0], str) and os.path.isfile(first[0]):
        warnings.warn(
            f"An iterator of strings gives texts, so the name {first[0]!r} becomes a document. To read the files, "
            "pass a list of them.",
            stacklevel=3,
        )
    return [], chain(first, items)


def _choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, filter(None, allowed)))}, not {value!r}.")
    return value


def _key(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise (ValueError if value == "" else TypeError)(f"{name} must be the name of a key, not {value!r}.")
    return value


def _separator(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"split_on must be text, such as '<|endoftext|>', not {text!r}.")
    if not text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"split_on must be valid Unicode of at least one character, not {text!r}.")
    return text
