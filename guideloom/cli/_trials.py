"""Trying backends and worker settings on a user's own data."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from copy import copy
from itertools import product
from typing import Any, NamedTuple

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


def try_settings(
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
    trials = [
        Trial(name, options, statistics.median(own)) for (name, _, options), own in zip(candidates, rates, strict=True)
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
