"""The commands that write columns: `annotate`, `dedup` and `overlap`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, TypeAlias, cast

import typer

from guideloom.cli._display import counted, say, say_json, share
from guideloom.cli._options import (
    ColumnsDir,
    Dataset,
    DType,
    Json,
    Layout,
    Scheduler,
    StorageOptions,
    Workers,
    field_names,
    not_empty,
    storage_options_from,
    undecoded_storage,
)

Overwrite: TypeAlias = Annotated[bool, typer.Option("--overwrite", help="Replace a column of the same name.")]
Encoding: TypeAlias = Annotated[str | None, typer.Option(help="For files not in UTF-8, -16 or -32, such as cp1252.")]


def annotate(
    dataset: Dataset,
    files: Annotated[list[str] | None, typer.Argument(help="Parquet, JSON or CSV: files or folders.")] = None,
    on: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN[=KEY],...", help="What to match by.  [default: id]")
    ] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="KEY,...", help="Store only these fields.")] = None,
    mark: Annotated[str | None, typer.Option(metavar="NAME", help="Store whether the files list a document.")] = None,
    drop: Annotated[str | None, typer.Option(metavar="NAME", help="Remove this column, instead of adding any.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="The decimal mark in CSV: . or ,")] = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="This stands for no value. Repeat it for more.")
    ] = None,
    as_text: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Store these columns as text.")] = None,
    encoding: Encoding = None,
    overwrite: Overwrite = False,
    columns_dir: ColumnsDir = None,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Add the fields of a table as columns, matched to the documents by a key."""
    if (drop is None) == (not files) or (drop is not None and (on or keep or mark)):
        raise ValueError("Give either the files to take columns from, or --drop NAME alone.")
    storage = undecoded_storage(dataset, layout, dtype, storage_options, columns_dir)
    if drop is not None:
        storage.drop_column(drop)
        if as_json:
            say_json({"dropped": drop})
        else:
            say(f"Removed the column {drop!r} from {storage.storage_dir}")
        return
    report = storage.join_columns(
        not_empty(files),
        on=field_names(on) or "id",
        keep=field_names(keep) or None,
        mark=mark,
        decimal=decimal,
        missing=missing or (),
        as_text=field_names(as_text),
        overwrite=overwrite,
        encoding=encoding,
        storage_options=storage_options_from(storage_options),
    )
    if as_json:
        say_json(asdict(report))
        return
    say(f"Wrote {counted(len(report.columns), 'column')}: {', '.join(report.columns)}")
    say(f"  matched     {counted(report.matched_records, 'document')}")
    say(f"  unmatched   {counted(report.unmatched_records, 'document')} and {counted(report.unmatched_rows, 'row')}")


def dedup(
    datasets: Annotated[
        list[str], typer.Argument(callback=not_empty, help="In order: the earliest copy is the first.")
    ],
    column: Annotated[str, typer.Option(metavar="NAME", help="The column to write.")] = "duplicate",
    fields: Annotated[
        list[str] | None, typer.Option(metavar="KEY,...", help="Of images and other records, compare only these.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    columns_dir: Annotated[
        list[str] | None, typer.Option(help="For another tool's data: once for each dataset.")
    ] = None,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Mark every exact copy of a document but the first. Run again, it goes on where it stopped."""
    from guideloom.corpus import dedup as mark_copies

    folders: Sequence[str | None] = not_empty(columns_dir) or [None for _ in datasets]
    if len(folders) != len(datasets):
        raise ValueError(f"Give --columns-dir once for each of the {len(datasets):,} datasets, in their order.")
    pairs = zip(datasets, folders, strict=True)
    storages = [undecoded_storage(dataset, layout, dtype, storage_options, folder) for dataset, folder in pairs]
    reports = mark_copies(
        storages,
        column=column,
        fields=field_names(fields) or None,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
    )
    if as_json:
        say_json(list(map(asdict, reports)))
        return
    for report in reports:
        _say_marks(report, "repeats")


def overlap(
    dataset: Dataset,
    texts: Annotated[
        list[str], typer.Option("--with", metavar="FILE", callback=not_empty, help="The texts. Repeat it for more.")
    ],
    column: Annotated[str, typer.Option(metavar="NAME", help="The column to write.")],
    words: Annotated[int, typer.Option(help="How many words in a row must be shared.")] = 13,
    short: Annotated[
        str, typer.Option(metavar="ACTION", help="At a text of under 5 words: error, skip or match.")
    ] = "error",
    text_field: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY,...", help="Where the text is. Several are joined.  [default: text]"),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Decode with this one, not the dataset's own.")] = None,
    encoding: Encoding = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    overwrite: Overwrite = False,
    columns_dir: ColumnsDir = None,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Mark the documents that share a run of words with a benchmark. Run again, it goes on where it stopped."""
    from guideloom.corpus import overlap as mark_overlaps

    report = mark_overlaps(
        undecoded_storage(dataset, layout, dtype, storage_options, columns_dir),
        texts,
        column=column,
        words=words,
        short=cast(Any, short),
        text_field=field_names(text_field) or "text",
        tokenizer=tokenizer,
        encoding=encoding,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
        storage_options=storage_options_from(storage_options),
    )
    if as_json:
        say_json(asdict(report))
    else:
        _say_marks(report, "matches")


def _say_marks(report: Any, verb: str) -> None:
    say(f"Marked as {report.column!r} in {report.path}")
    say(f"  documents   {share(report.marked_documents, report.documents)}")
    say(f"  tokens      {share(report.marked_tokens, report.tokens)}")
    for example in report.examples:
        lines = [f"  {example.document}", f"    {verb} {example.match}"]
        if example.words:
            lines.append(f"    in: {example.words}")
        for line in lines:
            say(line.replace("\n", "\\n"))
