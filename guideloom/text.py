"""`DataPipeline`: padded batches straight from rows of text or ids, with no build."""

from guideloom.loader.pipeline import DataPipeline

__all__ = ["DataPipeline"]
