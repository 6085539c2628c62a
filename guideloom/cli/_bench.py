"""`guideloom bench`: trying backends and worker settings on a user's own data."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from copy import copy
from functools import partial
from itertools import product
from typing import Annotated, Any, NamedTuple

import typer

from guideloom._core import progress_bar
from guideloom._core.kernels import KERNELS
from guideloom._io.local import MmapIO, PosixPreadIO, SeekIO
from guideloom._io.remote import FsspecIO
from guideloom.cli._display import say, say_json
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
from guideloom.loader import BatchLoader
from guideloom.storage import Storage
from guideloom.views import shared_view
from guideloom.views.order import BlockShuffle
from guideloom.views.recipes import load_recipe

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


class _Candidate(NamedTuple):
    backend: str
    options: dict[str, Any]
    loader: Callable[[], BatchLoader]


def _settings(storage: Storage[Any, Any]) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    if storage._location.is_url:
        for concurrency, shuffle, workers in product((64, 256), (True, BlockShuffle()), _WORKERS[:2]):
            backend = FsspecIO(concurrency=concurrency)
            yield f"FsspecIO(concurrency={concurrency})", backend, {"shuffle": shuffle, **workers}
    else:
        for kind, workers in product((MmapIO, PosixPreadIO, SeekIO), _WORKERS):
            if kind.is_supported():
                yield repr(kind()), kind(), {"shuffle": True, **workers}


def _storage_candidates(
    storage: Storage[Any, Any], sequence_length: int | None, batch_size: int, cold: bool
) -> list[_Candidate]:
    if cold and (storage._location.is_url or not hasattr(os, "posix_fadvise")):
        raise ValueError("--cold needs local files on Linux. Leave it out.")

    def loader(backend: Any, options: dict[str, Any]) -> BatchLoader:
        tried = copy(storage)
        tried.read_interface = backend
        if cold:
            _evict(storage)
        return BatchLoader.from_storage(
            tried, sequence_length=sequence_length, local_batch_size=batch_size, world_size=1, **options
        )

    return [
        _Candidate(name, options, partial(loader, backend, options)) for name, backend, options in _settings(storage)
    ]


def _recipe_candidates(view: Any, batch_size: int) -> list[_Candidate]:
    """A recipe has its own views and backends, so only the workers vary."""
    loader = partial(
        BatchLoader, view, local_batch_size=batch_size, shuffle=not shared_view(view).info.staged, world_size=1
    )
    return [_Candidate("default", options, partial(loader, **options)) for options in _WORKERS]


def _try_each(candidates: list[_Candidate], batch_size: int, seconds: float, step_seconds: float) -> list[Trial]:
    """Run every candidate for about `seconds` in all, and return them fastest first.

    They take turns, each time in another epoch, so that none profits from what another left in a cache.
    """
    rates: list[list[float]] = [[] for _ in candidates]
    with progress_bar("Trying settings", in_bytes=False) as progress:
        for turn in range(_ROUNDS * len(candidates)):
            with candidates[turn % len(candidates)].loader() as loader:
                loader.load_state_dict(loader.state_dict())  # A trial is no new run, whose design would be checked.
                loader.set_epoch(turn)
                steps = _steps_per_second(loader, seconds / _ROUNDS, step_seconds)
            rates[turn % len(candidates)].append(batch_size * steps)
            progress(turn + 1, _ROUNDS * len(candidates))
    trials = [
        Trial(each.backend, each.options, statistics.median(own)) for each, own in zip(candidates, rates, strict=True)
    ]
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
        view = load_recipe(dataset, trust=trust, storage_options=storage_options_from(storage_options))
        candidates, is_remote = _recipe_candidates(view, batch_size), shared_view(view).info.is_remote
    else:
        storage = storage_from(dataset, layout, dtype, allow_pickle, storage_options)
        length = None if storage._kind == "documents" else 2048 if sequence_length is None else sequence_length or None
        candidates, is_remote = _storage_candidates(storage, length, batch_size, cold), storage._location.is_url
    seconds = (15 if is_remote else 1.5) if seconds is None else seconds
    trials = _try_each(candidates, batch_size, seconds, step_ms / 1000)
    if as_json:
        say_json([{**trial._asdict(), "options": _arguments(trial), "kernels": KERNELS} for trial in trials])
        return
    say(f"{'samples/s':>12}  {'read_interface':<27}loader options")
    for trial in trials:
        say(f"{trial.samples_per_second:>12,.0f}  {trial.backend:<27}{_arguments(trial)}")
    say(f"\nKernels: {KERNELS}")
    opening = "" if is_recipe(dataset) else f"open_storage(..., read_interface={trials[0].backend}), and "
    say(f"Fastest: {opening}a loader with {_arguments(trials[0]) or 'no workers'}")


def _arguments(trial: Trial) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in trial.options.items())
