from dataclasses import asdict

import typer

from guideloom import filesystem
from guideloom._shards import Location
from guideloom.cli._display import progress_bar, say, say_json
from guideloom.cli._options import Dataset, Json, StorageOptions, storage_options_from


def verify(
    dataset: Dataset,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Check every byte of a dataset, and list each problem. The status is 1 if there is one."""
    options = storage_options_from(storage_options)
    with progress_bar("Verifying") as progress:
        problems = filesystem.verify(dataset, storage_options=options, progress=progress)
    if as_json:
        say_json({"ok": not problems, "problems": [asdict(problem) for problem in problems]})
    else:
        for problem in problems:
            say(problem.message)
        say(f"{len(problems):,} problem{'s' * (len(problems) != 1)} found." if problems else "No problems found.")
        if not problems and not Location(dataset, options).holds_dataset():
            say("These files have no checksums, so a changed token would not show.")
    raise typer.Exit(1 if problems else 0)
