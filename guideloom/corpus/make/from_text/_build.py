"""`build`: checks its arguments, loads the tokenizer, cuts the input into shards, and runs a `Build`."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, get_args

from guideloom._core import ProgressArgument, flag, shown, whole_number
from guideloom._ingest.files import (
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    InputFormat,
    ReadOptions,
    SplitText,
    check_inputs,
    checked_encoding,
)
from guideloom._ingest.tokenizers import Tokenizer, load_tokenizer
from guideloom._ingest.tokenizers.chat import KEYS, Chat, Choices, SchemaName, TrainOn
from guideloom._io import is_url
from guideloom.corpus.jobs import ArrayTask, RunnerOptions
from guideloom.corpus.make.common import (
    ITEMS_SHARD_BYTES,
    Build,
    BuildOptions,
    BuildSummary,
    OnError,
    ShardInput,
    checked_choice,
    checked_key,
    list_inputs,
    paths_or_items,
    shards_of_text_files,
)
from guideloom.corpus.make.from_text._items import shards_of_items
from guideloom.corpus.make.from_text._survey import InputSurvey
from guideloom.corpus.make.from_text._token_encoder import TokenEncoder
from guideloom.storage import Storage


def build(
    inputs: str | os.PathLike[str] | Iterable[Any],
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = "bytes",
    eos_token: str | int | None = None,
    text_field: str | None = None,
    id_field: str = "id",
    keep: str | Iterable[str] = (),
    format: InputFormat | None = None,
    encoding: str | None = None,
    split_text: SplitText = "file",
    split_on: str | None = None,
    chat: bool = False,
    schema: SchemaName | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
    train_on: TrainOn = "all",
    as_token: str | Iterable[str] = (),
    as_text: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    validation: float = 0.0,
    on_error: OnError = "stop",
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
    progress: ProgressArgument = None,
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
            "language=meta.lang". A field that no record has is refused. This needs the extra `select`.
        format: The format of all files, if their names and content should not decide. With "text", an end-of-text mark
            or a web page in a file is ordinary text.
        encoding: The encoding of files that have no byte-order mark and are not UTF-8, such as cp1252 or utf-16-le.
        split_text: What counts as one document in plain text.
        split_on: The text that stands between the documents of a plain text file, such as "<|endoftext|>".
        chat: Whether records are conversations. A `loss_mask` field then marks the assistant's tokens.
        schema: The shape of fine-tuning records: "messages" (as with `chat`), "sharegpt", "alpaca",
            "prompt-completion" or "preference". In the last two, texts are joined without a template, unless `chat`,
            `chat_template` or `template_kwargs` is given.
        chat_template: A Jinja template, or its file, to use instead of the tokenizer's.
        template_kwargs: Variables for the template, such as {"enable_thinking": False}.
        train_on: Whether "all" answers of a conversation are learned, or only the "last".
        as_token: Special tokens, such as ["<think>", "</think>"], that are tokens wherever fine-tuning data spells
            them. An answer that spells a special token is a bad record unless this or `as_text` names the token.
        as_text: Special tokens whose spelling is ordinary text, or "all" for all that `as_token` does not name.
        ignore: Keys that may be left unread although they seem to matter, such as "context", "images" or "label".
            The error for a record names what to give here.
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
        progress: By default, a bar is drawn on a terminal or in a notebook. False draws none. A function is called
            instead, from another thread too, with the input bytes done and their total, or None if that is not known.
    """
    options = BuildOptions.checked(
        output,
        keep=keep,
        validation=validation,
        on_error=on_error,
        shard_bytes=shard_bytes,
        runner=RunnerOptions(workers, executor, scheduler),
        task=ArrayTask.checked(task, tasks),
        overwrite=overwrite,
        storage_options=storage_options,
    )
    if isinstance(inputs, Storage):
        raise TypeError(f"inputs must be files or records, not {inputs!r}. For its texts, give storage.texts().")
    always_uses_template = flag("chat", chat) or chat_template is not None or template_kwargs is not None
    chat = bool(chat) or schema is not None
    checked_choice("schema", schema, (None, *get_args(SchemaName)))
    schema = schema or "messages"
    checked_choice("train_on", train_on, get_args(TrainOn))
    choices = Choices(_names("as_token", as_token), _names("as_text", as_text), _names("ignore", ignore))
    if not chat:
        _refuse_chat_arguments(chat_template, template_kwargs, train_on, choices)
    default_text_field = KEYS[schema][0] if chat else "text"
    reading = ReadOptions(
        text_field=checked_key("text_field", default_text_field if text_field is None else text_field),
        id_field=checked_key("id_field", id_field),
        chat=chat,
        format=checked_choice("format", format, (None, *get_args(InputFormat))),
        encoding=checked_encoding(encoding),
        split_text=checked_choice("split_text", split_text, get_args(SplitText)),
        max_record_bytes=whole_number("max_record_bytes", max_record_bytes, 1, 2**40),
        max_depth=whole_number("max_depth", max_depth, 1, 300),
        split_on=None if split_on is None else _checked_separator(split_on),
        schema=schema,
        keep=tuple(options.keep.values()),
    )
    with shown(progress, "Building") as progress:
        paths, items = paths_or_items(inputs, _refuse_file_name)
        if split_on is not None and (split_text != "file" or format not in (None, "text") or chat or items is not None):
            raise ValueError(
                "split_on cuts files of plain text. It does not go with --split-text, --chat, another --format or an "
                "iterable of records."
            )
        listing = list_inputs(paths, options)
        check_inputs(listing.files, format_by_name=format is None)

        _refuse_url("tokenizer", tokenizer)
        _refuse_url("chat_template", chat_template)
        tokenizer = _tokenizer(tokenizer, eos_token)
        renderer = None
        if chat:
            renderer = Chat(tokenizer, schema, chat_template, template_kwargs, train_on, always_uses_template, choices)
        encoder = TokenEncoder(reading, tokenizer, renderer, choices)

        shards: Iterable[ShardInput]
        if items is None:
            shards = shards_of_text_files(listing.files, reading, options.shard_bytes)
        else:
            items, copying = encoder.items_to_copy(items)
            shards = shards_of_items(items, copying, options.shard_bytes or ITEMS_SHARD_BYTES)
        survey = InputSurvey(shards)
        survey.require_kept_fields(reading, options.keep.values(), partial(options.runner.open, [options.output]))
        encoder.adapt(survey)
        return Build(options, encoder).run(survey.shards(), listing, progress)


