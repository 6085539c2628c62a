"""The record loader: any records with random access, through a list of operations, into batches."""

from guideloom.loader.records._batch_operations import Batch, BatchMap
from guideloom.loader.records._data_loader import DataLoader
from guideloom.loader.records._iterator import DataLoaderIterator
from guideloom.loader.records._map_operations import (
    ApplyTemplate,
    Compose,
    Filter,
    FlatMap,
    IndexMap,
    Map,
    MapFields,
    RandomMap,
)
from guideloom.loader.records._pack_operation import Pack
