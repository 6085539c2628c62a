"""Batches straight from text."""

from guideloom.text._pipeline import DataPipeline

__all__ = ["DataPipeline"]
