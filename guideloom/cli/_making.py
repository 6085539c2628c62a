"""The commands that make a dataset: `build` and `convert`."""

import json
import time
from contextlib import suppress
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from guideloom.cli._display import counted, say, say_json
from guideloom.cli._options import (
    Dataset,
    DType,
    Json,
    OnError,
    Rebuild,
    Scheduler,
    ShardBytes,
    StorageOptions,
    Task,
    Tasks,
    Validation,
    Workers,
    dtype_from,
    field_names,
    not_empty,
    output_option,
    storage_options_from,
    undecoded_storage,
    valued,
)

_MAX_LISTED = 20


class Target(StrEnum):
    """The values of `convert --to`."""

    guideloom = "guideloom"
    megatron = "megatron"


def build(
    context: typer.Context,
    inputs: Annotated[
        list[str], typer.Argument(callback=not_empty, help="Files, directories, globs or URLs, in order.")
    ],
    output: Annotated[str, output_option("The dataset's directory or URL.")],
    tokenizer: Annotated[
        str, typer.Option(help="bytes; a Hugging Face name, tokenizer.json or folder; tiktoken:NAME; or ids:SIZE.")
    ] = "bytes",
    eos_token: Annotated[str | None, valued("TOKEN", "The token or id that ends each document.")] = None,
    text_field: Annotated[
        str | None, valued("KEY", "Where the text, ids or messages are, with dots if nested.  [default: text]")
    ] = None,
    id_field: Annotated[str, typer.Option(metavar="KEY", help="Where a record's id is.")] = "id",
    keep: Annotated[
        list[str] | None, valued("KEY,...", "Fields to store as columns, such as score,meta.language.")
    ] = None,
    format: Annotated[
        str | None, valued("NAME", "jsonl, json, parquet, arrow, csv, tsv, tsv-unquoted or text.  [default: by file]")
    ] = None,
    encoding: Annotated[
        str | None, valued("NAME", "For files without a byte-order mark that are not UTF-8, such as cp1252.")
    ] = None,
    split_text: Annotated[
        str, typer.Option(metavar="UNIT", help="One document of plain text: a file, paragraph or line.")
    ] = "file",
    split_on: Annotated[
        str | None, valued("TEXT", "What stands between documents in plain text, such as '<|endoftext|>'.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Read `messages`, and store a loss mask.")] = False,
    schema: Annotated[
        str | None, valued("NAME", "messages (as --chat), sharegpt, alpaca, prompt-completion or preference.")
    ] = None,
    chat_template: Annotated[str | None, valued("FILE", "A Jinja template, instead of the tokenizer's.")] = None,
    template_kwargs: Annotated[str | None, valued("JSON", "Variables for the chat template, as an object.")] = None,
    train_on: Annotated[str, typer.Option(metavar="ANSWERS", help="What is learned: all, or the last.")] = "all",
    as_token: Annotated[
        list[str] | None, valued("TOKEN", "A special token that answers spell and mean, such as '<think>'. Repeatable.")
    ] = None,
    as_text: Annotated[
        list[str] | None, valued("TOKEN", "A special token whose spelling is ordinary text, or all. Repeatable.")
    ] = None,
    ignore: Annotated[
        list[str] | None, valued("KEY,...", "Keys to leave unread although they seem to matter, such as context.")
    ] = None,
    validation: Validation = 0.0,
    on_error: OnError = "stop",
    max_record_bytes: Annotated[int | None, valued("N", "Refuse larger records.  [default: 64 MiB]")] = None,
    max_depth: Annotated[int | None, valued("N", "Refuse records nested more deeply.  [default: 100]")] = None,
    shard_bytes: ShardBytes = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    task: Task = None,
    tasks: Tasks = None,
    overwrite: Rebuild = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Tokenize a corpus into a dataset. Run again, it goes on where it stopped."""
    from guideloom.corpus import build as build_dataset

    # Each option but --json is the argument of `corpus.build` with the same name. Some must be parsed first.
    options = {name: value for name, value in context.params.items() if name != "as_json" and value is not None}
    if eos_token and eos_token.isdecimal():
        options["eos_token"] = int(eos_token)
    if template_kwargs is not None:
        options["template_kwargs"] = _template_variables(template_kwargs)
    options["keep"] = field_names(keep)
    options["ignore"] = field_names(ignore)
    options["storage_options"] = storage_options_from(storage_options)
    start = time.perf_counter()
    summary = build_dataset(**options)
    _say_summary(summary, "tokens", start, task, as_json)


def convert(
    context: typer.Context,
    source: Dataset,
    output: Annotated[str, output_option("A new directory or, for Megatron, a prefix.")],
    to: Annotated[Target, typer.Option(help="The format to write.")] = Target.guideloom,
    layout: Annotated[
        str | None,
        valued("NAME", "folders, webdataset, arrow, or that of token files.  [default: detected, except folders]"),
    ] = None,
    dtype: DType = None,
    column: Annotated[str | None, typer.Option(help="The MDS column, or the field to export, with the tokens.")] = None,
    eos_id: Annotated[int | None, typer.Option(help="Find documents by the token that ends each.")] = None,
    bos_id: Annotated[int | None, typer.Option(help="Find documents by the token that begins each.")] = None,
    keep: Annotated[list[str] | None, valued("KEY,...", "Fields to store as columns.  [default: the class]")] = None,
    validation: Validation = 0.0,
    on_error: OnError = "stop",
    shard_bytes: ShardBytes = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    task: Task = None,
    tasks: Tasks = None,
    overwrite: Rebuild = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Copy token files, tars, class folders or Arrow into GuideLoom's format, or tokens into Megatron's."""
    from guideloom import convert as convert_dataset

    # Each option but --json is the argument of `convert` with the same name. Some must be parsed first.
    options = {name: value for name, value in context.params.items() if name != "as_json"}
    options["to"] = to.value
    options["dtype"] = dtype_from(dtype)
    options["keep"] = list(filter(None, field_names(keep))) if keep else None
    options["storage_options"] = storage_options_from(storage_options)
    start = time.perf_counter()
    summary = convert_dataset(**options)
    if summary:
        _say_summary(summary, "bytes", start, task, as_json)
    else:
        _say_converted_tokens(undecoded_storage(output, to.value, None, storage_options, None), to, as_json)


def _template_variables(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    raise ValueError(
        f"""--template-kwargs must be a JSON object, such as '{{"enable_thinking": false}}', not {text!r}."""
    )


def _say_converted_tokens(storage: Any, to: Target, as_json: bool) -> None:
    facts = storage.describe()
    records = storage.num_records
    has_boundaries = facts.documents is not None
    if as_json:
        counts = {"shards": facts.shards, "records": records, "rows": facts.rows}
        say_json({"path": facts.path, "kind": facts.kind, **counts, "document_boundaries": has_boundaries})
        return
    unit = "bytes" if facts.kind == "documents" else f"rows of {storage.storage_format.stream_dtype}"
    place = facts.path
    if to == Target.megatron:
        prefix = place[:-4] if place.endswith((".bin", ".idx")) else place
        place = f"{prefix}.bin and its .idx"
    say(f"Wrote {counted(records, 'record')} ({facts.rows:,} {unit}) to {place}")
    if not has_boundaries and facts.kind == "stream":
        say("The source has no document boundaries, so each file is one record. --eos-id or --bos-id finds them.")


def _say_summary(summary: Any, unit: str, start: float, task: int | None, as_json: bool) -> None:
    """Report a run that began at the time `start`. `unit` is what its rows are."""
    if as_json:
        say_json(asdict(summary))
        return
    for record in summary.bad_records[:_MAX_LISTED]:
        say(f"Skipped {record}".replace("\n", "\\n"))
    if summary.skipped > _MAX_LISTED:
        say(f"... and {summary.skipped - _MAX_LISTED:,} more. --json lists the first 1,000.")
    kept = f", {summary.shards_kept:,} of them from an earlier run" if summary.shards_kept else ""
    done = "Built" if summary.complete else f"Finished task {task}"
    say(f"{done} in {time.perf_counter() - start:,.1f} s")
    say(f"  documents   {summary.documents:,}")
    say(f"  {unit:<12}{summary.tokens:,}")
    if summary.learned_tokens is not None:
        say(f"  learned     {summary.learned_tokens:,} tokens ({summary.learned_tokens / max(1, summary.tokens):.1%})")
    if summary.dropped_reasoning:
        say(f"  reasoning   left out by the template in {summary.dropped_reasoning:,} answers")
    if summary.validation_documents:
        say(f"  validation  {summary.validation_documents:,} more documents, of {summary.validation_tokens:,} {unit}")
    say(f"  skipped     {summary.skipped:,}")
    say(f"  empty       {summary.empty:,}")
    say(f"  shards      {summary.shards:,}{kept}")
    if not summary.complete:
        say("The dataset opens once its other tasks have finished.")
