"""The commands for selections: `select` and `relink`."""

from typing import Annotated, Any

import typer

from guideloom import DocumentStorageFormat, Selection
from guideloom import relink as relink_selection
from guideloom.cli._display import counted, say, say_json, share, shown_path
from guideloom.cli._options import (
    ColumnsDir,
    Dataset,
    DType,
    Json,
    Layout,
    StorageOptions,
    not_empty,
    output_option,
    storage_options_from,
    undecoded_storage,
)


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
    storage = undecoded_storage(dataset, layout, dtype, storage_options, columns_dir)
    if not where and not isinstance(storage, Selection):
        raise ValueError("""Give a condition, as in --where "score > 0.7". Only a selection can go without one.""")
    selection = storage
    missing = 0
    for condition in where or ():
        selection = selection.where(condition)
        missing += selection.missing
    result: dict[str, Any] = {
        "path": None if output is None else shown_path(output),
        "documents": selection.num_records,
        "tokens": selection.num_rows,
        "of_documents": storage.num_records,
        "of_tokens": storage.num_rows,
        "missing": missing,
    }
    if output is not None:
        selection.save(output, copy=copy, overwrite=overwrite, storage_options=storage_options_from(storage_options))
    if as_json:
        say_json(result)
        return
    verb = "Copied" if copy else "Selected"
    unit = "bytes" if isinstance(storage.storage_format, DocumentStorageFormat) else "tokens"
    say(f"{verb} into {result['path']}" if output else "Selected, but not saved: see -o")
    say(f"  documents   {share(result['documents'], result['of_documents'])}")
    say(f"  {unit:<12}{share(result['tokens'], result['of_tokens'])}")
    if missing:
        say(f"  missing     {counted(missing, 'document')} left out for lack of a value")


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
    result = {"path": shown_path(selection), "dataset": shown_path(dataset)}
    if as_json:
        say_json(result)
    else:
        say(f"{result['path']} chooses from {result['dataset']}")
