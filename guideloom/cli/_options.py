"""The arguments and options that several commands take."""

import ast
import json
from typing import Annotated, Any, TypeAlias

import numpy as np
import typer

from guideloom import UnsafeDataError, open_storage
from guideloom.cli._display import shown_path


def not_empty(paths: Any) -> Any:
    """Refuse an empty argument, which is what an unset variable in a script leaves."""
    if "" in ([paths] if isinstance(paths, str) else paths or ()):
        raise typer.BadParameter("it is empty. Give a path or a URL.")
    return paths


def output_option(help: str) -> Any:
    return typer.Option("--output", "-o", callback=not_empty, help=help)


Dataset: TypeAlias = Annotated[
    str, typer.Argument(callback=not_empty, help="A directory or URL, or another tool's file, prefix or quoted glob.")
]
Layout: TypeAlias = Annotated[str | None, typer.Option(help="For another tool's files: their layout, if not detected.")]
DType: TypeAlias = Annotated[str | None, typer.Option(help="For another tool's files: their type, if not stored.")]
AllowPickle: TypeAlias = Annotated[bool, typer.Option("--allow-pickle", help="Unpickle, which runs the data's code.")]
ColumnsDir: TypeAlias = Annotated[
    str | None,
    typer.Option(callback=not_empty, help="The folder of the columns, for another tool's or read-only data."),
]
Until: TypeAlias = Annotated[
    str | None, typer.Option(metavar="STATE", help="For a recipe: a position, or a JSON file with a loader's state.")
]
Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
StorageOptions: TypeAlias = Annotated[
    str | None, typer.Option("--storage-options", metavar="JSON", help="Options for fsspec, for URLs.")
]


def valued(metavar: str, help: str) -> Any:
    """Make an option that takes a value, and whose help names any default itself."""
    return typer.Option(metavar=metavar, help=help, show_default=False)


# How a dataset is made, by `build` and by `convert`.
Validation: TypeAlias = Annotated[float, valued("FRACTION", "The share of documents for OUT/validation.")]
OnError: TypeAlias = Annotated[str, typer.Option(metavar="ACTION", help="At a bad record: stop or skip.")]
ShardBytes: TypeAlias = Annotated[int | None, valued("N", "Input for each shard.  [default: by the corpus's size]")]
Workers: TypeAlias = Annotated[int | None, valued("N", "Local processes.  [default: a few more than usable CPUs]")]
Scheduler: TypeAlias = Annotated[str | None, valued("ADDRESS", "Run on this Dask scheduler.")]
Task: TypeAlias = Annotated[int | None, valued("I", "This job's number in an array, from 0.")]
Tasks: TypeAlias = Annotated[int | None, valued("N", "The number of jobs in the array.")]
Rebuild: TypeAlias = Annotated[bool, typer.Option("--overwrite", help="Replace what was built differently.")]


def field_names(given: list[str] | None) -> list[str]:
    """Return the names in an option that may be given several times, or with commas."""
    return [name.strip() for names in given or () for name in names.split(",")]


def dtype_from(text: str | None) -> np.dtype[Any] | None:
    if text is None:
        return None
    import ml_dtypes  # noqa: F401 (Importing it tells NumPy the names of bfloat16 and the float8 types.)

    try:
        return np.dtype(ast.literal_eval(text) if text.startswith("[") else text)
    except (TypeError, ValueError, SyntaxError, RecursionError):
        raise ValueError(
            f"--dtype must be a NumPy type such as uint16, or fields such as \"[('tokens', 'u2')]\", not {text!r}."
        ) from None


def storage_options_from(text: str | None) -> dict[str, Any] | None:
    try:
        options = None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        options = text
    if not isinstance(options, dict | None):  # The text is not repeated, since it may hold a secret.
        raise ValueError("""--storage-options must be a JSON object, such as '{"anon": true}'.""")
    return options


def storage_from_options(
    dataset: str, layout: str | None, dtype: str | None, allow_pickle: bool, storage_options: str | None
) -> Any:
    options = storage_options_from(storage_options)
    try:
        return open_storage(
            dataset, dtype=dtype_from(dtype), layout=layout, allow_pickle=allow_pickle, storage_options=options
        )
    except UnsafeDataError:
        raise UnsafeDataError(
            f"{shown_path(dataset)} holds pickles, and reading them runs code. If you trust it, give --allow-pickle."
        ) from None


def undecoded_storage(
    dataset: str, layout: str | None, dtype: str | None, storage_options: str | None, columns_dir: str | None
) -> Any:
    """Open data of any format, for a command that decodes nothing."""
    return open_storage(
        dataset,
        decode=False,
        dtype=dtype_from(dtype),
        layout=layout,
        storage_options=storage_options_from(storage_options),
        columns_dir=columns_dir,
    )
