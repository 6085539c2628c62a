"""The record loader: any records with random access, through a list of operations, into batches."""

from guideloom.data._batch import Batch, BatchMap
from guideloom.data._iterator import DataLoaderIterator
from guideloom.data._loader import DataLoader
from guideloom.data._maps import ApplyTemplate, Compose, Filter, FlatMap, IndexMap, Map, MapFields, RandomMap
from guideloom.data._pack import Pack
from guideloom.dataset import train_validation_split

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
