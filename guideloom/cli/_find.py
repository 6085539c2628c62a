"""`guideloom find`: the display of `view.find`."""

from typing import Annotated

import typer

from guideloom import BatchLoader
from guideloom.cli._display import say_result
from guideloom.cli._options import Json, StorageOptions, Until, not_empty
from guideloom.cli._recipe import is_recipe, mix_seed, recipe_from


def find(
    recipe: Annotated[str, typer.Argument(callback=not_empty, help="A file of YAML or JSON.")],
    text: Annotated[str, typer.Argument(help="What to look for, exactly as it is written.")],
    until: Until = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="On each rank. With it, steps are given too.")] = None,
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks.")] = 1,
    drop_last: Annotated[bool, typer.Option(help="As in the loader.")] = True,
    limit: Annotated[
        int, typer.Option(min=1, help="The most documents to list, seen ones first. All are counted.")
    ] = 20,
    times: Annotated[int, typer.Option(min=1, help="The most positions to list for each document.")] = 100,
    tokenizer: Annotated[str | None, typer.Option(help="Decode with this one, not the data's own.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Find the documents that hold a text, and the positions and steps at which a recipe's run saw them."""
    if not is_recipe(recipe) or not text:
        raise ValueError("Give a recipe, which is a file of YAML or JSON, and a text that is not empty.")
    view = recipe_from(recipe, storage_options)
    if (until is not None or batch_size is not None) and mix_seed(view) is None:
        raise ValueError("--until and --batch-size need a recipe that is a mix, since only that has its own order.")
    hits = view.find(text, until, limit=limit, times=times, unselected=True, tokenizer=tokenizer)
    if batch_size is not None:
        loader = BatchLoader(view, local_batch_size=batch_size, rank=0, world_size=world_size, drop_last=drop_last)
        with loader:
            hits = hits.with_steps(loader)
    say_result(hits, as_json)
