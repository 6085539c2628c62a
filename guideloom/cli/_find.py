"""`guideloom find`: the documents that hold a text, and when a run saw them."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from guideloom._core import Ints, progress_bar
from guideloom._io import run
from guideloom.cli._display import counted, say, say_json
from guideloom.cli._options import Json, StorageOptions, Until, not_empty
from guideloom.cli._recipe import Recipe, is_recipe
from guideloom.errors import SchemaError
from guideloom.storage import stored_tokenizer
from guideloom.storage.shards import AllRecords, Location
from guideloom.views import Sought, StoredView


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
    run_of = Recipe(recipe, storage_options)
    stop = run_of.until(until)
    if run_of.mix is None and (until is not None or batch_size is not None):
        raise ValueError("--until and --batch-size need a recipe that is a mix, since only that has its own order.")
    seen, unseen, not_selected = _hits(run_of, text, tokenizer, stop)
    hits = [*seen, *unseen, *not_selected]
    documents = [_document(run_of, hit, stop, times) for hit in hits[:limit]]
    for sighting in (each for document in documents for each in document["seen"]) if batch_size else ():
        sighting |= _step(sighting["position"], run_of.opened.info.length, batch_size or 1, world_size, drop_last)
    if as_json:
        counts = {"count": len(hits), "seen": len(seen), "not_selected": len(not_selected)}
        say_json({**counts, "until": stop, "documents": documents})
        return
    summary = f"Found in {counted(len(hits), 'document')}"
    summary += f": {len(seen):,} seen" if hits else ""
    summary += f", {len(not_selected):,} not selected." if not_selected else "."
    say(summary + (f" These are the first {limit:,}." if len(hits) > limit else ""))
    for document in documents:
        for line in _lines(document, "position" if run_of.mix is not None else "sample", stop):
            say(line.replace("\n", "\\n"))


class _Hit(NamedTuple):
    stored: StoredView
    match: Any
    is_selected: bool


def _hits(recipe: Recipe, text: str, tokenizer: str | None, stop: int) -> tuple[list[_Hit], list[_Hit], list[_Hit]]:
    """Return the documents in which the run saw the text, those in which it did not, and those that it never reads."""
    seen, unseen, not_selected = [], [], []
    for path, stored in recipe.datasets().items():
        matches = _matches(recipe, stored, text, tokenizer)
        selected = _are_selected(recipe, path, np.array([match.record for match in matches], np.int64))
        for match, is_selected in zip(matches, selected, strict=True):
            hit = _Hit(stored, match, is_selected)
            if not is_selected:
                not_selected.append(hit)
            elif _sightings(recipe, hit, stop, 1):
                seen.append(hit)
            else:
                unseen.append(hit)
    return seen, unseen, not_selected


def _are_selected(recipe: Recipe, path: str, records: Ints) -> list[bool]:
    views = (view for view in recipe.opened.walk() if isinstance(view, StoredView) and view.path == path)
    selected = np.zeros(len(records), bool)
    for source in {view.source.fingerprint: view.source for view in views}.values() if len(records) else ():
        chosen = run(source.chosen())
        selected |= True if chosen is None else np.isin(records, chosen)
    return list(selected.tolist())


def _document(recipe: Recipe, hit: _Hit, stop: int, times: int) -> dict[str, Any]:
    (origin,) = run(hit.stored.source.shards.origins(np.array([hit.match.record])))
    sightings = _sightings(recipe, hit, stop, times + 1) if hit.is_selected else []
    place = {name: getattr(hit.match, name) for name in ("record", "start", "stop", "learned")}
    return {
        "path": hit.stored.path,
        **place,
        **origin,
        "occurrences": len(hit.match.spans),
        "selected": hit.is_selected,
        "seen": sightings[:times],
        "seen_more": len(sightings) > times,
    }


def _matches(recipe: Recipe, stored: StoredView, text: str, given: str | None) -> list[Any]:
    from guideloom._ingest.tokenizers import IdsOnly
    from guideloom.storage import search

    tokenizer = stored_tokenizer(Location(stored.path, recipe.storage_options), stored.table.schema.attributes, given)
    if tokenizer is None or isinstance(tokenizer, IdsOnly) or stored.table.schema.kind == "documents":
        raise SchemaError(f"{stored.path} does not say how it becomes text. For tokens, give --tokenizer.")
    if not stored.table.has_boundaries:
        raise SchemaError(
            f"{stored.path} does not say where its documents end. `guideloom convert --eos-id` finds them."
        )
    with progress_bar("Searching") as progress:
        return list(search(AllRecords(stored.source.shards), stored.path, tokenizer, text, stored.masks, progress))


def _sightings(recipe: Recipe, hit: _Hit, stop: int, most: int) -> list[dict[str, Any]]:
    """List the first samples that hold any of the text's tokens."""
    sought = Sought(hit.stored.path, hit.match.record, hit.match.spans)
    lengths = hit.match.spans[:, 1] - hit.match.spans[:, 0]
    sightings: list[dict[str, Any]] = []
    first = 0
    while wanted := most - len(sightings):
        positions = recipe.opened.find(sought, range(first, stop), wanted).tolist()
        for position in positions:
            held = sought.rows_in(run(recipe.opened.trace(position)))
            if held.any():
                whole = bool((held == lengths).any())
                sightings.append({"position": position, "source": recipe.source_at(position), "whole": whole})
        if len(positions) < wanted:
            break
        first = positions[-1] + 1
    return sightings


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
    if document["occurrences"] > 1:
        yield f"  the text comes {document['occurrences']:,} times in it"
    if not document["selected"]:
        yield "  not selected"
    elif not document["seen"]:
        yield f"  in none of the first {stop:,} samples"
    for each in document["seen"]:
        facts = [f"{noun} {each['position']:,}"]
        if "step" in each:
            where = f"step {each['step']}, rank {each['rank']}, row {each['row']}"
            facts.append("in no step, by drop_last" if each["step"] is None else where)
        facts += [f"from source {each['source']!r}"] if each["source"] is not None else []
        yield "  " + ", ".join(facts if each["whole"] else [*facts, "cut by the sample's edge"])
    if document["seen_more"]:
        yield "  ... and more. See --times."
