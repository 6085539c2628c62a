"""Tokenizers, and batches straight from text."""

from guideloom.text._encoder import Encoder
from guideloom.text._pipeline import DataPipeline

__all__ = ["DataPipeline"]
