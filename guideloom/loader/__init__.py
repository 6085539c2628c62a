"""Shuffled, resumable NumPy batches."""

from guideloom.loader._loader import BatchLoader

__all__ = ["BatchLoader"]
