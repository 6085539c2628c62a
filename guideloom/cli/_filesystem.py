"""`guideloom verify`, `upgrade`, `merge` and `convert`: the functions of those names as commands."""

import time
from contextlib import closing
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

import guideloom
from guideloom._core import progress_bar
from guideloom.cli._build import say_summary
from guideloom.cli._display import counted, say, say_json
from guideloom.cli._options import (
    ColumnsDir,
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
    valued,
)
from guideloom.cli._recipe import Recipe, is_recipe
from guideloom.storage import open_at
from guideloom.storage.shards import Location


def verify(
    dataset: Dataset, columns_dir: ColumnsDir = None, storage_options: StorageOptions = None, as_json: Json = False
) -> None:
    """Check every byte of a dataset, or of a recipe's, and list each problem. The status is 1 if there is one."""
    options = storage_options_from(storage_options)
    with progress_bar("Verifying") as progress:
        paths = list(Recipe(dataset, storage_options).datasets()) if is_recipe(dataset) else [dataset]
        check = partial(guideloom.verify, columns_dir=columns_dir, storage_options=options, progress=progress)
        problems = [problem for path in paths for problem in check(path)]
    if as_json:
        say_json({"ok": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        for problem in problems:
            say(problem.message)
        say(f"{counted(len(problems), 'problem')} found." if problems else "No problems found.")
        if not problems and not all(Location(path, options).holds_dataset() for path in paths):
            say("These files have no checksums, so a changed token would not show.")
    raise typer.Exit(1 if problems else 0)


def upgrade(
    dataset: Annotated[str, typer.Argument(callback=not_empty, help="A directory or URL.")],
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Add block checksums to a dataset in place, or repair them. Readers and checkpoints are not disturbed."""
    options = storage_options_from(storage_options)
    with progress_bar("Upgrading") as progress:
        changed = guideloom.upgrade(dataset, storage_options=options, progress=progress)
    path = Location(dataset, options).path
    if as_json:
        say_json({"path": path, "shards_changed": changed})
    elif changed:
        say(f"Upgraded {counted(changed, 'shard')} in {path}. Running jobs use the checksums once they open it again.")
    else:
        say(f"Nothing to do: every shard in {path} has its block checksums. `guideloom verify` checks the data.")


def merge(
    inputs: Annotated[list[str], typer.Argument(callback=not_empty, help="Datasets of one schema, in order.")],
    output: Annotated[str, output_option("A new directory.")],
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Join datasets without decoding them, by hard link where possible. Their held-out data comes along."""
    options = storage_options_from(storage_options)
    with progress_bar("Merging shards", in_bytes=False) as progress:
        guideloom.merge(inputs, output, storage_options=options, progress=progress)
    location = Location(output, options)
    table = location.table()
    shards, records = len(table.rows), int(table.records.sum())
    if as_json:
        say_json({"path": location.path, "shards": shards, "records": records})
    else:
        say(f"Merged {records:,} records in {shards:,} shards into {location.path}")


class Target(StrEnum):
    guideloom = "guideloom"
    megatron = "megatron"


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
    from guideloom import corpus

    options, start = storage_options_from(storage_options), time.perf_counter()
    # Each option but --json is the argument of `convert` with the same name.
    given = {name: value for name, value in context.params.items() if name != "as_json"}
    given |= {"to": to.value, "dtype": dtype_from(dtype), "storage_options": options}
    given["keep"] = list(filter(None, field_names(keep))) if keep else None
    with progress_bar("Converting") as progress:
        summary = corpus.convert(progress=progress, **given)
    if summary:
        say_summary(summary, "bytes", start, task, as_json)
        return
    location = Location(output, options)
    with closing(open_at(location, to.value, None)) as shards:
        table, path = shards.table, location.path
        counts = {"shards": len(table.rows), "records": shards.num_records, "rows": shards.num_rows}
    if as_json:
        say_json({"path": path, "kind": table.schema.kind, **counts, "document_boundaries": table.has_boundaries})
        return
    size = f"{counts['rows']:,} " + ("bytes" if table.schema.kind == "documents" else f"rows of {table.schema.dtype}")
    place = f"{table.parts['rows'].path(0)} and its .idx" if to == Target.megatron else path
    say(f"Wrote {counted(counts['records'], 'record')} ({size}) to {place}")
    if not table.has_boundaries and table.schema.kind == "stream":
        say("The source has no document boundaries, so each file is one record. --eos-id or --bos-id finds them.")
