"""`guideloom find`: the documents that hold a text, and when a run saw them."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from guideloom._shards import AllRecords, Location
from guideloom.cli._display import counted, progress_bar, say, say_json
from guideloom.cli._options import Json, StorageOptions, Until, not_empty
from guideloom.cli._recipe import Recipe, is_recipe
from guideloom.dataset import StoredView
from guideloom.errors import SchemaError
from guideloom.io import run
from guideloom.storage import stored_tokenizer


def find(
    recipe: Annotated[str, typer.Argument(callback=not_empty, help="A file of YAML or JSON.")],
    text: Annotated[str, typer.Argument(help="What to look for, exactly as it is written.")],
    until: Until = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="On each rank. With it, steps are given too.")] = None,
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks.")] = 1,
    drop_last: Annotated[bool, typer.Option(help="As in the loader.")] = True,
    limit: Annotated[int, typer.Option(min=1, help="The most documents to list. All are counted.")] = 20,
    tokenizer: Annotated[str | None, typer.Option(help="Decode with this one, not the data's own.")] = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Find the documents that hold a text, and the positions and steps at which a recipe's run saw them."""
    if not is_recipe(recipe) or not text:
        raise ValueError("Give a recipe, which is a file of YAML or JSON, and a text that is not empty.")
    run_of, documents, count = Recipe(recipe, storage_options), [], 0
    stop = run_of.until(until)
    if run_of.mix is None and (until is not None or batch_size is not None):
        raise ValueError("--until and --batch-size need a recipe that is a mix, since only that has its own order.")
    for path, stored in run_of.datasets().items():
        for match in _matches(run_of, stored, text, tokenizer):
            if (count := count + 1) <= limit:
                (origin,) = run(stored.source.shards.origins(np.array([match.record])))
                seen = list(_sightings(run_of, path, match, stop))
                documents.append({"path": path, **match._asdict(), **origin, "seen": seen})
    for sighting in (each for document in documents for each in document["seen"]) if batch_size else ():
        sighting |= _step(sighting["position"], run_of.opened.info.length, batch_size or 1, world_size, drop_last)
    if as_json:
        say_json({"count": count, "until": stop, "documents": documents})
        return
    say(f"Found in {counted(count, 'document')}" + (f". These are the first {limit:,}." if count > limit else "."))
    for document in documents:
        for line in _lines(document, "position" if run_of.mix is not None else "sample", stop):
            say(line.replace("\n", "\\n"))


def _matches(recipe: Recipe, stored: StoredView, text: str, given: str | None) -> list[Any]:
    from guideloom._tokenizers import IdsOnly
    from guideloom.corpus import search

    tokenizer = stored_tokenizer(Location(stored.path, recipe.storage_options), stored.table.schema.attributes, given)
    if tokenizer is None or isinstance(tokenizer, IdsOnly) or stored.table.schema.kind == "documents":
        raise SchemaError(f"{stored.path} does not say how it becomes text. For tokens, give --tokenizer.")
    if not stored.table.has_boundaries:
        raise SchemaError(
            f"{stored.path} does not say where its documents end. `guideloom convert --eos-id` finds them."
        )
    with progress_bar("Searching") as progress:
        return list(search(AllRecords(stored.source.shards), stored.path, tokenizer, text, stored.masks, progress))


def _sightings(recipe: Recipe, path: str, match: Any, stop: int) -> Iterator[dict[str, Any]]:
    """Yield the samples that hold any of the text's tokens."""
    for position in recipe.opened.holding(path, match.record, stop).tolist():
        parts = [
            part for part in run(recipe.opened.trace(position)) if (part.path, part.record) == (path, match.record)
        ]
        held = max(
            (min(match.stop, each.start + each.length) - max(match.start, each.start) for each in parts), default=0
        )
        if held > 0:
            yield {
                "position": position,
                "source": recipe.source_at(position),
                "whole": held == match.stop - match.start,
            }


def _step(position: int, length: int, batch_size: int, world_size: int, drop_last: bool) -> dict[str, Any]:
    """Place a position in a run that always had this batch. It has no step if `drop_last` passed it over."""
    (epoch, offset), size = divmod(position, length), batch_size * world_size
    steps = length // size if drop_last else -(-length // size)
    step, place = divmod(offset, size)
    return {
        "step": epoch * steps + step if step < steps else None,
        "rank": place % world_size,
        "row": place // world_size,
    }


def _lines(document: dict[str, Any], noun: str, stop: int) -> Iterator[str]:
    origin = [document["file"]] if document.get("file") else []
    origin += [f"{name} {document[name]}" for name in ("line", "id") if document.get(name) is not None]
    yield ""
    yield ", ".join(
        [
            f"document {document['record']} of {document['path']}",
            f"rows {document['start']:,} to {document['stop']:,}",
            *origin,
        ]
    )
    if (learned := document["learned"]) < (tokens := document["stop"] - document["start"]):
        yield f"  the loss leaves out {tokens - learned:,} of its {counted(tokens, 'token')}"
    if not document["seen"]:
        yield f"  in none of the first {stop:,} samples"
    for each in document["seen"]:
        facts = [f"{noun} {each['position']:,}"]
        if "step" in each:
            where = f"step {each['step']}, rank {each['rank']}, row {each['row']}"
            facts.append("in no step, by drop_last" if each["step"] is None else where)
        facts += [f"from source {each['source']!r}"] if each["source"] is not None else []
        yield "  " + ", ".join(facts if each["whole"] else [*facts, "cut by the sample's edge"])
