"""What Lightning and Accelerate need from a loader that they have not rebuilt. Neither library is imported here.

Lightning counts an epoch's batches itself, and reads ahead of a loader that has no length. It tells the loader nothing
of either, so the loader looks at who is calling it. The tests run against the real library.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from guideloom._core import calling_frames
from guideloom.errors import CheckpointError


class EpochSetter(NamedTuple):
    """Stands where Lightning, and loops written for `DistributedSampler`, look for `set_epoch`."""

    set_epoch: Callable[[int], None]


def _lightning_callers(module: str) -> Iterator[Any]:
    """Yield the frames of one of Lightning's modules that led to this call."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if package in sys.modules:
            yield from calling_frames(f"{package}.{module}")


def lightning_is_calling() -> bool:
    """Say whether Lightning's `Trainer` is using the loader, and not the user's own code within one of its hooks."""
    return any(_lightning_callers("utilities.combined_loader"))


def lightning_is_evaluating() -> bool:
    return lightning_is_calling() and any(_lightning_callers("loops.evaluation_loop"))


def lightnings_ranks() -> tuple[int, int] | None:
    """Return the data-parallel rank and size that Lightning's `Trainer` would give a sampler, if it is at work."""
    trainer = next((frame.f_locals["self"] for frame in _lightning_callers("trainer.trainer")), None)
    ranks = trainer and trainer.distributed_sampler_kwargs
    return (ranks["rank"], ranks["num_replicas"]) if ranks else None


def lightning_resumes_within_an_epoch() -> bool:
    """Say whether Lightning is restoring the loader, and will go on with its own count of the epoch's batches."""
    loop = _loop_setting_up()
    return loop is not None and loop.restarting and not loop.epoch_loop.batch_progress.is_last_batch


def _loop_setting_up() -> Any:
    """Return Lightning's fit loop, if it is preparing its training loaders."""
    frames = _lightning_callers("loops.fit_loop") if lightning_is_calling() else ()
    return next((frame.f_locals["self"] for frame in frames if frame.f_code.co_name == "setup_data"), None)


def catch_up_with_lightning(loader: Any, set_epoch: Callable[[int], None]) -> None:
    """Move an unused loader to the epoch that Lightning is about to begin.

    Lightning does not load the states in a checkpoint from an epoch's end, and it reads before it sets the epoch.
    """
    loop = _loop_setting_up()
    if loop is None or loop.restarting or not loop.epoch_progress.current.processed:
        return
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    states = loop._combined_loader_states_to_load if getattr(loop, "is_resuming", False) else []
    if loader in stateful and len(states) == len(stateful):
        with suppress(CheckpointError):  # Between two epochs, a run may change its data.
            loader.load_state_dict(states[stateful.index(loader)])
            return
    set_epoch(loop.epoch_progress.current.processed)


class ReadAheadWatch(Iterator[Any]):
    """Passes batches on to Lightning. If Lightning reads one batch ahead, `before_read` is called before each read.

    The loader's position at that moment is the one after the batch that Lightning is about to train on.
    """

    def __init__(self, batches: Iterator[Any], before_read: Callable[[], None]) -> None:
        self._batches = batches
        self._before_read = before_read
        self._reads_ahead: bool | None = None

    def __next__(self) -> Any:
        if self._reads_ahead is None:  # If Lightning does, it takes the first batch as it makes its iterator.
            callers = _lightning_callers("loops.fetchers")
            self._reads_ahead = any(frame.f_code.co_name == "__iter__" for frame in callers)
        if self._reads_ahead:
            self._before_read()
        return next(self._batches)


class _EndedLoader:
    """Accelerate's `accumulate` ends an update when the latest loader that it knows of is at its last batch."""

    end_of_dataloader = True
    remainder = -1  # No samples were added to fill the batch, so `gather_for_metrics` must remove none.


_ENDED_LOADER = _EndedLoader()


def accelerate_is_accumulating() -> bool:
    """Say whether Accelerate accumulates gradients, and so must be told of an epoch's last batch."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.GradientState._shared_state) and state.GradientState().num_steps > 1


def tell_accelerate(is_last_batch: bool) -> None:
    """Say whether the batch in use is an epoch's last. At all other times, Accelerate sees only its own loaders."""
    gradients = sys.modules["accelerate.state"].GradientState()
    gradients._remove_dataloader(_ENDED_LOADER)
    if is_last_batch:
        gradients._add_dataloader(_ENDED_LOADER)


class AccumulatedBatches(Iterator[Any]):
    """Passes batches on, and has Accelerate see the epoch's end from the last batch until the loop ends."""

    def __init__(self, batches: Any, is_finished: Callable[[], bool]) -> None:
        self._batches = batches
        self._is_finished = is_finished
        self._has_told = False

    def __next__(self) -> Any:
        tell_accelerate(is_last_batch=False)
        self._has_told = False
        batch = next(self._batches)
        if self._is_finished():
            tell_accelerate(is_last_batch=True)
            self._has_told = True
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)

    def __del__(self) -> None:
        if self._has_told and "accelerate.state" in sys.modules:
            tell_accelerate(is_last_batch=False)
