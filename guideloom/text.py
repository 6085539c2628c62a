"""Batches straight from text."""

from guideloom.loader.pipeline import DataPipeline

__all__ = ["DataPipeline"]
