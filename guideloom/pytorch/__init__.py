"""Batches as tensors, on the device. This needs the `torch` extra."""

from guideloom._support import require

require("torch", "torch")

from guideloom.pytorch._loader import StatefulDataLoader  # noqa: E402

__all__ = ["StatefulDataLoader"]
