"""The record loader: any records with random access, through a list of operations, into batches."""

from guideloom.loader.records import (
    ApplyTemplate,
    Batch,
    BatchMap,
    Compose,
    DataLoader,
    DataLoaderIterator,
    Filter,
    FlatMap,
    IndexMap,
    Map,
    MapFields,
    Pack,
    RandomMap,
)
from guideloom.views.compose import train_validation_split

__all__ = [
    "ApplyTemplate",
    "Batch",
    "BatchMap",
    "Compose",
    "DataLoader",
    "DataLoaderIterator",
    "Filter",
    "FlatMap",
    "IndexMap",
    "Map",
    "MapFields",
    "Pack",
    "RandomMap",
    "train_validation_split",
]
