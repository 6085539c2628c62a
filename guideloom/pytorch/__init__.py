"""Batches as tensors, on the device, and adapters for trainers. This needs the `torch` extra.

Start with `_stateful_loader.py`. The adapter for a trainer library is a module or a folder here, such as
`huggingface/`, and is imported only when it is used.
"""

from typing import TYPE_CHECKING

from guideloom._core import lazy_names, require

require("torch", "torch")

from guideloom.pytorch._stateful_loader import StatefulDataLoader  # noqa: E402
from guideloom.pytorch._tensors import choose_device, pinned, to_tensors  # noqa: E402

if TYPE_CHECKING:
    from guideloom.pytorch.huggingface import Trainer as Trainer
    from guideloom.pytorch.huggingface import resumable as resumable
else:
    __getattr__ = lazy_names(__name__, {"Trainer": "huggingface", "resumable": "huggingface"})

__all__ = ["StatefulDataLoader"]  # Without the trainers, so that `import *` does not need transformers.
