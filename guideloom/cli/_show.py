"""`guideloom show`: finding the records behind a sample, or behind a training step."""

from enum import StrEnum
from functools import cache
from typing import Annotated, Any

import numpy as np
import typer

import guideloom as views
from guideloom._core import whole_number
from guideloom._io import run
from guideloom.cli._display import note, say, say_json
from guideloom.cli._excerpts import Excerpts, lines_of
from guideloom.cli._options import (
    AllowPickle,
    Dataset,
    DType,
    Json,
    Layout,
    StorageOptions,
    storage_from,
    storage_options_from,
)
from guideloom.cli._recipe import Recipe, is_recipe
from guideloom.loader import BatchLoader
from guideloom.storage import Decoder
from guideloom.storage.columns import records_with_id
from guideloom.storage.shards import Location
from guideloom.views import StoredView
from guideloom.views.order import BlockShuffle

_MOST_SHOWN = 100


class View(StrEnum):
    documents = "documents"
    windows = "windows"
    causal = "causal"
    packed = "packed"


def show(
    dataset: Dataset,
    index: Annotated[int | None, typer.Argument(help="A document's number, or a sample's in --view.")] = None,
    id: Annotated[str | None, typer.Option("--id", help="Show the documents that have this id.")] = None,
    position: Annotated[int | None, typer.Option(help="Show the sample at this position of a recipe's mix.")] = None,
    step: Annotated[int | None, typer.Option(help="Show this step's batch, counting from 0 across epochs.")] = None,
    view: Annotated[
        View | None, typer.Option(help="DocumentDataset, StreamDataset, CausalLMDataset or PackedDataset.")
    ] = None,
    sequence_length: Annotated[int | None, typer.Option(help="As in the view. Alone, it means windows.")] = None,
    shift_labels: Annotated[bool | None, typer.Option(help="As in the causal and packed views.")] = None,
    overflow: Annotated[str | None, typer.Option(help="As in the packed view.")] = None,
    batch_size: Annotated[int, typer.Option("--local-batch-size", "--batch-size", help="On each rank.")] = 1,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="As in the loader.")] = False,
    block_shuffle: Annotated[
        str | None, typer.Option(metavar="SIZE[,LANES]", help="For shuffle=BlockShuffle(SIZE, LANES).")
    ] = None,
    seed: Annotated[int | None, typer.Option("--shuffle-seed", "--seed", help="As in the loader.")] = None,
    drop_last: Annotated[bool | None, typer.Option(help="As in the loader.")] = None,
    epoch: Annotated[int, typer.Option(help="Count steps from the start of this epoch.")] = 0,
    world_size: Annotated[int, typer.Option(help="The number of ranks.")] = 1,
    rank: Annotated[int | None, typer.Option(help="Show only this rank's samples.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Decode with this one, not the dataset's own.")] = None,
    limit: Annotated[int, typer.Option(help="The most tokens to show of one document.")] = 10_000,
    allow_pickle: AllowPickle = False,
    layout: Layout = None,
    dtype: DType = None,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Print a document, or the batch that a loader gives at a step, as text with its sources."""
    if step is not None and index is not None:
        raise ValueError("Give a document's number or --step, not both.")
    if id is not None and (step, index, view, sequence_length) != (None, None, None, None):
        raise ValueError("--id finds whole documents. It does not go with a number, --step or a view.")
    if seed is not None and not (shuffle or block_shuffle):
        raise ValueError("A seed has no effect without --shuffle. Give that too if the loader shuffled.")
    recipe = Recipe(dataset, storage_options) if is_recipe(dataset) else None
    if position is not None and (recipe is None or recipe.mix is None or (step, index) != (None, None)):
        raise ValueError("--position is for a recipe that is a mix, and does not go with a number or --step.")
    if recipe is not None and (id, view, sequence_length) != (None, None, None):
        raise ValueError("A recipe has its own views, so leave out --id, --view and --sequence-length.")
    if recipe is None:
        storage = storage_from(dataset, layout, dtype, allow_pickle, storage_options)
        samples = _view(storage, view, sequence_length, shift_labels is not False, overflow)
        if view is View.causal and step is not None and shift_labels is None:
            _check_shift_changes_no_step(storage, samples)
    else:
        samples = recipe.view
        if seed is not None and recipe.mix is not None and seed != recipe.mix.seed:
            raise ValueError("A mix is its own order, which the recipe's `seed` decides. Leave out --seed.")
    result: dict[str, Any] = {"samples": [{"index": position or index or 0}]}
    with samples.sync_reader() as reader:
        stored = {each.path: each for each in reader._opened.walk() if isinstance(each, StoredView)}
        if id is not None:
            result = {"samples": [{"index": index} for index in _with_id(stored[storage.storage_dir].decoder, id)]}
        if step is not None:
            order = BlockShuffle(*_block_sizes(block_shuffle)) if block_shuffle else shuffle
            settings = {"local_batch_size": batch_size, "shuffle": order, "shuffle_seed": seed, "drop_last": drop_last}
            given = {name: value for name, value in settings.items() if value is not None}
            result = _batch(reader, step, epoch, rank, world_size, **given)
        noun = "document" if all(each.table.has_boundaries for each in stored.values()) else "file"
        options, limit = storage_options_from(storage_options), whole_number("--limit", limit, 1)
        excerpts = cache(
            lambda path: Excerpts(
                Location(path, options) if recipe else storage._location, stored[path].decoder, tokenizer, limit
            )
        )
        for sample in result["samples"]:
            sample["documents"] = [excerpts(trace.path).of(trace) for trace in reader.trace(sample["index"])]
            if recipe is not None:
                sample["source"] = recipe.source_at(sample["index"])
    if as_json:
        say_json(result)
        return
    if step is not None:
        say(f"step {result['step']} of epoch {result['epoch']}, which has {result['steps_per_epoch']:,} steps")
    for sample in result["samples"]:
        if step is not None:
            say(f"\n== sample {sample['index']}, row {sample['row']} on rank {sample['rank']}")
        if sample.get("source") is not None:
            say(f"from source {sample['source']!r}")
        for excerpt in sample["documents"]:
            say("\n".join(lines_of(excerpt, noun)))


def _view(storage: Any, view: View | None, length: int | None, shift_labels: bool, overflow: Any) -> views.View[Any]:
    view = view or (View.documents if length is None else View.windows)
    if view is View.documents and length is None:
        return views.DocumentDataset(storage)
    if view is View.documents or length is None:
        raise ValueError("The views windows, causal and packed need --sequence-length, and documents has none.")
    if view is View.windows:
        return views.StreamDataset(storage, length)
    if view is View.causal:
        return views.CausalLMDataset(storage, length, shift_labels=shift_labels)
    return views.PackedDataset(storage, length, shift_labels=shift_labels, overflow=overflow)


def _check_shift_changes_no_step(storage: Any, shifted: Any) -> None:
    """Shifted labels take one more token, which can cost the last window, and so change the whole order."""
    if len(views.CausalLMDataset(storage, shifted.sequence_length, shift_labels=False)) != len(shifted):
        raise ValueError("Here the steps depend on the view's shift_labels. Give --shift-labels or --no-shift-labels.")


def _with_id(decoder: Decoder, id: str) -> list[int]:
    records, chosen = records_with_id(decoder.shards, id), run(decoder.source.chosen())
    found = records if chosen is None else np.isin(chosen, records).nonzero()[0]
    if not len(records):
        raise ValueError(f"No document of {decoder.path} has the id {id!r}. Ids are stored by build, from --id-field.")
    if not len(found):
        raise ValueError(f"The id {id!r} is that of document {records[0]} of {decoder.path}, which is not selected.")
    if len(found) > _MOST_SHOWN:
        note(f"{len(found):,} documents have this id. These are the first {_MOST_SHOWN}.")
    return list(found[:_MOST_SHOWN].tolist())


def _block_sizes(text: str) -> list[int]:
    sizes = text.split(",")
    if len(sizes) > 2 or not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"--block-shuffle must be a block size, or that and the lanes, such as 256,192, not {text!r}.")
    return list(map(int, sizes))


def _batch(reader: Any, step: int, epoch: int, rank: int | None, world_size: int, **settings: Any) -> dict[str, Any]:
    """Ask real loaders, so that this cannot drift from what training saw."""
    result: dict[str, Any] = {}
    samples = []
    for each in range(whole_number("--world-size", world_size, 1)) if rank is None else [rank]:
        with BatchLoader(
            reader if reader._opened.info.endless else range(len(reader)), rank=each, world_size=world_size, **settings
        ) as loader:
            if not len(loader):
                raise ValueError(f"The view has {len(reader):,} samples, too few for one step. Check the settings.")
            later, within = divmod(whole_number("--step", step), len(loader))
            loader.set_epoch(whole_number("--epoch", epoch) + later)
            result = {"epoch": loader.epoch, "step": within, "steps_per_epoch": len(loader)}
            samples += [{"index": at, "rank": each, "row": row} for row, at in enumerate(loader.sample_ids(within))]
    return {**result, "samples": samples}
