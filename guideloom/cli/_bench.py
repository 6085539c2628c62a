"""`guideloom bench`: trying backends and worker settings on a user's own data."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from copy import copy
from itertools import product
from typing import Annotated, Any, NamedTuple

import typer

from guideloom._kernels import KERNELS
from guideloom.cli._display import progress_bar, say, say_json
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
from guideloom.cli._recipe import is_recipe
from guideloom.dataset import load_recipe, shared_view
from guideloom.io import FsspecIO, MmapIO, PosixPreadIO, SeekIO
from guideloom.loader import BatchLoader
from guideloom.shuffle import BlockShuffle
from guideloom.storage import Storage

_ROUNDS = 3
_WORKERS: list[dict[str, Any]] = [
    {},
    {"prefetch": 32},
    {"num_workers": 2, "prefetch": 32},
    {"num_workers": 8, "prefetch": 32},
    {"num_workers": 2, "prefetch": 32, "parallel_method": "process"},
]


class Trial(NamedTuple):
    backend: str
    options: dict[str, Any]
    samples_per_second: float


def _candidates(storage: Storage[Any, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    if storage._location.is_url:
        for concurrency, shuffle, workers in product((64, 256), (True, BlockShuffle()), _WORKERS[:2]):
            backend = FsspecIO(concurrency=concurrency)
            yield f"FsspecIO(concurrency={concurrency})", backend, {"shuffle": shuffle, **workers}
    else:
        for kind, workers in product((MmapIO, PosixPreadIO, SeekIO), _WORKERS):
            if kind.is_supported():
                yield repr(kind()), kind(), {"shuffle": True, **workers}


def _try_settings(
    storage: Storage[Any, Any],
    *,
    sequence_length: int | None,
    batch_size: int,
    seconds: float,
    step_seconds: float,
    cold: bool,
    progress: Callable[[int, int], None],
) -> list[Trial]:
    """Run every candidate for about `seconds` in all, and return them fastest first.

    They take turns, each time in a new order of samples, so that none profits from what another left in a cache.
    """
    if cold and (storage._location.is_url or not hasattr(os, "posix_fadvise")):
        raise ValueError("--cold needs local files on Linux. Leave it out.")
    candidates = list(_candidates(storage))
    rates: list[list[float]] = [[] for _ in candidates]
    for turn in range(_ROUNDS * len(candidates)):
        _, backend, options = candidates[turn % len(candidates)]
        tried = copy(storage)
        tried.read_interface = backend
        if cold:
            _evict(storage)
        fixed: dict[str, Any] = {"local_batch_size": batch_size, "shuffle_seed": turn, "world_size": 1}
        with BatchLoader.from_storage(tried, sequence_length=sequence_length, **fixed, **options) as loader:
            steps = _steps_per_second(loader, seconds / _ROUNDS, step_seconds)
        rates[turn % len(candidates)].append(batch_size * steps)
        progress(turn + 1, _ROUNDS * len(candidates))
    return _ranked([(name, options) for name, _, options in candidates], rates)


def _ranked(settings: list[tuple[str, dict[str, Any]]], rates: list[list[float]]) -> list[Trial]:
    trials = [Trial(*setting, statistics.median(own)) for setting, own in zip(settings, rates, strict=True)]
    return sorted(trials, key=lambda trial: -trial.samples_per_second)


def _steps_per_second(loader: BatchLoader, seconds: float, step_seconds: float) -> float:
    """Count from the request for the first batch: settings that download much in advance must pay for that."""
    steps, start = 0, time.perf_counter()
    while True:
        for _ in loader:
            steps += 1
            if step_seconds:
                time.sleep(step_seconds)
            if (elapsed := time.perf_counter() - start) > seconds:
                return steps / elapsed


def _evict(storage: Storage[Any, Any]) -> None:
    with closing(storage._open()) as decoder:
        parts = decoder.shards.table.parts.values()
    for path in (part.path(file) for part in parts for file in part.sizes.nonzero()[0].tolist()):
        with suppress(FileNotFoundError), open(path, "rb") as stream:  # The trial itself names a missing file.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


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
    trust: Annotated[bool, typer.Option("--trust", help="Import and run the functions that a recipe names.")] = False,
    storage_options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Try backends and worker settings on your own data, and print the fastest."""
    if is_recipe(dataset):
        if cold:
            raise ValueError("--cold is for one dataset. Leave it out.")
        view = load_recipe(dataset, trust=trust, storage_options=storage_options_from(storage_options))
        _bench_recipe(view, batch_size, 1.5 if seconds is None else seconds, step_ms / 1000, as_json)
        return
    storage = storage_from(dataset, layout, dtype, allow_pickle, storage_options)
    with progress_bar("Trying settings", in_bytes=False) as progress:
        trials = _try_settings(
            storage,
            sequence_length=None if storage._kind == "documents" else sequence_length or None,
            batch_size=batch_size,
            seconds=(15 if storage._location.is_url else 1.5) if seconds is None else seconds,
            step_seconds=step_ms / 1000,
            cold=cold,
            progress=progress,
        )
    if as_json:
        _say_as_json(trials)
        return
    say(f"{'samples/s':>12}  {'read_interface':<27}loader options")
    for trial in trials:
        say(f"{trial.samples_per_second:>12,.0f}  {trial.backend:<27}{_arguments(trial)}")
    say(f"\nKernels: {KERNELS}")
    say(f"Fastest: open_storage(..., read_interface={trials[0].backend}), and a loader with {_arguments(trials[0])}")


def _bench_recipe(view: Any, batch_size: int, seconds: float, step_seconds: float, as_json: bool) -> None:
    """A recipe has its own views and backends, so only the workers vary."""
    rates: list[list[float]] = [[] for _ in _WORKERS]
    for turn in range(_ROUNDS * len(_WORKERS)):
        options = _WORKERS[turn % len(_WORKERS)]
        shuffle = not shared_view(view).info.staged
        with BatchLoader(view, local_batch_size=batch_size, shuffle=shuffle, world_size=1, **options) as loader:
            loader.set_epoch(turn)  # So that no setting profits from what another left in a cache.
            rates[turn % len(_WORKERS)].append(batch_size * _steps_per_second(loader, seconds / _ROUNDS, step_seconds))
    trials = _ranked([("default", options) for options in _WORKERS], rates)
    if as_json:
        _say_as_json(trials)
        return
    say(f"{'samples/s':>12}  loader options")
    for trial in trials:
        say(f"{trial.samples_per_second:>12,.0f}  {_arguments(trial)}")


def _say_as_json(trials: list[Trial]) -> None:
    say_json([{**trial._asdict(), "options": _arguments(trial), "kernels": KERNELS} for trial in trials])


def _arguments(trial: Trial) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in trial.options.items())
