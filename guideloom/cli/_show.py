"""`guideloom show`: the display of `explain`, for a document, a sample or a training step."""

from dataclasses import fields, replace
from enum import StrEnum
from typing import Annotated, Any

import typer

from guideloom import BatchLoader, BlockShuffle, Explanation, View
from guideloom.cli._display import note, say, say_json
from guideloom.cli._options import AllowPickle, Dataset, DType, Json, Layout, StorageOptions, storage_from_options
from guideloom.cli._recipe import is_recipe, mix_seed, recipe_from

_MOST_WITH_ONE_ID = 100


def _views_of_a_storage(base: type[Any]) -> dict[str, Any]:
    """Find the kinds of view that read one storage, by their names in recipes."""
    found = {}
    for kind in base.__subclasses__():
        if "recipe_tag" in vars(kind) and "storage" in {field.name for field in fields(kind)}:
            found[kind.recipe_tag] = kind
        found |= _views_of_a_storage(kind)
    return found


_VIEWS = _views_of_a_storage(View)
ViewName = StrEnum("ViewName", sorted(_VIEWS))  # type: ignore[misc]


def show(
    dataset: Dataset,
    index: Annotated[int | None, typer.Argument(help="A document's number, or a sample's in --view.")] = None,
    id: Annotated[str | None, typer.Option("--id", help="Show the documents that have this id.")] = None,
    position: Annotated[int | None, typer.Option(help="Show the sample at this position of a recipe's mix.")] = None,
    step: Annotated[int | None, typer.Option(help="Show this step's batch, counting from 0 across epochs.")] = None,
    view: Annotated[ViewName | None, typer.Option(help="The view, by its name in recipes.")] = None,
    sequence_length: Annotated[
        int | None, typer.Option(help="As in the view, or its max_length. Alone, it means windows.")
    ] = None,
    shift_labels: Annotated[bool | None, typer.Option(help="As in the views that make labels.")] = None,
    overflow: Annotated[str | None, typer.Option(help="As in the view.")] = None,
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
    indices = [position or index or 0]
    own_seed = None
    if is_recipe(dataset):
        if (id, view, sequence_length) != (None, None, None):
            raise ValueError("A recipe has its own views, so leave out --id, --view and --sequence-length.")
        samples = recipe_from(dataset, storage_options)
        own_seed = mix_seed(samples)
    else:
        storage = storage_from_options(dataset, layout, dtype, allow_pickle, storage_options)
        samples = _view(storage, view, sequence_length, shift_labels is not False, overflow)
        if step is not None and shift_labels is None:
            _check_shift_changes_no_step(samples)
        if id is not None:
            indices = _first_few(storage.indices_of(id))
    if position is not None and (own_seed is None or (step, index) != (None, None)):
        raise ValueError("--position is for a recipe that is a mix, and does not go with a number or --step.")
    if None not in (seed, own_seed) and seed != own_seed:
        raise ValueError("A mix is its own order, which the recipe's `seed` decides. Leave out --seed.")
    batch: dict[str, Any] = {"samples": [{"index": index} for index in indices]}
    if step is not None:
        order = BlockShuffle(*_block_sizes(block_shuffle)) if block_shuffle else shuffle
        settings = {"local_batch_size": batch_size, "shuffle": order, "shuffle_seed": seed, "drop_last": drop_last}
        given = {name: value for name, value in settings.items() if value is not None}
        ordered = range(len(samples)) if own_seed is None else samples  # Only a mix's order needs more than a length.
        batch = _batch(ordered, step, epoch, rank, world_size, given)
    explanations = samples.explain([sample["index"] for sample in batch["samples"]], limit=limit, tokenizer=tokenizer)
    if as_json:
        _say_as_json(batch, explanations, is_recipe(dataset))
    else:
        _say_as_text(batch, explanations)


def _say_as_json(batch: dict[str, Any], explanations: list[Explanation], has_sources: bool) -> None:
    for sample, explanation in zip(batch["samples"], explanations, strict=True):
        sample |= explanation.to_dict()
        if not has_sources:
            del sample["source"]
    say_json(batch)


def _say_as_text(batch: dict[str, Any], explanations: list[Explanation]) -> None:
    if "step" in batch:
        say(f"step {batch['step']} of epoch {batch['epoch']}, which has {batch['steps_per_epoch']:,} steps")
    for sample, explanation in zip(batch["samples"], explanations, strict=True):
        if "step" in batch:
            say(f"\n== sample {sample['index']}, row {sample['row']} on rank {sample['rank']}")
        print(explanation)


def _view(storage: Any, name: str | None, length: int | None, shift_labels: bool, overflow: str | None) -> View[Any]:
    """Make a view, with those of the settings that it has."""
    kind = _VIEWS[name or ("documents" if length is None else "windows")]
    own = {field.name for field in fields(kind)}
    if own.isdisjoint({"sequence_length", "max_length"}) != (length is None):
        raise ValueError("The view documents has no length, and the other views need --sequence-length.")
    given = {"sequence_length": length, "max_length": length, "shift_labels": shift_labels, "overflow": overflow}
    view: View[Any] = kind(storage, **{setting: value for setting, value in given.items() if setting in own})
    return view


def _check_shift_changes_no_step(view: Any) -> None:
    """Shifted labels take one more token, which can cost the last window, and so change the whole order."""
    if hasattr(view, "shift_labels") and len(view) != len(replace(view, shift_labels=False)):
        raise ValueError("Here the steps depend on the view's shift_labels. Give --shift-labels or --no-shift-labels.")


def _first_few(indices: list[int]) -> list[int]:
    if len(indices) > _MOST_WITH_ONE_ID:
        note(f"{len(indices):,} documents have this id. These are the first {_MOST_WITH_ONE_ID}.")
    return indices[:_MOST_WITH_ONE_ID]


def _block_sizes(text: str) -> list[int]:
    sizes = text.split(",")
    if len(sizes) > 2 or not all(size.strip().isdecimal() for size in sizes):
        raise ValueError(f"--block-shuffle must be a block size, or that and the lanes, such as 256,192, not {text!r}.")
    return list(map(int, sizes))


def _batch(
    data: Any, step: int, epoch: int, rank: int | None, world_size: int, settings: dict[str, Any]
) -> dict[str, Any]:
    """Find a step's samples by asking real loaders, so that the answer cannot drift from what training saw."""
    for flag, value, least in (("--step", step, 0), ("--epoch", epoch, 0), ("--world-size", world_size, 1)):
        if value < least:
            raise ValueError(f"{flag} must be at least {least}, not {value}.")
    batch: dict[str, Any] = {}
    samples = []
    for each in range(world_size) if rank is None else [rank]:
        with BatchLoader(data, rank=each, world_size=world_size, **settings) as loader:
            if not len(loader):
                raise ValueError(f"The view has {len(data):,} samples, too few for one step. Check the settings.")
            later_epochs, within = divmod(step, len(loader))
            loader.set_epoch(epoch + later_epochs)
            batch = {"epoch": loader.epoch, "step": within, "steps_per_epoch": len(loader)}
            samples += [{"index": at, "rank": each, "row": row} for row, at in enumerate(loader.sample_ids(within))]
    return {**batch, "samples": samples}
