"""Arrays into tensors, and tensors onto a device.

A batch is whatever a `collate_fn` may return: mappings, dataclasses, tuples and lists, nested in any way.
"""

import dataclasses
import os
from collections import UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from copy import copy
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from guideloom._core import is_small_float, map_leaves, rebuild
from guideloom._core.workers import on_worker_thread
from guideloom.loader.engine import marking_last
from guideloom.storage.reading import WIDENED

_INT64 = np.dtype(np.int64)
_SEQUENCES = (tuple, list, deque, UserList)


def to_tensors(batch: Any, widen: bool = True) -> Any:
    """Turn a stacked batch's arrays of numbers into tensors. Lists of ragged samples stay as they are."""
    if type(batch) is dict:
        return {key: to_tensors(value, widen) for key, value in batch.items()}
    if not isinstance(batch, np.ndarray):
        return map_leaves(partial(to_tensors, widen=widen), batch) if isinstance(batch, tuple) else batch
    dtype = batch.dtype
    if dtype is _INT64:
        return torch.from_numpy(batch)
    if widen and dtype in WIDENED:  # Embeddings and losses take int64, and torch has few kernels for unsigned types.
        return torch.from_numpy(batch.astype(np.int64))
    if dtype.names:
        return {name: to_tensors(batch[name].copy(), widen) for name in dtype.names}
    if is_small_float(dtype):
        own = getattr(torch, dtype.name, None)  # Torch lacks a few of the float8 types.
        return batch if own is None else torch.from_numpy(batch.view(f"i{dtype.itemsize}")).view(own)
    if dtype.kind not in "biufc":
        return batch
    return torch.from_numpy(batch) if dtype.isnative else to_tensors(batch.astype(dtype.newbyteorder("=")), widen)


def choose_device(device: torch.device | None) -> torch.device:
    """Name the device in full. Call this on the training thread: the current device is each thread's own."""
    torch.get_num_threads()  # This settles the caller's own number, before a worker thread lowers the default.
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is '{device}', but torch finds no CUDA device. Pass device='cpu', or leave it out.")
    return _current_gpu() if device == torch.device("cuda") else device


def _current_gpu() -> torch.device:
    """Every process starts on GPU 0, so only another GPU was chosen on purpose. Otherwise take the local rank's."""
    index = torch.cuda.current_device()
    local_rank = os.environ.get("LOCAL_RANK", "")
    if index == 0 and local_rank.isdecimal() and int(local_rank) < torch.cuda.device_count():
        index = int(local_rank)
    return torch.device("cuda", index)


def pinned(batch: Any, device: torch.device) -> Any:
    """Put a batch in page-locked memory. As in torch's loader, whatever has a `pin_memory` method pins itself."""

    def pin(value: Any) -> Any:
        on_host = not isinstance(value, torch.Tensor) or value.device.type == "cpu"
        return value.pin_memory() if on_host else value

    if on_worker_thread() and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # For this thread, as in torch's loader, so that a copy does not take all cores.
    with torch.cuda.device(device):  # Otherwise a worker thread would open a context on GPU 0 from every rank.
        return _map_having("pin_memory", pin, batch)


def _move(batch: Any, device: torch.device) -> Any:
    """Move a batch to a device. As in Lightning, whatever has a `to` method moves itself."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, non_blocking=device.type == "cuda")
        moved = value.to(device)
        return value if moved is None else moved

    return _map_having("to", move, batch)


def _hides_memory(leaf: Any) -> bool:
    """Say whether moving this takes memory that `record_stream` cannot reach, as in a sparse tensor or a graph."""
    if isinstance(leaf, torch.Tensor):
        return leaf.layout != torch.strided or leaf.is_nested
    return _has_method(leaf, "to")


@cache
def _side_stream(device: torch.device) -> Any:
    """Keep one stream for each device, since memory that a stream has freed serves only that stream."""
    return torch.cuda.Stream(device)


def on_device(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Move batches to a device. On CUDA, each is copied on a side stream while the batch before is in use."""
    if device.type != "cuda":
        return (_move(batch, device) for batch in batches)
    side = _side_stream(device)

    def begin(batch: Any) -> Callable[[], Any]:
        if any(map(_hides_memory, _leaves(batch))):
            return lambda: _move(batch, device)  # When it is due, on the stream that will use it.
        # Leaving a stream goes back to the current device, and would open a context there if it is another device.
        with torch.cuda.device(device), torch.cuda.stream(side):
            moved = _move(batch, device)
        copied = side.record_event()

        def deliver() -> Any:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(copied)
            for leaf in _leaves(moved):
                if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                    leaf.record_stream(stream)  # Otherwise the next copy could reuse memory that kernels still read.
            return moved

        return deliver

    return (deliver() for deliver, _ in marking_last(begin(batch) for batch in batches))  # That reads one ahead.


def _has_method(value: Any, name: str) -> bool:
    return callable(getattr(type(value), name, None))


def _leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in a batch that is not a container."""
    contents = _contents(batch)
    if contents is None:
        yield batch
    else:
        for value in contents.values():
            yield from _leaves(value)


def _map_having(method: str, function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to the outermost parts of a batch that have this method. Containers keep their types."""
    if _has_method(batch, method):
        return function(batch)
    contents = _contents(batch) or {}
    mapped = {key: _map_having(method, function, value) for key, value in contents.items()}
    return batch if all(mapped[key] is value for key, value in contents.items()) else _copy_with(batch, mapped)


def _contents(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, index or field name, or None if this is no container."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _copy_with(container: Any, contents: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return rebuild(container, list(contents.values()))
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        try:
            return type(container)(contents)  # type: ignore[call-arg]
        except TypeError:  # It is not made from a dict. Torch's loader then gives a plain dict too.
            return contents
    result: Any = copy(container)  # This keeps its other attributes, such as the offsets of a BatchEncoding.
    for key, value in contents.items():
        if isinstance(container, (MutableMapping, *_SEQUENCES)):
            result[key] = value
        else:
            object.__setattr__(result, key, value)  # A dataclass may be frozen.
    return result
