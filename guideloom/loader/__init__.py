"""Shuffled, resumable NumPy batches."""

from guideloom.loader._loader import DEFAULT_SEED, BatchLoader
from guideloom.loader._stats import LoaderStats

__all__ = ["BatchLoader", "LoaderStats"]
