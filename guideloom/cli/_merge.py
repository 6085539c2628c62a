from typing import Annotated

import typer

from guideloom import filesystem
from guideloom._shards import Location
from guideloom.cli._display import progress_bar, say, say_json
from guideloom.cli._options import Json, StorageOptions, not_empty, output_option, storage_options_from


def merge(
    inputs: Annotated[list[str], typer.Argument(callback=not_empty, help="Datasets of one schema, in order.")],
    output: Annotated[str, output_option("A new directory.")],
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Join datasets without decoding them, by hard link where possible. Their held-out data comes along."""
    options = storage_options_from(storage_options)
    with progress_bar("Merging shards", in_bytes=False) as progress:
        filesystem.merge(inputs, output, storage_options=options, progress=progress)
    location = Location(output, options)
    table = location.table()
    shards, records = len(table.rows), int(table.records.sum())
    if as_json:
        say_json({"path": location.path, "shards": shards, "records": records})
    else:
        say(f"Merged {records:,} records in {shards:,} shards into {location.path}")
