"""Pickling records for another process, including values that `pickle.dumps` cannot handle."""

import copyreg
import io
import pickle
import sys
from typing import Any

_NEW_TYPES = ("torch.float8", "torch.uint16", "torch.uint32", "torch.uint64")


def pickled(value: Any) -> bytes:
    """Pickle a value that may hold memoryviews, or tensors of torch's newer types, whose own pickles do not load."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=5)
    reducers = {**copyreg.dispatch_table, memoryview: reduce_memoryview}
    if torch := sys.modules.get("torch"):
        reducers[torch.Tensor] = _reduce_tensor
    pickler.dispatch_table = reducers
    pickler.dump(value)
    return stream.getvalue()


def reduce_memoryview(view: memoryview) -> tuple[Any, ...]:
    """Pickle a read-only view of plain bytes as a copy. Refuse any other view, as Python does."""
    if not view.readonly or view.format != "B" or view.ndim != 1:
        raise TypeError("cannot pickle memoryview objects")
    return memoryview, (view.tobytes(),)


def let_memoryviews_cross_processes() -> None:
    """Have multiprocessing, and so torch's workers, send memoryviews. A process that is sent one can then do so too."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(memoryview, lambda view: (_received_memoryview, reduce_memoryview(view)[1]))


def _received_memoryview(data: bytes) -> memoryview:
    let_memoryviews_cross_processes()
    return memoryview(data)


def _reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor of a newer type as integers of the same width, which are viewed as that type on arrival."""
    if not str(tensor.dtype).startswith(_NEW_TYPES):
        return tensor.__reduce_ex__(5)
    torch = sys.modules["torch"]
    return torch.Tensor.view, (tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")), tensor.dtype)
