"""Batches straight from text."""

from guideloom.loader.pipeline._pipeline import DataPipeline
