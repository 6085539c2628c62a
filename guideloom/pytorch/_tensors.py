"""Arrays into tensors, and tensors onto a device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from guideloom.engine._collate import map_leaves
from guideloom.engine._streams import marking_last

_WIDENED = frozenset(map(np.dtype, ("i2", "u2", "i4", "u4")))


def to_tensors(batch: Any) -> Any:
    """Turn a stacked batch's arrays of numbers into tensors. Lists of ragged samples stay as they are."""
    if type(batch) is dict:
        return {key: to_tensors(value) for key, value in batch.items()}
    if not isinstance(batch, np.ndarray):
        return map_leaves(to_tensors, batch) if isinstance(batch, tuple) else batch
    dtype = batch.dtype
    if dtype in _WIDENED:  # Embeddings and losses take int64, and torch has few kernels for unsigned types.
        return torch.from_numpy(batch.astype(np.int64))
    if dtype.names:
        return {name: to_tensors(batch[name].copy()) for name in dtype.names}
    if dtype.kind not in "biufc":
        return batch
    return torch.from_numpy(batch) if dtype.isnative else to_tensors(batch.astype(dtype.newbyteorder("=")))


def choose_device(device: torch.device | None) -> torch.device:
    """Name the device in full. Call this on the training thread: the current device is each thread's own."""
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is '{device}', but torch finds no CUDA device. Pass device='cpu', or leave it out.")
    return torch.device("cuda", torch.cuda.current_device()) if device == torch.device("cuda") else device


def pinned(batch: Any, device: torch.device) -> Any:
    def pin(value: Any) -> Any:
        on_host = not isinstance(value, torch.Tensor) or value.device.type == "cpu"
        return value.pin_memory() if on_host and hasattr(value, "pin_memory") else value

    with torch.cuda.device(device):  # Or a worker thread would open a context on GPU 0 from every rank.
        return map_leaves(pin, batch, into_lists=True)


def _move(batch: Any, device: torch.device, moved: list[torch.Tensor]) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            moved.append(value.to(device, non_blocking=device.type == "cuda"))
            return moved[-1]
        if hasattr(value, "keys") and hasattr(value, "to"):  # Such as a tokenizer's BatchEncoding.
            value = value.to(device)
            moved.extend(item for item in value.values() if isinstance(item, torch.Tensor))
        return value

    return map_leaves(move, batch, into_lists=True)


def place(batches: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """Move batches to a device. On CUDA, each is copied on a side stream while the one before it is in use."""
    if device.type != "cuda":
        return (_move(batch, device, []) for batch in batches)
    side = torch.cuda.Stream(device)

    def begin(batch: Any) -> Callable[[], Any]:
        moved: list[torch.Tensor] = []
        with torch.cuda.stream(side):
            batch = _move(batch, device, moved)
        copied = side.record_event()

        def deliver() -> Any:
            stream = torch.cuda.current_stream(device)
            stream.wait_event(copied)
            for tensor in moved:
                tensor.record_stream(stream)  # Or its memory could go to the next copy while kernels still read it.
            return batch

        return deliver

    return (deliver() for deliver, _ in marking_last(begin(batch) for batch in batches))  # That reads one ahead.
