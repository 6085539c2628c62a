"""The command `bench`."""

from typing import Annotated

import typer

from guideloom import KERNELS, BenchTrial, load_recipe
from guideloom import bench as run_trials
from guideloom.cli._display import say, say_json
from guideloom.cli._options import (
    AllowPickle,
    Dataset,
    DType,
    Json,
    Layout,
    StorageOptions,
    storage_from_options,
    storage_options_from,
)
from guideloom.cli._recipe import is_recipe


def bench(
    dataset: Dataset,
    sequence_length: Annotated[
        int | None, typer.Option(min=0, help="Rows in a stream's window (2048); 0 for whole records.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 32,
    step_ms: Annotated[float, typer.Option(min=0, help="Pause after each batch, as a training step would.")] = 0,
    seconds: Annotated[float | None, typer.Option(min=0, help="For each setting: 1.5, or 15 for a URL.")] = None,
    cold: Annotated[bool, typer.Option("--cold", help="Evict the files from the page cache before each try.")] = False,
    dtype: DType = None,
    layout: Layout = None,
    allow_pickle: AllowPickle = False,
    trust: Annotated[bool, typer.Option("--trust", help="Import and run the functions that a recipe names.")] = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Try backends and worker settings on your own data, and print the fastest."""
    if is_recipe(dataset):
        if cold or allow_pickle or (sequence_length, dtype, layout) != (None, None, None):
            raise ValueError(
                "A recipe has its own views. Leave out --sequence-length, --dtype, --layout, --allow-pickle and --cold."
            )
        data = load_recipe(dataset, trust=trust, storage_options=storage_options_from(storage_options))
    else:
        data = storage_from_options(dataset, layout, dtype, allow_pickle, storage_options)
    trials = run_trials(
        data,
        sequence_length=sequence_length,
        batch_size=batch_size,
        step_seconds=step_ms / 1000,
        seconds=seconds,
        cold=cold,
    )
    if as_json:
        say_json([{**vars(trial), "options": _arguments(trial), "kernels": KERNELS} for trial in trials])
        return
    say(f"{'samples/s':>12}  {'read_interface':<27}loader options")
    for trial in trials:
        say(f"{trial.samples_per_second:>12,.0f}  {trial.backend:<27}{_arguments(trial)}")
    say(f"\nKernels: {KERNELS}")
    opening = "" if is_recipe(dataset) else f"open_storage(..., read_interface={trials[0].backend}), and "
    say(f"Fastest: {opening}a loader with {_arguments(trials[0]) or 'no workers'}")


def _arguments(trial: BenchTrial) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in trial.options.items())
