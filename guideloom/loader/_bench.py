"""`bench`: timing a loader on a user's own data, with each backend and several worker settings."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from guideloom._core import Progress, ProgressArgument, flag, shown, whole_number
from guideloom._io import Backend
from guideloom._io.local import MmapIO, PosixPreadIO, SeekIO
from guideloom._io.remote import FsspecIO
from guideloom.loader._batch_loader import BatchLoader
from guideloom.storage import Storage, StorageSpec, spec_of, storage_from
from guideloom.views import View, shared_view
from guideloom.views.order import BlockShuffle

_ROUNDS = 3
_DEFAULT_SEQUENCE_LENGTH = 2048
_WORKER_OPTIONS: list[dict[str, Any]] = [
    {},
    {"prefetch": 32},
    {"num_workers": 2, "prefetch": 32},
    {"num_workers": 8, "prefetch": 32},
    {"num_workers": 2, "prefetch": 32, "parallel_method": "process"},
]


@dataclass(frozen=True)
class BenchTrial:
    """The speed of one setting. `backend` spells a `read_interface`, and `options` are arguments of the loader."""

    backend: str
    options: dict[str, Any]
    samples_per_second: float


class _BenchCase(NamedTuple):
    backend: str
    options: dict[str, Any]
    make_loader: Callable[[], BatchLoader]


def bench(
    data: Storage[Any, Any] | View[Any],
    *,
    sequence_length: int | None = None,
    batch_size: int = 32,
    step_seconds: float = 0,
    seconds: float | None = None,
    cold: bool = False,
    progress: ProgressArgument = None,
) -> list[BenchTrial]:
    """Run a shuffled `BatchLoader` with each backend and several worker settings. Return the trials, fastest first.

    Args:
        data: A storage or a view. A view has its own backends, so only the workers vary.
        sequence_length: For a stream's storage, the rows in a window: 2,048 by default, or 0 for whole records.
        batch_size: The samples in a batch.
        step_seconds: A pause after each batch, as a training step would make.
        seconds: The time for each setting: by default 1.5, or 15 for data at a URL.
        cold: Whether a storage's files are evicted from the page cache before each try. Linux only.
        progress: By default, a bar is drawn on a terminal or in a notebook. False draws none. A function is called
            instead, with the tries done and their total.
    """
    batch_size = whole_number("batch_size", batch_size, 1)
    cold = flag("cold", cold)
    for name, duration in (("step_seconds", step_seconds), ("seconds", seconds or 0)):
        if not isinstance(duration, Real) or not 0 <= duration < math.inf:
            raise ValueError(f"{name} must be a number from 0 up, not {duration!r}.")
    if isinstance(data, Storage):
        spec = spec_of(data)
        is_remote = spec.location.is_url
        settings = _storage_settings(spec, sequence_length, batch_size, cold)
    elif isinstance(data, View):
        if cold or sequence_length is not None:
            raise ValueError("sequence_length and cold are for a storage. With a view, leave them out.")
        info = shared_view(data).info
        is_remote = info.is_remote
        make_loader = partial(BatchLoader, data, local_batch_size=batch_size, shuffle=not info.staged, world_size=1)
        settings = [_BenchCase("default", options, partial(make_loader, **options)) for options in _WORKER_OPTIONS]
    else:
        raise TypeError(f"data must be a storage or a view, not {type(data).__name__}. For a path, use open_storage.")
    if seconds is None:
        seconds = 15 if is_remote else 1.5
    with shown(progress, "Trying settings", in_bytes=False) as progress:
        rates = _median_rates(settings, seconds, step_seconds, progress)
    trials = [
        BenchTrial(setting.backend, dict(setting.options), batch_size * rate)
        for setting, rate in zip(settings, rates, strict=True)
    ]
    return sorted(trials, key=lambda trial: -trial.samples_per_second)


def _storage_settings(spec: StorageSpec, sequence_length: int | None, batch_size: int, cold: bool) -> list[_BenchCase]:
    if cold and (spec.location.is_url or not hasattr(os, "posix_fadvise")):
        raise ValueError("--cold needs local files on Linux. Leave it out.")
    if spec.kind == "documents" or sequence_length == 0:
        sequence_length = None
    elif sequence_length is None:
        sequence_length = _DEFAULT_SEQUENCE_LENGTH

    def make_loader(backend: Backend, options: dict[str, Any]) -> BatchLoader:
        if cold:
            _evict_from_page_cache(spec)
        storage = storage_from(replace(spec, backend=backend))
        return BatchLoader.from_storage(
            storage, sequence_length=sequence_length, local_batch_size=batch_size, world_size=1, **options
        )

    choices = _remote_backends() if spec.location.is_url else _local_backends()
    return [_BenchCase(name, options, partial(make_loader, backend, options)) for name, backend, options in choices]


def _local_backends() -> Iterator[tuple[str, Backend, dict[str, Any]]]:
    for kind, workers in product((MmapIO, PosixPreadIO, SeekIO), _WORKER_OPTIONS):
        if kind.is_supported():
            yield repr(kind()), kind(), {"shuffle": True, **workers}


def _remote_backends() -> Iterator[tuple[str, Backend, dict[str, Any]]]:
    for concurrency, shuffle, workers in product((64, 256), (True, BlockShuffle()), _WORKER_OPTIONS[:2]):
        yield f"FsspecIO(concurrency={concurrency})", FsspecIO(concurrency=concurrency), {"shuffle": shuffle, **workers}


def _evict_from_page_cache(spec: StorageSpec) -> None:
    with closing(spec.open_shards()) as shards:
        parts = shards.table.parts.values()
    for path in (part.path(file) for part in parts for file in part.sizes.nonzero()[0].tolist()):
        with suppress(FileNotFoundError), open(path, "rb") as stream:  # The trial itself names a missing file.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _median_rates(settings: list[_BenchCase], seconds: float, step_seconds: float, progress: Progress) -> list[float]:
    """Run each setting for about `seconds` in all, and return its steps per second.

    The settings take turns, each time in another epoch, so that none profits from what another left in a cache.
    """
    rates: list[float] = []
    for turn, setting in enumerate(settings * _ROUNDS):
        with setting.make_loader() as loader:
            loader.load_state_dict(loader.state_dict())  # A trial is no new run, whose design would be checked.
            loader.set_epoch(turn)
            rates.append(_steps_per_second(loader, seconds / _ROUNDS, step_seconds))
        progress(turn + 1, _ROUNDS * len(settings))
    return [float(np.median(rates[number :: len(settings)])) for number in range(len(settings))]


def _steps_per_second(loader: BatchLoader, seconds: float, step_seconds: float) -> float:
    """Count from the request for the first batch: settings that download much in advance must pay for that."""
    steps = 0
    start = time.perf_counter()
    while True:
        for _ in loader:
            steps += 1
            if step_seconds:
                time.sleep(step_seconds)
            elapsed = time.perf_counter() - start
            if elapsed > seconds:
                return steps / elapsed
