"""Batches straight from text."""

from guideloom.loader.pipeline._data_pipeline import DataPipeline
