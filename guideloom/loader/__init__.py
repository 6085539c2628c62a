"""Shuffled, resumable NumPy batches."""

from guideloom.loader._loader import DEFAULT_SEED, BatchLoader
