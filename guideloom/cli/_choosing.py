"""`guideloom annotate`, `dedup`, `overlap`, `select` and `relink`: writing columns, and choosing documents by them."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Annotated, Any, TypeAlias, cast

import typer

from guideloom._core import progress_bar
from guideloom.cli._display import counted, say, say_json
from guideloom.cli._options import (
    ColumnsDir,
    Dataset,
    DType,
    Json,
    Layout,
    StorageOptions,
    field_names,
    not_empty,
    output_option,
    storage_options_from,
    undecoded_storage,
)
from guideloom.storage import Selection
from guideloom.storage import relink as relink_selection
from guideloom.storage.shards import Location

Overwrite: TypeAlias = Annotated[bool, typer.Option("--overwrite", help="Replace a column of the same name.")]
Encoding: TypeAlias = Annotated[str | None, typer.Option(help="For files not in UTF-8, -16 or -32, such as cp1252.")]
Workers: TypeAlias = Annotated[int | None, typer.Option(help="Local processes.  [default: by the usable CPUs]")]
Scheduler: TypeAlias = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler.")]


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
    from guideloom import corpus

    folders: Sequence[str | None] = not_empty(columns_dir) or [None for _ in datasets]
    if len(folders) != len(datasets):
        raise ValueError(f"Give --columns-dir once for each of the {len(datasets):,} datasets, in their order.")
    pairs = zip(datasets, folders, strict=True)
    storages = [undecoded_storage(dataset, layout, dtype, storage_options, folder) for dataset, folder in pairs]
    with progress_bar("Finding copies") as progress:
        reports = corpus.dedup(
            storages,
            column=column,
            fields=field_names(fields) or None,
            overwrite=overwrite,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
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
    from guideloom import corpus

    with progress_bar("Searching") as progress:
        report = corpus.overlap(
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
            progress=progress,
        )
    if as_json:
        say_json(asdict(report))
    else:
        _say_marks(report, "matches")


def relink(
    selection: Annotated[str, typer.Argument(callback=not_empty, help="A saved selection.")],
    dataset: Dataset,
    columns_dir: ColumnsDir = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Point a saved selection at its dataset, after that has moved without it."""
    options = storage_options_from(storage_options)
    relink_selection(selection, dataset, columns_dir=columns_dir, storage_options=options)
    result = {"path": Location(selection, options).path, "dataset": Location(dataset, options).path}
    if as_json:
        say_json(result)
    else:
        say(f"{result['path']} chooses from {result['dataset']}")


def _say_marks(report: Any, verb: str) -> None:
    say(f"Marked as {report.column!r} in {report.path}")
    say(f"  documents   {_share(report.marked_documents, report.documents)}")
    say(f"  tokens      {_share(report.marked_tokens, report.tokens)}")
    for example in report.examples:
        lines = [f"  {example.document}", f"    {verb} {example.match}"]
        for line in [*lines, f"    in: {example.words}"] if example.words else lines:
            say(line.replace("\n", "\\n"))


def _share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(1, whole):.1%})"


def select(
    dataset: Dataset,
    where: Annotated[
        list[str] | None, typer.Option(metavar="SQL", help="A condition on columns. If repeated, all must hold.")
    ] = None,
    output: Annotated[str | None, output_option("A new directory. Without it, only count.")] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Write the documents themselves.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another selection, or columns that were changed in a copy.")
    ] = False,
    columns_dir: ColumnsDir = None,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Choose documents by a condition, and save the choice as a small dataset that refers to this one."""
    if copy and output is None:
        raise ValueError("--copy needs a directory to write to. Give it with -o.")
    selection = undecoded_storage(dataset, layout, dtype, storage_options, columns_dir)
    if not where and not isinstance(selection, Selection):
        raise ValueError("""Give a condition, as in --where "score > 0.7". Only a selection can go without one.""")
    with closing(selection._open_records()) as source:
        result: dict[str, Any] = {"of_documents": source.num_records, "of_tokens": source.num_rows, "missing": 0}
    for condition in where or ():
        selection = selection.where(condition)
        result["missing"] += selection.missing
    result = {"path": None, "documents": selection.num_records, "tokens": selection.num_rows, **result}
    if output is not None:
        options = storage_options_from(storage_options)
        with progress_bar("Saving") as progress:
            selection.save(output, copy=copy, overwrite=overwrite, storage_options=options, progress=progress)
        result["path"] = Location(output, options).path
    if as_json:
        say_json(result)
        return
    say(f"{'Copied' if copy else 'Selected'} into {result['path']}" if output else "Selected, but not saved: see -o")
    say(f"  documents   {_share(result['documents'], result['of_documents'])}")
    unit = "bytes" if selection._kind == "documents" else "tokens"
    say(f"  {unit:<12}{_share(result['tokens'], result['of_tokens'])}")
    if result["missing"]:
        say(f"  missing     {counted(result['missing'], 'document')} left out for lack of a value")