def _refuse_chat_arguments(chat_template: Any, template_kwargs: Any, train_on: TrainOn, choices: Choices) -> None:
    if chat_template is not None:
        raise ValueError("A chat template is for conversations. Give --chat too.")
    if train_on != "all" or template_kwargs is not None:
        raise ValueError("--train-on and --template-kwargs are for conversations. Give --chat or --schema too.")
    if choices.as_token or choices.as_text:
        raise ValueError("--as-token and --as-text are for fine-tuning data. Give --chat or --schema too.")


def _refuse_url(argument: str, given: Any) -> None:
    """Refuse a URL here, since the errors that it would cause later would print its password."""
    if isinstance(given, str) and is_url(given) and "{" not in given:
        raise ValueError(f"{argument} cannot be a URL. Download the file, and give its path.")


def _names(argument: str, given: str | Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"{argument} must be a name or a list of names, not {given!r:.200}.")
    return frozenset(names)


def _tokenizer(given: Any, eos_token: str | int | None) -> Tokenizer:
    tokenizer = load_tokenizer(given, eos_token)
    if tokenizer.eos_id is None:
        raise ValueError(
            f"The tokenizer {tokenizer.name!r} does not say which token ends a text. Give it, or its id, with "
            f"--eos-token. Its special tokens include {sorted(tokenizer.special_tokens)[:10]}."
        )
    return tokenizer


def _refuse_file_name(first: Any) -> None:
    if isinstance(first, str) and os.path.isfile(first):
        raise ValueError(
            f"An iterator of strings gives texts, but its first one, {first!r}, names a file. To read the files, pass "
            'a list of them. If the names are the documents, pass each as {"text": name}.'
        )


def _checked_separator(text: Any) -> str:
    if not isinstance(text, str):
        raise TypeError(f"split_on must be text, such as '<|endoftext|>', not {text!r}.")
    if not text or text.encode(errors="replace").decode() != text:
        raise ValueError(f"split_on must be valid Unicode of at least one character, not {text!r}.")
    return text
