"""Batches as tensors, on the device, and `Trainer` for transformers. This needs the `torch` extra."""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names, require

require("torch", "torch")

from guideloom.pytorch._loader import StatefulDataLoader  # noqa: E402
from guideloom.pytorch._tensors import choose_device, pinned, to_tensors  # noqa: E402

if TYPE_CHECKING:
    from guideloom.pytorch._resumable import resumable as resumable
    from guideloom.pytorch._trainer import Trainer as Trainer
else:
    __getattr__ = lazy_names(__name__, {"Trainer": "_trainer", "resumable": "_resumable"})

__all__ = ["StatefulDataLoader"]  # Without the trainers, so that `import *` does not need transformers.
