from typing import Annotated

import typer

from guideloom.cli._display import progress_bar, say, say_json
from guideloom.cli._options import AllowPickle, Dataset, DType, Json, Layout, StorageOptions, storage_from
from guideloom.cli._trials import Trial, try_settings
from guideloom.storage import DocumentStorage


def bench(
    dataset: Dataset,
    sequence_length: Annotated[int, typer.Option(min=0, help="Rows in a stream's window; 0 for whole records.")] = 2048,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in a batch.")] = 32,
    step_ms: Annotated[float, typer.Option(min=0, help="Pause after each batch, as a training step would.")] = 0,
    seconds: Annotated[float | None, typer.Option(min=0, help="For each setting: 1.5, or 15 for a URL.")] = None,
    cold: Annotated[bool, typer.Option("--cold", help="Evict the files from the page cache before each try.")] = False,
    dtype: DType = None,
    layout: Layout = None,
    allow_pickle: AllowPickle = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Try backends and worker settings on your own data, and print the fastest."""
    storage = storage_from(dataset, layout, dtype, allow_pickle, storage_options)
    with progress_bar("Trying settings", in_bytes=False) as progress:
        trials = try_settings(
            storage,
            sequence_length=None if isinstance(storage, DocumentStorage) else sequence_length or None,
            batch_size=batch_size,
            seconds=(15 if storage._location.is_url else 1.5) if seconds is None else seconds,
            step_seconds=step_ms / 1000,
            cold=cold,
            progress=progress,
        )
    if as_json:
        say_json([{**trial._asdict(), "options": _arguments(trial)} for trial in trials])
        return
    say(f"{'samples/s':>12}  {'read_interface':<27}loader options")
    for trial in trials:
        say(f"{trial.samples_per_second:>12,.0f}  {trial.backend:<27}{_arguments(trial)}")
    say(f"\nFastest: open_storage(..., read_interface={trials[0].backend}), and a loader with {_arguments(trials[0])}")


def _arguments(trial: Trial) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in trial.options.items())
