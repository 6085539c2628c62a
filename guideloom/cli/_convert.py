import ast
from contextlib import closing
from enum import StrEnum
from typing import Annotated, Any

import numpy as np
import typer

from guideloom import filesystem
from guideloom.cli._display import Json, StorageOptions, progress_bar, say, say_json, storage_options_from
from guideloom.filesystem._location import Location
from guideloom.filesystem._open import open_shards


class Target(StrEnum):
    guideloom = "guideloom"
    megatron = "megatron"


def dtype_from(text: str | None) -> np.dtype[Any] | None:
    try:
        return None if text is None else np.dtype(ast.literal_eval(text) if text.startswith("[") else text)
    except (TypeError, ValueError, SyntaxError, RecursionError):
        raise ValueError(
            f"--dtype must be a NumPy type such as uint16, or fields such as \"[('tokens', 'u2')]\", not {text!r}."
        ) from None


def convert(
    source: Annotated[str, typer.Argument(help="A directory, a file, a prefix, or a glob in quotes.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A new directory or, for Megatron, a prefix.")],
    to: Annotated[Target, typer.Option(help="The format to write.")] = Target.guideloom,
    layout: Annotated[str | None, typer.Option(help="The source's layout, if it is not recognised.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The type of the source's rows, if it does not say.")] = None,
    column: Annotated[str | None, typer.Option(help="The MDS column, or the field to export, with the tokens.")] = None,
    eos_id: Annotated[int | None, typer.Option(help="Find documents by the token that ends each.")] = None,
    bos_id: Annotated[int | None, typer.Option(help="Find documents by the token that begins each.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Copy another tool's data into GuideLoom's format, or tokens into Megatron's."""
    options = storage_options_from(storage_options)
    with progress_bar("Converting") as progress:
        filesystem.convert(
            source,
            output,
            to=to.value,
            layout=layout,
            dtype=dtype_from(dtype),
            column=column,
            eos_id=eos_id,
            bos_id=bos_id,
            storage_options=options,
            progress=progress,
        )
    with closing(open_shards(output, layout=to.value, storage_options=options)) as shards:
        table, path = shards.table, Location(output, options).path
        counts = {"shards": len(table.rows), "records": shards.num_records, "rows": shards.num_rows}
    if as_json:
        say_json({"path": path, "kind": table.schema.kind, **counts, "document_boundaries": table.has_boundaries})
        return
    size = f"{counts['rows']:,} " + ("bytes" if table.schema.kind == "documents" else f"rows of {table.schema.dtype}")
    place = f"{table.parts['rows'].path(0)} and its .idx" if to == Target.megatron else path
    say(f"Wrote {counts['records']:,} record{'s' * (counts['records'] != 1)} ({size}) to {place}")
    if not table.has_boundaries and table.schema.kind == "stream":
        say("The source has no document boundaries, so each file is one record. --eos-id or --bos-id finds them.")
