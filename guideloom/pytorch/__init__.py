"""Batches as tensors, on the device, and `Trainer` for transformers. This needs the `torch` extra."""

from typing import TYPE_CHECKING, Any

from guideloom._support import require

require("torch", "torch")

from guideloom.pytorch._loader import StatefulDataLoader  # noqa: E402

if TYPE_CHECKING:
    from guideloom.pytorch._trainer import Trainer as Trainer

__all__ = ["StatefulDataLoader"]  # Without Trainer, so that `import *` does not need transformers.


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from guideloom.pytorch._trainer import Trainer

    return Trainer
