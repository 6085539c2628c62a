"""Pickles that may hold tensors of any type."""

import copyreg
import io
import pickle
import sys
from typing import Any

_NEW_TYPES = ("torch.float8", "torch.uint16", "torch.uint32", "torch.uint64")


def pickled(value: Any) -> bytes:
    """Do what `pickle.dumps` does, also for tensors of torch's newer types, whose own pickles cannot be loaded."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=5)
    if torch := sys.modules.get("torch"):
        pickler.dispatch_table = {**copyreg.dispatch_table, torch.Tensor: _reduce_tensor}
    pickler.dump(value)
    return stream.getvalue()


def _reduce_tensor(tensor: Any) -> Any:
    if not str(tensor.dtype).startswith(_NEW_TYPES):
        return tensor.__reduce_ex__(5)
    torch = sys.modules["torch"]
    return torch.Tensor.view, (tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")), tensor.dtype)
