"""Types that NumPy does not handle by itself: the small floats, and the arrays of torch and JAX.

The small floats are bfloat16 and the float8 types, which NumPy gets from ml_dtypes. `dtype.kind` cannot identify them:
most have the kind "V", like raw bytes, and one has the kind "f".
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
SMALL_FLOATS = frozenset({"bfloat16", *(f"float8_{name}" for name in _FLOAT8)})


def is_small_float(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ in SMALL_FLOATS


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or is_small_float(dtype)


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuc" or is_float(dtype)


def as_dtype(given: DTypeLike) -> np.dtype[Any]:
    """Convert as `np.dtype` does, but also accept the names of the small floats."""
    try:
        return np.dtype(given)
    except TypeError:
        import ml_dtypes  # noqa: F401 (Importing it tells NumPy the names.)
    return np.dtype(given)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name under which a dtype without fields is stored."""
    return dtype.type.__name__ if is_small_float(dtype) else dtype.str


def is_tensor(value: Any) -> bool:
    """Say whether a value is a torch tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> NDArray[Any]:
    """Convert as `np.asarray` does, but also tensors that are small floats, need gradients or lie on another device."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        return np.asarray(list(map(as_array, value)))
    if not is_tensor(value):
        return np.asarray(value)
    name = str(value.dtype).removeprefix("torch.")
    if name not in SMALL_FLOATS:
        return np.asarray(value.numpy(force=True))
    bits = getattr(sys.modules["torch"], f"int{8 * value.element_size()}")
    return np.asarray(value.detach().resolve_neg().view(bits).numpy(force=True)).view(as_dtype(name))
