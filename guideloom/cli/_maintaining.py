"""The commands that look after whole datasets: `verify`, `upgrade` and `merge`."""

from dataclasses import asdict
from typing import Annotated

import typer

from guideloom import merge as merge_datasets
from guideloom import upgrade as upgrade_dataset
from guideloom import verify as verify_dataset
from guideloom.cli._display import counted, say, say_json, shown_path
from guideloom.cli._options import (
    ColumnsDir,
    Dataset,
    Json,
    StorageOptions,
    not_empty,
    output_option,
    storage_options_from,
    undecoded_storage,
)
from guideloom.cli._recipe import is_recipe, recipe_from


def verify(
    dataset: Dataset, columns_dir: ColumnsDir = None, storage_options: StorageOptions = None, as_json: Json = False
) -> None:
    """Check every byte of a dataset, or of a recipe's, and list each problem. The status is 1 if there is one."""
    options = storage_options_from(storage_options)
    paths = recipe_from(dataset, storage_options).describe().datasets if is_recipe(dataset) else [dataset]
    results = [verify_dataset(path, columns_dir=columns_dir, storage_options=options) for path in paths]
    problems = [problem for result in results for problem in result]
    if as_json:
        say_json({"ok": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        for problem in problems:
            say(problem.message)
        say(f"{counted(len(problems), 'problem')} found." if problems else "No problems found.")
        if not problems and not all(result.has_checksums for result in results):
            say("These files have no checksums, so a changed token would not show.")
    raise typer.Exit(1 if problems else 0)


def upgrade(
    dataset: Annotated[str, typer.Argument(callback=not_empty, help="A directory or URL.")],
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Add block checksums to a dataset in place, or repair them. Readers and checkpoints are not disturbed."""
    options = storage_options_from(storage_options)
    changed = upgrade_dataset(dataset, storage_options=options)
    path = shown_path(dataset)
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
    merge_datasets(inputs, output, storage_options=options)
    merged = undecoded_storage(output, None, None, storage_options, None)
    result = {"path": merged.storage_dir, "shards": merged.describe().shards, "records": merged.num_records}
    if as_json:
        say_json(result)
    else:
        say(f"Merged {result['records']:,} records in {result['shards']:,} shards into {result['path']}")
